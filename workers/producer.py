"""The producer: turns the input into tasks for the workers, in order. It does no work for each row of a file."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from tokenmill.core.counts import Ledger, Position
from tokenmill.core.errors import UsageError
from tokenmill.workers.inputs.files import read_pieces
from tokenmill.workers.inputs.formats.format import RECORDS, Row
from tokenmill.workers.inputs.input_file import Inputs, OpenFile
from tokenmill.workers.inputs.options import InputOptions
from tokenmill.workers.inputs.pieces import ByteRange, Piece, Place, batch_bytes, batched
from tokenmill.workers.inputs.portions import Portion, Task, pieces_and_portions

_MAX_OWN_ROWS = 256
_MAX_OWN_BYTES = 1 << 19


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
        is_carried = isinstance(last, Piece) and not isinstance(last.content, ByteRange)  # and so fills a slot too
        return min(batch_bytes(bytes_left, workers), batch_bytes() // (2 if is_carried else 1))

    return batched(in_range(), full_bytes)


def tasks_of_callers_input(source: Iterable[Row], options: InputOptions) -> Iterator[Task]:
    """Yield the tasks of what a caller gave to `stream` in place of paths: a table, an open file, or any rows."""
    if _is_frame(source):
        return batched(_pieces_of_frames([source], options))
    if hasattr(source, "read") and not type(source).__module__.startswith(("pandas.", "pyarrow.parquet")):
        return batched(read_pieces([OpenFile(source)], options, Position()))
    if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")) or hasattr(type(source), "schema"):
        raise UsageError(f"A {type(source).__name__} is not rows. Pass its path, a DataFrame, or an iterable of dicts.")
    return _tasks_of_iterable(iter(source), options)


def _tasks_of_iterable(items: Iterator[Row], options: InputOptions) -> Iterator[Task]:
    first = list(islice(items, 1))
    if first and _is_frame(first[0]):  # as pandas gives them with `chunksize`
        yield from batched(_pieces_of_frames(chain(first, items), options))
    else:
        for number, (rows, size) in enumerate(_groups(chain(first, items))):
            yield [Piece(Place(0, number), RECORDS, rows, size)]


def _is_frame(source: object) -> bool:
    """Tell whether this is a table of pandas, Polars or Arrow, to iterate over which gives columns and not rows."""
    kind = type(source)
    return hasattr(kind, "iterrows") or (hasattr(kind, "__arrow_c_stream__") and hasattr(kind, "schema"))


def _pieces_of_frames(frames: Iterable[object], options: InputOptions) -> Iterator[Piece]:
    from tokenmill.workers.inputs.formats.tables import Table, frame_slices

    for number, each in enumerate(chain.from_iterable(frame_slices(frame, options) for frame in frames)):
        place = Place(0, number, notes=each.notes, notices=each.notices)
        yield Piece(place, Table(decodes_bytes=options.is_built_in), each.data.to_pybytes(), each.size)


def _groups(rows: Iterable[Row]) -> Iterator[tuple[list[Row], int]]:
    """Yield lists of rows with their sizes. They double from one row, so that a slow source shows results early."""
    held: list[Row] = []
    size, limit = 0, 1
    for row in rows:
        try:
            pickled = pickle.dumps(row)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(
                f"A row cannot be sent to the workers: {error}. Pass plain values, such as dicts."
            ) from None
        held.append(pickle.loads(pickled))  # a copy, since a generator may yield one object over and over
        size += len(pickled)
        if len(held) == limit or size >= _MAX_OWN_BYTES:
            yield held, size
            held, size, limit = [], 0, min(2 * limit, _MAX_OWN_ROWS)
    if held:
        yield held, size
