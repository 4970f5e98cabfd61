"""Watches child processes, the pool's and those that run shards side by side, and tells how busy each stage was."""

import operator
import pickle
import selectors
import signal
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar, cast

from tokenmill.core.console import Advance, Message, show, warn
from tokenmill.core.errors import TokenmillError
from tokenmill.workers.pool.child import Child, End, Failure, Label, Parcel, Reply, Send, receive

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


class Activity:
    """A clock of how long this thread has had work. Each wait for another stage goes through `wait`."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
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


class Supervisor:
    """Watches the child processes, and holds their messages until each one's turn."""

    AT_ONCE = -1  # the number of a failure that belongs to no task

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._selector = selectors.DefaultSelector()
        self._arrived: defaultdict[int, deque[tuple[Child, Reply]]] = defaultdict(deque)
        self.activity = Activity()

    def watch(self, child: Child) -> None:
        self._children.append(child)
        self._selector.register(child.inbox, selectors.EVENT_READ, child)

    def has(self, number: int) -> bool:
        self._receive(timeout_s=0)
        return number in self._arrived

    def wait_for(self, number: int) -> tuple[Child, Parcel | End]:
        """Return the next message about a task, and its sender."""
        warn_at = time.monotonic() + STALL_WARNING_S
        while number not in self._arrived:
            self._receive(POLL_INTERVAL_S)
            if time.monotonic() > warn_at:
                self._warn_of_stalls()
                warn_at = time.monotonic() + STALL_WARNING_S
        sender, message = self._arrived[number].popleft()
        if not self._arrived[number]:
            del self._arrived[number]
        if isinstance(message, Failure):
            raise message.error
        return sender, message

    def stop_all(self) -> None:
        """End the children, giving them time for a checkpoint unless the user interrupts again."""
        deadline = time.monotonic() + _MAX_STOPPING_S
        try:
            while time.monotonic() < deadline and (
                alive := [each for each in self._children if each.process.is_alive()]
            ):
                for child in alive:
                    child.process.terminate()
                alive[0].process.join(POLL_INTERVAL_S)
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
                    self._report_death(child)

    def _receive_from(self, child: Child) -> None:
        try:
            message = receive(child.inbox)
        except (EOFError, OSError):
            self._report_death(child)
        if isinstance(message, Message | Advance):
            return show(message)
        if isinstance(message, Failure) and message.number == self.AT_ONCE:
            raise message.error
        self._arrived[message.number].append((child, message))

    def _report_death(self, child: Child) -> NoReturn:
        message, (label, _) = child.cause_of_death(), child.label.read()
        if label:
            message += f" while it worked on {label}"
        if child.process.exitcode == -signal.SIGKILL:
            message += ". If memory ran out, allow more or use fewer --workers"
        raise TokenmillError(message + ".") from None

    def _warn_of_stalls(self) -> None:
        for child in self._children:
            label, busy_s = child.label.read()
            if label and busy_s >= STALL_WARNING_S:
                warn(f"Worker {child.process.pid} has been on {label} for {busy_s:.0f} s.")


def side_by_side(jobs: Mapping[str, Callable[[], Returned]]) -> list[Returned]:
    """Run each job in a process of that name, and return their results. If one fails, the others are interrupted."""
    supervisor = Supervisor()
    try:
        for number, (role, job) in enumerate(jobs.items()):
            supervisor.watch(Child(role, partial(_run_job, number, job), has_children=True))
        parcels = [cast(Parcel, supervisor.wait_for(number)[1]) for number in range(len(jobs))]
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
