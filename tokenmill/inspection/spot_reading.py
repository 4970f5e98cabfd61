"""Reads a little of the input here and there. Each piece says how many bytes of input it stands for."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, islice

from tokenmill.core.counts import Position
from tokenmill.workers.inputs import pieces
from tokenmill.workers.inputs.file_reading import read_pieces
from tokenmill.workers.inputs.input_file import InputFile
from tokenmill.workers.inputs.input_options import InputOptions
from tokenmill.workers.inputs.pieces import Piece, batched
from tokenmill.workers.inputs.shard_ranges import divisible_format, piece_at

_SPOT_BITS = 6
SPOTS = 1 << _SPOT_BITS
_STREAM_BATCHES_PER_SPOT = 8
_MAX_STREAM_S = 2.0


def spot_pieces(files: Sequence[InputFile], options: InputOptions) -> Iterator[Piece]:
    """Yield pieces from evenly spaced spots, in an order that keeps them evenly spread wherever it is cut off."""
    offsets = [0, *accumulate(file.size or 0 for file in files)]
    spots = [offsets[-1] * (2 * int(f"{n:0{_SPOT_BITS}b}"[::-1], 2) + 1) // (2 * SPOTS) for n in range(SPOTS)]
    holders = [bisect_right(offsets, spot) - 1 for spot in spots]
    unread = Counter(holders)
    seen: set[tuple[int, int]] = set()
    for spot, number in zip(spots, holders, strict=True):
        file = files[number]
        if (file.size or 0) < pieces.PIECE_BYTES // 2:
            found = next(batched(read_pieces(files, options, Position(number))))  # with the files that follow
        elif format := divisible_format(file, options):
            start = Position(number, piece_at(file, format, spot - offsets[number], options.cut_rule)[0])
            found = list(islice(read_pieces(files[: number + 1], options, start), 1))
        else:
            found = _from_a_stream(files, number, options, unread.pop(number)) if number in unread else []
        yield from (piece for piece in found if piece.place[:2] not in seen)
        seen.update(piece.place[:2] for piece in found)


def _from_a_stream(files: Sequence[InputFile], number: int, options: InputOptions, count: int) -> list[Piece]:
    """Return `count` batches from a stream's beginning. More is decoded, to learn how well it is compressed."""
    deadline = time.monotonic() + _MAX_STREAM_S * (count / SPOTS) ** 0.5
    stream = batched(read_pieces(files[: number + 1], options, Position(number)))
    first: list[list[Piece]] = []
    spread: list[list[Piece]] = []
    sizes, input_bytes = [], []
    for position, batch in enumerate(islice(stream, (count + 2) * _STREAM_BATCHES_PER_SPOT)):
        first += [batch] if position < count else []
        spread += [] if position % _STREAM_BATCHES_PER_SPOT else [batch]
        sizes.append(sum(piece.size for piece in batch))
        input_bytes.append(sum(piece.place.input_bytes for piece in batch))
        if time.monotonic() > deadline and sum(map(bool, input_bytes)) > 2:
            break
    # The file is read ahead in blocks. From one read to another, as much has been used up as has been read.
    reads = [position for position, amount in enumerate(input_bytes) if amount]
    span = slice(None) if batch[-1].place.is_last or len(reads) < 2 else slice(reads[0] + 1, reads[-1] + 1)
    ratio = sum(input_bytes[span]) / max(sum(sizes[span]), 1)
    chosen = chain.from_iterable(spread[:count] if len(spread) >= count else first)
    return [replace(piece, place=piece.place._replace(input_bytes=round(piece.size * ratio))) for piece in chosen]
