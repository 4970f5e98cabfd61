"""A piece: the rows of a file that start between two fixed offsets of its decompressed bytes.

The cuts depend on nothing else, so neither workers, compression nor a resume can change what a piece holds.
"""

import io
import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pickle import PickleBuffer
from typing import Any, NamedTuple

from tokenmill.corpora.errors import Unreadable
from tokenmill.corpora.formats.chunks import Chunks
from tokenmill.workers.results import Place
from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.identity import CutRule

PIECE_BYTES = 1 << 20
# Tiny files share a batch, but not so many that a small input leaves workers idle.
_MAX_PIECES_PER_BATCH = 256
# A row is cut off this far past the limit, so that it is still over without its BOM and line end.
_OVER_BYTES = 8


class InputOptions(NamedTuple):
    """How input files are to be read: what a rule can take as a row, and how the files are cut."""

    json: bool  # lines are parsed as JSON
    text: bool  # a .txt file holds a row on each line
    arrays: bool  # a row may be a JSON array
    columns: Sequence[str]  # of a table, only these are read; none stands for all
    encoding: str | None
    max_row_bytes: int
    cut_rule: CutRule

    def cut_by(self, saved: CutRule) -> "InputOptions":
        """Return these options with the cut rule that a build was begun with."""
        if saved.version > self.cut_rule.version:
            raise TokenmillError(
                "A later tokenmill began this build, and cut its input in another way. "
                "Upgrade, or start again with --overwrite."
            )
        return self._replace(cut_rule=saved)


class Syntax(Enum):
    JSON = auto()
    TEXT = auto()
    ARTICLE = auto()
    ARROW = auto()
    PARSED = auto()


class ByteRange(NamedTuple):
    """A piece of a plain file, which the worker reads for itself."""

    path: str
    file_bytes: int
    start: int
    stop: int

    def read(self, max_row_bytes: int) -> bytes:
        try:
            with open(self.path, "rb") as file:
                if os.fstat(file.fileno()).st_size != self.file_bytes:
                    raise TokenmillError(f"{self.path} changed while it was read. Run again when it is complete.")
                if self.start:
                    file.seek(self.start - 1)
                    file.readline(self.stop - self.start + 1)  # the end of a row that an earlier piece has
                start = file.tell()
                if start >= self.stop:
                    return b""
                file.seek(self.stop - 1)
                stop = self.stop - 1 + len(file.readline(max_row_bytes + _OVER_BYTES + 1))
                return os.pread(file.fileno(), stop - start, start)
        except OSError as error:
            raise TokenmillError(f"Cannot read {self.path}: {error.strerror}.") from None


@dataclass
class Piece:
    """`size` is roughly how many bytes its rows have."""

    place: Place
    syntax: Syntax = Syntax.PARSED
    content: ByteRange | PickleBuffer | bytes | list[Any] = field(default_factory=list)
    size: int = 0

    def rows(self, max_row_bytes: int) -> list[Any]:
        """The unparsed rows, blank lines included."""
        if isinstance(self.content, list):
            return self.content
        data = self.content.read(max_row_bytes) if isinstance(self.content, ByteRange) else bytes(self.content)
        if self.syntax is Syntax.ARROW:
            from tokenmill.corpora.formats.tables import table_rows

            return table_rows(data, max_row_bytes)
        return _split_lines(data.removeprefix(BOM_UTF8) if self.place.is_first else data, max_row_bytes)


def _split_lines(data: bytes, max_row_bytes: int) -> list[Any]:
    """As in Python's text mode, a lone CR ends a line too. A line may keep its LF."""
    if len(data) <= max_row_bytes:
        return data.splitlines() if b"\r" in data else io.BytesIO(data).readlines()  # 5 times faster
    lines: list[Any] = []
    for line in io.BytesIO(data):
        too_large = len(line) - line[-2:].count(b"\r") - line.endswith(b"\n") > max_row_bytes
        lines += [Unreadable.too_large(line, max_row_bytes)] if too_large else line.splitlines()
    return lines


def cut(chunks: Chunks, piece_bytes: int, max_row_bytes: int) -> Iterator[tuple[int, bytes]]:
    """The number and the bytes of each piece of a stream. If the stream breaks, its whole rows come first."""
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
