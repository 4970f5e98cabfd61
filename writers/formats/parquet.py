"""Parquet for `datasets` and transformers, with no padding."""

from collections.abc import Sequence
from functools import partial

import pyarrow.parquet as pq

from tokenmill.writers.formats.arrow_rows import schema_for, table_format, table_of
from tokenmill.writers.formats.format import OutputFile, Target

_open = partial(pq.ParquetWriter, write_statistics=False, use_dictionary=False, compression="zstd")


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    schema = schema_for(target)
    for output in outputs:
        (path,) = FORMAT.files(target, output.number)
        with path.open("wb") as file, _open(file, schema, write_batch_size=1 << 16) as writer:
            for rows in output.batches:
                writer.write_table(table_of(rows, schema))


FORMAT = table_format("parquet", write)
