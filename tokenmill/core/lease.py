"""A lease on borrowed memory, so that a thread can go on reading it after its lender has moved on."""

from collections.abc import Callable


class Lease:
    """The right to read some shared memory. It begins with one holder, and is over when the last has released it."""

    def __init__(self, after_release: Callable[[], None]) -> None:
        self._after_release = after_release
        self._holders = [None]  # a list, since threads can append and pop without a lock

    @property
    def is_over(self) -> bool:
        return not self._holders

    def hold(self) -> None:
        """Add a holder. Only a holder may do that."""
        self._holders.append(None)

    def release(self) -> None:
        self._holders.pop()
        self._after_release()
