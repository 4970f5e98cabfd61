"""Runs the next few of a series of iterators on threads, and gives their items in the order of the series.

Decompressors and Arrow let go of the GIL, so this spreads them over cores. Since the order must hold, a later
iterator's items wait in memory, and it is the budget for those that limits the gain.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from tokenmill.core.resources import WAITING_BYTES

MAX_THREADS = 16
# A file or a row group with fewer bytes is read sooner than a thread is started.
MIN_BYTES_FOR_A_THREAD = 1 << 17
_FREE_ITEMS = 2  # a lane may hold these whatever the budget, so that the one being read can always go on


class _HasSize(Protocol):
    @property
    def size(self) -> int: ...


Item = TypeVar("Item", bound=_HasSize)


@dataclass
class _Lane(Generic[Item]):
    """One iterator's thread and its waiting items. A lower `rank` comes earlier in the input."""

    rank: tuple[int, ...]
    items: deque[Item] = field(default_factory=deque)
    max_items: int | None = None  # set once it is being read: to get further ahead from there gains nothing
    has_ended: bool = False
    error: Exception | None = None


class ReadAhead:
    """The threads and the memory budget for reading ahead. They serve every call of `chain`, nested ones too."""

    def __init__(self, workers: int) -> None:
        self._threads = min(workers, MAX_THREADS)
        self._spare_bytes = workers * WAITING_BYTES
        self._changed = threading.Condition()
        self._wanting_budget: set[tuple[int, ...]] = set()
        self._thread = threading.local()

    def chain(self, sources: Iterable[tuple[Iterator[Item], int]]) -> Iterator[Item]:
        """Yield the sources' items in order. Each source comes with the number of bytes that it has to decode."""
        outer: _Lane[Item] = getattr(self._thread, "lane", _Lane((), max_items=_FREE_ITEMS))
        upcoming: deque[tuple[Iterator[Item], _Lane[Item]]] = deque()
        try:
            for number, (items, input_bytes) in enumerate(sources):
                lane = _Lane[Item]((*outer.rank, number))
                # Within a file whose turn has not come, one thread is enough.
                width = self._threads if outer.max_items else 1
                if width > 1 and input_bytes >= MIN_BYTES_FOR_A_THREAD:
                    threading.Thread(target=self._fill, args=(lane, items), daemon=True).start()
                    items = self._drain(lane)
                upcoming.append((items, lane))
                if len(upcoming) >= width:
                    yield from upcoming[0][0]
                    upcoming.popleft()
            for items, _ in upcoming:
                yield from items
        finally:
            for _, lane in upcoming:
                self._abandon(lane)

    def _fill(self, lane: _Lane[Item], items: Iterator[Item]) -> None:
        self._thread.lane = lane
        try:
            for item in items:
                with self._changed:
                    self._changed.wait_for(lambda: self._may_add(lane))
                    self._wanting_budget.discard(lane.rank)
                    self._changed.notify_all()
                    if lane.has_ended:
                        return
                    lane.items.append(item)
                    self._spare_bytes -= item.size
        except Exception as error:
            lane.error = error
        finally:
            with self._changed:
                lane.has_ended = True
                self._changed.notify_all()

    def _may_add(self, lane: _Lane[Item]) -> bool:
        if lane.has_ended or len(lane.items) < _FREE_ITEMS:
            return True
        if lane.max_items and len(lane.items) >= lane.max_items:
            self._wanting_budget.discard(lane.rank)
            return False
        self._wanting_budget.add(lane.rank)
        return self._spare_bytes > 0 and lane.rank == min(self._wanting_budget)

    def _drain(self, lane: _Lane[Item]) -> Iterator[Item]:
        lane.max_items = max(len(lane.items), _FREE_ITEMS)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: lane.items or lane.has_ended)
                if not lane.items:
                    break
                item = lane.items.popleft()
                self._spare_bytes += item.size
                self._changed.notify_all()
            yield item
        if lane.error:
            raise lane.error

    def _abandon(self, lane: _Lane[Item]) -> None:
        with self._changed:
            self._spare_bytes += sum(item.size for item in lane.items)
            lane.items.clear()
            lane.has_ended = True
            self._changed.notify_all()
