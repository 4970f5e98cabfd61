"""llm.c's files: flat tokens behind a header of 256 int32, with the end token before each document."""

import struct
from collections.abc import Sequence

from tokenmill.core.errors import UsageError
from tokenmill.writers.formats import flat
from tokenmill.writers.formats.format import ExportFormat, OutputFile, Target, unsigned_type

MAX_SHARD_TOKENS = 2**31 - 1
_HEADER = struct.Struct("<3i1012x")
_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by the bytes of a token


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    largest = max(output.token_count for output in outputs)
    if largest > MAX_SHARD_TOKENS:
        usual = largest * target.file_count // 10**8 + 1
        raise UsageError(f"An llm.c file holds under 2**31 tokens. --shards {usual} gives its usual 100 million each.")
    kind = _MAGIC_AND_VERSION[target.dtype.itemsize]
    flat.write(target, outputs, header=lambda output: _HEADER.pack(*kind, output.token_count))


FORMAT = ExportFormat(
    "llmc", write, joins_rows=True, files=flat.files, id_type=unsigned_type, eos_leads=True, suffixes=flat.SUFFIXES
)
