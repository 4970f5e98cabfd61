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
from tokenmill.core.options import JsonObject
from tokenmill.core.samples import EXTRA_NAMES, ORIGIN
from tokenmill.writers.disk.files import read_json, write_json
from tokenmill.writers.store.integrity import checksums_of, damaged, require_intact
from tokenmill.writers.store.manifest import Layout, Manifest
from tokenmill.writers.store.names import (
    CHECKPOINT,
    COLUMN_FILE,
    REJECTS,
    REMOVED,
    ROW_IN_SHARD,
    TOKENIZER_FOLDER,
    UNFINISHED,
)
from tokenmill.writers.store.parts import Part, Placement, joined_manifest
from tokenmill.writers.store.stored_columns import read_cells
from tokenmill.writers.store.writer import StoreWriter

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
    layout, extras = merged_layout(manifest, parts), extras_of(parts)
    with (
        closing(StoreWriter(folder, start.layout or layout)) as writer,
        progress(sum(map(_size_of, parts)), sum(map(_size_of, parts[: start.parts_done]))),
    ):
        saved_at = time.monotonic()
        for number in range(start.parts_done, len(parts)):
            _append(parts[number], placements[number], layout, extras, writer)
            if time.monotonic() - saved_at >= CHECKPOINT_INTERVAL_S or number + 1 == len(parts):
                CopyCheckpoint(start.merged_from, number + 1, writer.flush()).save(folder)
                saved_at = time.monotonic()
        manifest.layout = writer.flush()
        complete(manifest)
        writer.finish(manifest)


def merged_layout(manifest: Manifest, parts: Sequence[Part]) -> Layout:
    return replace(manifest.layout, fields={name: _widest(parts, name) for name in manifest.layout.fields})


def extras_of(parts: Sequence[Part]) -> list[str]:
    return [name for name in EXTRA_NAMES if any(name in part.head.layout.checksums for part in parts)]


def _size_of(part: Part) -> int:
    return sum(checksum.bytes for checksum in checksums_of([part]).values())


def _append(part: Part, placement: Placement, layout: Layout, extras: list[str], writer: StoreWriter) -> None:
    def read(name: str, dtype: DTypeLike) -> Iterator[np.ndarray]:
        for chunk in _checked_chunks(part, name, np.dtype(dtype)):
            yield chunk
            advance(chunk.nbytes)

    types = {
        name: (named_type(kind), named_type(layout.fields[name])) for name, kind in part.head.layout.fields.items()
    }
    for name, (own_type, merged_type) in (types | dict.fromkeys(extras, (UTF8, UTF8))).items():
        data, offsets = writer.file(name), writer.file(f"{name}.offsets")
        base = data.size // merged_type.itemsize
        if not offsets.size:
            offsets.append(np.zeros(1, np.int64))
        if name not in part.head.layout.checksums:  # each of its samples gets an empty item
            for left in range(len(part), 0, -_READ_BYTES):
                offsets.append(np.full(min(left, _READ_BYTES), base, np.int64))
        for chunk in read(name, own_type):
            data.append(chunk.astype(merged_type, copy=False))
        for number, chunk in enumerate(read(f"{name}.offsets", np.int64)):
            offsets.append((chunk if number else chunk[1:]) + base)  # the file has its first 0 already
    require_intact(checksums_of([part], COLUMN_FILE.fullmatch))
    end = 0
    for chunk in read("lengths", np.int32):
        samples = range(end, end := end + len(chunk))
        writer.append_lengths(chunk, {key: read_cells(part, key, samples) for key in part.head.layout.columns})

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
    for _ in _checked_chunks(part, REJECTS, UTF8):  # for its checksum alone
        pass
    for reject in _rejects(part):
        reject = {"row" if key == ROW_IN_SHARD else key: value for key, value in reject.items()}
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


def _rejects(part: Part) -> Iterator[JsonObject]:
    if REJECTS in part.head.layout.checksums:
        with (part.path / REJECTS).open("rb") as file:
            yield from map(json.loads, islice(file, part.head.statistics.rows.bad_count))


def _widest(parts: Sequence[Part], field: str) -> str:
    types = {part.head.layout.fields[field] for part in parts if len(part)}
    return "int32" if len(types) > 1 else types.pop()
