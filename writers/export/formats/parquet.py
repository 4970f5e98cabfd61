"""Parquet for `datasets` and transformers: `input_ids`, `labels` and `seq_lengths`, with no padding."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.columns import Column, bounds_of
from tokenmill.writers.export.formats.format import Format, Target
from tokenmill.writers.export.rows import OutputFile

_SCHEMA = pa.schema([(name, pa.list_(pa.int32())) for name in ("input_ids", "labels", "seq_lengths")])


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    for number, output in enumerate(outputs):
        path = target.path / f"part-{number:05}-of-{len(outputs):05}.parquet" if target.is_sharded else target.path
        with (
            path.open("wb") as file,
            pq.ParquetWriter(file, _SCHEMA, write_statistics=False, use_dictionary=False, compression="zstd") as writer,
        ):
            for rows in output.batches:
                writer.write_table(pa.table(list(map(_lists, [rows.ids, rows.labels, rows.segments])), schema=_SCHEMA))


def _lists(column: Column) -> pa.ListArray:
    return pa.ListArray.from_arrays(bounds_of(column.lengths).astype(np.int32), column.data)


FORMAT = Format(
    "parquet",
    write,
    separates="documents",
    keeps_masks=True,
    pads=False,
    suffixes=(".parquet",),
    folder="if sharded",
    own_files=r"part-\d+-of-\d+\.parquet",
)
