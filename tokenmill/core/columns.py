"""Columns: ragged arrays, which are moved with no Python work for each token."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

UTF8 = np.dtype(np.uint8)
Integers = NDArray[np.integer]  # of whichever width is enough


class Column(NamedTuple):
    """A ragged array: concatenated values, and each item's length."""

    data: np.ndarray
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, items: Sequence[Any], dtype: DTypeLike) -> "Column":
        """Join items that are buffers of `dtype`."""
        return cls(np.frombuffer(b"".join(items), dtype), lengths_of(items))

    @classmethod
    def joined(cls, columns: Sequence["Column"]) -> "Column":
        return cls(*map(np.concatenate, zip(*columns, strict=True)))

    def cut_at(self, count: int) -> tuple["Column", "Column"]:
        """Return the first `count` items, and the rest."""
        return self.between(0, count), self.between(count, len(self.lengths))

    def between(self, start: int, stop: int) -> "Column":
        skipped, lengths = self.lengths[:start].sum(), self.lengths[start:stop]
        return Column(self.data[skipped : skipped + lengths.sum()], lengths)

    def heads(self, counts: Integers | int) -> "Column":
        """Return each item's first `counts` values, or as many as it has."""
        return gathered(self.data, bounds_of(self.lengths)[:-1], np.minimum(self.lengths, counts))

    def tails(self, skipped: Integers) -> "Column":
        """Return each item without its first `skipped` values."""
        return gathered(self.data, bounds_of(self.lengths)[:-1] + skipped, self.lengths - skipped)

    def sums(self) -> NDArray[np.int64]:
        return np.diff(bounds_of(self.data)[bounds_of(self.lengths)])

    def items(self) -> Iterator[memoryview]:
        """Yield a view of each item."""
        bounds = bounds_of(self.lengths).tolist()
        return map(self.data.data.__getitem__, map(slice, bounds, bounds[1:]))

    def occurrences(self, value: int) -> NDArray[np.int64]:
        """Return how often each item holds the value."""
        return np.diff(np.flatnonzero(self.data == value).searchsorted(self.lengths.cumsum()), prepend=0)


def column_of_texts(texts: Sequence[str]) -> Column:
    return Column.of(list(map(str.encode, texts)), UTF8)


def texts_in(column: Column) -> list[str]:
    return [str(item, "utf-8") for item in column.items()]


def lengths_of(items: Sequence[Sized]) -> NDArray[np.int64]:
    return np.fromiter(map(len, items), np.int64, len(items))


def type_name(dtype: np.dtype) -> str:
    return "utf-8" if dtype == UTF8 else dtype.name


def named_type(name: str) -> np.dtype:
    return UTF8 if name == "utf-8" else np.dtype(name)


def bounds_of(lengths: Integers | NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return 0, and then the end of each item."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    bounds[1:] = lengths
    return bounds.cumsum(out=bounds)


def index_type(count: int) -> type[np.signedinteger]:
    return np.int32 if count < 2**31 - 1 else np.int64


def places_within(counts: Integers) -> NDArray[np.int64]:
    """Return each element's index within its item."""
    places = np.repeat(-bounds_of(counts)[:-1], counts)
    places += np.arange(len(places))
    return places


def stable_order(values: Integers) -> Integers:
    """Return a stable argsort. A plain sort of each value with its position takes a fifth of the time."""
    if values.dtype != np.int32 or len(values) >> 31:
        return values.argsort(kind="stable")
    return np.sort(values.astype(np.int64) << 32 | np.arange(len(values), dtype=np.int32)).astype(np.int32)


def positions_in(known: np.ndarray, values: np.ndarray) -> NDArray[np.intp]:
    """Return where each value first stands in a sorted array, or -1."""
    if not len(known):
        return np.full(len(values), -1)
    positions = known.searchsorted(values).clip(max=len(known) - 1)
    positions[known[positions] != values] = -1
    return positions


def tallied(*columns: Integers) -> Iterator[tuple[list[int], int]]:
    """Yield each combination of the columns' values that occurs, and how often it does."""
    shape = [int(column.max(initial=0)) + 1 for column in columns]
    distinct, counts = np.unique(np.ravel_multi_index(columns, shape), return_counts=True)
    return zip(np.column_stack(np.unravel_index(distinct, shape)).tolist(), counts.tolist(), strict=True)


def gathered(data: np.ndarray, starts: Integers, lengths: np.ndarray) -> Column:
    """Return those slices of `data`. Adjacent slices are taken at once, so items in their own order cost no copy."""
    starts, stops = starts[lengths > 0], (starts + lengths)[lengths > 0]
    is_apart = starts[1:] != stops[:-1]
    if not is_apart.any():
        return Column(data[starts[0] : stops[-1]] if len(starts) else data[:0], lengths)
    slices = map(slice, starts[np.append(True, is_apart)].tolist(), stops[np.append(is_apart, True)].tolist())
    return Column(np.frombuffer(b"".join(map(data.data.__getitem__, slices)), data.dtype), lengths)


def reordered(items: Column, order: Integers | NDArray[np.bool_]) -> Column:
    return gathered(items.data, bounds_of(items.lengths)[:-1][order], items.lengths[order])


def prefixed(items: Column, prefixes: Column) -> Column:
    return _inserted(items, prefixes, bounds_of(items.lengths)[:-1])


def suffixed(items: Column, suffixes: Column) -> Column:
    return _inserted(items, suffixes, items.lengths.cumsum())


def repeated(values: ArrayLike, counts: NDArray[np.int64]) -> Column:
    """Return items that each repeat one value. A single value serves for all items."""
    return Column(np.repeat(np.broadcast_to(values, len(counts)), counts), counts)


def steps(bounds: NDArray[np.int64], size: int) -> NDArray[np.intp]:
    """Return the indices at which to cut items, which have these `bounds`, into runs of about `size` elements."""
    return np.array(sorted({0, len(bounds) - 1, *bounds.searchsorted(np.arange(size, bounds[-1], size)).tolist()}))


def _inserted(items: Column, additions: Column, positions: NDArray[np.int64]) -> Column:
    if not len(additions.data):
        return items
    places = np.repeat(positions, additions.lengths) + np.arange(len(additions.data))
    data = np.empty(len(items.data) + len(places), items.data.dtype)
    is_old = np.ones(len(data), bool)
    is_old[places] = False
    data[is_old], data[places] = items.data, additions.data
    return Column(data, items.lengths + additions.lengths)
