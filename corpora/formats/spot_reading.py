"""Reads a little of the input here and there. Each piece says how many bytes of input it stands for."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice

from tokenmill.corpora.formats import pieces
from tokenmill.corpora.formats.discovery import InputFile
from tokenmill.corpora.formats.files import Reading, read_pieces
from tokenmill.corpora.formats.pieces import Piece
from tokenmill.corpora.formats.shares import divisible_syntax, piece_at
from tokenmill.workers.results import Position

_SPOT_BITS = 6
SPOTS = 1 << _SPOT_BITS
_STREAM_PIECES_PER_SPOT = 8
_MAX_STREAM_S = 2.0
_SMALL_FILES_PER_SPOT = 256  # a batch


def spot_pieces(files: Sequence[InputFile], reading: Reading) -> Iterator[Piece]:
    """The spots lie evenly, and come in an order of which any beginning lies evenly too."""
    offsets = [0, *accumulate(file.size or 0 for file in files)]
    spots = [offsets[-1] * (2 * int(f"{n:0{_SPOT_BITS}b}"[::-1], 2) + 1) // (2 * SPOTS) for n in range(SPOTS)]
    holders = [bisect_right(offsets, spot) - 1 for spot in spots]
    unread = Counter(holders)
    seen: set[tuple[int, int]] = set()
    for spot, number in zip(spots, holders, strict=True):
        file = files[number]
        if (file.size or 0) < pieces.PIECE_BYTES // 2:
            found = _run_of_small_files(files, number, reading)
        elif syntax := divisible_syntax(file, reading):
            start = Position(number, piece_at(file, syntax, spot - offsets[number])[0])
            found = list(islice(read_pieces(files[: number + 1], reading, start), 1))
        else:
            found = _from_a_stream(files, number, reading, unread.pop(number)) if number in unread else []
        yield from (piece for piece in found if piece.place[:2] not in seen)
        seen.update(piece.place[:2] for piece in found)


def _run_of_small_files(files: Sequence[InputFile], first: int, reading: Reading) -> list[Piece]:
    found, size = [], 0
    for piece in islice(read_pieces(files, reading, Position(first)), _SMALL_FILES_PER_SPOT):
        found.append(piece)
        if (size := size + piece.size) >= pieces.PIECE_BYTES // 2:
            break
    return found


def _from_a_stream(files: Sequence[InputFile], number: int, reading: Reading, count: int) -> list[Piece]:
    """Only its beginning is within reach. More is decoded than is kept, to learn how far it is compressed."""
    kept, sizes, input_bytes, deadline = [], [], [], time.monotonic() + _MAX_STREAM_S * (count / SPOTS) ** 0.5
    stream = read_pieces(files[: number + 1], reading, Position(number))
    for position, piece in enumerate(islice(stream, (count + 2) * _STREAM_PIECES_PER_SPOT)):
        kept.append(piece if position % _STREAM_PIECES_PER_SPOT == 0 or position < count else None)
        sizes.append(piece.size)
        input_bytes.append(piece.place.input_bytes)
        if time.monotonic() > deadline and sum(map(bool, input_bytes)) > 2:
            break
    # The file is read ahead in blocks. From one read to another, as much has been used up as has been read.
    reads = [position for position, amount in enumerate(input_bytes) if amount]
    span = slice(None) if piece.place.is_last or len(reads) < 2 else slice(reads[0] + 1, reads[-1] + 1)
    ratio = sum(input_bytes[span]) / max(sum(sizes[span]), 1)
    spread = [each for each in kept[::_STREAM_PIECES_PER_SPOT] if each]
    chosen = spread if len(spread) >= count else [each for each in kept if each]
    return [replace(each, place=each.place._replace(input_bytes=round(each.size * ratio))) for each in chosen[:count]]
