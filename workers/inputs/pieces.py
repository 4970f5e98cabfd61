"""A piece: the rows of a file that start between two fixed offsets of its decompressed bytes.

The cuts depend on nothing else, so neither workers, compression nor a resume can change what a piece holds.
"""

import math
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pickle import PickleBuffer
from typing import Any, NamedTuple

from msgspec import Struct

from tokenmill.core.counts import Position, Span
from tokenmill.workers.inputs.chunks import CHUNK_BYTES, Chunks
from tokenmill.workers.inputs.file_state import FileState, unreadable
from tokenmill.workers.inputs.formats.row_format import RECORDS, Row, RowFormat
from tokenmill.workers.inputs.input_file import BUFFER_BYTES
from tokenmill.workers.inputs.read_ahead import Item
from tokenmill.writers.disk.files import read_at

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
    unread: tuple[str, ...] = ()  # the columns of a table that are not decoded
    notices: tuple[tuple[str, str], ...] = ()  # that hold for all of its rows, each with its detail
    # Its lines less its rows: those lost to the damage, if that is known. In a store, a line has any number of samples.
    other_lines: int = 0

    span: Span | None = None  # of the file's bytes, for its checksum
    is_unverified: bool = False  # its rows may be garbled, and only a checksum further on will tell


class Range(Struct):
    """Where a piece lies that the worker reads for itself."""

    def read(self, max_row_bytes: int) -> tuple[Any, Span | None]:
        """Return what the piece's format splits into rows, and the span of the file that this came from."""
        raise NotImplementedError


class ByteRange(Range):
    """The rows of a plain file that start in this range."""

    path: str
    state: FileState
    start: int
    stop: int

    def read(self, max_row_bytes: int) -> tuple[bytes, Span | None]:
        try:
            with open(self.path, "rb", BUFFER_BYTES) as file:
                if self.start:
                    file.seek(self.start - 1)
                    file.readline(self.stop - self.start + 1)  # the end of a row that an earlier piece has
                start, data, span = file.tell(), b"", None
                if start < self.stop:
                    file.seek(self.stop - 1)
                    end = file.readline(max_row_bytes + _OVER_BYTES + 1)
                    data = read_at(file.fileno(), self.stop - 1 + len(end) - start, start)
                    span = Span.of(data, start)
                    while not end.endswith(b"\n") and (end := file.readline(CHUNK_BYTES)):  # of a row that is cut off
                        span = span.extended(end)
                self.state.require_of(file.fileno(), self.path)
                return data, span
        except OSError as error:
            raise unreadable(self.path, error) from None


@dataclass(slots=True)
class Piece:
    """Some rows of one input, or where to read them. `size` is roughly how many bytes the rows have."""

    place: Place
    format: RowFormat = RECORDS
    content: Range | PickleBuffer | bytes | list[Row] = field(default_factory=list)
    size: int = 0

    @property
    def position(self) -> Position:
        return Position(self.place.file, self.place.number)

    @property
    def input_bytes(self) -> int:
        return self.place.input_bytes

    def rows(self, max_row_bytes: int) -> list[Row]:
        """Return the unparsed rows, blank lines included."""
        return self.split(self.read(max_row_bytes)[0], max_row_bytes)

    def read(self, max_row_bytes: int) -> tuple[Any, Place]:
        """Return what the format splits, or the rows if they were never bytes; and the place with the span read."""
        place = self.place
        if isinstance(self.content, list):
            return self.content, place
        if isinstance(self.content, Range):
            data, span = self.content.read(max_row_bytes)
            place = place._replace(span=span)
        else:
            data = bytes(self.content)
        return data.removeprefix(BOM_UTF8) if place.is_first and isinstance(data, bytes) else data, place

    def split(self, contents: Any, max_row_bytes: int) -> list[Row]:
        return contents if isinstance(contents, list) else self.format.split(contents, max_row_bytes)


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
