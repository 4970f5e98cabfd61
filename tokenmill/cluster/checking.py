"""All that a task would find wrong at its start, found once and before any wait in the queue."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tokenmill.building.builder import require_outside
from tokenmill.building.checkpoints import Checkpoint, read_checkpoint
from tokenmill.building.recipe import Recipe, changed_inputs, changed_settings, describe_input, make_recipe
from tokenmill.corpora.formats.discovery import Inputs
from tokenmill.corpora.formats.shares import Division
from tokenmill.corpora.options import OPTION_NAMES
from tokenmill.corpora.processing.run import make_job, reading_of
from tokenmill.corpora.registry import find_corpus
from tokenmill.readers import reader_and_inputs, stored_type
from tokenmill.workers.progress import say, scaled
from tokenmill.workers.summary import counted
from tokenmill.writers.errors import TokenmillError, UsageError
from tokenmill.writers.manifest import has_manifest, read_manifest
from tokenmill.writers.sharded.shards import part_path
from tokenmill.writers.statistics import Statistics
from tokenmill.writers.store_folder import require_own

_MAX_LISTED_CHANGES = 10


class CheckedBuild:
    """`flags` are those of `tokenmill build`. The `recipe` is what all its shards have in common."""

    def __init__(self, flags: dict[str, Any], count: int) -> None:
        if flags.get("shard") or flags.get("append"):
            raise UsageError("submit chooses each task's --shard itself, and shards cannot --append.")
        self.flags, self.count, self.store = flags, count, Path(flags["output"])
        self.parts = [part_path(self.store, shard, count) for shard in range(count)]
        require_own(self.store)
        reader, self.inputs = reader_and_inputs(
            find_corpus(flags.get("corpus", "text")),
            flags["inputs"],
            flags.get("files_from"),
            flags["exclude"],
            flags.get("tokenizer"),
            not flags["no_tokenize"],
            flags.get("engine", "auto"),
            flags.get("special_tokens", "text"),
            {name: flags[name] for name in OPTION_NAMES & flags.keys()} | self._earlier_date(),
        )
        require_outside(self.inputs, self.store)
        dtype = stored_type(reader, flags.get("dtype", "int32"))
        make_job(reader, dtype)  # which checks the options
        self.tokenizer = reader.tokenizer
        self._division = Division(self.inputs, reading_of(reader), count)
        self.recipe = {**make_recipe(reader, Inputs(), dtype), "share": {"digest": self._division.digest}}

    def announce(self) -> None:
        size = scaled(self.inputs.total_bytes or 0, "B")
        say(f"{counted(len(self.inputs.files), 'file')} ({size}) in {counted(self.count, 'shard')}.")
        if reasons := list(filter(None, map(self._division.why_idle, range(self.count)))):
            say(f"Warning: {len(reasons):,} of the shards will be idle. {reasons[0]}")

    def require_unchanged(self, queued: Recipe | None) -> None:
        """It must be the build that its parts were begun with, and that any `queued` tasks wait to begin."""
        earlier = chain([(queued, Statistics().to_json())] if queued else [], self._begun_recipes())
        changes = (change for recipe, statistics in earlier for change in self._changes(recipe, statistics))
        if listing := "".join(f"\n  - {change}" for change in dict.fromkeys(islice(changes, _MAX_LISTED_CHANGES))):
            raise TokenmillError(
                f"{self.store} was begun otherwise:{listing}\nUndo that, or start again with --overwrite."
            )

    def _changes(self, recipe: Recipe, statistics: dict[str, Any]) -> Iterator[str]:
        yield from changed_settings(recipe, self.recipe, statistics)
        if recipe["reader_code"] != self.recipe["reader_code"] and not self.flags["force_resume"]:
            yield "the reader's code has changed (--force-resume accepts that)"
        if recipe["share"]["digest"] != self._division.digest:
            yield "the inputs are others, or have other sizes"
        elif recipe["inputs"]:
            files = self._division.inputs_of(recipe["share"]["shard"]).files
            yield from changed_inputs(recipe, {"inputs": list(map(describe_input, files))})

    def _earlier_date(self) -> dict[str, str]:
        """Shards that are submitted on a later day must write the date that the first did."""
        earlier = None if self.flags["overwrite"] or "chat_date" in self.flags else next(self._begun_recipes(), None)
        return {"chat_date": date} if earlier and (date := earlier[0]["settings"].get("chat_date")) else {}

    def _begun_recipes(self) -> Iterator[tuple[Recipe, dict[str, Any]]]:
        """That of each part which has any input, and its statistics."""
        for part in self.parts:
            begun = Checkpoint.at_end_of(read_manifest(part)) if has_manifest(part) else read_checkpoint(part)
            if begun and begun.recipe["inputs"]:
                yield begun.recipe, begun.ledger["statistics"]
