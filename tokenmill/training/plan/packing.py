"""Cuts samples into segments and lays those out in rows. It needs only their lengths."""

from bisect import bisect_left, insort
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Integers, bounds_of, index_type, places_within
from tokenmill.core.console import scaled
from tokenmill.core.errors import UsageError
from tokenmill.core.export_settings import ExportSettings
from tokenmill.core.resources import memory_limit

PEAK_BYTES_PER_SEGMENT = 55
SMALLER_PLAN = "Allow more, check --tokens and --seq-len, or make several exports."

Segments = tuple[Integers, NDArray[np.int32], NDArray[np.int32]]  # their samples, starts and lengths
Judge = Callable[[Integers, NDArray[np.int32], NDArray[np.int32]], NDArray[np.bool_]]  # of each of some segments


class Plan(NamedTuple):
    """The rows of an export, as segments: `lengths` tokens from `starts` in `samples`, grouped by `row_bounds`."""

    samples: Integers
    starts: NDArray[np.int32]
    lengths: NDArray[np.int32]
    row_bounds: Integers

    @property
    def row_count(self) -> int:
        return len(self.row_bounds) - 1

    def segments(self, which: slice | Integers) -> Segments:
        return self.samples[which], self.starts[which], self.lengths[which]

    def reordered(self, rows: Integers) -> "Plan":
        """Return the plan of those rows, in that order."""
        counts = np.diff(self.row_bounds)[rows]
        segments = places_within(counts)
        segments += self.row_bounds[rows].repeat(counts)
        return Plan(*self.segments(segments), bounds_of(counts))

    def rows(self, start: int, stop: int) -> "Plan":
        """Return the plan of those rows alone."""
        bounds = self.row_bounds[start : stop + 1]
        return Plan(*self.segments(slice(bounds[0], bounds[-1])), bounds - bounds[0] if start else bounds)


def check_size(segments: int) -> None:
    needed, memory = segments * PEAK_BYTES_PER_SEGMENT, memory_limit()
    if needed > memory:
        raise UsageError(
            f"This export has {segments:,} samples or segments, and its plan needs {scaled(needed, 'B')} of memory. "
            f"This process may have {scaled(memory, 'B')}. {SMALLER_PLAN}"
        )


def kept_lengths(lengths: NDArray[np.int32], settings: ExportSettings) -> NDArray[np.int32]:
    """Return what `--overflow` leaves of samples of these lengths."""
    if settings.seq_len is None or settings.overflow in (None, "split"):
        return lengths
    return np.where(lengths <= settings.seq_len, lengths, settings.seq_len if settings.overflow == "truncate" else 0)


def pack(whole: Segments, settings: ExportSettings, is_useful: Judge | None = None) -> Plan:
    """Plan the rows of some samples, or of stretches of them. With `--seq-len`, an empty one gets no row.

    Nor does a segment that is not useful, unless the rows are cut from one stream and another in its row is.
    """
    seq_len = settings.seq_len
    if seq_len is None:
        return Plan(*whole, _one_a_row(len(whole[0])))
    if settings.pack == "concat":
        samples, starts, lengths, ends_row = _cut(whole, seq_len, (bounds_of(whole[2])[:-1] % seq_len).astype(np.int32))
        row_bounds = np.append(0, np.flatnonzero(ends_row) + 1)
        plan = Plan(samples[: row_bounds[-1]], starts[: row_bounds[-1]], lengths[: row_bounds[-1]], row_bounds)
        if not is_useful:
            return plan
        return plan.reordered(np.flatnonzero(np.diff(bounds_of(is_useful(*plan.segments(slice(None))))[row_bounds])))
    samples, starts, lengths, _ = _cut(whole, seq_len, np.zeros_like(whole[2]))
    if is_useful:
        stays = is_useful(samples, starts, lengths)
        samples, starts, lengths = samples[stays], starts[stays], lengths[stays]
    if settings.pack is None:
        return Plan(samples, starts, lengths, _one_a_row(len(samples)))
    rows = best_fit(lengths, seq_len)
    row_bounds, order = bounds_of(np.bincount(rows)), rows.argsort(kind="stable")
    del rows
    return Plan(samples[order], starts[order], lengths[order], row_bounds)


def _one_a_row(segments: int) -> Integers:
    return np.arange(segments + 1, dtype=index_type(segments))


def _cut(
    whole: Segments, seq_len: int, indents: NDArray[np.int32]
) -> tuple[Integers, NDArray[np.int32], NDArray[np.int32], NDArray[np.bool_]]:
    """Return the segments of samples that begin `indents` tokens into a row, and whether each reaches its row's end."""
    samples, firsts, lengths = whole
    counts = ((lengths - 1 + indents) // seq_len + 1) * (lengths > 0)
    check_size(int(counts.sum(dtype=np.int64)))
    row_starts = places_within(counts).astype(np.int32) * seq_len - np.repeat(indents, counts)
    starts, rest = row_starts.clip(min=0), np.repeat(lengths, counts) - row_starts
    lengths = rest.clip(max=seq_len) - (starts - row_starts)
    starts += np.repeat(firsts, counts)
    return np.repeat(samples, counts), starts, lengths, rest >= seq_len


def best_fit(lengths: NDArray[np.int32], seq_len: int) -> Integers:
    """Return the row of each segment: from the longest down, each goes where it leaves the least room.

    Segments of one length are placed together, so the steps are far fewer than the segments. Rows are numbered in the
    order of the segments that opened them.
    """
    longest_first = (-lengths).argsort(kind="stable").astype(index_type(len(lengths)))
    rows = np.empty_like(longest_first)  # each named by the segment that opened it
    open_rows = _OpenRows()
    sizes, counts = np.unique(lengths, return_counts=True)
    for size, segments in zip(sizes[::-1].tolist(), np.split(longest_first, counts[::-1].cumsum()), strict=False):
        while len(segments):
            room = open_rows.tightest(size) or seq_len
            each = room // size
            used = segments[::each] if room == seq_len else open_rows.take(room, -(-len(segments) // each))
            placed, segments = segments[: len(used) * each], segments[len(used) * each :]
            rows[placed] = used[np.arange(len(placed)) // each]
            full, last = divmod(len(placed), each)
            open_rows.add(room - each * size, used[:full])
            open_rows.add(room - last * size, used[full:])
    is_opener = np.zeros(len(rows), bool)
    is_opener[rows] = True
    return is_opener.cumsum(dtype=rows.dtype)[rows] - 1


class _OpenRows:
    """The rows that are not full, by how much room they have."""

    def __init__(self) -> None:
        self._rooms: list[int] = []
        self._rows: dict[int, list[Integers]] = {}

    def tightest(self, size: int) -> int | None:
        position = bisect_left(self._rooms, size)
        return self._rooms[position] if position < len(self._rooms) else None

    def add(self, room: int, rows: Integers) -> None:
        if room and len(rows):
            if room not in self._rows:
                insort(self._rooms, room)
            self._rows.setdefault(room, []).append(rows)

    def take(self, room: int, at_most: int) -> Integers:
        groups, taken = self._rows[room], []
        while groups and at_most:
            group = groups.pop()
            groups += [group[at_most:]] if len(group) > at_most else []
            taken.append(group[:at_most])
            at_most -= len(taken[-1])
        if not groups:
            del self._rows[room], self._rooms[bisect_left(self._rooms, room)]
        return np.concatenate(taken)
