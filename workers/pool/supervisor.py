"""The consumer's side of the pipeline: puts results back in order, and notices a dead or stalled process."""

import selectors
import signal
import time
from collections import defaultdict, deque
from typing import NoReturn

from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError
from tokenmill.workers.pool.child import Child, kill_all
from tokenmill.workers.pool.load import Activity
from tokenmill.workers.pool.messages import End, Failure, Message, Parcel, receive

POLL_INTERVAL_S = 0.5
STALL_WARNING_S = 120.0


class Supervisor:
    """Watches the child processes, and holds their messages until each one's turn."""

    AT_ONCE = -1  # the number of a failure that belongs to no task

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._selector = selectors.DefaultSelector()
        self._arrived: defaultdict[int, deque[tuple[Child, Message]]] = defaultdict(deque)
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

    def kill_all(self) -> None:
        kill_all(self._children)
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
        if isinstance(message, Failure) and message.number == self.AT_ONCE:
            raise message.error
        self._arrived[message.number].append((child, message))

    def _report_death(self, child: Child) -> NoReturn:
        message, (label, _) = child.cause_of_death(), child.notice.read()
        if label:
            message += f" while it worked on {label}"
        if child.process.exitcode == -signal.SIGKILL:
            message += ". If memory ran out, allow more or use fewer --workers"
        raise TokenmillError(message + ".") from None

    def _warn_of_stalls(self) -> None:
        for child in self._children:
            label, busy_s = child.notice.read()
            if label and busy_s >= STALL_WARNING_S:
                say(f"Warning: worker {child.process.pid} has been on {label} for {busy_s:.0f} s.")
