"""The pool: a producer and N workers, whose results reach the calling process in input order."""

import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from multiprocessing.connection import Connection
from typing import Generic, Protocol, TypeVar, cast

import numpy as np
from threadpoolctl import threadpool_limits

from tokenmill.core.lease import Lease
from tokenmill.core.resources import release_freed_memory
from tokenmill.workers.pool.shared_memory import FORK, Arena, Label, Slots, new_semaphore
from tokenmill.workers.pool.supervisor import Activity, End, Failure, Load, Parcel, Send, Supervisor, receive, send

Task = TypeVar("Task", contravariant=True)
Batch = TypeVar("Batch")
Output = TypeVar("Output", covariant=True)
Item = TypeVar("Item")

_ALL_CHECKED = Supervisor.AT_ONCE - 1  # a number that no task has


class Work(Protocol[Task, Batch, Output]):
    """All that the pool knows of its work. Workers inherit it over fork, so it need not pickle."""

    def setup(self) -> None:
        """Get ready, once in each worker."""

    def batches(self, task: Task) -> Iterator[Batch]:
        """Yield a task's batches, of which there is at least one."""

    def describe(self, task_or_batch: Task | Batch) -> str:
        """Name a task or a batch for a message."""

    def process(self, batch: Batch) -> Output: ...


def new_pool(
    work: Work[Task, Batch, Output], workers: int, window: int
) -> "AbstractContextManager[Pool[Task, Batch, Output] | NoPool[Task, Batch, Output]]":
    return closing(Pool(work, workers, window)) if workers else nullcontext(NoPool(work))


class NoPool(Generic[Task, Batch, Output]):
    """Does a pool's work in the calling process, where a debugger and a profiler see it."""

    load = None

    def __init__(self, work: Work[Task, Batch, Output]) -> None:
        self._work, self._folder = work, os.getcwd()

    def checking_aside(self, check: Callable[[Item], None]) -> Callable[[Item], None]:
        return check

    def map(self, tasks: Iterable[Task]) -> Iterator[tuple[Output, None]]:
        self._as_in_a_worker(self._work.setup, "The reader's setup()")
        for task in tasks:
            for batch in self._work.batches(task):
                yield self._as_in_a_worker(partial(self._work.process, batch), "A worker"), None

    map_local = map

    def _as_in_a_worker(self, call: Callable[[], Item], activity: str) -> Item:
        """Keep a reader's seeds and its working folder apart from the caller's."""
        folder, state, numpy_state = os.getcwd(), random.getstate(), np.random.get_state()
        os.chdir(self._folder)
        try:
            return call()
        except Exception as error:
            raise Failure.of(0, error, activity).error from None
        finally:
            self._folder = os.getcwd()
            os.chdir(folder)
            random.setstate(state)
            np.random.set_state(numpy_state)


class Pool(Generic[Task, Batch, Output]):
    """Maps `work.process` over the batches of some tasks, once. Closing it ends every process.

    At most `window` tasks are in flight: one starts only when an earlier one has been consumed, so memory is
    bounded even while a slow task holds up the order. A result's arrays last until the next is taken or, if the
    caller holds the lease that comes with them, until it releases that.
    """

    def __init__(self, work: Work[Task, Batch, Output], workers: int, window: int) -> None:
        self._work, self._workers, self._window = work, workers, window
        self._slots = Slots(window)
        self._arenas: list[Arena] = []  # by worker
        self._credits = new_semaphore(window)
        self._tasks_in, self._tasks_out = FORK.Pipe(duplex=False)
        self._tasks_lock = new_semaphore(1)
        self._supervisor = Supervisor()
        # A task that outgrew its slot can fill the pipe, and the consumer must never wait on that.
        self._sender = ThreadPoolExecutor(max_workers=1)
        self._owner = os.getpid()
        release_freed_memory()  # what loading a tokenizer has left, or each child would copy those pages to use them
        self._working_s = 0.0
        self._checks: tuple[Connection, ...] = ()  # both ends of the pipe to any checker
        self.load: Load | None = None  # known at the end of `map`

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._supervisor.kill_all()
            self._tasks_in.close()
            self._sender.shutdown(cancel_futures=True)
            for connection in (self._tasks_out, *self._checks):
                connection.close()

    def checking_aside(self, check: Callable[[Item], None]) -> Callable[[Item], None]:
        """Start one more process, for a check that needs more time or memory than each worker should spend.

        Return the function by which the workers hand it an item. An exception in `check` ends the run.
        """
        items_in, items_out = self._checks = FORK.Pipe(duplex=False)
        sending = new_semaphore(1)

        def hand_over(item: Item) -> None:
            with sending:
                items_out.send_bytes(pickle.dumps(item))

        def serve(reply: Send, label: Label) -> None:
            for item in iter(items_in.recv_bytes, b""):
                try:
                    check(pickle.loads(item))
                except Exception as error:
                    reply(Failure.of(Supervisor.AT_ONCE, error, "A check"))
            reply(End(_ALL_CHECKED, 0))

        self._supervisor.start("checker", serve)
        return hand_over

    def map(self, tasks: Iterable[Task]) -> Iterator[tuple[Output, Lease]]:
        """Yield the tasks' results. A producer process iterates `tasks`."""
        started = time.monotonic()
        self._supervisor.start("producer", lambda reply, _: self._produce(tasks, reply))
        self._start_workers()
        self._supervisor.activity = Activity()  # forking is not writing
        number = 0
        while not (end := (yield from self._results_of(number))):
            self._credits.release()
            number += 1
        elapsed_s = time.monotonic() - started
        busy_s = end.busy_s, self._working_s / self._workers, self._supervisor.activity.busy_s
        self.load = Load(*(round(min(seconds / elapsed_s, 1), 3) for seconds in busy_s))
        self._wait_for_checks()

    def map_local(self, tasks: Iterable[Task]) -> Iterator[tuple[Output, Lease]]:
        """Yield the tasks' results. This thread iterates `tasks`, as a caller's generator or cursor needs."""
        self._start_workers()
        sent = taken = 0
        for task in tasks:
            self._sender.submit(send, self._tasks_out, Parcel(sent, self._slots.pack(sent, task)))
            sent += 1
            while sent - taken == self._window or self._supervisor.has(taken):
                yield from self._results_of(taken)
                taken += 1
        for number in range(taken, sent):
            yield from self._results_of(number)
        self._wait_for_checks()

    def _results_of(self, number: int) -> Generator[tuple[Output, Lease], None, End | None]:
        """Yield a task's results, or return the message that there is no such task."""
        while isinstance(message := self._supervisor.wait_for(number), Parcel):
            result, lease = self._arenas[message.worker].lend(message.packed)
            yield result, lease
            lease.release()
            self._working_s += message.busy_s
            if message.is_last:
                return None
        return message

    def _wait_for_checks(self) -> None:
        if self._checks:
            self._supervisor.has(_ALL_CHECKED)  # raises if the checker has died, and would leave a full pipe unread
            self._checks[1].send_bytes(b"")
            self._supervisor.wait_for(_ALL_CHECKED)

    def _start_workers(self) -> None:
        # Limited before the fork, because in a child the very call would start OpenBLAS's threads.
        with threadpool_limits(1):
            for worker in range(self._workers):
                self._arenas.append(Arena())
                self._supervisor.start("worker", partial(self._serve, worker))
        self._tasks_in.close()

    def _produce(self, tasks: Iterable[Task], reply: Send) -> None:
        number, activity = 0, Activity()
        try:
            for task in tasks:
                activity.wait(self._credits.acquire)
                activity.wait(send, self._tasks_out, Parcel(number, self._slots.pack(number, task)))
                number += 1
            reply(End(number, activity.busy_s))
        except Exception as error:
            reply(Failure.of(number, error, "Reading the input"))

    def _serve(self, worker: int, reply: Send, label: Label) -> None:
        try:
            self._work.setup()
        except Exception as error:
            return reply(Failure.of(Supervisor.AT_ONCE, error, "The reader's setup()"))
        while True:
            with self._tasks_lock:
                parcel = cast(Parcel, receive(self._tasks_in))
            try:
                self._process(parcel, worker, reply, label)
            except Exception as error:
                reply(Failure.of(parcel.number, error, "A worker"))

    def _process(self, parcel: Parcel, worker: int, reply: Send, label: Label) -> None:
        work, started = self._work, time.monotonic()
        task = self._slots.unpack(parcel.number, parcel.packed)
        with label.showing(work.describe(task)):
            batches = work.batches(task)
            batch: Batch | None = next(batches)
        while batch is not None:
            with label.showing(work.describe(batch)):
                try:
                    result = work.process(batch)
                finally:
                    sys.stdout.flush()  # workers end by being killed, and what a reader prints must not be lost
                batch = next(batches, None)
            busy_s = time.monotonic() - started
            packed = self._arenas[worker].pack(parcel.number, result)
            del result  # before the next is made
            started = time.monotonic()
            reply(Parcel(parcel.number, packed, batch is None, busy_s, worker))
