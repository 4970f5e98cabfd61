"""The formats that have named columns: Parquet for `datasets`, and JSONL for tools that read nothing else."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.json import Encoder
from pyarrow.parquet import ParquetWriter

from tokenmill.core.columns import Column, bounds_of, places_within
from tokenmill.writers.formats import ExportFormat, OutputFile, Rows, Target

_open = partial(ParquetWriter, write_statistics=False, use_dictionary=False, compression="zstd", write_batch_size=65536)


def _write_parquet(target: Target, outputs: Sequence[OutputFile]) -> None:
    schema = _schema_for(target)
    for output in outputs:
        # The thread compresses each table while the next is made.
        with output.paths[0].open("wb") as file, _open(file, schema) as writer, ThreadPoolExecutor(1) as thread:
            writes = (thread.submit(writer.write_table, _table_of(rows, schema)) for rows in output.batches)
            for earlier, _ in pairwise(chain(writes, [Future[None]()])):
                earlier.result()


def _write_jsonl(target: Target, outputs: Sequence[OutputFile]) -> None:
    schema, encoder = _schema_for(target), Encoder()
    for output in outputs:
        with target.appending(*output.paths) as file:
            for rows in output.batches:
                file.append(encoder.encode_lines(_table_of(rows, schema).to_pylist()))


def _schema_for(target: Target) -> pa.Schema:
    names = ["input_ids", "labels", "seq_lengths", *["position_ids"] * target.is_packed]
    row_ids = ("ids", pa.list_(pa.string())) if target.is_packed else ("id", pa.string())
    return pa.schema([*((name, pa.list_(pa.int32())) for name in names), *[row_ids] * target.has_row_ids])


def _table_of(rows: Rows, schema: pa.Schema) -> pa.Table:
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


def _files(suffix: str, target: Target, number: int) -> list[Path]:
    """Name one of several files as `datasets` names those of a folder."""
    return [target.path / f"part-{number:05}-of-{target.file_count:05}{suffix}" if target.is_sharded else target.path]


_table = partial(ExportFormat, keeps_masks=True, is_table=True, pads=False, folder="if sharded")
FORMATS = [
    _table("parquet", _write_parquet, partial(_files, ".parquet"), suffixes=(".parquet",)),
    _table("jsonl", _write_jsonl, partial(_files, ".jsonl"), suffixes=(".jsonl",)),
]
