"""Parquet for `datasets` and transformers, with no padding."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow.parquet as pq

from tokenmill.writers.formats.arrow_rows import schema_for, table_format, table_of
from tokenmill.writers.formats.format import OutputFile, Target

_SETTINGS: dict[str, Any] = {"write_statistics": False, "use_dictionary": False, "write_batch_size": 1 << 16}


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    schema = schema_for(target)
    for output in outputs:
        (path,) = FORMAT.files(target, output.number)
        with (
            path.open("wb") as file,
            pq.ParquetWriter(file, schema, compression="zstd", **_SETTINGS) as writer,
            ThreadPoolExecutor(1) as thread,  # which compresses each table while the next is made
        ):
            written = thread.submit(bool)
            for table in (table_of(rows, schema) for rows in output.batches):
                written.result()
                written = thread.submit(writer.write_table, table)
            written.result()


FORMAT = table_format("parquet", write)
