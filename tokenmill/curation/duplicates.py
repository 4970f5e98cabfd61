"""`--dedup`: finds the samples that have the ids and the mask of an earlier one.

A hash only proposes a pair. The stored hash would not do even for that, since it is of the text.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.core.columns import Column, Integers, bounds_of
from tokenmill.curation.stock import Stock
from tokenmill.writers.disk.files import read_at, write_all

HELD_RECORDS = 1 << 20

Records = NDArray[np.void]

KEY = np.dtype([("hash", "<u8"), ("position", "<i8")])
KEYS_PER_BUCKET = 1 << 20


class Spill:
    """Takes records, and gives back each bucket's in the order in which they came.

    The scratch file has no name, so a kill leaves nothing behind. Forked processes may read it after `flush`.
    """

    def __init__(self, dtype: np.dtype, bucket_of: Callable[[Records], Integers], folder: Path) -> None:
        self._dtype, self._bucket_of = dtype, bucket_of
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._held, self._held_count, self._spilled_count = np.empty(HELD_RECORDS, dtype), 0, 0
        self._extents = defaultdict[int, list[tuple[int, int]]](list)

    def close(self) -> None:
        self._file.close()

    def add(self, records: Records) -> None:
        while len(records):
            taken, records = np.split(records, [len(self._held) - self._held_count])
            self._held[self._held_count : self._held_count + len(taken)] = taken
            self._held_count += len(taken)
            if self._held_count == len(self._held):
                self.flush()

    def flush(self) -> None:
        held = self._held[: self._held_count]
        buckets = self._bucket_of(held).astype(np.intp)
        order = buckets.astype(np.min_scalar_type(buckets.max(initial=0))).argsort(kind="stable")
        write_all(self._file.fileno(), held.take(order).view(np.uint8).data, self._spilled_count * held.itemsize)
        counts = np.bincount(buckets)
        for bucket, start in zip(
            np.flatnonzero(counts).tolist(), bounds_of(counts)[:-1][counts > 0].tolist(), strict=True
        ):
            self._extents[bucket].append((self._spilled_count + start, int(counts[bucket])))
        self._held_count, self._spilled_count = 0, self._spilled_count + len(held)

    def read(self, bucket: int) -> Iterator[Records]:
        """Yield a bucket's records, in chunks of up to twice `HELD_RECORDS`. There is at least one."""
        held, size = bytearray(), self._dtype.itemsize
        for start, count in self._extents.get(bucket, ()):
            if len(held) >= HELD_RECORDS * size:
                yield np.frombuffer(held, self._dtype)
                held = bytearray()
            held += read_at(self._file.fileno(), count * size, start * size)
        yield np.frombuffer(held, self._dtype)


def keys_of(stock: Stock, positions: Integers) -> Records:
    """Return a record for each sample, with a hash of its ids and its mask."""
    keys, (text, other) = np.empty(len(positions), KEY), _contents(stock, positions)
    seeds = map(xxh3_64_intdigest, other.items()) if len(other.data) else [xxh3_64_intdigest(b"")] * len(positions)
    keys["hash"] = np.fromiter(map(xxh3_64_intdigest, text.items(), seeds), np.uint64, len(positions))
    keys["position"] = positions
    return keys


def are_equal(stock: Stock, positions: Integers, others: Integers) -> NDArray[np.bool_]:
    """Tell, for each pair of samples, whether their ids and their masks are the same."""
    is_equal = np.ones(len(positions), bool)
    for one, other in zip(_contents(stock, positions), _contents(stock, others), strict=True):
        if not (np.array_equal(one.lengths, other.lengths) and np.array_equal(one.data, other.data)):
            is_equal &= [mine == theirs for mine, theirs in zip(one.items(), other.items(), strict=True)]
    return is_equal


def _contents(stock: Stock, positions: Integers) -> tuple[Column, Column]:
    fields = stock.fields(positions)
    return fields["text"], fields["prompt"] if "prompt" in fields else _turning_points(fields["mask"])


def _turning_points(masks: Column) -> Column:
    """Return where each mask turns between untrained and trained. Unlike its runs, these have only one spelling."""
    run_ends, mask_bounds = bounds_of(masks.data), bounds_of(masks.lengths)
    owners = np.repeat(np.arange(len(masks.lengths)), masks.lengths)
    is_inside = run_ends[1:] < run_ends[mask_bounds[1:]][owners]
    points = (owners << 32 | run_ends[1:] - run_ends[mask_bounds[:-1]][owners])[is_inside]
    points, counts = np.unique(points, return_counts=True)
    points = points[counts % 2 == 1]  # an empty run turns the mask back at once
    return Column(points.astype(np.int32), np.bincount(points >> 32, minlength=len(masks.lengths)))


class KeyIndex:
    """The keys of all samples, in buckets by their hashes, so that one bucket at a time is in memory."""

    def __init__(self, samples: int, folder: Path) -> None:
        self._buckets = samples // KEYS_PER_BUCKET + 1
        self.keys = Spill(KEY, lambda keys: keys["hash"] % np.uint64(self._buckets), folder)

    def close(self) -> None:
        self.keys.close()

    def repeats(self) -> Iterator[tuple[Integers, Integers]]:
        """Yield the positions of samples whose hash an earlier one has, and for each that of the first."""
        self.keys.flush()
        for bucket in range(self._buckets):
            firsts = np.empty(0, KEY)
            for chunk in self.keys.read(bucket):  # several, if one sample has very many copies
                keys = np.concatenate([firsts, chunk])
                order = keys["hash"].argsort()
                hashes, positions = keys["hash"][order], keys["position"][order]
                starts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1])[: len(keys)])
                firsts = np.empty(len(starts), KEY)
                firsts["hash"], firsts["position"] = hashes[starts], np.minimum.reduceat(positions, starts)
                first_of_each = np.repeat(firsts["position"], np.diff(starts, append=len(keys)))
                is_repeat = positions != first_of_each
                yield positions[is_repeat], first_of_each[is_repeat]
