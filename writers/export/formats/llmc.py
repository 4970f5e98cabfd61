"""llm.c's shards: flat tokens behind a header of 256 int32, with the end token before each document."""

import struct
from collections.abc import Sequence

from tokenmill.core.errors import UsageError
from tokenmill.writers.export.formats import flat
from tokenmill.writers.export.formats.format import Format, Target
from tokenmill.writers.export.rows import Shard

MAX_SHARD_TOKENS = 2**31 - 1
_HEADER = struct.Struct("<3i1012x")
_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by the bytes of a token


def write(target: Target, shards: Sequence[Shard]) -> None:
    if max(shard.token_count for shard in shards) > MAX_SHARD_TOKENS:
        usual = sum(shard.token_count for shard in shards) // 10**8 + 1
        raise UsageError(f"An llm.c file holds under 2**31 tokens. --shards {usual} gives its usual 100 million each.")
    kind = _MAGIC_AND_VERSION[target.unsigned_type.itemsize]
    flat.write(target, shards, header=lambda shard: _HEADER.pack(*kind, shard.token_count))


FORMAT = Format("llmc", write, marks_off="nothing", eos_leads=True, suffixes=flat.SUFFIXES)
