"""The steps of a selection, from some stores to a new one. Both passes run on the pool's workers."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Generic, TypeVar

from msgspec.structs import replace

from tokenmill.building.merging import complete_manifest
from tokenmill.core.console import Progress, say
from tokenmill.core.errors import TokenmillError, writing
from tokenmill.core.lease import Lease
from tokenmill.core.phrases import counted, printable, reasons
from tokenmill.core.settings import JsonObject
from tokenmill.selecting.request import Request
from tokenmill.workers.pool.pool import Pool
from tokenmill.workers.pool.resources import default_worker_count
from tokenmill.workers.summary import summarize_store
from tokenmill.writers.selection.accounts import Losses
from tokenmill.writers.selection.criteria import ListedIds
from tokenmill.writers.selection.duplicates import KeyIndex
from tokenmill.writers.selection.passes import steps_with_verdicts, verdict_spill, verdicts_on
from tokenmill.writers.selection.spill import Spill
from tokenmill.writers.selection.stock import Stock
from tokenmill.writers.store.folder import REMOVED, UNMATCHED_IDS, claimed
from tokenmill.writers.store.integrity import require_intact, sample_checksums
from tokenmill.writers.store.merge import copy_records, is_made_from, require_replaceable, signature_of, starting_point
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.writer import StoreWriter

Task = TypeVar("Task")
Output = TypeVar("Output")

_MAX_SHOWN_IDS = 10


class Selector:
    """One selection from some stores, which can be counted or written."""

    def __init__(self, stores: Sequence[StoreParts], request: Request, workers: int | None, quiet: bool) -> None:
        self._started = time.monotonic()
        self._stock = Stock(stores)
        self._selection, self._record = request.prepare(self._stock)
        self._listed = next((each for each in self._selection.criteria if isinstance(each, ListedIds)), None)
        self._workers = workers or default_worker_count()
        self._quiet = quiet
        self._checksums = sample_checksums(stores)
        self._store_bytes = sum(checksum.bytes for checksum in self._checksums.values())

    def count(self, beside: Path | None) -> JsonObject:
        """Return what `write` would remove, and write nothing. The scratch files lie `beside` the output, if named."""
        scratch = next(filter(Path.is_dir, beside.absolute().parents)) if beside else Path(tempfile.gettempdir())
        losses = Losses()
        with (
            writing(scratch, "run again"),
            self._progress() as progress,
            closing(self._judge(scratch, progress)) as verdicts,
        ):
            for counted_step, _ in self._map(self._selection.count, steps_with_verdicts(self._stock, verdicts)):
                losses.add(counted_step.losses)
                self._advance(progress, counted_step.step)
        tokens, removed = self._stock.manifest.statistics.tokens, dict(sorted(losses.by_reason.items()))
        if not self._quiet:
            say(f"{self._describe(losses)}\nThis was a dry run. Nothing was written.")
        self._warn(None)
        return {
            "samples": {"read": len(self._stock), "kept": len(self._stock) - sum(removed.values()), "removed": removed},
            "tokens": {"read": tokens, "kept": tokens - sum(each.tokens for each in losses.by_source.values())},
            "unmatched_ids": [each.decode(errors="replace") for each in self._unmatched_ids()],
        }

    @property
    def signature(self) -> str:
        return signature_of(self._stock.parts, self._record, [each.digest for each in self._selection.criteria])

    def write(self, folder: Path, overwrite: bool) -> None:
        stock, signature = self._stock, self.signature
        with writing(folder, "run again"), claimed(folder), self._progress() as progress:
            if not overwrite and is_made_from(folder, signature):
                return None if self._quiet else say(f"{folder} is this selection already. Nothing to do.")
            require_replaceable(folder, overwrite)
            with closing(self._judge(folder, progress, must_keep_some=True)) as verdicts:
                starting_point(folder, signature, overwrite)
                with closing(StoreWriter(folder, stock.layout)) as writer:
                    losses = self._copy(verdicts, writer, progress)
                    self._finish(writer, losses, signature)
        if not self._quiet:
            done = f"Each is in {folder / REMOVED}.\nWrote {folder} in {time.monotonic() - self._started:.1f} s."
            say(summarize_store(StoreParts(folder), folder, f"{self._describe(losses)} {done}"))
        self._warn(folder)

    def _judge(self, scratch: Path, progress: Progress, must_keep_some: bool = False) -> Spill:
        """Check the stores and make the first pass. Return the verdicts, of which those on duplicates are proposals."""
        require_intact(self._checksums, lambda size: progress.advance(size, 0))
        removed = 0
        with ExitStack() as on_failure, closing(KeyIndex(len(self._stock), scratch)) as index:
            verdicts = on_failure.enter_context(closing(verdict_spill(scratch)))
            for judged, _ in self._map(self._selection.judge, self._stock.steps()):
                verdicts.add(judged.verdicts)
                removed += len(judged.verdicts)
                if judged.keys is not None:
                    index.keys.add(judged.keys)
                if self._listed is not None:
                    self._listed.is_matched[judged.verdicts["match"][judged.verdicts["reason"] == 0]] = True
                self._advance(progress, judged.step)
            if must_keep_some and removed == len(self._stock):
                raise TokenmillError("No sample would be left, and nothing was written. --dry-run gives the counts.")
            for positions, firsts in index.repeats():
                verdicts.add(verdicts_on(positions, firsts, len(self._selection.criteria)))
            verdicts.flush()
            on_failure.pop_all()
        return verdicts

    def _copy(self, verdicts: Spill, writer: StoreWriter, progress: Progress) -> Losses:
        losses, removed = Losses(), writer.file(REMOVED)
        for part, placement in zip(self._stock.parts, self._stock.placements, strict=True):
            # A bad row has no id to go by, so it may be one that is to be taken down.
            copy_records(part, placement, writer, with_content=self._listed is None)
        for copied, lease in self._map(self._selection.copy, steps_with_verdicts(self._stock, verdicts)):
            assert copied.samples is not None and copied.lines is not None
            writer.append(copied.samples, lease)
            removed.append(copied.lines)
            losses.add(copied.losses)
            self._advance(progress, copied.step)
        return losses

    def _finish(self, writer: StoreWriter, losses: Losses, signature: str) -> None:
        manifest = self._stock.manifest
        for part in self._stock.parts:
            part.check_unchanged()
        if unmatched := self._unmatched_ids():
            writer.file(UNMATCHED_IDS).append(b"\n".join([*unmatched, b""]))
        losses.subtract_from(manifest)
        manifest.identity.selections.append(replace(self._record, removed=dict(sorted(losses.by_reason.items()))))
        manifest.layout, manifest.run = writer.flush(), replace(manifest.run, merged_from=signature)
        complete_manifest(self._stock.stores, self._started, manifest)
        writer.finish(manifest)

    def _map(self, function: Callable[[Task], Output], tasks: Iterable[Task]) -> Iterator[tuple[Output, Lease]]:
        with Pool(_EachStep(function), self._workers, 2 * self._workers + 1) as pool:
            yield from pool.map(tasks)

    def _progress(self) -> Progress:
        """Return the progress of reading the stores three times: to check them, to judge, and to copy."""
        return Progress(3 * self._store_bytes, 0, self._quiet)

    def _advance(self, progress: Progress, step: range) -> None:
        progress.advance(self._store_bytes * len(step) // len(self._stock), 0)

    def _describe(self, losses: Losses) -> str:
        total, removed = len(self._stock), sum(losses.by_reason.values())
        why = f" ({reasons(losses.by_reason)})" if removed else ""
        return f"Samples: {total:,} read = {total - removed:,} kept + {removed:,} removed{why}."

    def _unmatched_ids(self) -> list[bytes]:
        return [] if self._listed is None else self._listed.unmatched()

    def _warn(self, folder: Path | None) -> None:
        if self._listed is None:
            return
        if unmatched := self._unmatched_ids():
            shown = ", ".join(printable(each.decode(errors="replace"), 80) for each in unmatched[:_MAX_SHOWN_IDS])
            more = ", ..." * (len(unmatched) > _MAX_SHOWN_IDS) + (
                f". All are in {folder / UNMATCHED_IDS}" if folder else ""
            )
            say(f"Warning: {len(unmatched):,} of {counted(len(self._listed), 'id')} matched no sample: {shown}{more}.")
        elif not len(self._listed):
            say("Warning: the files of --drop-ids have no id.")
        if without := self._stock.count_without_id():
            say(f"Warning: --drop-ids cannot match {counted(without, 'sample')}, built without --id-key.")


class _EachStep(Generic[Task, Output]):
    """A function of one step, as work for the pool."""

    def __init__(self, function: Callable[[Task], Output]) -> None:
        self._function = function

    def setup(self) -> None:
        pass

    def batches(self, task: Task) -> Iterator[Task]:
        yield task

    def describe(self, task_or_batch: Task) -> str:
        return "some of the stores' samples"

    def process(self, batch: Task) -> Output:
        return self._function(batch)
