"""The three ways in which a store's files are touched: appended to, swapped in, and mapped."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import DTypeLike, NDArray

PARTIAL_SUFFIX = ".partial"


class GrowingFile:
    """A file that is only ever appended to, and that knows its size and checksum."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self.crc32 = 0
        # A fresh inode: truncating the old one would crash whoever still has it mapped.
        path.unlink(missing_ok=True)
        self._file = path.open("wb")

    def append(self, data: bytes | NDArray[Any]) -> None:
        buffer = data if isinstance(data, bytes) else data.data
        self.size += self._file.write(buffer)
        self.crc32 = crc32(buffer, self.crc32)

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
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


def map_array(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    """A read-only array over the file's whole items. A plain array indexes several times faster than `np.memmap`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
    return np.frombuffer(buffer, dtype, count=size // np.dtype(dtype).itemsize)
