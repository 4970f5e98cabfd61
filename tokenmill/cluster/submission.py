"""Checks a build, puts what its shards need beside the store, and submits those that are still to do."""

import json
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from tokenmill.building.builder import require_outside
from tokenmill.building.checkpoints import Checkpoint, read_checkpoint
from tokenmill.building.recipe import Recipe, changed_inputs, changed_settings, describe_input, make_recipe
from tokenmill.building.sharding import check_layout
from tokenmill.cluster.status import describe_status, read_status
from tokenmill.corpora.formats.discovery import Inputs
from tokenmill.corpora.formats.shares import Division
from tokenmill.corpora.language import language_model_file
from tokenmill.corpora.options import OPTION_NAMES
from tokenmill.corpora.processing.run import make_job, reading_of
from tokenmill.corpora.registry import find_corpus
from tokenmill.readers import reader_and_inputs, stored_type
from tokenmill.workers.progress import say, scaled
from tokenmill.workers.slurm import commands
from tokenmill.workers.slurm.script import batch_script
from tokenmill.workers.slurm.submissions import Submissions
from tokenmill.workers.summary import counted, describe_losses, summarize
from tokenmill.workers.tokenizers.bundle import bundle_path, save_bundle
from tokenmill.writers.errors import TokenmillError, UsageError, writing
from tokenmill.writers.files import replacing
from tokenmill.writers.manifest import has_manifest, read_manifest
from tokenmill.writers.shards import part_path, ranges
from tokenmill.writers.statistics import Statistics
from tokenmill.writers.store import load
from tokenmill.writers.store_folder import clear_flat, clear_parts, locked, require_own

MAX_POLL_INTERVAL_S = 30.0
_MAX_FAILED_POLLS = 20
_MAX_LISTED_CHANGES = 10


class Submission:
    """`flags` are those of `tokenmill build`, and `spell` turns such flags back into arguments."""

    def __init__(
        self,
        flags: dict[str, Any],
        spell: Callable[[dict[str, Any]], list[str]],
        count: int,
        sbatch_options: Sequence[str],
        max_running: int | None,
    ) -> None:
        if flags.get("shard") or flags.get("append"):
            raise UsageError("submit chooses each task's --shard itself, and shards cannot --append.")
        self._store, self._count, self._sbatch_options = Path(flags["output"]), count, sbatch_options
        self._throttle = f"%{max_running}" if max_running else ""
        self._overwrite = flags.get("overwrite", False)
        self._submissions = Submissions(self._store)
        self._check(flags)
        folder = self._submissions.folder
        self._script_path, self._inputs_path = folder / "build.sbatch", folder / "inputs.json"
        self._recipe_path = folder / "recipe.json"
        # A requeued task must not overwrite its own work, so that is done here, once.
        for_nodes = {**flags, "inputs": (), "exclude": (), "overwrite": False, "files_from": self._inputs_path}
        for_nodes["chat_date"] = self._recipe["settings"].get("chat_date")
        if self._reader.tokenizer is not None:
            for_nodes["tokenizer"] = bundle_path(self._reader.tokenizer, folder)
        self._language_model = language_model_file(flags["lang_model"]) if flags.get("lang_model") else None
        if self._language_model:
            for_nodes["lang_model"] = folder / f"language-{self._language_model.name}"
        self._script = batch_script([sys.executable, "-m", "tokenmill", "build"], spell(for_nodes), os.getcwd(), count)

    def show(self) -> str:
        limit, queue = commands.DEFAULT_MAX_ARRAY_SIZE, {}
        with suppress(TokenmillError):  # a script may be read where there is no Slurm
            limit, queue = commands.max_array_size(), self._submissions.in_queue()
        arrays = self._arrays(self._to_do(queue), limit)
        calls = [shlex.join(["sbatch", *arguments]) for _, _, arguments in arrays]
        return "\n".join([self._script, "# It would be submitted so:", *calls])

    def submit(self) -> None:
        limit, submissions = commands.max_array_size(), self._submissions
        with writing(self._store, "submit again"):
            submissions.folder.mkdir(parents=True, exist_ok=True)
            with locked(submissions.folder, f"Another submit is at work on {self._store}."):
                submissions.reload()
                queue = submissions.in_queue()
                shards = self._to_do(queue)
                if not (shards or queue):
                    load(self._store)  # which refuses parts that do not match
                if not shards:
                    return say(
                        f"Nothing to submit: {self._count - len(queue):,} finished, and {len(queue):,} in the queue."
                    )
                self._stage()
                for first, indices, arguments in self._arrays(shards, limit):
                    array = commands.submit(arguments)
                    submissions.record(self._count, {first + index: f"{array}_{index}" for index in indices})
                    say(f"Submitted job {array}: shards {ranges(first + index for index in indices)} of {self._count}.")
        say(f"The script and the logs are in {submissions.folder}.")
        say(f"Follow it with: tokenmill status {shlex.quote(str(self._store))}")

    def wait(self) -> None:
        interval_s, failed_polls = 0.5, 0
        while True:
            try:
                if not self._submissions.in_queue():
                    break
                failed_polls = 0
            except TokenmillError:  # a busy controller times out now and then
                if (failed_polls := failed_polls + 1) > _MAX_FAILED_POLLS:
                    raise
            time.sleep(interval_s := min(interval_s * 1.1, MAX_POLL_INTERVAL_S))
        statuses = read_status(self._store)
        say(describe_status(statuses))
        if failed := [shard for shard, status in enumerate(statuses) if status.state != "finished"]:
            raise TokenmillError(f"{counted(len(failed), 'shard')} failed: {ranges(failed)}.")
        store = load(self._store)
        statistics, inputs = store.statistics, store.manifest["inputs"]
        losses = describe_losses(statistics, inputs, str(store._rejects_path))
        say(f"\n{summarize(statistics, inputs)}\n{self._store} is finished.{losses}")

    def _check(self, flags: dict[str, Any]) -> None:
        """All that a task would find wrong at its start, found once and before any wait in the queue."""
        require_own(self._store)
        self._reader, self._inputs = reader_and_inputs(
            find_corpus(flags.get("corpus", "text")),
            flags["inputs"],
            flags.get("files_from"),
            flags["exclude"],
            flags.get("tokenizer"),
            not flags["no_tokenize"],
            flags.get("engine", "auto"),
            flags.get("special_tokens", "text"),
            {name: flags[name] for name in OPTION_NAMES if name in flags} | self._earlier_date(flags),
        )
        require_outside(self._inputs, self._store)
        dtype = stored_type(self._reader, flags.get("dtype", "int32"))
        make_job(self._reader, dtype)
        self._recipe, self._accepts_other_code = make_recipe(self._reader, Inputs(), dtype), flags["force_resume"]
        self._division = Division(self._inputs, reading_of(self._reader), self._count)
        size = scaled(self._inputs.total_bytes or 0, "B")
        say(f"{counted(len(self._inputs.files), 'file')} ({size}) in {counted(self._count, 'shard')}.")
        if reasons := list(filter(None, map(self._division.why_idle, range(self._count)))):
            say(f"Warning: {len(reasons):,} of the shards will be idle. {reasons[0]}")

    def _earlier_date(self, flags: dict[str, Any]) -> dict[str, str]:
        """Shards that are submitted on a later day must write the date that the first did."""
        earlier = None if self._overwrite or "chat_date" in flags else next(self._begun_recipes(), None)
        return {"chat_date": date} if earlier and (date := earlier[0]["settings"].get("chat_date")) else {}

    def _begun_recipes(self) -> Iterator[tuple[Recipe, dict[str, Any]]]:
        """That of each part which has any input, and its statistics."""
        for path in (part_path(self._store, shard, self._count) for shard in range(self._count)):
            begun = Checkpoint.at_end_of(read_manifest(path)) if has_manifest(path) else read_checkpoint(path)
            if begun and begun.recipe["inputs"]:
                yield begun.recipe, begun.ledger["statistics"]

    def _to_do(self, queue: dict[int, str]) -> list[int]:
        if queue and (self._overwrite or self._submissions.shard_count not in (None, self._count)):
            raise TokenmillError(
                f"Shards {ranges(sorted(queue))} of {self._store} are in the queue. Cancel them first."
            )
        check_layout(self._store, self._count, self._overwrite)
        if self._overwrite:
            return list(range(self._count))
        if changes := dict.fromkeys(islice(self._changes(is_queued=bool(queue)), _MAX_LISTED_CHANGES)):
            listing = "".join(f"\n  - {change}" for change in changes)
            raise TokenmillError(
                f"{self._store} was begun otherwise:{listing}\nUndo that, or start again with --overwrite."
            )
        parts = {shard: part_path(self._store, shard, self._count) for shard in range(self._count)}
        return [shard for shard, part in parts.items() if shard not in queue and not has_manifest(part)]

    def _changes(self, is_queued: bool) -> Iterator[str]:
        """How this build differs from what its shards have begun with, or wait to."""
        queued = [(json.loads(self._recipe_path.read_bytes()), Statistics().to_json())] if is_queued else []
        for recipe, statistics in chain(queued, self._begun_recipes()):
            yield from changed_settings(recipe, self._recipe, statistics)
            if recipe["reader_code"] != self._recipe["reader_code"] and not self._accepts_other_code:
                yield "the reader's code has changed (--force-resume accepts that)"
            if recipe["share"]["digest"] != self._division.digest:
                yield "the inputs are others, or have other sizes"
            elif recipe["inputs"]:
                files = self._division.inputs_of(recipe["share"]["shard"]).files
                yield from changed_inputs(recipe, {"inputs": list(map(describe_input, files))})

    def _stage(self) -> None:
        folder = self._submissions.folder
        if self._overwrite:
            commands.check_options(self._sbatch_options)  # before anything is lost to a slip in them
        self._submissions.record(self._count, {}, anew=self._overwrite or self._submissions.shard_count != self._count)
        if self._overwrite:
            clear_flat(self._store)
            clear_parts(self._store)
        if self._reader.tokenizer is not None:
            save_bundle(self._reader.tokenizer, folder)
        if self._language_model:
            with (
                self._language_model.open("rb") as model,
                replacing(folder / f"language-{self._language_model.name}") as copy,
            ):
                shutil.copyfileobj(model, copy)
        for path, contents in [
            (self._inputs_path, json.dumps(self._inputs.to_json())),
            (self._recipe_path, json.dumps({**self._recipe, "share": {"digest": self._division.digest}})),
            (self._script_path, self._script),
        ]:
            with replacing(path) as file:
                file.write(os.fsencode(contents))

    def _arrays(self, shards: list[int], limit: int) -> list[tuple[int, list[int], list[str]]]:
        """For each array, the shard that its index 0 stands for, its indices, and the arguments of `sbatch`."""
        arrays = []
        for first, group in groupby(shards, lambda shard: shard - shard % limit):
            indices = [shard - first for shard in group]
            own = [f"--array={ranges(indices)}{self._throttle}", f"--comment={self._submissions.comment(first)}"]
            own.append(f"--output={commands.log_pattern(self._submissions.folder)}")
            arrays.append((first, indices, [*self._sbatch_options, *own, str(self._script_path), str(first)]))
        return arrays
