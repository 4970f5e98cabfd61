"""MindSpore's MindRecord: `input_ids` and `labels` as int32."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from tokenmill.core.errors import TokenmillError, install_hint
from tokenmill.writers.formats import ExportFormat, OutputFile, Target

try:
    from mindspore.mindrecord import FileWriter
except ModuleNotFoundError:
    raise TokenmillError(
        f"MindRecord needs MindSpore, and Python 3.12 or older. {install_hint('mindrecord')}"
    ) from None

MAX_ROW_TOKENS = 4_000_000  # twice that many int32 fit in a page of 32 MB
_SCHEMA = {name: {"type": "int32", "shape": [-1]} for name in ("input_ids", "labels")}


def files(target: Target, number: int) -> list[Path]:
    digits = f"{number:0{len(str(target.file_count - 1))}}" if target.file_count > 1 else ""  # as MindSpore has it
    return [Path(f"{target.path}{digits}{end}") for end in ("", ".db")]


def write(target: Target, outputs: Sequence[OutputFile], description: str = "tokenmill") -> None:
    writer = FileWriter(str(target.path), shard_num=len(outputs))
    writer.add_schema(_SCHEMA, description)
    for rows in chain.from_iterable(output.batches for output in outputs):
        longest = rows.ids.lengths.max()
        if longest > MAX_ROW_TOKENS:
            raise TokenmillError(f"A row has {longest:,} tokens, and a record holds {MAX_ROW_TOKENS:,}. Add --seq-len.")
        ends = rows.ids.lengths.cumsum()[:-1]
        ids, labels = (np.split(column.data.astype(np.int32), ends) for column in (rows.ids, rows.labels))
        records = [{"input_ids": each, "labels": own} for each, own in zip(ids, labels, strict=True)]
        writer.write_raw_data(records)
        if len(records) != len(ids):  # MindSpore removes the records that it refuses from our list
            raise TokenmillError(f"MindSpore refused {len(ids) - len(records):,} rows. Its warnings above say why.")
    writer.commit()


FORMAT = ExportFormat(
    "mindrecord", write, files=files, keeps_masks=True, max_shards=1000, links_files=True, suffixes=(".mindrecord",)
)
FORMATS = [FORMAT]
