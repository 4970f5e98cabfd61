"""Megatron's indexed dataset: `PREFIX.bin`, and `PREFIX.idx` in which a row is a document of one sequence."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tokenmill.core.columns import bounds_of
from tokenmill.writers.formats.format import ExportFormat, OutputFile, Target

_HEADER = struct.Struct("<9sQBQQ")
_UINT16_BELOW = 65_500  # Megatron's own rule
_TYPE_CODES = {"uint16": 8, "int32": 4}


def files(target: Target, number: int) -> list[Path]:
    prefix = target._replace(path=target.path.with_name(target.path.name.removesuffix(".bin")))
    return [
        Path(f"{prefix.numbered(number, '') if target.is_sharded else prefix.path}.{end}") for end in ("bin", "idx")
    ]


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    dtype, type_code = target.dtype, _TYPE_CODES[target.dtype.name]
    for output in outputs:
        data_path, index_path = files(target, output.number)
        lengths = []
        with target.appending(data_path) as data:
            for rows in output.batches:
                data.append(rows.ids.data.astype(dtype, copy=False))
                lengths.append(rows.ids.lengths.astype("<i4"))
        with target.appending(index_path) as index:
            index.append(_HEADER.pack(b"MMIDIDX\0\0", 1, type_code, output.row_count, output.row_count + 1))
            all_lengths = np.concatenate(lengths)
            index.append(all_lengths)
            starts = bounds_of(all_lengths)[:-1]
            index.append(np.multiply(starts, dtype.itemsize, out=starts))
            del starts
            index.append(np.arange(output.row_count + 1, dtype="<i8"))


def _id_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < _UINT16_BELOW else "<i4")


FORMAT = ExportFormat(
    "megatron", write, joins_rows=True, files=files, id_type=_id_type, trainer_splits=True, suffixes=(".bin",)
)
