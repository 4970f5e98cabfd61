"""Shared memory for the batches in flight, so that pipes carry only small messages."""

import mmap
import pickle
from typing import Any

import numpy as np

from tokenmill.workers.pool.messages import Parcel

# Room for the ids of the largest ordinary batch at one token a byte. Only the pages in use cost memory.
SLOT_BYTES = 12 << 20
_ALIGNMENT = 64


class Slots:
    """The shared buffers. Batch `n` owns slot `n % count`, first for its rows and then for its result."""

    def __init__(self, count: int) -> None:
        # Anonymous maps are inherited over fork, and escape the 64 MB cap that containers put on /dev/shm.
        self._slots = [memoryview(mmap.mmap(-1, SLOT_BYTES)) for _ in range(count)]

    def pack(self, number: int, value: object) -> Parcel:
        slot = self._slots[number % len(self._slots)]
        spans: list[slice] = []

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            start = (spans[-1].stop // _ALIGNMENT + 1) * _ALIGNMENT if spans else 0
            if start + len(data) > len(slot):
                return True
            spans.append(slice(start, start + len(data)))
            np.frombuffer(slot[spans[-1]], np.uint8)[:] = data  # NumPy lets go of the GIL, for the reading threads
            return False

        return Parcel(number, pickle.dumps(value, protocol=5, buffer_callback=keep_in_pickle), spans)

    def unpack(self, parcel: Parcel) -> Any:
        """Return the parcel's value. Its arrays are views, which last until the slot is packed again."""
        slot = self._slots[parcel.number % len(self._slots)]
        return pickle.loads(parcel.pickled, buffers=[slot[span] for span in parcel.spans])
