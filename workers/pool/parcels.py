"""What the processes tell each other. A task or a result travels as a `Parcel`."""

import pickle
from multiprocessing.connection import Connection
from typing import NamedTuple

from tokenmill.core.console import Advance, Message
from tokenmill.core.errors import TokenmillError, users_traceback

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
