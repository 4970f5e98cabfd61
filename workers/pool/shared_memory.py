"""Shared memory for the tasks, the results and the workers' labels, so that pipes carry only small messages.

The maps are anonymous: they are inherited over fork, and escape the 64 MB cap that containers put on /dev/shm.
Only the pages that have been used cost memory.
"""

import mmap
import pickle
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import multiprocess
import numpy as np

from tokenmill.core.errors import TokenmillError
from tokenmill.core.lease import Lease
from tokenmill.core.resources import WAITING_BYTES

# A pickle, and where in shared memory each of its large buffers starts and stops.
Packed = tuple[bytes, list[tuple[int, int]]]

FORK = multiprocess.get_context("fork")

SLOT_BYTES = 12 << 20  # room for the rows of the largest ordinary batch
ARENA_BYTES = 2 * WAITING_BYTES  # only a single task's results may go past WAITING_BYTES
_MAX_WAITING_RESULTS = 256
_ALIGNMENT = 64


def new_semaphore(value: int) -> Any:
    try:
        return FORK.Semaphore(value)
    except OSError as error:
        raise TokenmillError(
            f"Cannot make a semaphore in /dev/shm: {error.strerror}. Make room there, or use --workers 0."
        ) from None


class Label:
    """What a child is working on, and since when. Posting it wakes nobody."""

    _HEAD = struct.Struct("dI")  # the time, and the length of the label that follows

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, mmap.PAGESIZE)

    @contextmanager
    def showing(self, name: str) -> Iterator[None]:
        text = name.encode(errors="replace")[: len(self._memory) - self._HEAD.size]
        self._memory[: self._HEAD.size + len(text)] = self._HEAD.pack(time.monotonic(), len(text)) + text
        try:
            yield
        finally:
            self._HEAD.pack_into(self._memory, 0, 0, 0)

    def read(self) -> tuple[str, float]:
        """Return the label, which is empty while the child waits, and for how many seconds it has been shown."""
        since, length = self._HEAD.unpack_from(self._memory)
        return self._memory[self._HEAD.size :][:length].decode(errors="replace"), time.monotonic() - since


class Slots:
    """The tasks' buffers. Task `n` owns slot `n % count` until its last result has been taken."""

    def __init__(self, count: int) -> None:
        self._slots = [memoryview(mmap.mmap(-1, SLOT_BYTES)) for _ in range(count)]

    def pack(self, number: int, task: object) -> Packed:
        return _pack(task, self._slots[number % len(self._slots)], lambda size: 0)

    def unpack(self, number: int, packed: Packed) -> Any:
        return _unpack(packed, self._slots[number % len(self._slots)])


class _Room(NamedTuple):
    start: int
    stop: int
    task: int


class Arena:
    """One worker's results, from when it packs them until the consumer's leases on them are over.

    The consumer takes a worker's results in the order in which they were made, so waiting for room cannot deadlock.
    """

    def __init__(self) -> None:
        self._memory = memoryview(mmap.mmap(-1, ARENA_BYTES))
        self._given_back = new_semaphore(0)
        self._rooms: deque[_Room] = deque()  # in the worker, oldest first
        self._leases: deque[Lease] = deque()  # in the consumer, oldest first
        self._leases_lock = threading.Lock()

    def pack(self, task: int, result: object) -> Packed:
        """Pack a result, in the worker. It waits while the arena is full."""

        def take_room(size: int) -> int:
            while self._given_back.acquire(block=False):
                self._rooms.popleft()
            while (start := self._find_room(size, task)) is None:
                self._given_back.acquire()
                self._rooms.popleft()
            self._rooms.append(_Room(start, start + size, task))
            return start

        return _pack(result, self._memory, take_room)

    def lend(self, packed: Packed) -> tuple[Any, Lease]:
        """Unpack a result, in the consumer. Its arrays are views, which last as long as the lease."""
        lease = Lease(self._give_back)
        self._leases.append(lease)
        return _unpack(packed, self._memory), lease

    def _find_room(self, size: int, task: int) -> int | None:
        """Return the lowest free offset, so that the same few pages are used over and over."""
        start = 0
        for room in sorted(self._rooms):
            if room.start - start >= size:
                break
            # With some slack, a gap also takes a next result that is a little larger.
            start = room.stop + (room.stop - room.start) // 8 // _ALIGNMENT * _ALIGNMENT
        limit = WAITING_BYTES if self._rooms and self._rooms[0].task != task else ARENA_BYTES
        return start if start + size <= limit and len(self._rooms) < _MAX_WAITING_RESULTS else None

    def _give_back(self) -> None:
        with self._leases_lock:
            while self._leases and self._leases[0].is_over:
                self._leases.popleft()
                self._given_back.release()


def _pack(value: object, memory: memoryview, take_room: Callable[[int], int]) -> Packed:
    """Pickle a value, with its buffers in `memory` as far as they fit."""
    buffers: list[tuple[int, memoryview]] = []
    size = 0

    def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        nonlocal size
        data = buffer.raw()
        stop = (size + len(data) + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        if stop > len(memory):
            return True
        buffers.append((size, data))
        size = stop
        return False

    pickled = pickle.dumps(value, protocol=5, buffer_callback=keep_in_pickle)
    start = take_room(size)
    spans = [(start + offset, start + offset + len(data)) for offset, data in buffers]
    for (first, last), (_, data) in zip(spans, buffers, strict=True):
        np.frombuffer(memory[first:last], np.uint8)[:] = data  # NumPy lets go of the GIL, for the reading threads
    return pickled, spans


def _unpack(packed: Packed, memory: memoryview) -> Any:
    pickled, spans = packed
    return pickle.loads(pickled, buffers=[memory[start:stop] for start, stop in spans])
