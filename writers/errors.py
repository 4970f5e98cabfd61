"""The errors that every layer raises, and how users' text gets into a message."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class TokenmillError(Exception):
    """A failure whose message says what went wrong, where, and what to do about it."""


class UsageError(TokenmillError, ValueError):
    """Arguments that cannot work, whatever the input holds."""


@contextmanager
def writing(path: Path, then: str) -> Iterator[None]:
    """Explains a failure of the disk. `then` is what to do once there is room."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise TokenmillError(f"The disk of {path} is full. Make room, and {then}.") from None
        raise TokenmillError(f"Cannot write {path}: {error.strerror or error}.") from None


def printable(text: str, max_chars: int | None = None) -> str:
    """Escape whatever a terminal would act on, and cut the text to `max_chars`."""
    if max_chars is not None and len(text) > max_chars:
        text = text[:max_chars] + "..."
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
