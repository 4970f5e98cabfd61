"""A piece: the rows of a file that start between two fixed offsets of its decompressed bytes.

The cuts depend on nothing else, so neither workers nor compression can change what a piece holds.
"""

import io
import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pickle import PickleBuffer
from typing import Any, NamedTuple

from tokenmill.corpora.formats.chunks import Chunks
from tokenmill.writers.errors import TokenmillError

PIECE_BYTES = 1 << 20
# Tiny files share a batch, but not so many that a small input leaves workers idle.
_MAX_PIECES_PER_BATCH = 256


class Syntax(Enum):
    JSON = auto()
    TEXT = auto()
    PARSED = auto()


class ByteRange(NamedTuple):
    """A piece of a plain file, which the worker reads for itself."""

    path: str
    file_bytes: int
    start: int
    stop: int

    def read(self) -> bytes:
        try:
            with open(self.path, "rb") as file:
                if os.fstat(file.fileno()).st_size != self.file_bytes:
                    raise TokenmillError(f"{self.path} changed while it was read. Run again when it is complete.")
                if self.start:
                    file.seek(self.start - 1)
                    file.readline(self.stop - self.start + 1)  # the end of a row that an earlier piece has
                data = file.read(self.stop - file.tell())
                return data + file.readline() if data and not data.endswith(b"\n") else data
        except OSError as error:
            raise TokenmillError(f"Cannot read {self.path}: {error.strerror}.") from None


class Piece(NamedTuple):
    """`input_bytes` is its share of the file on disk, for the progress bar."""

    file: int
    number: int
    input_bytes: int
    syntax: Syntax
    content: ByteRange | PickleBuffer | list[Any]

    @property
    def size(self) -> int:
        return memoryview(self.content).nbytes if isinstance(self.content, PickleBuffer) else self.input_bytes

    def rows(self) -> list[Any]:
        """The unparsed rows, blank lines included. As in Python's text mode, a lone CR ends a line too."""
        if isinstance(self.content, list):
            return self.content
        data = self.content.read() if isinstance(self.content, ByteRange) else bytes(self.content)
        if self.number == 0:
            data = data.removeprefix(BOM_UTF8)
        return data.splitlines() if b"\r" in data else io.BytesIO(data).readlines()  # the second is 5 times faster


def cut(chunks: Chunks) -> Iterator[tuple[int, bytes]]:
    """The number and the bytes of each piece of a stream."""
    start = held_bytes = 0
    held: list[bytes] = []
    for chunk in chunks:
        while end := chunk.find(b"\n", max(PIECE_BYTES - start % PIECE_BYTES - held_bytes - 1, 0)) + 1:
            yield start // PIECE_BYTES, b"".join([*held, chunk[:end]])
            start += held_bytes + end
            held, held_bytes, chunk = [], 0, chunk[end:]
        held.append(chunk)
        held_bytes += len(chunk)
    yield start // PIECE_BYTES, b"".join(held)


def batched(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += piece.size
        if size >= PIECE_BYTES // 2 or len(batch) == _MAX_PIECES_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
