"""Replacing, mapping and locking files, and reading and writing typed JSON."""

import errno
import fcntl
import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from msgspec import convert, to_builtins
from numpy.typing import DTypeLike

from tokenmill.core.errors import TokenmillError

PARTIAL_SUFFIX = ".partial"

MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # what reading JSON of another shape raises
Saved = TypeVar("Saved")
LOCK = ".lock"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


# The text goes through the standard library, because msgspec's JSON refuses a file name that is not UTF-8.
def write_json(path: Path, value: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, default=to_builtins).encode())


def read_json(path: Path, kind: type[Saved]) -> Saved:
    """Read a value of the given type. A missing key reads as its default, and a wrong one raises ValueError."""
    return convert(json.loads(path.read_bytes()), kind)


def map_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """Map the file's whole items as a read-only array, which indexes several times faster than `np.memmap`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
    return np.frombuffer(buffer, dtype, count=size // np.dtype(dtype).itemsize)


@contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Lock a folder, or raise `refusal`. The kernel releases the lock when its holder dies, so none goes stale."""
    with (folder / LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A holder that finished just now has unlinked this file, and a third may have made a new one.
            is_ours = os.path.samestat(os.fstat(lock.fileno()), os.stat(folder / LOCK))
        except OSError as error:
            is_ours = error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre without flock
        if not is_ours:
            raise TokenmillError(refusal)
        try:
            yield
        finally:
            (folder / LOCK).unlink(missing_ok=True)
