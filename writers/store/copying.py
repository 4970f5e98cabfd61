"""Copies parts into one store, a file at a time, and checks each file's checksum on the way."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import DTypeLike

from tokenmill.core.columns import UTF8, named_type
from tokenmill.core.console import advance, progress
from tokenmill.core.samples import EXTRA_NAMES, ORIGIN
from tokenmill.writers.disk.files import read_json, write_json
from tokenmill.writers.store.integrity import checksums_of, damaged, require_intact
from tokenmill.writers.store.manifest import Layout, Manifest
from tokenmill.writers.store.names import CHECKPOINT, COLUMN_FILE, REJECTS, REMOVED, TOKENIZER_FOLDER, UNFINISHED
from tokenmill.writers.store.parts import Part, Placement, joined_manifest
from tokenmill.writers.store.stored_columns import read_cells
from tokenmill.writers.store.writer import ROW_IN_SHARD, StoreWriter

CHECKPOINT_INTERVAL_S = 5.0
_READ_BYTES = 1 << 20


class CopyCheckpoint(Struct):
    """How far a merge or a selection has got. `merged_from` is its fingerprint."""

    merged_from: str
    parts_done: int = 0
    layout: Layout | None = None

    @classmethod
    def read(cls, folder: Path) -> "CopyCheckpoint | None":
        with suppress(FileNotFoundError, ValueError):  # a build's checkpoint has other keys
            return read_json(folder / UNFINISHED / CHECKPOINT, cls)
        return None

    def save(self, folder: Path) -> None:
        write_json(folder / UNFINISHED / CHECKPOINT, self)


def merge_parts(
    parts: Sequence[Part], folder: Path, start: CopyCheckpoint, complete: Callable[[Manifest], None]
) -> None:
    """Copy the parts into `folder`, from `start` on. `complete` amends the manifest."""
    manifest, placements = joined_manifest(parts)
    layout = start.layout or merged_layout(manifest, parts)
    sizes = [sum(checksum.bytes for checksum in checksums_of([part]).values()) for part in parts]
    with closing(StoreWriter(folder, layout)) as writer, progress(sum(sizes), sum(sizes[: start.parts_done])):
        saved_at = time.monotonic()
        for number in range(start.parts_done, len(parts)):
            _append(parts[number], placements[number], layout, writer)
            if time.monotonic() - saved_at >= CHECKPOINT_INTERVAL_S or number + 1 == len(parts):
                CopyCheckpoint(start.merged_from, number + 1, writer.flush()).save(folder)
                saved_at = time.monotonic()
        manifest.layout = writer.flush()
        complete(manifest)
        writer.finish(manifest)


def merged_layout(manifest: Manifest, parts: Sequence[Part]) -> Layout:
    """Return the joint layout, with each field in a type that holds the ids of all the parts."""
    types = {name: {part.head.layout.fields[name] for part in parts if len(part)} for name in manifest.layout.fields}
    widest = {name: "int32" if len(own) > 1 else own.pop() for name, own in types.items()}
    return replace(manifest.layout, fields=widest)


def extras_of(parts: Sequence[Part]) -> list[str]:
    return [name for name in EXTRA_NAMES if any(name in part.head.layout.checksums for part in parts)]


def _append(part: Part, placement: Placement, layout: Layout, writer: StoreWriter) -> None:
    def read(name: str, dtype: DTypeLike) -> Iterator[np.ndarray]:
        for chunk in _checked_chunks(part, name, np.dtype(dtype)):
            yield chunk
            advance(chunk.nbytes)

    for name in [*layout.fields, *EXTRA_NAMES]:
        own_type, merged_type = (named_type(each.fields.get(name, "utf-8")) for each in (part.head.layout, layout))
        if name in part.head.layout.checksums:
            data = (chunk.astype(merged_type, copy=False) for chunk in read(name, own_type))
            writer.field(name).copy(data, read(f"{name}.offsets", np.int64))
        elif name in writer.fields:
            writer.fields[name].skip(len(part))
    require_intact(checksums_of([part], lambda name: name == "lengths" or COLUMN_FILE.fullmatch(name)))
    for samples in part.column_steps():
        columns = {key: read_cells(part, key, samples) for key in part.head.layout.columns}
        writer.append_lengths(part.read_lengths(samples), columns)

    for origins in map(placement.renumbering(part, layout), read("origins", ORIGIN)):
        writer.file("origins").append(origins.view(np.uint8))

    if len(part) and not any(map(is_of_tokenizer, writer.layout.checksums)):
        copy_files(part, writer, is_of_tokenizer)
    copy_files(part, writer, REMOVED.__eq__)
    copy_rejects(part, placement, writer)


def is_of_tokenizer(name: str) -> bool:
    return name.startswith(f"{TOKENIZER_FOLDER}/")


def copy_files(part: Part, writer: StoreWriter, is_wanted: Callable[[str], bool]) -> None:
    for name in filter(is_wanted, part.head.layout.checksums):
        for chunk in _checked_chunks(part, name, UTF8):
            writer.file(name).append(chunk)


def copy_rejects(part: Part, placement: Placement, writer: StoreWriter, with_content: bool = True) -> None:
    if REJECTS not in part.head.layout.checksums:
        return
    for _ in _checked_chunks(part, REJECTS, UTF8):  # for its checksum alone
        pass
    with (part.path / REJECTS).open("rb") as file:
        for saved in map(json.loads, islice(file, part.head.statistics.rows.bad_count)):
            reject = {"row" if key == ROW_IN_SHARD else key: value for key, value in saved.items()}
            reject |= {} if with_content else {"content": None}
            row = placement.row(reject["input"], reject["row"])
            writer.add_reject({**reject, "input": reject["input"] + placement.first_input, "row": row})


def _checked_chunks(part: Part, name: str, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield a file's chunks, each valid until the next, and raise at the end if its checksum is wrong."""
    checksum = part.head.layout.checksums.get(name)
    if not checksum:
        return
    buffer, value = np.empty(_READ_BYTES // dtype.itemsize * dtype.itemsize, np.uint8), 0
    with (part.path / name).open("rb") as file:
        for left in range(checksum.bytes, 0, -len(buffer)):
            chunk = buffer[: file.readinto(buffer[:left].data)]
            value = crc32(chunk.data, value)
            yield chunk.view(dtype)
    if value != int(checksum.crc32, 16):
        raise damaged(part.path / name)
