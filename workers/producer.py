"""The producer: turns the input into batches of numbered pieces, in order. It does no work for each row of a file."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import takewhile

from tokenmill.core.counts import Position
from tokenmill.workers.inputs import pieces
from tokenmill.workers.inputs.discovery import Inputs, OpenFile
from tokenmill.workers.inputs.files import read_pieces
from tokenmill.workers.inputs.formats.format import RECORDS, Row
from tokenmill.workers.inputs.options import InputOptions
from tokenmill.workers.inputs.pieces import Piece, Place

# Tiny files share a batch, but not so many that a small input leaves workers idle.
_MAX_PIECES_PER_BATCH = 256
_MAX_OWN_ROWS = 256
_MAX_OWN_BYTES = 1 << 19


def batches_of_files(inputs: Inputs, options: InputOptions, start: Position, workers: int) -> Iterator[list[Piece]]:
    """Yield the files' batches from `start` to their end or, for a shard, to the end of its range."""
    found = read_pieces(inputs.files, options, start, workers)
    if inputs.shard_range:
        first, last = inputs.shard_range.start, inputs.shard_range.stop
        stop = Position(last.file - first.file, last.piece)
        found = takewhile(lambda piece: Position(piece.place.file, piece.place.number) < stop, found)
    return batched(found)


def batches_of_callers_input(source: Iterable[Row], options: InputOptions) -> Iterator[list[Piece]]:
    """Yield the batches of what a caller gave to `stream` in place of paths: an open file, or any iterable of rows."""
    if hasattr(source, "read"):
        return batched(read_pieces([OpenFile(source)], options, Position()))
    return ([Piece(Place(0, number), RECORDS, rows, size)] for number, (rows, size) in enumerate(_groups(source)))


def batched(found: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Group pieces into batches. A batch is one piece of a large file, or the pieces of many small ones."""
    batch: list[Piece] = []
    size = 0
    for piece in found:
        batch.append(piece)
        size += piece.size
        if size >= pieces.PIECE_BYTES // 2 or len(batch) == _MAX_PIECES_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _groups(rows: Iterable[Row]) -> Iterator[tuple[list[Row], int]]:
    """Yield lists of rows with their sizes. They double from one row, so that a slow source shows results early."""
    held: list[Row] = []
    size, limit = 0, 1
    for row in rows:
        pickled = pickle.dumps(row)
        held.append(pickle.loads(pickled))  # a copy, since a generator may yield one object over and over
        size += len(pickled)
        if len(held) == limit or size >= _MAX_OWN_BYTES:
            yield held, size
            held, size, limit = [], 0, min(2 * limit, _MAX_OWN_ROWS)
    if held:
        yield held, size
