"""A forked process that dies with its parent and keeps to one core, and the messages that it sends."""

import fcntl
import gc
import mmap
import os
import pickle
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import multiprocess

from tokenmill.core.console import Advance, Message, forward_to
from tokenmill.core.errors import TokenmillError, users_traceback
from tokenmill.core.resources import keep_freed_memory, signals_put_off

# A pickle, and where in shared memory each of its large buffers starts and stops.
Packed = tuple[bytes, list[tuple[int, int]]]


class Parcel(NamedTuple):
    """Task `number`, or one of its results, which took `busy_s` to make."""

    number: int
    packed: Packed
    is_last: bool = True
    busy_s: float = 0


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


# A connection's own `send` goes through dill, whose pickler is written in Python.
def send(connection: Connection, message: Reply | Message | Advance) -> None:
    connection.send_bytes(pickle.dumps(message, protocol=5))


def receive(connection: Connection) -> Reply | Message | Advance:
    return pickle.loads(connection.recv_bytes())


Send = Callable[[Reply], None]
FORK = multiprocess.get_context("fork")

_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "RAYON", "NUMEXPR")},
}
_PARENTS_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def new_semaphore(value: int) -> Any:
    try:
        return FORK.Semaphore(value)
    except OSError as error:
        raise TokenmillError(
            f"Cannot make a semaphore in /dev/shm: {error.strerror}. Make room there, or use --workers 0."
        ) from None


class Label:
    """What a child is working on, and since when. It lies in shared memory, so posting it wakes nobody."""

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


class Child:
    """A process that runs `main(send, label)` until it is killed. So if `inbox` closes, it has died.

    The pipe is the child's own: with a shared one, a child killed in mid-message would leave its reader waiting.
    """

    def __init__(self, role: str, main: Callable[[Send, Label], None], has_children: bool = False) -> None:
        self.role = role
        self.label = Label()
        self.inbox, outbox = FORK.Pipe(duplex=False)
        self.process = FORK.Process(
            target=_run, args=(main, outbox, self.label), name=f"tokenmill {role}", daemon=not has_children
        )
        # Held back until the child has dropped the parent's handlers.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENTS_SIGNALS)
        try:
            with _quiet_tokenizers(), signals_put_off(*_PARENTS_SIGNALS):  # or a fork's hooks could swallow one
                self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            outbox.close()

    def cause_of_death(self) -> str:
        self.process.join(timeout=2)
        code = self.process.exitcode
        who = f"The {self.role} (pid {self.process.pid})"
        if code is None or code >= 0:
            return f"{who} exited with status {code}"
        names = {member.value: member.name for member in signal.Signals}
        return f"{who} was killed by {names.get(-code, f'signal {-code}')}"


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
