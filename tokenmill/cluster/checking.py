"""Checks a build once, before it is submitted, for all that its tasks would find wrong after waiting in the queue."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokenmill.building.builder import require_outside
from tokenmill.building.identity import identify
from tokenmill.building.preparing import prepare
from tokenmill.building.sharding import require_same_rules
from tokenmill.core.console import say, scaled
from tokenmill.core.counts import Ledger
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.phrases import bulleted, counted
from tokenmill.core.settings import SETTING_NAMES, Settings
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.shard_ranges import Division
from tokenmill.workers.oversights import describe_inputs
from tokenmill.writers.store.checkpoint import Checkpoint, read_progress
from tokenmill.writers.store.folder import has_manifest, require_own
from tokenmill.writers.store.identity import BuildIdentity, ShardRange
from tokenmill.writers.store.manifest import Layout
from tokenmill.writers.store.parts import part_path

Flags = dict[str, Any]  # of `tokenmill build`, by name

_MAX_LISTED_CHANGES = 10


class CheckedBuild:
    """A build whose flags, reader and inputs have been checked. `identity` is what all its shards have in common."""

    def __init__(self, flags: Flags, count: int) -> None:
        if flags.get("shard") or "shards" in flags or flags.get("append"):
            raise UsageError("submit chooses each task's --shard itself: --tasks is their number. None can --append.")
        self.flags, self.count, self.store = flags, count, Path(flags["output"])
        self.parts = [part_path(self.store, shard, count) for shard in range(count)]
        require_own(self.store)
        settings = Settings(
            tokenize=not flags["no_tokenize"], **{name: flags[name] for name in flags.keys() & SETTING_NAMES}
        )
        rule, self.inputs = prepare(flags["inputs"], settings.corpus, flags.get("tokenizer"), settings, self.store)
        self._rule = rule
        require_outside(self.inputs, self.store)
        self.tokenizer = rule.reader.tokenizer
        self._division = Division(self.inputs, rule.input_options, count)
        self.identity = replace(identify(rule, Inputs()), shard_range=ShardRange(digest=self._division.digest))

    def announce(self) -> None:
        size = scaled(self.inputs.total_bytes or 0, "B")
        say(f"{counted(len(self.inputs.files), 'file')} ({size}) in {counted(self.count, 'shard')}.")
        if reasons := list(filter(None, map(self._division.why_idle, range(self.count)))):
            say(f"Warning: {len(reasons):,} of the shards will be idle. {reasons[0]}")
        for warning in describe_inputs(self.inputs.for_a_part([])):
            say(warning)

    def require_unchanged(self, queued: BuildIdentity | None) -> None:
        """Require that this is the build that its parts were begun with, and that any `queued` tasks wait to begin."""
        if not all(map(has_manifest, self.parts)):
            require_same_rules(self.store, self.count, self._rule.input_options.cut_rule)
        earlier = chain([Checkpoint(queued, Layout(), Ledger())] if queued else [], self._begun_parts())
        changes = (change for begun in earlier for change in begun.conflicts(self._identity_like(begun.identity)))
        listing = bulleted(list(dict.fromkeys(islice(changes, _MAX_LISTED_CHANGES))))
        if listing:
            raise TokenmillError(
                f"{self.store} was begun with other inputs or settings:{listing}\n"
                "Undo that, or start again with --overwrite."
            )

    def _identity_like(self, begun: BuildIdentity) -> BuildIdentity:
        """Return the identity that the same shard would have now."""
        if not (begun.inputs and begun.shard_range):
            return self.identity
        inputs = self._division.inputs_of(begun.shard_range.shard)
        return replace(self.identity, shard_range=inputs.shard_range, inputs=[file.record() for file in inputs.files])

    def _begun_parts(self) -> Iterator[Checkpoint]:
        return (begun for begun in map(read_progress, self.parts) if begun and begun.identity.inputs)
