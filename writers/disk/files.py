"""Replacing, syncing and mapping files, and reading and writing typed JSON."""

import errno
import json
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from msgspec import convert, to_builtins
from msgspec.json import Encoder
from numpy.typing import DTypeLike

PARTIAL_SUFFIX = ".partial"

MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # what reading JSON of another shape raises
Saved = TypeVar("Saved")

_LOST_WRITE = (errno.EIO, errno.ENOSPC, errno.EDQUOT)


@contextmanager
def replacing(path: Path, by_many: bool = False, is_durable: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all and, if it is durable, that a power cut cannot take back.

    With `by_many`, other processes may be doing the same.
    """
    partial = path.with_name((f".{os.urandom(8).hex()}" if by_many else path.name) + PARTIAL_SUFFIX)
    try:
        partial.unlink(missing_ok=True)  # which may have another mode
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if is_durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Wait until the names in a folder are on the disk. Syncing a file does not cover its name."""
    try:
        sync_file(folder)
    except OSError as error:
        if error.errno in _LOST_WRITE:  # any other says that this file system, or this user, cannot sync a folder
            raise


def sync_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, where they are missing, and put their names on the disk."""
    missing = list(takewhile(lambda path: not path.is_dir(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Return `size` bytes, or fewer at the file's end. On a cluster's file system, one read may give fewer anywhere."""
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


def write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


# The text goes through the standard library, because msgspec's JSON refuses a file name that is not UTF-8.
def write_json(path: Path, value: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, default=to_builtins).encode())


def json_lines(values: Sequence[object]) -> list[bytes]:
    """Return the JSON of each of what may be millions of values, quickly unless one has a name that is not UTF-8."""
    try:
        return Encoder().encode_lines(values).splitlines()
    except UnicodeEncodeError:
        return [json.dumps(to_builtins(value)).encode() for value in values]


def read_json(path: Path, kind: type[Saved]) -> Saved:
    """Read a value of the given type. A missing key reads as its default, and a wrong one raises ValueError."""
    return convert(json.loads(path.read_bytes()), kind, str_keys=True)


def map_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """Map the file's whole items as a read-only array, which indexes several times faster than `np.memmap`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
    return np.frombuffer(buffer, dtype, count=size // np.dtype(dtype).itemsize)
