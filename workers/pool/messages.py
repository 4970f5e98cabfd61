"""What the processes tell each other. A batch or a result travels as a `Parcel`."""

import pickle
from multiprocessing.connection import Connection
from typing import NamedTuple

from tokenmill.core.errors import TokenmillError, users_traceback


class Parcel(NamedTuple):
    """A pickled value whose large buffers lie, at `spans`, in the slot of batch `number`. It took `busy_s` to make."""

    number: int
    pickled: bytes
    spans: list[slice]
    busy_s: float = 0


class Started(NamedTuple):
    """A message that a worker has begun the batch that `label` describes."""

    label: str


class End(NamedTuple):
    """A message that the input ends before batch `number`. Reading the input took `busy_s`."""

    number: int
    busy_s: float


class Failure(NamedTuple):
    """An error in place of the result of batch `number`, so that the same input always fails in the same place."""

    number: int
    error: TokenmillError

    @classmethod
    def of(cls, number: int, error: Exception, activity: str) -> "Failure":
        if not isinstance(error, TokenmillError):
            error = TokenmillError(f"{activity} failed:\n{users_traceback(error)}")
        return cls(number, error)


Message = Parcel | Started | End | Failure


# A connection's own `send` goes through dill, whose pickler is written in Python.
def send(connection: Connection, message: Message) -> None:
    connection.send_bytes(pickle.dumps(message, protocol=5))


def receive(connection: Connection) -> Message:
    return pickle.loads(connection.recv_bytes())
