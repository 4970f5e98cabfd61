"""A piece: the rows of a file that start between two fixed offsets of its decompressed bytes.

The cuts depend on nothing else, so neither workers, compression nor a resume can change what a piece holds.
"""

import math
import os
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pickle import PickleBuffer
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from tokenmill.core.counts import Position
from tokenmill.core.errors import TokenmillError
from tokenmill.workers.inputs.chunks import Chunks
from tokenmill.workers.inputs.file_state import FileState
from tokenmill.workers.inputs.formats.format import RECORDS, Format, Row
from tokenmill.workers.inputs.read_ahead import Item

PIECE_BYTES = 1 << 20
# A row is cut off this far past the limit, so that it is still over without its BOM and line end.
_OVER_BYTES = 8
# The consumer's work is mostly for each batch, and a worker's memory grows with the batch.
_PIECES_PER_BATCH = 4
# Tiny files share a batch, but not so many that a small input leaves workers idle.
_MAX_PIECES_PER_BATCH = 256


class Place(NamedTuple):
    """Which piece of which input. A piece without rows may report `damage`, or why a member is `skipped`."""

    file: int
    number: int
    input_bytes: int = 0
    member: str | None = None
    is_first: bool = False  # of its file or member
    is_last: bool = False  # of its file
    damage: str | None = None
    skipped: str | None = None
    notes: tuple[str, ...] = ()  # for the user, who is told each once in a run
    notices: tuple[tuple[str, str], ...] = ()  # that hold for all of its rows, each with its detail
    lost_rows: int = 0  # to the damage, if that is known; the file then goes on after them


class ByteRange(NamedTuple):
    """A piece of a plain file, which the worker reads for itself."""

    path: str
    state: FileState
    start: int
    stop: int

    def read(self, max_row_bytes: int) -> bytes:
        try:
            with open(self.path, "rb") as file:
                if self.start:
                    file.seek(self.start - 1)
                    file.readline(self.stop - self.start + 1)  # the end of a row that an earlier piece has
                start = file.tell()
                data = b""
                if start < self.stop:
                    file.seek(self.stop - 1)
                    stop = self.stop - 1 + len(file.readline(max_row_bytes + _OVER_BYTES + 1))
                    data = os.pread(file.fileno(), stop - start, start)
                self.state.require_of(file.fileno(), self.path)
                return data
        except OSError as error:
            raise TokenmillError(f"Cannot read {self.path}: {error.strerror}.") from None


@dataclass(slots=True)
class Piece:
    """Some rows of one input, or where to read them. `size` is roughly how many bytes the rows have."""

    place: Place
    format: Format = RECORDS
    content: ByteRange | PickleBuffer | bytes | list[Row] = field(default_factory=list)
    size: int = 0

    @property
    def position(self) -> Position:
        return Position(self.place.file, self.place.number)

    @property
    def input_bytes(self) -> int:
        return self.place.input_bytes

    def rows(self, max_row_bytes: int) -> list[Row]:
        """Return the unparsed rows, blank lines included."""
        return self.split(self.load(max_row_bytes), max_row_bytes)

    def load(self, max_row_bytes: int) -> bytes | list[Row]:
        if isinstance(self.content, ByteRange):
            return self.content.read(max_row_bytes)
        return self.content if isinstance(self.content, list) else bytes(self.content)

    def split(self, loaded: bytes | list[Row], max_row_bytes: int) -> list[Row]:
        if isinstance(loaded, list):
            return loaded
        return self.format.split(loaded.removeprefix(BOM_UTF8) if self.place.is_first else loaded, max_row_bytes)


def digest_of(loaded: bytes | list[Row]) -> int:
    """Hash what a piece holds, so that a resume can tell whether the file still has it."""
    return xxh3_64_intdigest(loaded if isinstance(loaded, bytes) else repr(loaded).encode())


def batch_bytes(bytes_left: float = math.inf, workers: int = 1) -> int:
    """Return the size at which a batch is full. Near the input's end it shrinks, so that workers finish together."""
    return int(min(max(bytes_left / workers / 4, PIECE_BYTES / 2), _PIECES_PER_BATCH * PIECE_BYTES - PIECE_BYTES / 2))


def batched(
    found: Iterable[Item], full_bytes: Callable[[Item], int] = lambda last: batch_bytes(0)
) -> Iterator[list[Item]]:
    """Group pieces into batches: the smallest ones, unless `full_bytes` says more for a batch that ends in a piece."""
    batch: list[Item] = []
    size = 0
    for piece in found:
        batch.append(piece)
        size += piece.size
        if size >= full_bytes(piece) or len(batch) == _MAX_PIECES_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def cut(chunks: Chunks, piece_bytes: int, max_row_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the bytes of each piece of a stream. If the stream breaks, its whole rows come first."""
    start = length = 0
    held: list[bytes] = []
    try:
        for chunk in chunks:
            while end := chunk.find(b"\n", max(piece_bytes - start % piece_bytes - length - 1, 0)) + 1:
                yield start // piece_bytes, b"".join([*held, chunk[:end]])
                start += length + end
                held, length, chunk = [], 0, chunk[end:]
            if length <= piece_bytes + max_row_bytes + _OVER_BYTES:
                held.append(chunk)
            length += len(chunk)
    except Exception:
        rows, line_end, _ = b"".join(held).rpartition(b"\n")
        yield start // piece_bytes, rows + line_end
        raise
    yield start // piece_bytes, b"".join(held)
