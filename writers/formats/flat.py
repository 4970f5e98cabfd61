"""Bare tokens with no header, as nanoGPT and OLMo map them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tokenmill.writers.formats.format import ExportFormat, OutputFile, Target, unsigned_type

SUFFIXES = (".bin", ".npy")


def files(target: Target, number: int) -> list[Path]:
    suffix = target.path.suffix if target.path.suffix in SUFFIXES else ".bin"
    return [target.numbered(number, suffix) if target.is_sharded else target.path]


def write(target: Target, outputs: Sequence[OutputFile], header: Callable[[OutputFile], bytes] = lambda _: b"") -> None:
    for output in outputs:
        with target.appending(*files(target, output.number)) as file:
            file.append(header(output))
            for rows in output.batches:
                file.append(rows.ids.data.astype(target.dtype, copy=False))


FORMAT = ExportFormat("flat", write, joins_rows=True, files=files, id_type=unsigned_type, suffixes=SUFFIXES)
