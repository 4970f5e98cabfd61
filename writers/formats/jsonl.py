"""JSONL with the columns of the Parquet format, for tools that read nothing else."""

from collections.abc import Sequence

from msgspec.json import Encoder

from tokenmill.writers.formats.arrow_rows import schema_for, table_format, table_of
from tokenmill.writers.formats.format import OutputFile, Target


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    schema, encoder = schema_for(target), Encoder()
    for output in outputs:
        (path,) = FORMAT.files(target, output.number)
        with target.appending(path) as file:
            for rows in output.batches:
                file.append(encoder.encode_lines(table_of(rows, schema).to_pylist()))


FORMAT = table_format("jsonl", write)
