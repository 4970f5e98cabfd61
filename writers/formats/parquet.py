"""Parquet for `datasets` and transformers, with no padding."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise

from pyarrow.parquet import ParquetWriter

from tokenmill.writers.formats.arrow_rows import schema_for, table_format, table_of
from tokenmill.writers.formats.format import OutputFile, Target

_open = partial(ParquetWriter, write_statistics=False, use_dictionary=False, compression="zstd", write_batch_size=65536)


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    schema = schema_for(target)
    for output in outputs:
        (path,) = FORMAT.files(target, output.number)
        # The thread compresses each table while the next is made.
        with path.open("wb") as file, _open(file, schema) as writer, ThreadPoolExecutor(1) as thread:
            writes = (thread.submit(writer.write_table, table_of(rows, schema)) for rows in output.batches)
            for earlier, _ in pairwise(chain(writes, [Future[None]()])):
                earlier.result()


FORMAT = table_format("parquet", write)
