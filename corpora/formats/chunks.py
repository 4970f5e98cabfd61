"""A stream of bytes as an iterator of chunks, decompressed if its first bytes say so."""

import bz2
import io
import lzma
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from backports import zstd
from isal import igzip, isal_zlib

CHUNK_BYTES = 1 << 18
READ_ERRORS: tuple[Any, ...] = (OSError, EOFError, isal_zlib.error, lzma.LZMAError, zstd.ZstdError)

Chunks = Iterator[bytes]

_LONGEST_ZSTD_WINDOW = {zstd.DecompressionParameter.window_log_max: 31}
_DECOMPRESSORS: dict[re.Pattern[bytes], Callable[[Any], Any]] = {
    re.compile(rb"\x1f\x8b"): igzip.open,
    # The second form is a skippable frame, which pzstd starts with.
    re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"): partial(zstd.open, options=_LONGEST_ZSTD_WINDOW),
    re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"): bz2.open,
    re.compile(rb"\xfd7zXZ\x00"): lzma.open,
}


class ChunkReader(io.RawIOBase):
    """A file object over chunks, for the libraries that want one. `position` counts the bytes handed out."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")
        self.position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        self.position += count
        return count


def chunks_of(file: Any) -> Chunks:
    """`read1` hands over what it has, so that all before a damaged spot is read."""
    return iter(partial(file.read1, CHUNK_BYTES), b"")


def peek(chunks: Chunks, size: int) -> tuple[bytes, Chunks]:
    """The first `size` bytes, or all if there are fewer, and the stream again from its start."""
    held: list[bytes] = []
    try:
        while sum(map(len, held)) < size and (chunk := next(chunks, None)) is not None:
            held.append(chunk)
    except READ_ERRORS as error:
        chunks = _raising(error)
    return b"".join(held)[:size], chain(held, chunks)


def _raising(error: Exception) -> Chunks:
    yield from ()
    raise error


def decompressed(chunks: Chunks) -> tuple[Chunks, bool]:
    """The stream's contents, and whether they were compressed. A file's name is too often wrong to go by."""
    head, chunks = peek(chunks, 10)
    for magic, decompressor in _DECOMPRESSORS.items():
        if magic.match(head):
            return chunks_of(decompressor(io.BufferedReader(ChunkReader(chunks)))), True
    return chunks, False
