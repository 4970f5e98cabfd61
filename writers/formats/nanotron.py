"""datatrove's token files, which nanotron reads: `.ds`, with the ends of documents in `.ds.index`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import bounds_of
from tokenmill.writers.formats.format import ExportFormat, OutputFile, Rows, Target, unsigned_type


def files(target: Target, number: int) -> list[Path]:
    ends = ["", ".index", ".metadata", *[".loss"] * target.have_masks]
    return [target.path / f"{number:05}_tokens.ds{end}" for end in ends]


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    dtype = target.dtype
    for output in outputs:
        data_path, index_path, metadata_path, *loss_path = files(target, output.number)
        losses = target.appending(*loss_path) if loss_path else nullcontext()
        with target.appending(data_path) as data, target.appending(index_path) as index, losses as loss:
            for batch, rows in enumerate(output.batches):
                # A document ends where the next begins, so a row's padding counts to its last.
                begins = _starts_of_segments(rows) + data.size // dtype.itemsize
                is_end = ~rows.continued
                if batch == 0:
                    is_end[0] = False  # no document ends at the start of the file
                index.append(begins[is_end])
                data.append(rows.ids.data.astype(dtype, copy=False))
                if loss and rows.trained is not None:
                    loss.append(rows.trained)
            index.append(np.array([output.token_count], "<u8"))
        metadata = f"{target.tokenizer_name}|{dtype.itemsize}\n{output.token_count}\n{_metric(output.token_count)}T"
        metadata_path.write_text(metadata, encoding="utf-8")


def _starts_of_segments(rows: Rows) -> NDArray[np.int64]:
    unpadded = bounds_of(rows.segments.data)
    padding_before = bounds_of(rows.ids.lengths) - unpadded[bounds_of(rows.segments.lengths)]
    return unpadded[:-1] + np.repeat(padding_before[:-1], rows.segments.lengths)


def _metric(count: int) -> str:
    """Write a count as three digits and an SI prefix, as in `12.3 M`."""
    thousands, digits = divmod(len(str(count)) - 1, 3)
    return f"{count / 1000**thousands:.{2 - digits}f} {['', *'kMGTPE'][thousands]}"


FORMAT = ExportFormat(
    "nanotron",
    write,
    joins_rows=True,
    id_type=unsigned_type,
    keeps_masks=True,
    folder="always",
    files=files,
    trainer_ignores_masks=True,  # neither datatrove's reader nor nanotron's opens a .ds.loss
)
