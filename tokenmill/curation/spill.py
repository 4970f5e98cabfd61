"""Records that may not fit in memory, sorted into buckets on their way to a scratch file."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Integers, bounds_of
from tokenmill.writers.disk.files import read_at, write_all

HELD_RECORDS = 1 << 20

Records = NDArray[np.void]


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
