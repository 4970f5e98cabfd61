"""What a caller hands to `stream` in place of paths: its own rows, or an open file."""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from tokenmill.workers.inputs import pieces
from tokenmill.workers.inputs.formats.parsing import Syntax
from tokenmill.workers.inputs.pieces import Piece, Place

_MAX_ROWS = 256
_MAX_BYTES = 1 << 19
# Tiny files share a batch, but not so many that a small input leaves workers idle.
_MAX_PIECES_PER_BATCH = 256


def batched(source: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in source:
        batch.append(piece)
        size += piece.size
        if size >= pieces.PIECE_BYTES // 2 or len(batch) == _MAX_PIECES_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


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
