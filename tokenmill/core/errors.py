"""The errors that every layer raises, and the one for a missing extra."""

import errno
import re
import shlex
import shutil
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
_ADDRESS = re.compile(r" at 0x[0-9a-f]*")  # in an object's repr. It differs from run to run, and a store must not

# As in setup.cfg. tokenmill is on no index, so a command that named it would find nothing, or a stranger's package.
EXTRAS = {"mindrecord": "mindspore>=2.10,<3", "report": "matplotlib>=3.8", "s3": "s3fs>=2025.3.2"}


class TokenmillError(Exception):
    """A failure whose message says what went wrong, where, and what to do about it."""


class UsageError(TokenmillError, ValueError):
    """Arguments that cannot work, whatever the input holds."""


@contextmanager
def writing(path: Path, then: str) -> Iterator[None]:
    """Turn a failure of the disk into a clear error. `then` is what the user should do once the disk is in order."""
    try:
        yield
    except OSError as error:
        if getattr(error, "is_callers", False):
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise TokenmillError(f"The disk of {path} is full. Make room, and {then}.") from None
        raise TokenmillError(f"Cannot write {path}: {error.strerror or error}. Mend that, and {then}.") from None


def of_the_caller(items: Iterable[Item]) -> Iterator[Item]:
    """Iterate over a caller's own rows. An error of theirs passes `writing` as it is."""
    try:
        yield from items
    except OSError as error:
        error.is_callers = True  # type: ignore[attr-defined]
        raise


class BadRow(Exception):
    """An error that makes one row bad. It is counted under `reason`, and `problem` says what is wrong with the row."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(reason, problem)
        self.reason = reason
        self.problem = problem

    def __str__(self) -> str:
        return self.problem


def users_traceback(error: BaseException) -> str:
    """Return the traceback from the first frame that is not ours. If all are, the fault is ours and all are shown."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("tokenmill."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__)).rstrip()


def as_bad_row(error: Exception) -> BadRow:
    """Return what an exception says about the row that raised it. One that is no fault of the row is raised again."""
    if isinstance(error, TokenmillError | MemoryError | BdbQuit):
        raise error
    if isinstance(error, BadRow):
        return BadRow(error.reason, _ADDRESS.sub("", str(error.problem)))  # a traceback would keep its frames alive
    if isinstance(error, UnicodeEncodeError) and error.reason == "surrogates not allowed":
        return BadRow("lone_surrogate", "it has half of a surrogate pair, which is not text.")
    return BadRow("reader_error", "the reader raised an error.\n" + _ADDRESS.sub("", users_traceback(error)))


def install_hint(extra: str) -> str:
    """Return a sentence with the command that installs an extra into the running environment, activated or not."""
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    elif shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = ["pip", "--python", sys.executable, "install"]
    return f"Install it with: {shlex.join([*installer, EXTRAS[extra]])}"
