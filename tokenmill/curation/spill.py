"""Records that wait on the disk from one pass to the next, sorted into buckets."""

import os
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Integers, bounds_of
from tokenmill.writers.disk.files import read_at, write_all

HELD_RECORDS = 1 << 21

Records = NDArray[np.void]

_BOUND = np.dtype("<i8")


class Spill:
    """Takes records, and gives back each bucket's in the order in which they came. It goes on from `size` bytes.

    The file is a row of runs: the bounds of the buckets, and then their records. Forked processes may read it.
    """

    def __init__(self, file: IO[bytes], dtype: np.dtype, buckets: int, size: int = 0) -> None:
        self._file, self._dtype, self.buckets = file, dtype, buckets
        self._header_bytes = (buckets + 1) * _BOUND.itemsize
        self._held, self._held_count = list[tuple[Records, Integers]](), 0
        self._runs, self.size = list[int](), 0
        while self.size < size:
            self._note_run(self._bounds(self.size, buckets - 1)[1])

    def close(self) -> None:
        self._file.close()

    def add(self, records: Records, buckets: Integers) -> None:
        self._held.append((records.copy(), buckets.astype(np.min_scalar_type(self.buckets))))
        self._held_count += len(records)
        if self._held_count >= HELD_RECORDS:
            self.flush()

    def flush(self) -> None:
        if not self._held_count:
            return
        records, buckets = joined([each for each, _ in self._held]), np.concatenate([each for _, each in self._held])
        self._held, self._held_count = [], 0
        if self.buckets > 1:
            records = records.take(buckets.argsort(kind="stable"))
        bounds = bounds_of(np.bincount(buckets, minlength=self.buckets))
        write_all(self._file.fileno(), bounds.view(np.uint8).data, self.size)
        write_all(self._file.fileno(), records.view(np.uint8).data, self.size + self._header_bytes)
        self._note_run(len(records))

    def sync(self) -> int:
        """Put everything on the disk, and return the size from which to go on."""
        self.flush()
        if self.size:
            os.fsync(self._file.fileno())
        return self.size

    def read(self, bucket: int) -> Iterator[Records]:
        """Yield a bucket's records, in chunks of about `HELD_RECORDS`. There is at least one."""
        held, size = bytearray(), self._dtype.itemsize
        for run in self._runs:
            if len(held) >= HELD_RECORDS * size:
                yield np.frombuffer(held, self._dtype)
                held = bytearray()
            start, stop = self._bounds(run, bucket)
            held += read_at(self._file.fileno(), (stop - start) * size, run + self._header_bytes + start * size)
        yield np.frombuffer(held, self._dtype)

    def _bounds(self, run: int, bucket: int) -> list[int]:
        data = read_at(self._file.fileno(), 2 * _BOUND.itemsize, run + bucket * _BOUND.itemsize)
        return np.frombuffer(data, _BOUND).tolist()

    def _note_run(self, count: int) -> None:
        self._runs.append(self.size)
        self.size += self._header_bytes + count * self._dtype.itemsize


def joined(chunks: Iterable[Records]) -> Records:
    """Join records as bytes, which is ten times faster than field by field. There must be a chunk."""
    chunks = list(chunks)
    return np.concatenate([np.ascontiguousarray(each).view(np.uint8) for each in chunks]).view(chunks[0].dtype)


def records_of(dtype: np.dtype, *columns: object) -> Records:
    """Return records with these fields, of which the first is an array."""
    records = np.empty(np.size(np.asarray(columns[0])), dtype)
    for name, column in zip(dtype.names or (), columns, strict=True):
        records[name] = column
    return records
