"""What a caller hands to `stream` in place of paths: its own rows, or an open file."""

import io
import pickle
from collections.abc import Iterable, Iterator
from itertools import repeat, takewhile
from typing import Any, BinaryIO, NamedTuple

from tokenmill.corpora.formats.chunks import CHUNK_BYTES, ChunkReader
from tokenmill.corpora.formats.pieces import Piece, Syntax
from tokenmill.workers.results import Place

_MAX_ROWS = 256
_MAX_BYTES = 1 << 19


def batches_of_rows(rows: Iterable[Any]) -> Iterator[list[Piece]]:
    """Batches start at one row and double, so that a slow source yields its first samples early."""
    held: list[Any] = []
    number = size = 0
    limit = 1
    for row in rows:
        pickled = pickle.dumps(row)
        held.append(pickle.loads(pickled))  # a copy, since a generator may yield one object over and over
        size += len(pickled)
        if len(held) == limit or size >= _MAX_BYTES:
            yield [Piece(Place(0, number), Syntax.PARSED, held, size)]
            held, number, size, limit = [], number + 1, 0, min(2 * limit, _MAX_ROWS)
    if held:
        yield [Piece(Place(0, number), Syntax.PARSED, held, size)]


class OpenFile(NamedTuple):
    """A caller's file object as an input, so that its format is known as any other's is."""

    source: Any
    path: str = "the stream"
    size: None = None
    is_local: bool = True
    is_pipe: bool = True

    @property
    def name(self) -> str:
        return str(getattr(self.source, "name", ""))

    def open(self) -> BinaryIO:
        parts = takewhile(bool, map(self.source.read, repeat(CHUNK_BYTES)))
        chunks = (part.encode(errors="surrogateescape") if isinstance(part, str) else part for part in parts)
        return io.BufferedReader(ChunkReader(chunks))
