"""Files that are only ever appended to."""

import os
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32, crc32_combine
from msgspec import Struct

from tokenmill.core.lease import Lease
from tokenmill.writers.disk.blocks import ALIGNMENT, MIN_THREADS, Block, BlockWriter
from tokenmill.writers.disk.files import read_at

HELD_BYTES = 1 << 20  # small appends are gathered until there are this many
_MAX_BLOCK_BYTES = 8 << 20
MIN_LENT_BYTES = 1 << 19  # fewer are copied sooner than they are handed to a thread


class Checksum(Struct):
    """A file's size, and its CRC-32 as eight hexadecimal digits."""

    bytes: int
    crc32: str


class GrowingFile:
    """A file that is only ever appended to, and that knows its size and checksum.

    Threads write it, so it holds just what was appended only after `sync` or `close`. Those raise if a write failed.
    """

    def __init__(self, path: Path, checksum: Checksum | None = None, threads: int = MIN_THREADS) -> None:
        """Start the file anew or, given a `checksum` that it once had, cut it back to that point."""
        self.path = path
        self.size = checksum.bytes if checksum else 0
        self._crc32 = int(checksum.crc32, 16) if checksum else 0
        if checksum:
            os.truncate(path, self.size)
        else:
            path.unlink(missing_ok=True)  # a fresh inode: emptying the old one would crash whoever has it mapped
        self._writer = BlockWriter(path, threads)
        self._is_closed = False
        # The file's last bytes, which no thread has been given. They begin at an aligned offset.
        self._held_at = self.size - self.size % ALIGNMENT
        self._held = bytearray(read_at(self._writer.descriptor, self.size - self._held_at, self._held_at))

    @property
    def checksum(self) -> Checksum:
        return Checksum(self.size, f"{self._crc32:08x}")

    def append(self, data: bytes | np.ndarray, data_crc32: int | None = None, lease: Lease | None = None) -> None:
        """Append the data. With its CRC-32 and a lease on it, the calling thread need not read it at all."""
        if self._is_closed:
            raise ValueError(f"{self.path} is closed.")
        rest = memoryview(data if isinstance(data, bytes) else data.data).cast("B")
        self.size += len(rest)
        self._crc32 = (
            crc32(rest, self._crc32) if data_crc32 is None else crc32_combine(self._crc32, data_crc32, len(rest))
        )
        while len(self._held) + len(rest) >= HELD_BYTES or (lease and len(rest) >= MIN_LENT_BYTES):
            size = min(len(self._held) + len(rest), _MAX_BLOCK_BYTES) // ALIGNMENT * ALIGNMENT
            body, rest = rest[: size - len(self._held)], rest[size - len(self._held) :]
            self._writer.submit(Block(self._held_at, self._held, body if lease else bytes(body), lease))
            self._held_at, self._held = self._held_at + size, bytearray()
        self._held += rest

    def sync(self) -> None:
        """Wait until all that was appended is on the disk."""
        self._writer.settle(self._held, self._held_at, sync=True)
        whole = len(self._held) // ALIGNMENT * ALIGNMENT
        self._held_at, self._held = self._held_at + whole, self._held[whole:]

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            try:
                self._writer.settle(self._held, self._held_at, sync=False)
            finally:
                self._writer.close()
