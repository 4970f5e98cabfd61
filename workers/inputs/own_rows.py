"""What a caller may give in place of paths: a table, an open file, or any iterable of rows."""

import os
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, repeat, takewhile
from typing import Any

from tokenmill.core.counts import Position
from tokenmill.core.errors import UsageError, of_the_caller
from tokenmill.core.options import StrPath
from tokenmill.workers.inputs.chunks import CHUNK_BYTES, file_of
from tokenmill.workers.inputs.file_reading import read_pieces
from tokenmill.workers.inputs.formats.row_format import RECORDS, Row, Unreadable
from tokenmill.workers.inputs.input_file import OWN_ROWS, InputFile, InputOptions, Inputs
from tokenmill.workers.inputs.pieces import Piece, Place

_MAX_ROWS, _MAX_BYTES = 256, 1 << 19  # of a piece
_ROWS_PER_FRAME = 1024


def paths_or_rows(source: Any) -> list[StrPath] | Inputs:
    """Return the paths that a caller gave or, unless the first item is one, inputs that stand for the caller's rows."""
    if source is None or isinstance(source, str | os.PathLike):
        return [] if source is None else [source]
    if _is_frame(source) or _is_file(source) or _is_plain_dataset(source):
        return Inputs.of_rows(source)
    first = list(islice(items := _iterator_of(source), 1))
    is_paths = not first or isinstance(first[0], str | os.PathLike)
    return [*first, *items] if is_paths else Inputs.of_rows(chain(first, items))


def tasks_of_own_rows(inputs: Inputs, options: InputOptions) -> Iterator[list[Piece]]:
    """Yield each piece as a task of its own, so that a slow source shows results early."""
    for piece in of_the_caller(_pieces(inputs.rows, options)):
        yield [replace(piece, place=piece.place._replace(file=len(inputs.files) - 1))]


def _pieces(source: Any, options: InputOptions) -> Iterator[Piece]:
    if _is_file(source):
        parts = takewhile(bool, map(source.read, repeat(CHUNK_BYTES)))
        stream = file_of(part.encode(errors="surrogateescape") if isinstance(part, str) else part for part in parts)
        file = InputFile(OWN_ROWS, str(getattr(source, "name", "")), None, stream=stream)
        yield from read_pieces([file], options, Position())
        return
    if _is_plain_dataset(source):  # whose own iteration would take longer than the tokenizer
        source = source.with_format("arrow").iter(_ROWS_PER_FRAME)
    items = iter([source]) if _is_frame(source) else _iterator_of(source)
    first = list(islice(items, 1))
    if first and _is_frame(first[0]):  # also as pandas gives them with `chunksize`
        from tokenmill.workers.inputs.formats.table_rows import Table
        from tokenmill.workers.inputs.formats.tables import frame_slices

        slices = chain.from_iterable(frame_slices(frame, options) for frame in chain(first, items))
        for number, each in enumerate(slices):
            yield Piece(Place(0, number, unread=each.unread), Table(options), each.data.to_pybytes(), each.size)
    else:
        for number, (rows, size) in enumerate(_groups(chain(first, items), options.max_row_bytes)):
            yield Piece(Place(0, number), RECORDS, rows, size)


def _iterator_of(source: Any) -> Iterator[Row]:
    if isinstance(source, dict):
        raise UsageError("This is one row, or the splits of a dataset. Pass a list of rows, or one split.")
    if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")) or hasattr(type(source), "schema"):
        raise UsageError(f"A {type(source).__name__} is not rows. Pass its path, a DataFrame, or an iterable of dicts.")
    return iter(source)


def _is_file(source: object) -> bool:
    return hasattr(source, "read") and not type(source).__module__.startswith(("pandas", "polars", "pyarrow.parquet"))


def _is_plain_dataset(source: Any) -> bool:
    """Tell whether this is a `datasets.Dataset` whose rows are those of its table, with no format or transform."""
    if not (type(source).__module__.startswith("datasets.") and hasattr(type(source), "format")):
        return False
    return source.format["type"] is None and source.format["columns"] == source.column_names


def _is_frame(source: object) -> bool:
    """Tell whether this is a table of pandas, Polars or Arrow, to iterate over which gives columns and not rows."""
    kind = type(source)
    return hasattr(kind, "iterrows") or (hasattr(kind, "__arrow_c_stream__") and hasattr(kind, "schema"))


def _groups(rows: Iterable[Row], max_row_bytes: int) -> Iterator[tuple[list[Row], int]]:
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
        # A copy, since a generator may yield one object over and over.
        is_too_large = len(pickled) > max_row_bytes
        held.append(Unreadable.too_large(repr(row).encode(), max_row_bytes) if is_too_large else pickle.loads(pickled))
        size += len(pickled)
        if len(held) == limit or size >= _MAX_BYTES:
            yield held, size
            held, size, limit = [], 0, min(2 * limit, _MAX_ROWS)
    if held:
        yield held, size
