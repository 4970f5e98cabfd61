"""The step that selects from some stores: all of it, or as much of one shard as the others allow."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from tokenmill.building.merging import CopyStep, open_joinable
from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError, UsageError, writing
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, ranges, reasons
from tokenmill.core.settings import SelectOptions, output_of, parse_shard
from tokenmill.curation.accounts import Tally, divided
from tokenmill.curation.overlap import summary_of_test_sets
from tokenmill.curation.passes import Passes, Shard
from tokenmill.curation.scratch import CHECK, COPY, JUDGE, PAIR, Division, Progress, Scratch
from tokenmill.curation.stock import Stock
from tokenmill.step import Fingerprint, Found, Status
from tokenmill.version import __version__
from tokenmill.writers.disk.files import make_folder
from tokenmill.writers.disk.publishing import LOCK, Publisher, locked
from tokenmill.writers.store.copying import CopyCheckpoint, copy_rejects
from tokenmill.writers.store.folder import clear, part_path, remove_unfinished_flag, require_own
from tokenmill.writers.store.names import PARTS, REMOVED, UNFINISHED, UNMATCHED_IDS
from tokenmill.writers.store.parts import StoreParts, parts_in
from tokenmill.writers.store.store import Store, parts_of, paths_of
from tokenmill.writers.store.successor import make_way, publish_successor, successor_of
from tokenmill.writers.store.writer import StoreWriter

_IDS_PER_STEP = 1 << 16


class Selection(CopyStep):
    """One selection from some stores, which can be counted or written."""

    _has_finished = False  # in this process, which then knows what all shards have found

    def __init__(self, options: SelectOptions) -> None:
        paths, is_named = paths_of(options.stores), options.output is not None or not options.dry_run
        old = paths_of(options.against) if options.against else []
        output = output_of(options) if is_named else Path(tempfile.gettempdir(), "-")
        super().__init__(output, options.overwrite, [*paths, *old] * is_named)
        stores = open_joinable(paths, old)
        self._options, self._stock = options, Stock(stores[: len(paths)], stores[len(paths) :])
        self._passes, self._scratch = Passes(options, self._stock), Scratch.of(output)
        shard = parse_shard(options.shard)
        self._shard, self._count = shard[0] if shard else None, shard[1] if shard else 1
        self.passes = [CHECK, JUDGE, *[PAIR] * bool(self._passes.likenesses), COPY]
        self.fingerprint = Fingerprint(
            stores=[(store.path.name, store.fingerprint) for store in stores],
            options=self._passes.record,
            lists=[each.digest for each in self._passes.criteria],
        )
        if options.only_pass not in (None, *self.passes):
            raise UsageError(f"This selection has no pass {options.only_pass}. Its passes: {', '.join(self.passes)}.")

    def count(self) -> JsonObject:
        """Return what `make` would remove. The scratch files lie on the output's disk."""
        home = next(filter(Path.is_dir, self.output.absolute().parents))
        with writing(home, "run again"), tempfile.TemporaryDirectory(prefix=".tokenmill-", dir=home) as folder:
            shard = Shard(self._passes, Scratch(Path(folder)), self._new_division(), 0, None)
            shard.run()
            shard.gather_findings()
        total, record, listed = len(self._stock), self._record([shard.progress]), self._passes.listed
        tokens, removed = self._stock.manifest.statistics.tokens, record["removed"]
        say(f"{self._summary(record)}This was a dry run. Nothing was written.")
        if listed:
            listed.warn_of_unmatched(None)
        return {
            "samples": {"read": total, "kept": total - sum(removed.values()), "removed": removed},
            "tokens": {"read": tokens, "kept": tokens + shard.progress.change.statistics.tokens},
            "unmatched_ids": [each.decode(errors="replace") for each in (listed.unmatched() if listed else ())],
            "test_sets": record.get("test_sets", []),
        }

    def find(self) -> Found | None:
        require_own(self.output)
        if self.begun():
            return Found(is_finished=False)
        other = self._scratch.division()
        if other and other.is_sharded:  # other machines may be at work on it
            division = f"it was begun in {counted(other.count, 'shard')}, by tokenmill {other.release}"
            return Found(False, self.fingerprint.changes_since(other.fingerprint) or [division])
        return super().find()

    def run(self) -> bool:
        if self._shard is None:
            return super().run()
        with writing(self.output, self.after_a_failure):
            if division := self.begin_shards():
                self._go_on(division, self._shard)
        return division is not None

    def make(self) -> None:
        self._go_on((None if self.overwrite else self.begun()) or self._begin(), 0)

    def report(self) -> Store | None:
        """Return the store, or None if it still waits for other shards."""
        if (did_work := self.run()) and self.begun():
            return None
        store = self.summarize(did_work)
        if self._passes.listed and self._has_finished:
            self._passes.listed.warn_of_unmatched(parts_of(store).parts[0].path)
        return store

    def remark_on(self, store: StoreParts) -> str:
        names = [name for name in (REMOVED, UNMATCHED_IDS) if name in store.parts[0].head.layout.checksums]
        files = " and ".join(str(self.output / (f"{PARTS}/*/{name}" if store.is_sharded else name)) for name in names)
        return f"{self._summary(store.head.identity.selections[-1])}See {files}.\n"

    def begun(self) -> Division | None:
        """Return the division of this very selection, if it has begun and is not finished."""
        found = self._scratch.division()
        own = str(self.fingerprint), self._shard is not None, self._count, __version__
        return found if found and (found.fingerprint, found.is_sharded, found.count, found.release) == own else None

    def begin_shards(self) -> Division | None:
        """Begin, unless another shard has, or the output is current. So every shard's run may have --overwrite."""
        if division := self.begun():
            return division
        require_own(self.output)
        with Publisher(self.output).claimed():
            status, changes = self.state()
            if status is Status.STALE and not self.overwrite:
                self.refuse(changes)
            return None if status is Status.CURRENT else self.begun() or self._begin()

    def _begin(self) -> Division:
        for each in self._passes.criteria:
            each.check_against(self.output)
        other = self._scratch.division()
        if running := list(filter(self._scratch.is_running, range(other.count if other else 0))):
            raise TokenmillError(f"Shards {ranges(running)} of another selection are writing {self.output}. Stop them.")
        home, division = make_way(self.output), self._new_division()
        division.has_successor = home != self.output
        CopyCheckpoint(str(self.fingerprint)).save(home)
        self._scratch.begin(division)
        if division.is_sharded:
            make_folder(part_path(home, 0, self._count) / UNFINISHED)  # which marks the folder as a store in shards
            remove_unfinished_flag(home)
        return division

    def _go_on(self, division: Division, number: int) -> None:
        refusal = f"Shard {number} of {self.output} is running already."
        with locked(self._scratch.path(number, LOCK), refusal) if division.is_sharded else nullcontext():
            shard = Shard(self._passes, self._scratch, division, number, self._folder_of(division, number))
            if not (self.begun() and shard.run(self._options.only_pass)):
                return
        if not self._scratch.late_shards(self._count, len(self.passes), waits=False):
            with Publisher(self.output).claimed() if division.is_sharded else nullcontext():
                if self.begun():  # unless another has been the last too
                    shard.gather_findings()
                    self._finish(division, self._scratch.progress_of_all(self._count))

    def _finish(self, division: Division, shards: Sequence[Progress]) -> None:
        stock, manifest, record, change = self._stock, self._stock.manifest, self._record(shards), Tally()
        if sum(record["removed"].values()) == len(stock):
            self._discard(division)
            raise TokenmillError("No sample would be left, and nothing was written. --dry-run gives the counts.")
        for each in shards:
            change.add(each.change)
        change.add_to(manifest)
        manifest.identity.selections.append(record)
        self.complete(stock.stores, manifest)
        for part in parts_in(stock.against):
            part.check_unchanged()
        parts = [manifest]
        if division.is_sharded:
            first_files = list(map(stock.file_before, division.cuts[:-1]))
            parts = list(divided(manifest, [each.kept for each in shards], first_files, division.fingerprint))
        for number, (own, shard) in enumerate(zip(parts, shards, strict=True)):
            assert shard.layout
            with closing(StoreWriter(self._folder_of(division, number), shard.layout)) as writer:
                if number == 0:
                    self._write_lists(writer)
                writer.finish(replace(own, layout=writer.flush()), has_pickles=division.is_sharded)
        remove_unfinished_flag(self._home_of(division))
        if division.has_successor:
            publish_successor(self.output)
        self._scratch.end()
        Publisher(self.output).clear()
        self._has_finished = True

    def _write_lists(self, writer: StoreWriter) -> None:
        listed = self._passes.listed
        for part, placement in zip(self._stock.parts, self._stock.placements, strict=True):
            # A bad row has no id to go by, so it may be one that is to be taken down.
            copy_rejects(part, placement, writer, with_content=listed is None)
        unmatched = listed.unmatched() if listed else iter(())
        while some := list(islice(unmatched, _IDS_PER_STEP)):
            writer.file(UNMATCHED_IDS).append(b"\n".join([*some, b""]))

    def _discard(self, division: Division) -> None:
        self._scratch.end()
        if not division.has_successor:
            clear(self.output)
            remove_unfinished_flag(self.output)
        Publisher(self.output).clear()

    def _new_division(self) -> Division:
        stock, count = self._stock, self._count
        cuts = stock.cuts(stock.first, count), stock.cuts(0, count)
        return Division(str(self.fingerprint), self.passes, self._shard is not None, *cuts)

    def _home_of(self, division: Division) -> Path:
        return successor_of(self.output) if division.has_successor else self.output

    def _folder_of(self, division: Division, number: int) -> Path:
        home = self._home_of(division)
        return part_path(home, number, self._count) if division.is_sharded else home

    def _record(self, shards: Sequence[Progress]) -> JsonObject:
        """Return what the manifest says of this selection. The shards' findings have been gathered."""
        removed = sum((Counter(each.removed) for each in shards), Counter[str]())
        record = {"stores": [each.path.name for each in self._stock.stores], "removed": dict(sorted(removed.items()))}
        findings = {key: value for each in self._passes.criteria for key, value in each.findings().items()}
        return record | self._passes.record | findings

    def _summary(self, record: JsonObject) -> str:
        total, count = len(self._stock), sum(record["removed"].values())
        why = f" ({reasons(record['removed'])})" if count else ""
        lines = [f"Samples: {total:,} read = {total - count:,} kept + {count:,} removed{why}."]
        return "\n".join([*lines, *summary_of_test_sets(record.get("test_sets", [])), ""])
