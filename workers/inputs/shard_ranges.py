"""A shard's range of the input. Each shard finds its own from the files' sizes alone, so that shards need not talk."""

import json
from bisect import bisect_right
from functools import cache
from itertools import accumulate, takewhile

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from tokenmill.core.counts import Position
from tokenmill.core.errors import UsageError
from tokenmill.core.phrases import printable
from tokenmill.workers.inputs.file_reading import read_pieces
from tokenmill.workers.inputs.formats.row_format import RowFormat
from tokenmill.workers.inputs.input_file import InputFile, InputOptions, Inputs
from tokenmill.workers.inputs.pieces import Range
from tokenmill.writers.store.identity import Cut, CutRule, ShardRange

_MAX_COUNTED_BYTES = 1 << 30


class Division:
    """The inputs, laid end to end and cut into `count` shard ranges of about as many bytes."""

    def __init__(self, inputs: Inputs, options: InputOptions, count: int) -> None:
        if stream := next((file for file in inputs.files if file.size is None), None):
            raise UsageError(f"{printable(stream.path)} has no known size, so shards cannot divide it. Save it first.")
        self._inputs, self._count, self._cut_rule = inputs, count, options.cut_rule
        self._offsets = [0, *accumulate(file.size or 0 for file in inputs.files)]
        self._format = cache(lambda file: divisible_format(file, options))
        digest = xxh3_64_hexdigest(json.dumps([[file.name, file.size] for file in inputs.files]).encode())
        self.whole = ShardRange(shards=count, digest=digest, cut_rule=options.cut_rule)  # what the shards share

    def inputs_of(self, index: int) -> Inputs:
        (start, first_byte), (stop, last_byte) = self._cut(index), self._cut(index + 1)
        files = self._inputs.files[start.file : stop.file + (stop.piece > 0)] if start != stop else []
        shard_range = replace(self.whole, shard=index, start=start, stop=stop, input_bytes=last_byte - first_byte)
        return self._inputs.for_a_part(files, shard_range)

    def why_idle(self, index: int) -> str | None:
        """Explain why a shard has nothing to do, if the cause is a file that cannot be divided."""
        file = self._inputs.files[self._file_at(self._offsets[-1] * index // self._count)]
        is_idle = self._cut(index)[0] == self._cut(index + 1)[0]
        if not is_idle or (file.size or 0) <= self._cut_rule.piece_bytes or self._format(file):
            return None
        return (
            f"{printable(file.path)} is read as a stream, and stays whole. Only plain lines on a disk and Parquet "
            "can be divided: decompress it, cut it into several files, or use fewer shards."
        )

    def _cut(self, index: int) -> tuple[Cut, int]:
        """Return where that shard begins, and after how many bytes."""
        offsets, wanted = self._offsets, self._offsets[-1] * index // self._count
        if index in (0, self._count):
            return Cut(len(self._inputs.files) if index else 0), wanted
        number = self._file_at(wanted)
        file, within = self._inputs.files[number], wanted - offsets[number]
        size = file.size or 0
        if format := self._format(file):
            to_nearest = 0 if format.is_table else self._cut_rule.piece_bytes // 2
            piece, within = piece_at(file, format, within + to_nearest, self._cut_rule)
            if piece and within < size:
                return Cut(number, piece, file.hash_of_ends()), offsets[number] + within
            number += piece > 0
        else:
            number += 2 * within > size
        return Cut(number), offsets[number]

    def _file_at(self, offset: int) -> int:
        return min(bisect_right(self._offsets, offset), len(self._inputs.files)) - 1


def divisible_format(file: InputFile, options: InputOptions) -> RowFormat | None:
    """Return the file's format if reading can begin at any of its pieces, and otherwise None."""
    first = next(read_pieces([file], options, Position()))
    if first.format.is_table:
        with file.open() as opened:
            return first.format if opened.read(4) == b"PAR1" else None
    return first.format if isinstance(first.content, Range) else None


def piece_at(file: InputFile, format: RowFormat, offset: int, cut_rule: CutRule) -> tuple[int, int]:
    """Return the number of the piece that lies at about this offset of a divisible file, and where it begins."""
    if not format.is_table:
        return offset // cut_rule.piece_bytes, offset - offset % cut_rule.piece_bytes
    from tokenmill.workers.inputs.formats.tables import Footer

    with file.open() as opened:
        return Footer.read(opened).row_at(offset / (file.size or 1)), offset


def name_of_row(file: InputFile, options: InputOptions, first_piece: int, row: int) -> str:
    """Name a row for a message, by its number in the file. A shard that begins within a file counts from there."""
    counted_bytes, true_row = 0, row
    for piece in takewhile(lambda piece: piece.place.number < first_piece, read_pieces([file], options, Position())):
        counted_bytes += piece.size
        if counted_bytes > _MAX_COUNTED_BYTES:
            return f"row {row} of this shard's range"
        true_row += len(piece.rows(options.max_row_bytes)) + piece.place.other_lines
    return f"row {true_row}"
