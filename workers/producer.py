"""The producer: turns the input files into tasks for the workers, in order. It does no work for each row.

It only names small files and Parquet row groups, and a worker reads them. The pieces are the same whoever reads them,
so these choices can cost time but cannot change a store.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from tokenmill.core.counts import Ledger, Position
from tokenmill.workers.inputs.chunks import READ_ERRORS, decompressed
from tokenmill.workers.inputs.file_reading import END, FileReader, plain_document
from tokenmill.workers.inputs.input_file import InputFile, InputOptions, Inputs
from tokenmill.workers.inputs.pieces import Piece, Range, batch_bytes, batched
from tokenmill.workers.inputs.read_ahead import ReadAhead

# A portion's results wait in its worker's arena for their turn. If they did not fit, workers would take turns too.
MAX_PORTION_BYTES = 40 << 20
SMALL_FILE_BYTES = 2 << 20  # the producer does not even open these
# With fewer portions left for each worker, some workers would idle while the others finish.
MIN_PORTIONS_PER_WORKER = 2
_TINY_FILE_BYTES, _TINY_FILES_PER_PORTION = 1 << 16, 32
_BYTES_AS_DEAR_AS_A_FILE = 1 << 11
_SAMPLED_BYTES = 1 << 17
_USUAL_COMPRESSION = 3


class Portion(NamedTuple):
    """What a worker reads and cuts for itself: the pieces that have these `numbers`, of one file or of several."""

    file: int
    folder: str  # the working folder, which a reader may change in a worker
    numbers: range
    input_bytes: int
    size: int  # roughly, once it is decoded
    files: int = 1  # that follow each other, and are small

    @property
    def position(self) -> Position:
        return Position(self.file, self.numbers.start)


Task = Sequence[Piece | Portion]


def tasks_of_files(inputs: Inputs, options: InputOptions, start: Ledger, workers: int) -> Iterator[Task]:
    """Yield the files' tasks from `start` to their end or, for a shard, to the end of its range."""
    bytes_left, stop, ahead = (inputs.total_bytes or 0) - start.input_bytes, inputs.stop, ReadAhead(workers)

    def in_range() -> Iterator[Piece | Portion]:
        nonlocal bytes_left
        for item in ahead.chain(_sources(inputs.files, options, start.position, bytes_left, workers, ahead)):
            if item.position >= stop:
                return
            bytes_left -= item.input_bytes
            yield item

    def full_bytes(last: Piece | Portion) -> int:
        is_carried = isinstance(last, Piece) and not isinstance(last.content, Range)  # and so fills a slot too
        return min(batch_bytes(bytes_left, workers), batch_bytes() // (2 if is_carried else 1))

    return batched(in_range(), full_bytes)


def pieces_of(task: Task, inputs: Inputs, options: InputOptions) -> Iterator[Piece]:
    """Yield a task's pieces, in a worker."""
    ahead, stop = ReadAhead(workers=1), inputs.stop
    for item in task:
        if isinstance(item, Piece):
            yield item
            continue
        for index in range(item.file, item.file + item.files):
            file = inputs.files[index]._replace(folder=item.folder)
            if not item.numbers.start and (document := plain_document(index, file, options)):
                yield document
            else:
                found = FileReader(index, file, options, item.numbers, ahead).pieces()
                yield from takewhile(lambda piece: piece.position < stop, found)


def _sources(
    files: list[InputFile], options: InputOptions, start: Position, bytes_left: int, workers: int, ahead: ReadAhead
) -> Iterator[tuple[Iterator[Piece | Portion], int]]:
    """Yield each file's portions or else its pieces, with how many bytes the producer has to decode for them."""
    index, folder = start.file, os.getcwd()
    while index < len(files):
        file, numbers = files[index], range(start.piece if index == start.file else 0, END)
        max_input_bytes = bytes_left // (MIN_PORTIONS_PER_WORKER * workers)
        tiny = [each.size or 0 for each in takewhile(_is_tiny, files[index : index + _TINY_FILES_PER_PORTION])]
        if tiny and sum(tiny) <= max_input_bytes and not numbers.start:
            size = sum(tiny) + len(tiny) * _BYTES_AS_DEAR_AS_A_FILE
            yield iter([Portion(index, folder, numbers, sum(tiny), size, len(tiny))]), 0
            index, bytes_left = index + len(tiny), bytes_left - sum(tiny)
            continue
        size, is_plain = file.size or 0, _is_plain(file)
        whole = Portion(index, folder, numbers, size, size * (1 if is_plain else _USUAL_COMPRESSION))
        if portions := _portions(file, whole, max_input_bytes, batch_bytes(bytes_left, workers)):
            yield iter(portions), 0
        else:
            yield FileReader(index, file, options, numbers, ahead).pieces(), 0 if is_plain else size
        bytes_left -= 0 if numbers.start else size  # of a begun file, an unknown part is counted
        index += 1


def _is_tiny(file: InputFile) -> bool:
    return file.is_local and 0 < (file.size or 0) <= _TINY_FILE_BYTES


def _portions(file: InputFile, whole: Portion, max_input_bytes: int, min_bytes: int) -> list[Portion]:
    """Return the file as portions, or none if the producer is to read it."""
    if not (file.size and file.is_local):
        return []
    if file.size <= min(SMALL_FILE_BYTES, max_input_bytes):
        return [whole]
    if _is_plain(file):
        return []
    with suppress(*READ_ERRORS):  # the producer meets the damage again, and reports it
        with file.open() as opened:
            head = opened.read(_SAMPLED_BYTES)
        if head.startswith(b"PAR1"):
            return _row_groups(file.absolute_path, whole, max_input_bytes, min_bytes)
        if file.size <= min(MAX_PORTION_BYTES, max_input_bytes) and _decodes_small(head, file.size):
            return [whole]
    return []


def _row_groups(path: str, whole: Portion, max_input_bytes: int, min_bytes: int) -> list[Portion]:
    """Cut a Parquet file between its row groups, unless one is too large. Arrow cannot enter one in its middle."""
    from tokenmill.workers.inputs.formats.tables import local_footer

    footer = local_footer(path)
    on_disk, largest = whole.input_bytes / max(footer.total_bytes, 1), max(footer.sizes, default=0)
    if largest > MAX_PORTION_BYTES or largest * on_disk > max_input_bytes:
        return []
    parts, start, size = [], whole.numbers.start, 0
    for stop, group_bytes in zip(footer.starts[1:], footer.sizes, strict=True):
        size += group_bytes if stop > start else 0
        if size >= min_bytes and stop < footer.starts[-1]:
            parts.append((range(start, stop), size))
            start, size = stop, 0
    parts.append((range(start, END), size))
    return [Portion(whole.file, whole.folder, rows, round(size * on_disk), size) for rows, size in parts]


def _decodes_small(head: bytes, file_bytes: int) -> bool:
    """Judge by a file's first bytes whether all of it, decoded, is small enough for a portion."""
    decoded_bytes = 0
    with suppress(*READ_ERRORS):  # the head is cut short
        for chunk in decompressed(iter([head])):
            decoded_bytes += len(chunk)
            if decoded_bytes * file_bytes > MAX_PORTION_BYTES * len(head):
                return False
    return decoded_bytes > 0


def _is_plain(file: InputFile) -> bool:
    """Guess whether the file is stored, or plain lines on a disk. The producer cuts those without reading them."""
    return bool(file.stored) or (file.is_local and file.name.endswith((".jsonl", ".ndjson", ".txt")))
