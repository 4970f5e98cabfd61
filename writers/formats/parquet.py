"""Parquet for `datasets` and transformers: `input_ids`, `labels` and `seq_lengths`, with no padding."""

from collections.abc import Sequence

import pyarrow.parquet as pq

from tokenmill.writers.formats.arrow_rows import schema_for, table_of
from tokenmill.writers.formats.format import ExportFormat, OutputFile, Target


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    schema = schema_for(target)
    for output in outputs:
        (path,) = FORMAT.files(target, output.number)
        with (
            path.open("wb") as file,
            pq.ParquetWriter(file, schema, write_statistics=False, use_dictionary=False, compression="zstd") as writer,
        ):
            for rows in output.batches:
                writer.write_table(table_of(rows, schema))


FORMAT = ExportFormat(
    "parquet",
    write,
    separates="documents",
    files=lambda target, number: [target.in_folder(number, ".parquet")],
    keeps_masks=True,
    keeps_row_ids=True,
    pads=False,
    suffixes=(".parquet",),
    folder="if sharded",
)
