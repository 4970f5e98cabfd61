"""The three ways in which a store's files are touched: appended to, swapped in, and mapped."""

import json
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from isal.isal_zlib import crc32
from msgspec import Struct, convert, to_builtins
from numpy.typing import DTypeLike, NDArray

PARTIAL_SUFFIX = ".partial"
_BACKGROUND_SYNC_BYTES = 8 << 20

Saved = TypeVar("Saved")


class Checksum(Struct):
    """A file's size, and its CRC-32 as eight hexadecimal digits."""

    bytes: int
    crc32: str


class GrowingFile:
    """A file that is only ever appended to, and that knows its size and checksum."""

    def __init__(self, path: Path, checksum: Checksum | None = None) -> None:
        """Start the file anew or, given a `checksum` that it once had, cut it back to that point."""
        self.path = path
        self.size = checksum.bytes if checksum else 0
        self.crc32 = int(checksum.crc32, 16) if checksum else 0
        if checksum:
            os.truncate(path, self.size)
        else:
            path.unlink(missing_ok=True)  # a fresh inode: emptying the old one would crash whoever has it mapped
        self._file = path.open("ab")
        self._background = ThreadPoolExecutor(max_workers=1)
        self._syncing: Future[None] | None = None
        self._synced_bytes = self.size

    @property
    def checksum(self) -> Checksum:
        return Checksum(self.size, f"{self.crc32:08x}")

    def append(self, data: bytes | NDArray[Any]) -> None:
        buffer = data if isinstance(data, bytes) else data.data
        self.size += self._file.write(buffer)
        self.crc32 = crc32(buffer, self.crc32)
        if self.size - self._synced_bytes >= _BACKGROUND_SYNC_BYTES and (not self._syncing or self._syncing.done()):
            # Left to the end, waiting for the disk was a seventh of a run.
            self._await_background_sync()
            self._syncing, self._synced_bytes = self._background.submit(self._write_out), self.size

    def sync(self) -> None:
        self._file.flush()
        self._await_background_sync()
        os.fsync(self._file.fileno())

    def _write_out(self) -> None:
        os.fsync(self._file.fileno())
        if hasattr(os, "posix_fadvise"):  # the same few pages then serve the whole run, and the input stays cached
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _await_background_sync(self) -> None:
        if self._syncing:
            self._syncing.result()  # the kernel reports a failed write to one caller only

    def close(self) -> None:
        self._background.shutdown()
        self._file.close()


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


# The text goes through the standard library, because msgspec's JSON refuses a file name that is not UTF-8.
def write_json(path: Path, value: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, default=to_builtins).encode())


def read_json(path: Path, kind: type[Saved]) -> Saved:
    """Read a value of the given type. A missing key reads as its default, and a wrong one raises ValueError."""
    return convert(json.loads(path.read_bytes()), kind)


def map_array(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    """A read-only array over the file's whole items. A plain array indexes several times faster than `np.memmap`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
    return np.frombuffer(buffer, dtype, count=size // np.dtype(dtype).itemsize)
