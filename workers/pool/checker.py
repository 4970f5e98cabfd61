"""One more process beside the workers, for checks that need more time or memory than each of them should spend."""

import pickle
from collections.abc import Callable
from typing import Generic, TypeVar

from tokenmill.workers.pool.child import FORK, Child, End, Failure, Label, Send, new_semaphore
from tokenmill.workers.pool.supervisor import Supervisor

Item = TypeVar("Item")
_ALL_CHECKED = Supervisor.AT_ONCE - 1  # a number that no task has


class Checker(Generic[Item]):
    """Calls `check` on what the workers, which are forked after it, hand over. An exception there ends the run."""

    def __init__(self, check: Callable[[Item], None], supervisor: Supervisor) -> None:
        self._check, self._supervisor = check, supervisor
        self._items_in, self._items_out = FORK.Pipe(duplex=False)
        self._sending = new_semaphore(1)
        supervisor.watch(Child("checker", self._serve))

    def hand_over(self, item: Item) -> None:
        with self._sending:
            self._items_out.send_bytes(pickle.dumps(item))

    def wait(self) -> None:
        """Return once all has been checked. The workers must be done."""
        self._supervisor.has(_ALL_CHECKED)  # raises if the checker has died, and would leave a full pipe unread
        self._items_out.send_bytes(b"")
        self._supervisor.wait_for(_ALL_CHECKED)

    def close(self) -> None:
        self._items_in.close()
        self._items_out.close()

    def _serve(self, reply: Send, label: Label) -> None:
        for item in iter(self._items_in.recv_bytes, b""):
            try:
                self._check(pickle.loads(item))
            except Exception as error:
                reply(Failure.of(Supervisor.AT_ONCE, error, "A check"))
        reply(End(_ALL_CHECKED, 0))
