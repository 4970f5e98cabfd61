"""The step that selects from some stores: all of it, or as much of one shard as the others allow."""

import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from tokenmill.building.merging import CopyStep, open_joinable
from tokenmill.core.console import progress, say
from tokenmill.core.errors import TokenmillError, UsageError, writing
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, ranges, reasons
from tokenmill.core.settings import SelectOptions, output_of, parse_shard
from tokenmill.curation.accounts import Tally, divided
from tokenmill.curation.criteria import NotKept
from tokenmill.curation.passes import Passes
from tokenmill.curation.scratch import CHECK, COPY, JUDGE, PAIR, Division, Progress, Scratch
from tokenmill.curation.shard import Shard, file_before
from tokenmill.curation.stock import Stock
from tokenmill.step import Fingerprint, Found, Status
from tokenmill.version import __version__
from tokenmill.writers.disk import publishing
from tokenmill.writers.disk.files import make_folder
from tokenmill.writers.disk.publishing import LOCK, Publisher, locked
from tokenmill.writers.store.copying import CopyCheckpoint, copy_rejects
from tokenmill.writers.store.folder import clear, is_glm_store, part_path, remove_unfinished_flag, require_own
from tokenmill.writers.store.names import PARTS, REMOVED, UNFINISHED, UNMATCHED_IDS
from tokenmill.writers.store.parts import parts_in, recorded_manifest
from tokenmill.writers.store.store import Store, paths_of
from tokenmill.writers.store.successor import is_whole, make_way, publish_successor, successor_of
from tokenmill.writers.store.writer import StoreWriter

_IDS_PER_STEP = 1 << 16
_MAX_POLL_S = 10.0


class Selection(CopyStep):
    """One selection from some stores, which can be counted or written."""

    def __init__(self, options: SelectOptions) -> None:
        paths, is_named = paths_of(options.stores), options.output is not None or not options.dry_run
        old = paths_of(options.against) if options.against else []
        output = output_of(options) if is_named else Path(tempfile.gettempdir(), "-")
        super().__init__(output, options.overwrite, [*paths, *old] * is_named)
        stores = open_joinable([*paths, *old])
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
            shard = Shard(self._passes, Scratch(Path(folder)), self._new_division(), 0, None, self._options.workers)
            with progress(shard.progress.total_bytes):
                for _ in self.passes:
                    shard.run_pass([shard.progress])
            shard.gather_findings([shard.progress])
        total, removed, listed = len(self._stock), _removed([shard.progress]), self._passes.listed
        tokens = self._stock.manifest.statistics.tokens
        say(f"{self._describe(removed)}\nThis was a dry run. Nothing was written.")
        for each in self._passes.criteria:
            each.tell(None)
        return {
            "samples": {"read": total, "kept": total - sum(removed.values()), "removed": removed},
            "tokens": {"read": tokens, "kept": tokens + shard.progress.change.statistics.tokens},
            "unmatched_ids": [each.decode(errors="replace") for each in (listed.unmatched() if listed else ())],
            "test_sets": self._findings().get("test_sets", []),
        }

    def claimed(self) -> AbstractContextManager[None]:
        return super().claimed() if self._shard is None else nullcontext()

    def find(self) -> Found | None:
        require_own(self.output)
        if self.begun():
            return Found(is_finished=False)
        other = self._scratch.division()
        if other and other.is_sharded:  # other machines may be at work on it
            division = f"it was begun in {counted(other.count, 'shard')}, by tokenmill {other.release}"
            return Found(False, self.fingerprint.changes_since(other.fingerprint) or [division])
        return None if other and not other.has_successor else super().find()

    def run(self) -> bool:
        """Every run of a shard may have --overwrite, so that replaces only what is stale."""
        self.overwrite &= self._shard is None or self.state().status is Status.STALE
        return super().run()

    def report(self) -> Store | None:
        """Return the store, or None if it still waits for other shards."""
        if (did_work := self.run()) and self.begun():
            return None
        store = self.summarize(did_work)
        for each in self._passes.criteria if self.remark else ():
            each.tell(self.output / PARTS / f"0-of-{self._count}" if self._shard is not None else self.output)
        return store

    def begun(self) -> Division | None:
        """Return the division of this very selection, if it has begun and is not finished."""
        found, own = (
            self._scratch.division(),
            (str(self.fingerprint), self._shard is not None, self._count, __version__),
        )
        return found if found and (found.fingerprint, found.is_sharded, found.count, found.release) == own else None

    def begin(self) -> Division:
        """Make way for the selection, under the store's lock."""
        self._require_fitting_keep()
        other = self._scratch.division()
        if running := list(filter(self._scratch.is_running, range(other.count if other else 0))):
            raise TokenmillError(f"Shards {ranges(running)} of another selection are writing {self.output}. Stop them.")
        home, division = make_way(self.output), self._new_division()
        division.has_successor = home != self.output
        if division.is_sharded:
            make_folder(part_path(home, 0, self._count) / UNFINISHED)  # which marks the folder as a store in shards
            remove_unfinished_flag(home)
        else:
            CopyCheckpoint(str(self.fingerprint)).save(home)
        self._scratch.begin(division)
        return division

    def make(self) -> None:
        if self._shard is None:
            return self._go_on((not self.overwrite and self.begun()) or self.begin(), 0)
        with nullcontext() if self.begun() else Publisher(self.output).claimed():
            if self.state().status is Status.CURRENT:  # another shard has just finished it
                return None
            division = self.begun() or self.begin()
        return self._go_on(division, self._shard)

    def _go_on(self, division: Division, number: int) -> None:
        folder, only = self._folder_of(division, number), self._options.only_pass
        refusal = f"Shard {number} of {self.output} is running already."
        with locked(self._scratch.path(number, LOCK), refusal) if division.is_sharded else nullcontext():
            shard = Shard(self._passes, self._scratch, division, number, folder, self._options.workers)
            own, last = shard.progress, self.passes.index(only) + 1 if only else len(self.passes)
            if own.passes_done < last and own.done_bytes and not division.is_sharded:
                say(f"Resuming {self.output} in its pass {self.passes[own.passes_done]}.")
            with progress(own.total_bytes, own.done_bytes):
                while own.passes_done < last and (shards := self._wait_for(own.passes_done, number)):
                    if division.is_sharded:
                        make_folder(folder / UNFINISHED)
                    shard.run_pass(shards)
                    if division.is_sharded:
                        say(
                            f"Shard {number} of {self._count} has finished the pass {self.passes[own.passes_done - 1]}."
                        )
        if own.passes_done == len(self.passes):
            with Publisher(self.output).claimed() if division.is_sharded else nullcontext():
                shards = [self._scratch.progress(each) for each in range(self._count)]
                if self.begun() and all(each.passes_done == len(self.passes) for each in shards):
                    shard.gather_findings(shards)
                    self._finish(division, shards)

    def _wait_for(self, passes: int, number: int) -> list[Progress]:
        """Return every shard's progress once all have done so many passes, or none if some are not at work on them."""
        started, shards = time.monotonic(), [self._scratch.progress(each) for each in range(self._count)]
        while late := [each for each in range(self._count) if shards[each].passes_done < passes]:
            problem = f"Shards {ranges(late)} of {self._count} have not finished the pass {self.passes[passes - 1]}."
            if self._options.only_pass:
                raise TokenmillError(f"{problem} Run them first.")
            waited_s, is_stuck = time.monotonic() - started, not all(map(self._scratch.is_running, late))
            time.sleep(min(0.02 + waited_s / 10, _MAX_POLL_S))
            for each in late:
                shards[each] = self._scratch.progress(each)
            if (
                is_stuck
                and waited_s > publishing.PATIENCE_S
                and all(shards[each].passes_done < passes for each in late)
            ):
                say(f"{problem} Run them, and then shard {number} again: {self.output} is not finished yet.")
                return []
        return shards

    def _finish(self, division: Division, shards: Sequence[Progress]) -> None:
        stock, manifest, removed, change = self._stock, self._stock.manifest, _removed(shards), Tally()
        if sum(removed.values()) == len(stock):
            self._discard(division)
            raise TokenmillError("No sample would be left, and nothing was written. --dry-run gives the counts.")
        for each in shards:
            change.add(each.change)
        change.add_to(manifest)
        names = [each.path.name for each in stock.stores]
        manifest.identity.selections.append(
            {"stores": names, "removed": removed} | self._passes.record | self._findings()
        )
        self.complete(stock.stores, manifest)
        for part in parts_in(stock.against):
            part.check_unchanged()
        parts = [manifest]
        if division.is_sharded:
            first_files = [file_before(stock, cut) for cut in division.cuts[:-1]]
            parts = list(divided(manifest, [each.kept for each in shards], first_files, division.fingerprint))
        for number, (own, shard) in enumerate(zip(parts, shards, strict=True)):
            assert shard.layout
            with closing(StoreWriter(self._folder_of(division, number), shard.layout)) as writer:
                if number == 0:
                    self._write_lists(writer)
                writer.finish(replace(own, layout=writer.flush()))
        if division.has_successor:
            publish_successor(self.output)
        self._scratch.end()
        Publisher(self.output).clear()
        where = Path(PARTS, "*", REMOVED) if division.is_sharded else REMOVED
        self.remark = f"{self._describe(removed)} Each is in {self.output / where}.\n"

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

    def _require_fitting_keep(self) -> None:
        for keep in (each for each in self._passes.criteria if isinstance(each, NotKept)):
            with suppress(IndexError):
                if is_whole(self.output) and not is_glm_store(self.output):
                    keep.require_same_samples(recorded_manifest(self.output).identity.selections[-1], self.output)

    def _new_division(self) -> Division:
        stock, count = self._stock, self._count
        cuts = stock.cuts(stock.first, count), stock.cuts(0, count)
        return Division(str(self.fingerprint), self.passes, self._shard is not None, *cuts)

    def _folder_of(self, division: Division, number: int) -> Path:
        home = successor_of(self.output) if division.has_successor else self.output
        return part_path(home, number, self._count) if division.is_sharded else home

    def _findings(self) -> JsonObject:
        return {key: value for each in self._passes.criteria for key, value in each.findings().items()}

    def _describe(self, removed: dict[str, int]) -> str:
        total, count = len(self._stock), sum(removed.values())
        why = f" ({reasons(removed)})" if removed else ""
        return f"Samples: {total:,} read = {total - count:,} kept + {count:,} removed{why}."


def _removed(shards: Sequence[Progress]) -> dict[str, int]:
    return dict(sorted(sum((Counter(each.removed) for each in shards), Counter[str]()).items()))
