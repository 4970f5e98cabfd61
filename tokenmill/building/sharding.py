"""The step that builds a store in shards: one of them, or all side by side. Others may be running elsewhere."""

import math
import statistics
import time
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

from msgspec import structs

from tokenmill.building.builder import FolderBuild, report_current
from tokenmill.building.identifying import identify
from tokenmill.building.preparing import prepare_build
from tokenmill.building.resuming import OTHER_RULES
from tokenmill.core.console import progress, reporting, say, scaled
from tokenmill.core.counts import FileCounts, Statistics
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import counted
from tokenmill.core.settings import BuildOptions, Settings, parse_shard
from tokenmill.corpora.rules import ReaderRule
from tokenmill.step import Found, StoreStep
from tokenmill.workers.consumer import require_few_bad_rows, require_few_sources, require_sound_input
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.shard_ranges import Division
from tokenmill.workers.pool.supervisor import Load, side_by_side
from tokenmill.workers.run import opening_lines, report, worker_count
from tokenmill.writers.disk.files import make_folder, read_json, write_json
from tokenmill.writers.disk.publishing import Publisher
from tokenmill.writers.store.checkpoint import final_statistics, read_progress
from tokenmill.writers.store.folder import (
    has_manifest,
    is_flat_store,
    part_numbers,
    part_path,
    remove_unfinished_flag,
    require_own,
)
from tokenmill.writers.store.identity import Aspect, BuildIdentity, differences
from tokenmill.writers.store.names import IDENTITY, UNFINISHED
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store, parts_of
from tokenmill.writers.store.successor import is_whole, make_way, publish_successor, successor_of, tidy

_MAX_PARTS_ASKED = 8  # of what may be thousands, by each of as many shards
_MAX_LISTED_CHANGES = 10
_OF_EACH_PART = Aspect.TOKENIZER | Aspect.MODELS | Aspect.SETTINGS


class ShardedBuild(StoreStep):
    """Builds the parts of all `count` shards or, given its number, that of one. `identity` is what all have in common.

    The parts lie in `home`: the store, or its successor. The last to be finished there publishes them all.
    """

    def __init__(self, output: Path, rule: ReaderRule, inputs: Inputs, count: int, shard: int | None = None) -> None:
        self.output, self.overwrite, self.home = output, rule.settings.overwrite, output
        self.rule, self.inputs, self.count = rule, inputs, count
        self.division = Division(inputs, rule.input_options, count)
        self.identity = structs.replace(identify(rule), shard_range=self.division.whole)
        self._busy: list[int] = []  # the shards that this run has given work
        self._bytes_read = 0
        self._own_part: Store | None = None  # that the one shard has built
        self._shard, self._shards = shard, range(count) if shard is None else [shard]
        self._inputs_of = cache(self.division.inputs_of)
        self._done_bytes: dict[int, int] = {}
        self._successors_identity = Publisher(output).work / IDENTITY

    def claimed(self) -> AbstractContextManager[None]:
        return super().claimed() if self._shard is None else nullcontext()

    def find(self) -> Found | None:
        require_own(self.output)
        if self._has_successor():
            found = self._find_in(successor_of(self.output))
            if not (found and found.changes):
                return Found(is_finished=False)
        return self._find_in(self.output)

    def finished_folders(self) -> list[Path]:
        return [part_path(self.output, shard, self.count) for shard in self._shards]

    def is_begun(self) -> bool:
        is_in_parts = not is_flat_store(self.output)
        return not all(map(has_manifest, self.finished_folders())) if is_in_parts else super().is_begun()

    def tidy(self) -> None:
        for folder in [*self.finished_folders(), *[self.output] * (self._shard is None)]:
            tidy(folder)

    def unfinished(self) -> list[int]:
        return [shard for shard in self._shards if not has_manifest(part_path(self.home, shard, self.count))]

    def start_anew(self) -> None:
        """Make way for all the parts, under the store's lock. The first marks the folder as a store in shards."""
        self.home, self._done_bytes = make_way(self.output), {}
        make_folder(part_path(self.home, self._shards[0], self.count) / UNFINISHED)
        remove_unfinished_flag(self.home)
        if self.home != self.output:
            write_json(self._successors_identity, self.identity.to_json())

    def tell_of_idle_shards(self) -> None:
        if reasons := list(filter(None, map(self.division.why_idle, range(self.count)))):
            say(f"{len(reasons):,} of the shards will be idle. {reasons[0]}")

    def make(self) -> None:
        if self._shard is not None:
            return self._make_one(self._shard)
        if self.overwrite:
            self.start_anew()
        self._make_all()
        self._publish_if_whole()

    def report(self) -> Store:
        """Run the step, say what came of it, and open the store or, for one shard, its part."""
        output, rule, count, shard = self.output, self.rule, self.count, self._shard
        started = time.monotonic()
        did_work = self.run()
        name = output if shard is None else part_path(self.home, shard, count)
        store = Store(name) if self._own_part is None else self._own_part
        whole, inputs = parts_of(store), self.inputs if shard is None else self._inputs_of(shard)
        if not did_work:
            report_current(whole, name, rule, inputs)
            return store
        runs = [whole.parts[number if shard is None else 0].head.run for number in self._busy]
        loads = [Load(**run.busy) for run in runs if run.busy]
        workers = sum(run.workers or 0 for run in runs) * (1 if shard is None else count)
        verdict = Load(*map(statistics.fmean, zip(*loads, strict=True))).describe(workers, count) if loads else ""
        elapsed_s, parts = time.monotonic() - started, f" as {counted(count, 'part')}" * (shard is None)
        closing = f"Wrote {name}{parts} in {elapsed_s:.1f} s ({scaled(self._bytes_read / elapsed_s, 'B/s')})."
        if self.home != output:
            closing += f" {output} is replaced when all {count:,} shards are done."
        totals, files = whole.manifest.statistics, whole.manifest.counts_by_file
        report(rule, inputs, totals, files, [verdict, closing], name / whole.rejects_name)
        return store

    def _publish_if_whole(self) -> None:
        parts = (part_path(self.home, shard, self.count) for shard in reversed(range(self.count)))
        if self.home != self.output and all(map(has_manifest, parts)) and is_whole(self.home):
            StoreParts(self.home)  # which refuses a store of no samples
            publish_successor(self.output)
            self.home = self.output

    def _has_successor(self) -> bool:
        with suppress(FileNotFoundError):
            begun = BuildIdentity.from_json(read_json(self._successors_identity, dict))
            return not differences(begun, self.identity, _OF_EACH_PART | Aspect.SHARD_RANGE)
        return False

    def _find_in(self, home: Path) -> Found | None:
        self.home, self._done_bytes = home, {}
        if is_flat_store(home):
            return Found(True, ["it was built in one run, and not in shards"])
        if other := next(part_numbers(home, but_of=self.count), None):
            return Found(True, [f"it has the parts of {other[1]} shards"])
        changes, finished = list[str](), 0
        for shard in self._shards:
            if not part_path(home, shard, self.count).exists():  # which spares hashing its inputs twice
                continue
            part = self._part(shard)
            if found := part.find():
                changes, finished = changes + list(found.changes), finished + found.is_finished
                begun = part.start.checkpoint
                self._done_bytes[shard] = begun.ledger.input_bytes if begun else part.inputs.total_bytes or 0
        is_finished = finished == len(self._shards)
        for numbers in () if is_finished else islice(part_numbers(home), _MAX_PARTS_ASKED):
            with suppress(TokenmillError, OSError):  # its shard may be clearing it
                begun = read_progress(part_path(home, *numbers))
                if begun and not begun.follows(self.rule.input_options.cut_rule):
                    changes.insert(0, OTHER_RULES)
        if not (changes or self._done_bytes):
            return None
        return Found(is_finished, list(dict.fromkeys(changes))[:_MAX_LISTED_CHANGES])

    def _part(self, shard: int) -> FolderBuild:
        return FolderBuild(part_path(self.home, shard, self.count), self.rule, self._inputs_of(shard), self.identity)

    def _build_part(self, shard: int, limits: Settings) -> int:
        """Build a part, and return how much it has read. All shards together are held to the `limits`."""
        part = self._part(shard)
        part.check_totals = partial(self._check_totals, limits)
        if not is_flat_store(part.output):  # first, so that other shards take the folder for a store
            require_own(part.output)
            make_folder(part.output / UNFINISHED)
        part.run()
        return part.sink.bytes_read if part.sink else 0

    def _make_one(self, shard: int) -> None:
        publisher = Publisher(self.output)
        if self.overwrite:
            with publisher.claimed():
                require_own(self.output)
                if self._has_successor():
                    self.home = successor_of(self.output)
                elif not self._has_room_for_own_part():
                    self.start_anew()
        if why := self.division.why_idle(shard):
            say(f"This shard is idle. {why}")
        say(opening_lines(self.rule, self._inputs_of(shard), worker_count(self.rule)))
        self._busy, self._bytes_read = [shard], self._build_part(shard, replace(self.rule.settings, max_bad_rows="all"))
        with nullcontext() if self.home == self.output else publisher.claimed():
            self.home = self.home if self.home.exists() else self.output  # another may have published it
            self._publish_if_whole()
            self._own_part = Store(part_path(self.home, shard, self.count))

    def _has_room_for_own_part(self) -> bool:
        """Tell whether one part may be replaced alone: the store is of this very build, or has nothing to lose."""
        if is_flat_store(self.output) or any(part_numbers(self.output, but_of=self.count)):
            return False
        with suppress(TokenmillError):
            store = StoreParts(self.output)
            shard_range = store.parts[0].head.identity.shard_range
            changes = differences(store.head.identity, self.identity, _OF_EACH_PART | Aspect.CODE)
            return not changes and shard_range is not None and shard_range.digest == self.division.whole.digest
        return True

    def _make_all(self) -> None:
        """Run the shards side by side, each in a process with its own pipeline. They share the loaded tokenizer."""
        rule, total_bytes, done_bytes = self.rule, self.inputs.total_bytes or 0, sum(self._done_bytes.values())
        self._busy = [shard for shard in self.unfinished() if self._inputs_of(shard).files]
        total = worker_count(rule)
        workers = {shard: max((total + turn) // len(self._busy), 1) for turn, shard in enumerate(reversed(self._busy))}
        say(opening_lines(rule, self.inputs, total and sum(workers.values()), self.count))
        if done_bytes:
            say(f"Resuming {self.output} after {scaled(done_bytes, 'B')}.")
        self.tell_of_idle_shards()
        settings = rule.settings

        def build(shard: int) -> int:
            # A share of bad rows is of the whole input, and is judged at the end.
            limit = "all" if settings.max_bad_count == math.inf else settings.max_bad_rows
            own_workers = total and workers.get(shard, 1)
            rule.settings = replace(settings, workers=own_workers, max_bad_rows=limit, overwrite=False)
            with reporting(quiet=True):
                return self._build_part(shard, settings)

        jobs = {f"process of shard {shard}": partial(build, shard) for shard in self._shards}
        with progress(total_bytes, done_bytes):
            self._bytes_read = sum(side_by_side(jobs) if total else [job() for job in jobs.values()])
        rule.settings = settings

    def _check_totals(self, settings: Settings) -> None:
        """Hold all shards together to the limits. The last to end does, so that the store stays unfinished."""
        parts = [part_path(self.home, shard, self.count) for shard in range(self.count)]
        totals = Statistics()
        for part in reversed(parts):
            if not (counts := final_statistics(part)):
                return
            totals.add(counts)
            require_few_sources(len(totals.rows_by_source))
        require_few_bad_rows(totals.rows.bad_count, totals.rows.read, settings)
        files = defaultdict[int, FileCounts](FileCounts.zero)
        for ended in filter(None, map(read_progress, parts if self.rule.sought_keys else ())):
            assert ended.identity.shard_range
            for index, own in enumerate(ended.ledger.files, ended.identity.shard_range.start.file):
                files[index].add(own)
        require_sound_input(settings, totals, [(self.inputs.files[index].path, own) for index, own in files.items()])


def build_step(options: BuildOptions) -> FolderBuild | ShardedBuild:
    output, rule, inputs = prepare_build(options)
    shard, count = parse_shard(options.shard) or (None, options.shards)
    return ShardedBuild(output, rule, inputs, count, shard) if count else FolderBuild(output, rule, inputs)
