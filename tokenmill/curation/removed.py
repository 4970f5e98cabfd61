"""The record of what a selection removed: the lines of `removed.jsonl`, and the store's counts without them."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Raw, Struct
from msgspec.json import Encoder
from msgspec.structs import astuple
from numpy.typing import NDArray

from tokenmill.core.columns import Column, Integers, bounds_of
from tokenmill.core.counts import RowCounts, SampleCounts
from tokenmill.curation.stock import Stock, starts_row
from tokenmill.writers.store.folder import REMOVED
from tokenmill.writers.store.manifest import Manifest
from tokenmill.writers.store.parts import StoreParts


class SampleOrigin(Struct, gc=False):
    """A sample of a store that was read. Its names are JSON already: msgspec refuses one that is not UTF-8."""

    store: Raw
    sample: int
    source: Raw
    file: Raw
    row: int
    id: str | None


class _Removal(SampleOrigin, gc=False):
    reason: str
    matched: object


def described(stock: Stock, positions: Integers) -> list[SampleOrigin]:
    return list(map(SampleOrigin, *_columns(stock, positions)))


def removal_lines(stock: Stock, positions: Integers, reasons: Sequence[str], matched: Sequence[object]) -> bytes:
    return Encoder().encode_lines(list(map(_Removal, *_columns(stock, positions), reasons, matched)))


@lru_cache(maxsize=1 << 12)
def as_json(name: str) -> Raw:
    return Raw(json.dumps(name))


def _columns(stock: Stock, positions: Integers) -> list[Iterable[Any]]:
    origins, stores = stock.origins(positions), stock.store_bounds.searchsorted(positions, "right") - 1
    inputs, sources = stock.manifest.identity.inputs, stock.layout.source_names
    store_names = [as_json(store.path.name) for store in stock.stores]
    files = origins["file"].tolist()
    paths = {file: as_json(inputs[file].path) for file in set(files)}
    return [
        map(store_names.__getitem__, stores.tolist()),
        (positions - stock.store_bounds[stores]).tolist(),
        map(as_json, map(sources.__getitem__, origins["source"].tolist())),
        map(paths.__getitem__, files),
        origins["row"].tolist(),
        _texts(stock.row_ids(positions)) if stock.has_row_ids else [None] * len(positions),
    ]


def _texts(column: Column) -> list[str | None]:
    data, bounds = column.data.tobytes(), bounds_of(column.lengths).tolist()
    return [data[start:stop].decode() or None for start, stop in pairwise(bounds)]


def removed_rows(store: StoreParts) -> Iterator[tuple[str, int]]:
    """Yield the file and the row of each sample that a selection has removed."""
    for part in store.parts:
        if REMOVED in part.head.layout.checksums:
            with (part.path / REMOVED).open("rb") as lines:
                yield from ((removal["file"], removal["row"]) for removal in map(json.loads, lines))


@dataclass
class Losses:
    """What the removed samples amount to. Files and sources are numbers, as in the origins."""

    by_reason: Counter[str] = field(default_factory=Counter)
    from_kept_rows: Counter[str] = field(default_factory=Counter)
    by_file: Counter[int] = field(default_factory=Counter)
    by_source: dict[int, SampleCounts] = field(default_factory=dict)
    rows: Counter[tuple[int, int, str]] = field(default_factory=Counter)  # by file, source and reason

    @classmethod
    def of(
        cls, origins: NDArray[np.void], reasons: Integers, names: Sequence[str], amounts: Sequence[Integers]
    ) -> "Losses":
        """Count the losses of some whole rows. A sample that stays has the reason -1, and no `amounts`."""
        is_removed, row_of = reasons >= 0, starts_row(origins).cumsum() - 1
        in_kept_row = np.bincount(row_of, ~is_removed)[row_of] > 0
        ends_row = starts_row(origins) & ~in_kept_row  # a row has the reason of its first sample
        losses, sources = cls(), origins["source"][is_removed]
        for counter, which in [(losses.by_reason, is_removed), (losses.from_kept_rows, is_removed & in_kept_row)]:
            counter.update({names[reason]: count for (reason,), count in _tallied(reasons[which])})
        losses.by_file.update({file: count for (file,), count in _tallied(origins["file"][is_removed])})
        fates = _tallied(origins["file"][ends_row], origins["source"][ends_row], reasons[ends_row])
        losses.rows.update({(file, source, names[reason]): count for (file, source, reason), count in fates})
        distinct, numbers = np.unique(sources, return_inverse=True)
        sums = np.array([np.bincount(numbers, amount, len(distinct)) for amount in amounts], np.int64)
        losses.by_source = dict(zip(distinct.tolist(), (SampleCounts(*each) for each in sums.T.tolist()), strict=True))
        return losses

    def add(self, other: "Losses") -> None:
        self.by_reason.update(other.by_reason)
        self.from_kept_rows.update(other.from_kept_rows)
        self.by_file.update(other.by_file)
        self.rows.update(other.rows)
        for source, counts in other.by_source.items():
            self.by_source.setdefault(source, SampleCounts()).add_samples(counts)

    def subtract_from(self, manifest: Manifest) -> None:
        statistics, names = manifest.statistics, manifest.layout.source_names
        for source, lost in self.by_source.items():
            own = statistics.sources[names[source]]
            if own.tokens:  # a store does not keep each sample's size as text, so the source's mean stands in
                lost.text_bytes = round(own.text_bytes * lost.tokens / own.tokens)
            statistics.count_samples(names[source], SampleCounts(*(-amount for amount in astuple(lost))))
            if not own.samples:
                del statistics.sources[names[source]]
        for (file, source, reason), count in self.rows.items():
            dropped = RowCounts(kept=-count, dropped={reason: count})
            statistics.count_rows(names[source], dropped)
            manifest.files[file].rows.add(dropped)
        for file, count in self.by_file.items():
            manifest.files[file].samples -= count
        from_kept_rows = Counter(statistics.samples_dropped_from_kept_rows) + self.from_kept_rows
        statistics.samples_dropped_from_kept_rows = dict(sorted(from_kept_rows.items()))


def _tallied(*columns: Integers) -> Iterator[tuple[list[int], int]]:
    """Yield each combination of the columns' values that occurs, and how often it does."""
    shape = [int(column.max(initial=0)) + 1 for column in columns]
    distinct, counts = np.unique(np.ravel_multi_index(columns, shape), return_counts=True)
    return zip(np.column_stack(np.unravel_index(distinct, shape)).tolist(), counts.tolist(), strict=True)
