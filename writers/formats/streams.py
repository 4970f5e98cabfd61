"""The formats whose trainers read the rows as one stream of tokens: flat, llm.c, Megatron and nanotron."""

import struct
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from tokenmill.core.columns import bounds_of
from tokenmill.core.errors import UsageError
from tokenmill.writers.formats import ExportFormat, OutputFile, Target

MAX_LLMC_TOKENS = 2**31 - 1
_LLMC_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by the bytes of a token
_MEGATRON_TYPE_CODES = {"uint16": 8, "int32": 4}
_FLAT_SUFFIXES = (".bin", ".npy")


def _flat_files(target: Target, number: int) -> list[Path]:
    """Name one of several files `PREFIX_000012.bin`, from `PREFIX` or `PREFIX.bin`."""
    path, suffix = target.path, target.path.suffix if target.path.suffix in _FLAT_SUFFIXES else ".bin"
    return [path.with_name(f"{path.name.removesuffix(suffix)}_{number:06}{suffix}") if target.is_sharded else path]


def _write_flat(target: Target, outputs: Sequence[OutputFile], header: bytes = b"") -> None:
    """Write bare tokens, as nanoGPT and OLMo map them."""
    for output in outputs:
        with target.appending(*output.paths) as file:
            file.append(header)
            for rows in output.batches:
                file.append(rows.ids.data.astype(target.dtype, copy=False))


def _write_llmc(target: Target, outputs: Sequence[OutputFile]) -> None:
    """Write flat tokens behind a header of 256 int32."""
    largest = max(output.token_count for output in outputs)
    if largest > MAX_LLMC_TOKENS:
        usual = largest * target.file_count // 10**8 + 1
        raise UsageError(f"An llm.c file holds under 2**31 tokens. --shards {usual} gives its usual 100 million each.")
    for output in outputs:
        header = struct.pack("<3i1012x", *_LLMC_MAGIC_AND_VERSION[target.dtype.itemsize], output.token_count)
        _write_flat(target, [output], header)


def _megatron_files(target: Target, number: int) -> list[Path]:
    prefix = target.path.name.removesuffix(".bin") + f"_{number:06}" * target.is_sharded
    return [target.path.with_name(prefix + suffix) for suffix in (".bin", ".idx")]


def _write_megatron(target: Target, outputs: Sequence[OutputFile]) -> None:
    """Write Megatron's indexed dataset, in whose index a row is a document of one sequence."""
    dtype, type_code = target.dtype, _MEGATRON_TYPE_CODES[target.dtype.name]
    for output in outputs:
        data_path, index_path = output.paths
        lengths = []
        with target.appending(data_path) as data:
            for rows in output.batches:
                data.append(rows.ids.data.astype(dtype, copy=False))
                lengths.append(rows.ids.lengths.astype("<i4"))
        with target.appending(index_path) as index:
            index.append(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, type_code, output.row_count, output.row_count + 1))
            all_lengths = np.concatenate(lengths)
            index.append(all_lengths)
            starts = bounds_of(all_lengths)[:-1]
            index.append(np.multiply(starts, dtype.itemsize, out=starts))
            del starts
            index.append(np.arange(output.row_count + 1, dtype="<i8"))


def _nanotron_files(target: Target, number: int) -> list[Path]:
    ends = ["", ".index", ".metadata", *[".loss"] * target.have_masks]
    return [target.path / f"{number:05}_tokens.ds{end}" for end in ends]


def _write_nanotron(target: Target, outputs: Sequence[OutputFile]) -> None:
    """Write datatrove's token files: `.ds`, with the ends of documents in `.ds.index`."""
    dtype = target.dtype
    for output in outputs:
        data_path, index_path, metadata_path, *loss_path = output.paths
        losses = target.appending(*loss_path) if loss_path else nullcontext()
        with target.appending(data_path) as data, target.appending(index_path) as index, losses as loss:
            for batch, rows in enumerate(output.batches):
                # A document ends where the next begins, so a row's padding counts to its last.
                padding_before = bounds_of(rows.ids.lengths - rows.segments.sums())[:-1]
                begins = bounds_of(rows.segments.data)[:-1] + np.repeat(padding_before, rows.segments.lengths)
                is_end = ~rows.continued
                is_end[0] &= batch > 0  # no document ends at the start of the file
                index.append(begins[is_end] + data.size // dtype.itemsize)
                data.append(rows.ids.data.astype(dtype, copy=False))
                if loss and rows.trained is not None:
                    loss.append(rows.trained)
            index.append(np.array([output.token_count], "<u8"))
        metadata = f"{target.tokenizer_name}|{dtype.itemsize}\n{output.token_count}\n{_metric(output.token_count)}T"
        metadata_path.write_text(metadata, encoding="utf-8")


def _metric(count: int) -> str:
    """Write a count as three digits and an SI prefix, as in `12.3 M`."""
    thousands, digits = divmod(len(str(count)) - 1, 3)
    return f"{count / 1000**thousands:.{2 - digits}f} {['', *'kMGTPE'][thousands]}"


_stream = partial(ExportFormat, joins_rows=True, id_type=lambda size: np.dtype("<u2" if size <= 1 << 16 else "<u4"))
FORMATS = [
    _stream("flat", _write_flat, _flat_files, suffixes=_FLAT_SUFFIXES),
    _stream("llmc", _write_llmc, _flat_files, suffixes=_FLAT_SUFFIXES, eos_leads=True),
    _stream(
        "megatron",
        _write_megatron,
        _megatron_files,
        id_type=lambda size: np.dtype("<u2" if size < 65_500 else "<i4"),  # Megatron's own rule
        suffixes=(".bin",),
        trainer_splits=True,
    ),
    # Neither datatrove's reader nor nanotron's opens a .ds.loss.
    _stream(
        "nanotron", _write_nanotron, _nanotron_files, keeps_masks=True, trainer_ignores_masks=True, folder="always"
    ),
]
