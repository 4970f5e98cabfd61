"""Rows as an Arrow table, for the formats that have named columns."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from tokenmill.core.columns import Column, bounds_of, places_within
from tokenmill.writers.formats.format import ExportFormat, OutputFile, Rows, Target


def schema_for(target: Target) -> pa.Schema:
    names = ["input_ids", "labels", "seq_lengths", *["position_ids"] * target.is_packed]
    row_ids = ("ids", pa.list_(pa.string())) if target.is_packed else ("id", pa.string())
    return pa.schema([*((name, pa.list_(pa.int32())) for name in names), *[row_ids] * target.has_row_ids])


def table_of(rows: Rows, schema: pa.Schema) -> pa.Table:
    columns = [_lists(_ints(each.data), each.lengths) for each in (rows.ids, rows.labels, rows.segments)]
    if "position_ids" in schema.names:
        columns.append(_lists(_ints(places_within(rows.segments.data)), rows.ids.lengths))
    if rows.row_ids is not None:
        strings = _strings(rows.row_ids)
        columns.append(strings if "id" in schema.names else _lists(strings, rows.segments.lengths))
    return pa.Table.from_arrays(columns, schema=schema)


def _lists(values: object, lengths: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(_ints(bounds_of(lengths)), values)


def _ints(values: np.ndarray) -> pa.Array:
    """Wrap an array. `pa.array` would import pandas, which takes a third of a second."""
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(values.astype(np.int32, copy=False))])


def _strings(column: Column) -> pa.StringArray:
    """Return the items as strings, with a null for each that is empty."""
    offsets, is_valid = bounds_of(column.lengths).astype(np.int32), np.packbits(column.lengths > 0, bitorder="little")
    return pa.StringArray.from_buffers(len(column.lengths), *map(pa.py_buffer, (offsets, column.data, is_valid)))


def table_format(name: str, write: Callable[[Target, Sequence[OutputFile]], None]) -> ExportFormat:
    """Describe a format of these columns, whose files end in its name."""
    return ExportFormat(
        name,
        write,
        files=lambda target, number: [target.in_folder(number, f".{name}")],
        keeps_masks=True,
        is_table=True,
        pads=False,
        suffixes=(f".{name}",),
        folder="if sharded",
    )
