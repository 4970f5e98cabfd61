"""Megatron's indexed dataset: `PREFIX.bin`, and `PREFIX.idx` in which a row is a document of one sequence."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tokenmill.core.columns import bounds_of
from tokenmill.writers.export.formats.format import Format, Target, appending
from tokenmill.writers.export.rows import OutputFile

_HEADER = struct.Struct("<9sQBQQ")
_UINT16_BELOW = 65_500  # Megatron's own rule


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    dtype, type_code = (np.dtype("<u2"), 8) if target.vocab_size < _UINT16_BELOW else (np.dtype("<i4"), 4)
    prefix = target._replace(path=target.path.with_name(target.path.name.removesuffix(".bin")))
    for number, output in enumerate(outputs):
        path = prefix.numbered(number, "") if target.is_sharded else prefix.path
        lengths = []
        with appending(Path(f"{path}.bin")) as data:
            for rows in output.batches:
                data.append(rows.ids.data.astype(dtype, copy=False))
                lengths.append(rows.ids.lengths.astype("<i4"))
        with appending(Path(f"{path}.idx")) as index:
            index.append(_HEADER.pack(b"MMIDIDX\0\0", 1, type_code, output.row_count, output.row_count + 1))
            all_lengths = np.concatenate(lengths)
            index.append(all_lengths)
            starts = bounds_of(all_lengths)[:-1]
            index.append(np.multiply(starts, dtype.itemsize, out=starts))
            del starts
            index.append(np.arange(output.row_count + 1, dtype="<i8"))


FORMAT = Format("megatron", write, separates="rows", trainer_splits=True, suffixes=(".bin",))
