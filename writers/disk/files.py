"""Replacing, syncing, mapping and locking files, and reading and writing typed JSON."""

import errno
import fcntl
import json
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from msgspec import convert, to_builtins
from msgspec.json import Encoder
from numpy.typing import DTypeLike
from xxhash import xxh32_hexdigest

from tokenmill.core.errors import TokenmillError

PARTIAL_SUFFIX = ".partial"

MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # what reading JSON of another shape raises
Saved = TypeVar("Saved")
LOCK = ".lock"

_LOST_WRITE = (errno.EIO, errno.ENOSPC, errno.EDQUOT)
_LOCK_IS_HELD = (errno.EWOULDBLOCK, errno.EACCES)  # the second where flock is made of record locks, as on SMB
_MAX_LOCK_TRIES = 3
_LOCK_PATIENCE_S, _LOCK_POLL_S = 3.0, 0.02


@contextmanager
def replacing(path: Path, by_many: bool = False) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, and that a power cut cannot take back.

    With `by_many`, other processes may be doing the same.
    """
    partial = path.with_name((f".{os.urandom(8).hex()}" if by_many else path.name) + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Wait until the names in a folder are on the disk. Syncing a file does not cover its name."""
    try:
        _sync(folder)
    except OSError as error:
        if error.errno in _LOST_WRITE:  # any other says that this file system, or this user, cannot sync a folder
            raise


def sync_tree(folder: Path) -> None:
    """Wait until a folder and everything in it are on the disk."""
    for path in [*folder.rglob("*"), folder]:
        (sync_folder if path.is_dir() else _sync)(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, where they are missing, and put their names on the disk."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def stamp_of(*facts: object) -> str:
    """Hash a file's size and times. While its stamp is the same, its bytes need not be hashed again."""
    return xxh32_hexdigest(repr(facts).encode())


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
    return convert(json.loads(path.read_bytes()), kind)


def map_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """Map the file's whole items as a read-only array, which indexes several times faster than `np.memmap`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
    return np.frombuffer(buffer, dtype, count=size // np.dtype(dtype).itemsize)


@contextmanager
def waiting_for_lock(path: Path) -> Iterator[bool]:
    """Wait for the lock of a file, which stays. Yield False on a file system without locks."""
    with path.open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            is_locked = False
        else:
            is_locked = True
        yield is_locked


@contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Lock a folder, or raise `refusal` if another process holds it. On a file system without locks, just go on.

    The kernel releases the lock when its holder dies, so none goes stale. But the holder's children share the lock
    and die a moment later, so it is waited for a little.
    """
    for tries_left in reversed(range(_MAX_LOCK_TRIES)):
        with (folder / LOCK).open("ab") as lock:
            deadline = time.monotonic() + _LOCK_PATIENCE_S
            while _is_held_elsewhere(lock):
                if time.monotonic() > deadline:
                    raise TokenmillError(refusal)
                time.sleep(_LOCK_POLL_S)
            # A holder that finished just now has unlinked this file. But some file systems have no stable inodes.
            if tries_left and not _is_at(lock, folder / LOCK):
                folder.mkdir(exist_ok=True)  # an export also removes its folder
                continue
            try:
                yield
            finally:
                (folder / LOCK).unlink(missing_ok=True)
            return


def _is_held_elsewhere(lock: BinaryIO) -> bool:
    """Try to take the lock, and tell whether another process has it."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # having no locks is ENOSYS on Lustre, ENOLCK on NFS, 524 on Cray's DVS ...
        return error.errno in _LOCK_IS_HELD
    return False


def _is_at(file: BinaryIO, path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False
