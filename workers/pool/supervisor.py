"""Starts and watches child processes, for the pool and for shards side by side, and tells how busy each stage was."""

import fcntl
import gc
import operator
import os
import pickle
import selectors
import signal
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar, cast

import multiprocess

from tokenmill.core.console import Advance, Message, forward_to, show, warn
from tokenmill.core.errors import TokenmillError, users_traceback
from tokenmill.core.resources import keep_freed_memory, signals_put_off
from tokenmill.workers.pool.shared_memory import FORK, Label, Packed

_SCHEDULER_TIMES = Path("/proc/thread-self/schedstat")
_VERDICTS = {
    "reading": "Reading held the run back: try {shards}. A compressed file stays whole, so cut a lone one up first.",
    "workers": "The workers held the run back: more cores would help.",
    "writing": "Writing held the run back: try {shards}, or a faster disk.",
}
_NO_VERDICT = "No stage held the run back: there were too few batches to keep them all at work."
_MIN_SHARE = 0.55

Returned = TypeVar("Returned")

POLL_INTERVAL_S = 0.5
STALL_WARNING_S = 120.0
_MAX_STOPPING_S = 60.0
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "RAYON", "NUMEXPR")},
}
_PARENTS_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class Parcel(NamedTuple):
    """Task `number`, or one of its results, which took `busy_s` to make and lies in the arena of `worker`."""

    number: int
    packed: Packed
    is_last: bool = True
    busy_s: float = 0
    worker: int = 0


class End(NamedTuple):
    """A message that the input ends before task `number`. Reading the input took `busy_s`."""

    number: int
    busy_s: float


class Failure(NamedTuple):
    """An error in place of the next result of task `number`, so that an input always fails in the same place."""

    number: int
    error: TokenmillError

    @classmethod
    def of(cls, number: int, error: Exception, activity: str) -> "Failure":
        if not isinstance(error, TokenmillError):
            error = TokenmillError(f"{activity} failed:\n{users_traceback(error)}")
        return cls(number, error)


Reply = Parcel | End | Failure
Send = Callable[[Reply], None]


# A connection's own `send` goes through dill, whose pickler is written in Python.
def send(connection: Connection, message: Reply | Message | Advance) -> None:
    connection.send_bytes(pickle.dumps(message, protocol=5))


def receive(connection: Connection) -> Reply | Message | Advance:
    return pickle.loads(connection.recv_bytes())


class Activity:
    """A clock of how long this thread has had work. Each wait for another stage goes through `wait`."""

    def __init__(self) -> None:
        self._began = _clocks()
        self._idle_s = 0.0

    def wait(self, call: Callable[..., Returned], *arguments: object) -> Returned:
        started = time.monotonic()
        returned = call(*arguments)
        self._idle_s += time.monotonic() - started
        return returned

    @property
    def busy_s(self) -> float:
        """The seconds of work. Waiting for a core is left out, or a lack of cores would look like a slow stage."""
        elapsed_s, running_s, queued_s = map(operator.sub, _clocks(), self._began)
        return max(running_s, elapsed_s - self._idle_s - queued_s)


def _clocks() -> tuple[float, float, float]:
    queued_ns = int(_SCHEDULER_TIMES.read_bytes().split()[1]) if _SCHEDULER_TIMES.exists() else 0
    return time.monotonic(), time.thread_time(), queued_ns / 1e9


class Load(NamedTuple):
    """The fraction of the run's time in which each stage had work, and was not waiting for another."""

    reading: float
    workers: float
    writing: float

    def describe(self, workers: int, shards: int) -> str:
        """Return the shares, and what would help a build of that many workers in all, in that many shards."""
        shares = self._asdict()
        busy = ", ".join(f"{stage} {share:.0%}" for stage, share in shares.items())
        verdict = _VERDICTS[max(shares, key=shares.__getitem__)] if max(self) >= _MIN_SHARE else _NO_VERDICT
        enough = max(min(round(shards / max(self.workers, 0.01)), workers), shards + 1)  # to keep the workers busy
        advice = f"a build with --shards {enough}" if shards == 1 else f"{enough} shards next time"
        return f"Busy: {busy}. {verdict.format(shards=advice)}"


class Child(NamedTuple):
    """A process that runs until it is killed. So if `inbox` closes, it has died.

    The pipe is the child's own: with a shared one, a child killed in mid-message would leave its reader waiting.
    """

    role: str
    process: BaseProcess
    inbox: Connection
    label: Label

    def raise_for_death(self) -> NoReturn:
        self.process.join(timeout=2)
        code, (label, _) = self.process.exitcode, self.label.read()
        names = {member.value: member.name for member in signal.Signals}
        message = f"The {self.role} (pid {self.process.pid}) "
        if code is None or code >= 0:
            message += f"exited with status {code}"
        else:
            message += f"was killed by {names.get(-code, f'signal {-code}')}"
        if label:
            message += f" while it worked on {label}"
        if code == -signal.SIGKILL:
            message += ". If memory ran out, allow more or use fewer --workers"
        raise TokenmillError(message + ".") from None


class Supervisor:
    """Watches the child processes, and holds their messages until each one's turn."""

    AT_ONCE = -1  # the number of a failure that belongs to no task

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._selector = selectors.DefaultSelector()
        self._arrived: defaultdict[int, deque[Reply]] = defaultdict(deque)
        self.activity = Activity()

    def start(self, role: str, main: Callable[[Send, Label], None], has_children: bool = False) -> None:
        """Fork a child that runs `main(send, label)`, dies with its parent and keeps to one core."""
        label, (inbox, outbox) = Label(), FORK.Pipe(duplex=False)
        run = partial(_run, main, outbox, label)
        process = FORK.Process(target=run, name=f"tokenmill {role}", daemon=not has_children)
        # Held back until the child has dropped the parent's handlers.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENTS_SIGNALS)
        try:
            with _quiet_tokenizers(), signals_put_off(*_PARENTS_SIGNALS):  # or a fork's hooks could swallow one
                process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            outbox.close()
        self._children.append(child := Child(role, process, inbox, label))
        self._selector.register(inbox, selectors.EVENT_READ, child)

    def has(self, number: int) -> bool:
        self._receive(timeout_s=0)
        return number in self._arrived

    def wait_for(self, number: int) -> Parcel | End:
        """Return the next message about a task."""
        warn_at = time.monotonic() + STALL_WARNING_S
        while number not in self._arrived:
            self._receive(POLL_INTERVAL_S)
            if time.monotonic() > warn_at:
                self._warn_of_stalls()
                warn_at = time.monotonic() + STALL_WARNING_S
        message = self._arrived[number].popleft()
        if not self._arrived[number]:
            del self._arrived[number]
        if isinstance(message, Failure):
            raise message.error
        return message

    def stop_all(self) -> None:
        """End the children, giving them time for a checkpoint unless the user interrupts again."""
        processes, deadline = [child.process for child in self._children], time.monotonic() + _MAX_STOPPING_S
        try:
            while time.monotonic() < deadline and (alive := [each for each in processes if each.is_alive()]):
                for process in alive:
                    process.terminate()
                alive[0].join(POLL_INTERVAL_S)
        finally:
            self.kill_all()

    def kill_all(self) -> None:
        for child in self._children:
            child.process.kill()
        for child in self._children:
            child.process.join()
            child.process.close()
            child.inbox.close()
        self._selector.close()

    def _receive(self, timeout_s: float) -> None:
        ready = self.activity.wait(self._selector.select, timeout_s)
        for key, _ in ready:
            self._receive_from(key.data)
        if not ready and timeout_s:
            # A process that a reader forked may be keeping a dead worker's pipe open.
            for child in self._children:
                if not child.process.is_alive():
                    child.raise_for_death()

    def _receive_from(self, child: Child) -> None:
        try:
            message = receive(child.inbox)
        except (EOFError, OSError):
            child.raise_for_death()
        if isinstance(message, Message | Advance):
            return show(message)
        if isinstance(message, Failure) and message.number == self.AT_ONCE:
            raise message.error
        self._arrived[message.number].append(message)

    def _warn_of_stalls(self) -> None:
        for child in self._children:
            label, busy_s = child.label.read()
            if label and busy_s >= STALL_WARNING_S:
                warn(f"Worker {child.process.pid} has been on {label} for {busy_s:.0f} s.")


@contextmanager
def _quiet_tokenizers() -> Iterator[None]:
    """Keep tokenizers 0.22.0 from warning in a forked child. The caller's own forks keep that warning."""
    is_unset = "TOKENIZERS_PARALLELISM" not in os.environ
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        yield
    finally:
        if is_unset:
            del os.environ["TOKENIZERS_PARALLELISM"]


def _run(main: Callable[[Send, Label], None], outbox: Connection, label: Label) -> None:
    _die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent answers it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PARENTS_SIGNALS)
    os.environ.update(_ONE_THREAD)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # or it waits for ever on a pool whose threads stayed in the parent
    gc.freeze()  # collecting inherited objects would copy every page that they lie on
    gc.set_threshold(100_000)  # a batch holds its samples to the end, so frequent collections find nothing
    keep_freed_memory()
    sending = threading.Lock()  # a thread that reads ahead may have something to say

    def send_to_parent(message: Reply | Message | Advance) -> None:
        with sending:
            send(outbox, message)

    forward_to(send_to_parent)
    main(send_to_parent, label)
    while True:
        signal.pause()


def _die_with_parent() -> None:
    """Have the system send SIGIO, which is fatal, when the pipe that the parent holds open closes.

    This works while a child is stuck in native code. And unlike PR_SET_PDEATHSIG, it does not fire when only
    the thread that forked has ended.
    """
    parent = multiprocess.parent_process()
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if os.getppid() != parent.pid:
        os._exit(1)


def side_by_side(jobs: Mapping[str, Callable[[], Returned]]) -> list[Returned]:
    """Run each job in a process of that name, and return their results. If one fails, the others are interrupted."""
    supervisor = Supervisor()
    try:
        for number, (role, job) in enumerate(jobs.items()):
            supervisor.start(role, partial(_run_job, number, job), has_children=True)
        parcels = [cast(Parcel, supervisor.wait_for(number)) for number in range(len(jobs))]
        return [pickle.loads(parcel.packed[0]) for parcel in parcels]
    finally:
        supervisor.stop_all()


def _run_job(number: int, job: Callable[[], object], reply: Send, label: Label) -> None:
    result: Reply
    try:
        sys.unraisablehook = _await_next_interrupt
        signal.signal(signal.SIGTERM, _interrupt_once)
        try:
            result = Parcel(number, (pickle.dumps(job()), []))
        except Exception as error:
            result = Failure.of(Supervisor.AT_ONCE, error, "A shard")
        sys.stdout.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    except KeyboardInterrupt:
        result = Failure(Supervisor.AT_ONCE, TokenmillError("A shard was interrupted. The same command resumes."))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    reply(result)


def _interrupt_once(number: int, frame: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the parent repeats its signal, and a checkpoint must go on
    raise KeyboardInterrupt


def _await_next_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that is raised in a finalizer, and then the interrupt has to come again."""
    if unraisable.exc_type is KeyboardInterrupt:
        signal.signal(signal.SIGTERM, _interrupt_once)
    else:
        sys.__unraisablehook__(unraisable)
