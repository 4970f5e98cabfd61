"""The step that selects from some stores. Both passes run on the pool's workers."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

from tokenmill.building.merging import CopyStep, open_joinable
from tokenmill.core.console import advance, progress, say, warn
from tokenmill.core.errors import TokenmillError, writing
from tokenmill.core.lease import Lease
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, printable, reasons
from tokenmill.core.resources import default_worker_count
from tokenmill.core.settings import Removals, SelectOptions, output_of
from tokenmill.curation.criteria import CRITERIA, ListedIds
from tokenmill.curation.duplicates import KeyIndex, Spill
from tokenmill.curation.passes import Losses, Passes, steps_with_verdicts, verdict_spill, verdicts_on
from tokenmill.curation.stock import Stock
from tokenmill.step import Fingerprint
from tokenmill.workers.pool.pool import new_pool
from tokenmill.writers.store.copying import copy_records
from tokenmill.writers.store.integrity import checksums_of, require_intact
from tokenmill.writers.store.names import REMOVED, UNMATCHED_IDS
from tokenmill.writers.store.store import paths_of
from tokenmill.writers.store.writer import StoreWriter

Task = TypeVar("Task")
Output = TypeVar("Output")

_MAX_SHOWN_IDS = 10
_IDS_PER_STEP = 1 << 16


class Selection(CopyStep):
    """One selection from some stores, which can be counted or written."""

    after_a_failure = "run again"

    def __init__(self, options: SelectOptions) -> None:
        paths, is_named = paths_of(options.stores), options.output is not None or not options.dry_run
        super().__init__(
            output_of(options) if is_named else Path(tempfile.gettempdir(), "-"), options.overwrite, paths * is_named
        )
        self._stock = stock = Stock(open_joinable(paths))
        criteria = [kind(options, stock) for kind in CRITERIA if kind.option in options.given(Removals)]
        self._passes = Passes(stock, criteria, options.dedup, _unknown_id(stock))
        self._listed = next((each for each in criteria if isinstance(each, ListedIds)), None)
        self._workers = default_worker_count() if options.workers is None else options.workers
        self._checksums = checksums_of(stock.parts)
        self._store_bytes = sum(checksum.bytes for checksum in self._checksums.values())
        self._record: JsonObject = {"dedup": True} if options.dedup else {}
        self._record |= {key: value for each in criteria for key, value in each.record.items()}
        self.fingerprint = Fingerprint(
            stores=[(store.path.name, store.fingerprint) for store in stock.stores],
            options=self._record,
            lists=[each.digest for each in criteria],
        )

    def count(self) -> JsonObject:
        """Return what `make` would remove. The scratch files lie on the output's disk."""
        scratch = next(filter(Path.is_dir, self.output.absolute().parents))
        losses = Losses()
        with writing(scratch, "run again"), self._progress(), closing(self._judge(scratch)) as verdicts:
            for counted_step, _ in self._map(self._passes.count, steps_with_verdicts(self._stock, verdicts)):
                losses.add(counted_step.losses)
                self._advance(counted_step.step)
        tokens, removed = self._stock.manifest.statistics.tokens, dict(sorted(losses.by_reason.items()))
        say(f"{self._describe(losses)}\nThis was a dry run. Nothing was written.")
        self._tell_of_unmatched(None)
        return {
            "samples": {"read": len(self._stock), "kept": len(self._stock) - sum(removed.values()), "removed": removed},
            "tokens": {"read": tokens, "kept": tokens - sum(each.tokens for each in losses.by_source.values())},
            "unmatched_ids": [each.decode(errors="replace") for each in self._unmatched_ids()],
        }

    def make(self) -> None:
        with (
            self._progress(),
            closing(self._judge(self.output, must_keep_some=True)) as verdicts,
            self.writing() as (folder, _),
            closing(StoreWriter(folder, self._stock.layout)) as writer,
        ):
            losses = self._copy(verdicts, writer)
            self._finish(writer, losses)
        self.remark = f"{self._describe(losses)} Each is in {self.output / REMOVED}.\n"
        self._tell_of_unmatched(self.output)

    def _judge(self, scratch: Path, must_keep_some: bool = False) -> Spill:
        """Check the stores and make the first pass. Return the verdicts, of which those on duplicates are proposals."""
        require_intact(self._checksums)
        removed = 0
        with ExitStack() as on_failure, closing(KeyIndex(len(self._stock), scratch)) as index:
            verdicts = on_failure.enter_context(closing(verdict_spill(scratch)))
            for judged, _ in self._map(self._passes.judge, self._stock.steps()):
                verdicts.add(judged.verdicts)
                removed += len(judged.verdicts)
                if judged.keys is not None:
                    index.keys.add(judged.keys)
                if self._listed is not None:
                    self._listed.is_unmatched[judged.verdicts["match"][judged.verdicts["reason"] == 0]] = False
                self._advance(judged.step)
            if must_keep_some and removed == len(self._stock):
                raise TokenmillError("No sample would be left, and nothing was written. --dry-run gives the counts.")
            for positions, firsts in index.repeats():
                verdicts.add(verdicts_on(positions, firsts, len(self._passes.criteria)))
            verdicts.flush()
            on_failure.pop_all()
        return verdicts

    def _copy(self, verdicts: Spill, writer: StoreWriter) -> Losses:
        losses, removed = Losses(), writer.file(REMOVED)
        for part, placement in zip(self._stock.parts, self._stock.placements, strict=True):
            # A bad row has no id to go by, so it may be one that is to be taken down.
            copy_records(part, placement, writer, with_content=self._listed is None)
        for copied, lease in self._map(self._passes.copy, steps_with_verdicts(self._stock, verdicts)):
            assert copied.samples is not None and copied.lines is not None
            writer.append(copied.samples, lease)
            removed.append(copied.lines)
            losses.add(copied.losses)
            self._advance(copied.step)
        return losses

    def _finish(self, writer: StoreWriter, losses: Losses) -> None:
        manifest, stores = self._stock.manifest, self._stock.stores
        unmatched = self._unmatched_ids()
        while some := list(islice(unmatched, _IDS_PER_STEP)):
            writer.file(UNMATCHED_IDS).append(b"\n".join([*some, b""]))
        losses.subtract_from(manifest)
        removed = dict(sorted(losses.by_reason.items()))
        manifest.identity.selections.append(
            {"stores": [each.path.name for each in stores], "removed": removed} | self._record
        )
        manifest.layout = writer.flush()
        self.complete(stores, manifest)
        writer.finish(manifest)

    def _map(self, function: Callable[[Task], Output], tasks: Iterable[Task]) -> Iterator[tuple[Output, Lease | None]]:
        with new_pool(_EachStep(function), self._workers, 2 * self._workers + 1) as pool:
            yield from pool.map(tasks)

    def _progress(self) -> AbstractContextManager[None]:
        return progress(3 * self._store_bytes)  # the stores are read to check them, to judge, and to copy

    def _advance(self, step: range) -> None:
        advance(self._store_bytes * len(step) // len(self._stock))

    def _describe(self, losses: Losses) -> str:
        total, removed = len(self._stock), sum(losses.by_reason.values())
        why = f" ({reasons(losses.by_reason)})" if removed else ""
        return f"Samples: {total:,} read = {total - removed:,} kept + {removed:,} removed{why}."

    def _unmatched_ids(self) -> Iterator[bytes]:
        return iter(()) if self._listed is None else self._listed.unmatched()

    def _tell_of_unmatched(self, folder: Path | None) -> None:
        if self._listed is None:
            return
        if count := int(self._listed.is_unmatched.sum()):
            shown = [
                printable(each.decode(errors="replace"), 80) for each in islice(self._unmatched_ids(), _MAX_SHOWN_IDS)
            ]
            more = ", ..." * (count > _MAX_SHOWN_IDS) + (f". All are in {folder / UNMATCHED_IDS}" if folder else "")
            warn(f"{count:,} of {counted(len(self._listed), 'id')} matched no sample: {', '.join(shown)}{more}.")


def _unknown_id(stock: Stock) -> int | None:
    """Return the id of the unknown token, if the stores have counted any."""
    path = stock.stores[0].tokenizer_path
    if not (path and stock.manifest.statistics.unknown_tokens):
        return None
    from tokenmill.workers.tokenizers.loading import load_tokenizer

    return load_tokenizer(path, engine="reference").unknown_id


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
