"""Files that are only ever appended to. Threads write them in aligned blocks, with direct I/O on a local disk.

Direct I/O costs a fraction of the CPU time of the page cache, and leaves that cache to the input. But over a network,
each direct write waits for the server.
"""

import ctypes
import errno
import mmap
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32, crc32_combine
from msgspec import Struct

from tokenmill.core.lease import Lease
from tokenmill.writers.disk.files import read_at, write_all

ALIGNMENT = mmap.PAGESIZE
MIN_THREADS = 2  # a direct write waits for the disk, so one thread copies while another waits

_BUFFER_BYTES = 2 << 20  # a huge page
_MAX_RESERVED_BYTES = 128 << 20
_WRITE_OUT_BYTES = 8 << 20
# `os.posix_fallocate` falls back on writing zeros, which could land on what another thread has written.
_fallocate = getattr(ctypes.CDLL(None), "fallocate", lambda *arguments: -1)
_spare_buffers: list[np.ndarray] = []  # shared by all files, since few of them are written at any moment

HELD_BYTES = 1 << 20  # small appends are gathered until there are this many
_MAX_BLOCK_BYTES = 8 << 20
MIN_LENT_BYTES = 1 << 19  # fewer are copied sooner than they are handed to a thread


class Block(NamedTuple):
    """The bytes to write at `offset`, in two parts. `lease` is released once `body` has been copied."""

    offset: int
    head: bytearray
    body: bytes | memoryview
    lease: Lease | None


@cache
def is_local_disk(device: int, mounts: Path = Path("/proc/self/mountinfo")) -> bool:
    lines = mounts.read_text(errors="replace").splitlines() if mounts.exists() else []
    own = (line for line in lines if line.split()[2] == f"{os.major(device)}:{os.minor(device)}")
    return any(line.partition(" - ")[2].startswith(("ext4 ", "xfs ")) for line in own)


class BlockWriter:
    """An open file, and the threads that write to it. After any failure, every later call raises that error."""

    def __init__(self, path: Path, max_threads: int) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._path = path.absolute()
        self._max_threads = max_threads
        self._direct: int | None = None
        self._is_direct = hasattr(os, "O_DIRECT") and is_local_disk(os.fstat(self.descriptor).st_dev)
        self._error: Exception | None = None
        self._reserving = threading.Lock()
        self._reserved_bytes = 0
        self._forget_threads()

    def submit(self, block: Block) -> None:
        """Hand a block to a thread, waiting if all are busy. Its offset and its size must be aligned."""
        while self._in_flight == self._max_threads or not self._done.empty():
            self._done.get()
            self._in_flight -= 1
        self._raise_failure()
        if self._in_flight == len(self._threads):
            self._start_thread()
        if block.lease:
            block.lease.hold()
        self._in_flight += 1
        self._blocks.put(block)

    def settle(self, tail: bytearray, offset: int, sync: bool) -> None:
        """Wait for all blocks, and end the file with `tail` at `offset`. With `sync`, wait for the disk too."""
        self._end_threads()
        self._raise_failure()
        try:
            write_all(self.descriptor, memoryview(bytes(tail)), offset)
            if self._reserved_bytes:
                os.ftruncate(self.descriptor, offset + len(tail))
                self._reserved_bytes = 0
            if sync:
                os.fsync(self.descriptor)
        except OSError as error:
            self._error = error  # Linux reports a lost write once, and a second fsync would succeed
            raise

    def close(self) -> None:
        self._end_threads()
        if self._direct is not None:
            os.close(self._direct)
        os.close(self.descriptor)

    def _raise_failure(self) -> None:
        if self._error:
            raise self._error

    def _start_thread(self) -> None:
        if self._is_direct and self._direct is None:
            try:
                self._direct = os.open(self._path, os.O_WRONLY | os.O_DIRECT)
            except OSError:
                self._is_direct = False
        thread = threading.Thread(target=self._serve, args=(self._blocks, self._done), daemon=True)
        thread.start()
        self._threads.append(thread)

    def _end_threads(self) -> None:
        self._blocks.put(None)
        for thread in self._threads:
            thread.join()
        self._forget_threads()

    def _forget_threads(self) -> None:
        # Plain queues, because an executor's futures would take a good part of the consumer's time.
        self._blocks: SimpleQueue[Block | None] = SimpleQueue()
        self._done: SimpleQueue[None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._in_flight = 0

    def _serve(self, blocks: SimpleQueue[Block | None], done: SimpleQueue[None]) -> None:
        while block := blocks.get():
            try:
                self._write_block(block)
            except Exception as error:
                self._error = self._error or error
            if block.lease:
                block.lease.release()
            del block  # or its bytes would be kept until the next one comes
            done.put(None)
        blocks.put(None)  # for the next thread

    def _write_block(self, block: Block) -> None:
        """Write a block through an aligned buffer, which direct I/O needs."""
        try:
            buffer = _spare_buffers.pop()
        except IndexError:
            buffer = _aligned_buffer()
        filled, rest, offset = len(block.head), memoryview(block.body), block.offset
        _copy(block.head, buffer[:filled])
        while rest:
            end = min(filled + len(rest), len(buffer))
            _copy(rest[: end - filled], buffer[filled:end])
            self._write(buffer.data[:end], offset)
            filled, rest, offset = 0, rest[end - filled :], offset + end
        _spare_buffers.append(buffer)

    def _write(self, data: memoryview, offset: int) -> None:
        end = offset + len(data)
        if self._is_direct and self._direct is not None:
            self._reserve(offset, end)
            try:
                return write_all(self._direct, data, offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._is_direct = False  # some file systems take the flag, and then refuse the write
        write_all(self.descriptor, data, offset)
        if end // _WRITE_OUT_BYTES > offset // _WRITE_OUT_BYTES:  # or a checkpoint would wait for all of it at once
            os.fsync(self.descriptor)
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _reserve(self, offset: int, end: int) -> None:
        """Allocate space ahead, since ext4 runs direct writes that extend a file one at a time. This may fail."""
        with self._reserving:
            if end > self._reserved_bytes:
                disk = os.fstatvfs(self.descriptor)
                spare_bytes = disk.f_bavail * disk.f_frsize // 1024  # other files and shards need the disk too
                self._reserved_bytes = end + min(end // 4, _MAX_RESERVED_BYTES, spare_bytes)
                _fallocate(self.descriptor, 0, ctypes.c_int64(offset), ctypes.c_int64(self._reserved_bytes - offset))


def _aligned_buffer() -> np.ndarray:
    """Return a buffer for direct I/O. A huge page is pinned at once, and is one segment for the disk."""
    pages = mmap.mmap(-1, 2 * _BUFFER_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    buffer = np.frombuffer(pages, np.uint8)
    return buffer[-buffer.ctypes.data % _BUFFER_BYTES :][:_BUFFER_BYTES]


def _copy(source: bytes | bytearray | memoryview, target: np.ndarray) -> None:
    target[:] = np.frombuffer(source, np.uint8)  # NumPy lets go of the GIL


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
