"""The producer: turns the input into tasks for the workers, in order. It does no work for each row of a file."""

from collections.abc import Iterator
from dataclasses import replace

from tokenmill.core.counts import Ledger
from tokenmill.core.errors import of_the_caller
from tokenmill.workers.inputs.input_file import InputOptions, Inputs
from tokenmill.workers.inputs.own_rows import pieces_of_own_rows
from tokenmill.workers.inputs.pieces import Piece, Range, batch_bytes, batched
from tokenmill.workers.inputs.portions import Portion, Task, pieces_and_portions


def tasks_of_files(inputs: Inputs, options: InputOptions, start: Ledger, workers: int) -> Iterator[Task]:
    """Yield the files' tasks from `start` to their end or, for a shard, to the end of its range."""
    bytes_left, stop = (inputs.total_bytes or 0) - start.input_bytes, inputs.stop

    def in_range() -> Iterator[Piece | Portion]:
        nonlocal bytes_left
        for item in pieces_and_portions(inputs, options, start.position, bytes_left, workers):
            if item.position >= stop:
                return
            bytes_left -= item.input_bytes
            yield item

    def full_bytes(last: Piece | Portion) -> int:
        is_carried = isinstance(last, Piece) and not isinstance(last.content, Range)  # and so fills a slot too
        return min(batch_bytes(bytes_left, workers), batch_bytes() // (2 if is_carried else 1))

    return batched(in_range(), full_bytes)


def tasks_of_own_rows(inputs: Inputs, options: InputOptions) -> Iterator[Task]:
    """Yield the tasks of what a caller gave in place of paths. A slow source shows results early, so none is held."""
    index = len(inputs.files) - 1
    for piece in of_the_caller(pieces_of_own_rows(inputs.rows, options)):
        yield [replace(piece, place=piece.place._replace(file=index))]
