"""What a receipt's phases trained. A usage file says which tokens each row has; without one, they are planned again.

A sample is known by its content, so it is found again after a select, a merge, an append or a new build.
Its place in the raw input only tells equal samples apart.
"""

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import accumulate, chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from isal.isal_zlib import crc32
from msgspec.structs import replace
from numpy.typing import NDArray

from tokenmill.core.columns import Integers, index_type, places_within, positions_in
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.export_settings import ExportSettings
from tokenmill.core.phrases import counted
from tokenmill.training.plan.catalog import GETS_BOS, HAS_PROMPT, IS_CUT, Catalog
from tokenmill.training.plan.choosing import HeldOut, Supply
from tokenmill.training.plan.packing import kept_lengths
from tokenmill.training.plan.planner import Planner
from tokenmill.training.plan.receipt import Phase, StoreRecord, UsageRecord, located, read_receipt, usage_path
from tokenmill.writers.disk.files import read_at
from tokenmill.writers.disk.growing import GrowingFile
from tokenmill.writers.store.integrity import checksum_of, require_intact_indexes
from tokenmill.writers.store.parts import StoreParts

IDENTITY = np.dtype([("content", "<u8"), ("place", "<u4")])
# Positions count a start token whether or not the phase added one, so that the next need not do the same.
SEGMENT = np.dtype([("sample", IDENTITY), ("start", "<i4"), ("stop", "<i4")])
END = np.iinfo(np.int32).max  # of a sample, with or without an end token
_ODD = np.uint64(0x9E3779B97F4A7C15)
_ITEMS_PER_STEP = 1 << 16

Records = NDArray[np.void]


class Usage:
    """An open usage file. Only the first `segment_count` of its segments have been trained."""

    def __init__(self, path: Path, record: UsageRecord) -> None:
        self._file, self.record = path.open("rb"), record
        weakref.finalize(self, self._file.close)
        sizes = [8 * record.keys, *(IDENTITY.itemsize * count for count in record.evaluated.values())]
        *self._starts, self._row_ends_at, self._segments_at = accumulate([*sizes, 8 * record.row_ends], initial=0)
        self.segment_count = record.earlier_segments + record.segments

    def stop_at(self, row: int | None) -> "Usage":
        if row and self.record.row_ends:
            row = int(self._read(self._row_ends_at + 8 * (row - 1), np.dtype("<i8"), 1)[0])
        self.segment_count = self.record.earlier_segments + (self.record.segments if row is None else row)
        return self

    def held_out(self) -> tuple[NDArray[np.uint64], dict[str, Records]]:
        sections = zip(self.record.evaluated.items(), self._starts[1:], strict=True)
        evaluated = {split: self._read(start, IDENTITY, count) for (split, count), start in sections}
        return self._read(0, np.dtype("<u8"), self.record.keys), evaluated

    def segments(self) -> Iterator[Records]:
        for first in range(0, self.segment_count, _ITEMS_PER_STEP):
            count = min(_ITEMS_PER_STEP, self.segment_count - first)
            yield self._read(self._segments_at + SEGMENT.itemsize * first, SEGMENT, count)

    def _read(self, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
        return np.frombuffer(read_at(self._file.fileno(), count * dtype.itemsize, offset), dtype)


def write_usage(path: Path, planner: Planner, earlier: Usage | None) -> UsageRecord:
    """Write what the earlier phases trained and hold out, and then the rows of this phase's largest split."""
    catalog, plan, identities = planner.catalog, planner.training, _identities(planner.catalog)
    keys, held_out = planner.held_out
    evaluated = {str(name): identities[own] for name, own in held_out.items()}
    if earlier and earlier.record.evaluated.keys() == evaluated.keys():
        keys, evaluated = earlier.held_out()
    row_ends = plan.row_bounds[1:] if plan.row_count < len(plan.samples) else plan.row_bounds[:0]
    with closing(GrowingFile(path)) as file:
        heads = [keys, *evaluated.values(), row_ends.astype("<i8")]
        for section in chain(heads, earlier.segments() if earlier else ()):
            if len(section):
                file.append(section.view(np.uint8))
        for first in range(0, len(plan.samples), _ITEMS_PER_STEP):
            samples, starts, lengths = plan.segments(slice(first, first + _ITEMS_PER_STEP))
            marks, stops, segments = catalog.marks[samples], starts + lengths, np.empty(len(samples), SEGMENT)
            last = np.where(marks & IS_CUT, catalog.boundaries.cut_at or 0, END - 1)
            shift = 1 - (marks & GETS_BOS)
            segments["sample"] = identities.take(samples)
            segments["start"] = np.where(starts, np.minimum(starts, last) + shift, 0)
            segments["stop"] = np.where(stops == catalog.lengths[samples], END, np.minimum(stops, last) + shift)
            file.append(segments.view(np.uint8))
        file.sync()
    counts = {split: len(samples) for split, samples in evaluated.items()}
    before = earlier.segment_count if earlier else 0
    return UsageRecord(len(keys), counts, len(row_ends), before, len(plan.samples), file.checksum)


def supply_after(usage: Usage, catalog: Catalog, settings: ExportSettings) -> Supply:
    """Return the catalog's samples, with how often each stretch of them has been trained."""
    finder, kept = _Finder(_identities(catalog)), kept_lengths(catalog.lengths, settings)
    keys, identities = usage.held_out()
    evaluated: dict[str | None, Integers] = {}
    for split, own in identities.items():
        found = finder.find(own)[0]
        firsts = found[np.sort(np.unique(found, return_index=True)[1])]
        evaluated[split] = firsts[firsts >= 0]
    uses, (samples, starts, steps) = _count(usage, finder, catalog, kept)
    del finder

    # The count of each stretch is that at its sample's start, and the steps since.
    is_first = np.diff(samples, prepend=-1) != 0
    totals = steps.cumsum()
    counts = uses[samples] + totals - (totals - steps)[is_first][is_first.cumsum() - 1]
    # The rest of a conversation is no use without its beginning, so it counts whole.
    is_whole = catalog.marks[samples] & HAS_PROMPT > 0
    np.maximum.at(uses, samples[is_whole], counts[is_whole])
    samples, starts, counts = samples[~is_whole], starts[~is_whole], counts[~is_whole]
    owners = np.insert(np.arange(len(uses), dtype=index_type(len(uses))), samples + 1, samples)
    all_starts, sizes = np.insert(np.zeros_like(uses), samples + 1, starts), kept[owners]
    sizes[samples + np.arange(len(samples))] = starts
    held_out = HeldOut(keys, evaluated) if evaluated else None
    return Supply(sizes - all_starts, np.insert(uses, samples + 1, counts), owners, all_starts, held_out)


def _count(
    usage: Usage, finder: "_Finder", catalog: Catalog, kept: NDArray[np.int32]
) -> tuple[NDArray[np.int32], tuple[Integers, Integers, Integers]]:
    """Return how often each sample's first token was trained, and each later position at which that number changes."""
    uses, of_any_copy = np.zeros(len(kept), np.int32), np.zeros(len(kept), np.int32)
    changes, steps = [np.empty(0, np.int64)], [np.empty(0, np.int8)]
    for segments in usage.segments():
        samples, is_exact = finder.find(segments["sample"])
        np.add.at(of_any_copy, samples[(samples >= 0) & ~is_exact & (segments["start"] == 0)], 1)
        segments, samples = segments[samples >= 0], samples[samples >= 0]
        marks = catalog.marks[samples]
        ends = np.where(marks & IS_CUT, catalog.boundaries.cut_at or 0, kept[samples])
        for edge, step in [("start", 1), ("stop", -1)]:
            positions = segments[edge] - (1 - (marks & GETS_BOS)).astype(np.int64)
            np.add.at(uses, samples[positions <= 0], step)
            is_inside = (positions > 0) & (positions < ends)
            changes.append(samples[is_inside].astype(np.int64) << 32 | positions[is_inside])
            steps.append(np.full(len(changes[-1]), step, np.int8))
    finder.share_among_copies(uses, of_any_copy)
    places, numbers = np.unique(np.concatenate(changes), return_inverse=True)
    sums = np.bincount(numbers, np.concatenate(steps)).astype(np.int64)
    places, sums = places[sums != 0], sums[sums != 0]
    return uses, (places >> 32, places & 0xFFFFFFFF, sums)


def _identities(catalog: Catalog) -> Records:
    identities = np.empty(len(catalog.lengths), IDENTITY)
    for store, first in zip(catalog.stores, catalog.store_bounds.tolist(), strict=False):
        names = np.array([crc32(os.fsencode(each.name)) for each in store.manifest.identity.inputs], np.uint32)
        for positions, origins in store.read_origins():
            own = slice(first + positions.start, first + positions.stop)
            places = names[origins["file"]] + origins["row"].astype(np.uint32) * np.uint32(_ODD >> np.uint64(32))
            is_first = np.append(True, places[1:] != places[:-1])  # of the samples of its row
            if not is_first.all():
                places += places_within(np.diff(np.flatnonzero(is_first), append=len(places))).astype(np.uint32)
            lengths = catalog.lengths[own] - catalog.added[own]
            identities["content"][own] = origins["hash"] + lengths.astype(np.uint64) * _ODD
            identities["place"][own] = places
    return identities


class _Finder:
    """Finds samples by their content and, where several have that, by their place."""

    def __init__(self, identities: Records) -> None:
        self._samples = identities["content"].argsort(kind="stable").astype(index_type(len(identities)))
        self._contents = identities["content"][self._samples]
        is_repeat = self._contents[1:] == self._contents[:-1]
        copies = self._samples[np.append(is_repeat, False) | np.append(False, is_repeat)]
        self._copies = copies[_exact_keys(identities[copies]).argsort(kind="stable")]
        self._identities = identities[self._copies]
        self._exact_keys = _exact_keys(self._identities)

    def find(self, identities: Records) -> tuple[Integers, NDArray[np.bool_]]:
        """Return the sample of each identity, or -1; and whether it was told from its copies."""
        samples, exact = self._first_with(identities), positions_in(self._exact_keys, _exact_keys(identities))
        samples[exact >= 0] = self._copies[exact[exact >= 0]]
        return samples, exact >= 0

    def share_among_copies(self, uses: NDArray[np.int32], of_any_copy: NDArray[np.int32]) -> None:
        """Count a use for each sample that it may have been of. So far, only the first of those has it."""
        twins, firsts = self.find(self._identities)[0], self._first_with(self._identities)
        uses[self._copies] = uses[twins] + of_any_copy[firsts] * (twins != firsts)

    def _first_with(self, identities: Records) -> Integers:
        order = identities["content"].argsort()  # a search in order misses the cache far less
        positions = np.empty(len(order), np.intp)
        positions[order] = positions_in(self._contents, identities["content"][order])
        return np.where(positions >= 0, self._samples[positions], -1)


def _exact_keys(identities: Records) -> NDArray[np.uint64]:
    return identities["content"] ^ identities["place"] * _ODD


class Replay:
    """The phases of the receipt at `path`. `known` stores stand in for recorded ones that have moved."""

    def __init__(self, path: Path, known: Sequence[StoreParts] = ()) -> None:
        self._path, self.receipt = located(path), read_receipt(path)
        self._stores = {store.checksum: store for store in known}
        self._uses: dict[str, Integers] = {}  # for version 1: by a store's checksum, how often each sample was begun

    @property
    def needs_stores(self) -> bool:
        return not (self.receipt.usage and usage_path(self._path).exists())

    @property
    def phases(self) -> list[Phase]:
        """The phases, with their stores' paths as they are from the receipt's present place."""
        return [
            replace(phase, stores=[replace(each, path=str(self._places(each)[0])) for each in phase.stores])
            for phase in self.receipt.phases
        ]

    def usage(self, row: int | None) -> Usage:
        """Return what has been trained once that many rows of the last phase have been, or all."""
        settings = self.receipt.settings
        rows = next(each.rows for each in self.receipt.splits if each.split == settings.largest_split)
        if row is not None and row > rows:
            raise UsageError(f"{self._path} has {counted(rows, 'row')}, so --after-row {row} is past its end.")
        usage = self._planned(self.receipt.phases) if self.needs_stores else self._saved()
        assert usage
        return usage.stop_at(row)

    def planner(self) -> Planner:
        """Plan the last phase again."""
        if self.receipt.after and not self.needs_stores:
            return self._plan(self.receipt, self._saved().stop_at(0))
        earlier = self._planned(self.receipt.after)
        return self._plan(self.receipt, earlier and earlier.stop_at(self.receipt.after_row))

    def _saved(self) -> Usage:
        assert self.receipt.usage
        path = usage_path(self._path)
        if checksum_of(path) != self.receipt.usage.checksum:
            raise TokenmillError(f"{path} is damaged, or is not that of {self._path}. Copy it again.")
        return Usage(path, self.receipt.usage)

    def _planned(self, phases: Sequence[Phase]) -> Usage | None:
        usage: Usage | None = None
        for phase in phases:
            planner = self._plan(phase, usage and usage.stop_at(phase.after_row))
            if phase.version == 1:
                self._count_beginnings(planner)
            with TemporaryDirectory() as folder:  # the file stays open
                usage = Usage(path := Path(folder, "usage"), write_usage(path, planner, usage))
        return usage

    def _plan(self, phase: Phase, earlier: Usage | None) -> Planner:
        stores = list(map(self._find, phase.stores))
        require_intact_indexes(stores)
        catalog, supply = Catalog(stores, phase.boundary_tokens, with_masks=False), None
        if earlier and phase.version == 1:
            uses = [self._uses.get(each.checksum, np.zeros(each.head.statistics.samples, np.int32)) for each in stores]
            supply = Supply(kept_lengths(catalog.lengths, phase.settings), np.concatenate(uses))
        elif earlier:
            supply = supply_after(earlier, catalog, phase.settings)
        planner = Planner(catalog, [each.weight for each in phase.stores if each.weight is not None], phase, supply)
        if planner.checksum != phase.plan_checksum:
            raise TokenmillError(
                f"The settings and the stores of {self._path} no longer give the rows that it records. Either it was "
                "edited, or a store was built again with other sources or columns. Put back what changed."
            )
        return planner

    def _count_beginnings(self, planner: Planner) -> None:
        catalog, plan = planner.catalog, planner.training
        firsts = np.full(len(catalog.lengths), END, np.int32)  # a sample's first segment may have been left out
        np.minimum.at(firsts, plan.samples, plan.starts)
        counts = np.bincount(plan.samples[plan.starts == firsts[plan.samples]], minlength=len(firsts))
        for store, own in zip(catalog.stores, np.split(counts, catalog.store_bounds[1:-1]), strict=True):
            self._uses[store.checksum] = own + self._uses.get(store.checksum, 0)

    def _places(self, record: StoreRecord) -> list[Path]:
        """Return where a store may be, the likelier place first."""
        places = [(self._path.parent / (record.relative_path or record.path)).resolve(), Path(record.path)]
        return places if places[0].exists() else places[::-1]

    def _find(self, record: StoreRecord) -> StoreParts:
        places = self._places(record)
        for place in places:
            with suppress(TokenmillError):
                if (store := StoreParts(place)).checksum == record.checksum:
                    return store
        if record.checksum in self._stores:
            return self._stores[record.checksum]
        problem = f"{places[0]} has changed since, or does not open" if places[0].exists() else f"{record.path} is gone"
        cure = f", or put {usage_path(self._path).name} beside it" if self.receipt.usage and self.needs_stores else ""
        raise TokenmillError(
            f"{self._path} needs its stores to tell which samples it took, and {problem}. "
            f"Put the store back, or correct its path in the receipt{cure}."
        )
