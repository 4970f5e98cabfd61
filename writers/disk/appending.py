"""Files that are only ever appended to."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32
from msgspec import Struct

_BACKGROUND_SYNC_BYTES = 8 << 20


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

    def append(self, data: bytes | np.ndarray) -> None:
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
