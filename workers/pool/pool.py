"""The pool: a producer and N workers, whose results reach the calling process in input order."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Generic, Protocol, TypeVar, cast

from threadpoolctl import threadpool_limits

from tokenmill.workers.pool.child import FORK, Child
from tokenmill.workers.pool.load import Activity, Load
from tokenmill.workers.pool.messages import End, Failure, Parcel, Started, receive, send
from tokenmill.workers.pool.slots import Slots
from tokenmill.workers.pool.supervisor import Supervisor

Batch = TypeVar("Batch", contravariant=True)
Output = TypeVar("Output", covariant=True)


class Work(Protocol[Batch, Output]):
    """All that the pool knows of its work. Workers inherit it over fork, so it need not pickle."""

    def setup(self) -> None:
        """Get ready, once in each worker."""

    def describe(self, batch: Batch) -> str:
        """Name a batch for a message."""

    def process(self, batch: Batch) -> Output: ...


class Pool(Generic[Batch, Output]):
    """Maps `work.process` over batches, once. Leaving the `with` block ends every process.

    At most `window` batches are in flight: one starts only when an earlier one has been consumed, so memory is
    bounded even while a slow batch holds up the order. A result's arrays last until the next is taken.
    """

    def __init__(self, work: Work[Batch, Output], workers: int, window: int) -> None:
        self._work = work
        self._workers = workers
        self._window = window
        self._slots = Slots(window)
        self._credits = FORK.Semaphore(window)
        self._tasks_in, self._tasks_out = FORK.Pipe(duplex=False)
        self._tasks_lock = FORK.Lock()
        self._supervisor = Supervisor()
        # A batch that outgrew its slot can fill the pipe, and the consumer must never wait on that.
        self._sender = ThreadPoolExecutor(max_workers=1)
        self._owner = os.getpid()
        self.load: Load | None = None  # known at the end of `map`

    def __enter__(self) -> "Pool[Batch, Output]":
        return self

    def __exit__(self, *exception: object) -> None:
        if os.getpid() == self._owner:
            self._supervisor.kill_all()
            self._tasks_in.close()
            self._sender.shutdown(cancel_futures=True)
            self._tasks_out.close()

    def map(self, batches: Iterable[Batch]) -> Iterator[Output]:
        """Yield the batches' results. A producer process iterates `batches`."""
        started = time.monotonic()
        self._supervisor.watch(Child("producer", lambda outbox: self._produce(batches, outbox)))
        self._start_workers()
        number, working_s = 0, 0.0
        self._supervisor.activity.restart()  # forking is not writing
        while isinstance(message := self._supervisor.wait_for(number), Parcel):
            yield self._slots.unpack(message)
            self._credits.release()
            number += 1
            working_s += message.busy_s
        elapsed_s = time.monotonic() - started
        busy_s = message.busy_s, working_s / self._workers, self._supervisor.activity.busy_s
        self.load = Load(*(round(min(seconds / elapsed_s, 1), 3) for seconds in busy_s))

    def map_local(self, batches: Iterable[Batch]) -> Iterator[Output]:
        """Yield the batches' results. This thread iterates `batches`, as a caller's generator or cursor needs."""
        self._start_workers()
        sent = taken = 0
        for batch in batches:
            self._sender.submit(send, self._tasks_out, self._slots.pack(sent, batch))
            sent += 1
            while sent - taken == self._window or self._supervisor.has(taken):
                yield self._slots.unpack(self._supervisor.result(taken))
                taken += 1
        for number in range(taken, sent):
            yield self._slots.unpack(self._supervisor.result(number))

    def _start_workers(self) -> None:
        # Limited before the fork, because in a child the very call would start OpenBLAS's threads.
        with threadpool_limits(1):
            for _ in range(self._workers):
                self._supervisor.watch(Child("worker", self._serve))
        self._tasks_in.close()

    def _produce(self, batches: Iterable[Batch], outbox: Connection) -> None:
        number, activity = 0, Activity()
        try:
            for batch in batches:
                with activity.idle():
                    self._credits.acquire()
                parcel = self._slots.pack(number, batch)
                with activity.idle():
                    send(self._tasks_out, parcel)
                number += 1
            send(outbox, End(number, activity.busy_s))
        except Exception as error:
            send(outbox, Failure.of(number, error, "Reading the input"))

    def _serve(self, outbox: Connection) -> None:
        try:
            self._work.setup()
        except Exception as error:
            return send(outbox, Failure.of(Supervisor.AT_ONCE, error, "The reader's setup()"))
        while True:
            with self._tasks_lock:
                parcel = cast(Parcel, receive(self._tasks_in))
            send(outbox, self._process(parcel, outbox))

    def _process(self, parcel: Parcel, outbox: Connection) -> Parcel | Failure:
        try:
            batch, started = self._slots.unpack(parcel), time.monotonic()
            send(outbox, Started(self._work.describe(batch)))
            result = self._slots.pack(parcel.number, self._work.process(batch))
            return result._replace(busy_s=time.monotonic() - started)
        except Exception as error:
            return Failure.of(parcel.number, error, "A worker")
        finally:
            sys.stdout.flush()  # workers end by being killed, and what a reader prints must not be lost
