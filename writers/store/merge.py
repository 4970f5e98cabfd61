"""Copies parts into one store, a file at a time, and checks each file's checksum on the way."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32
from msgspec import Struct, to_builtins
from msgspec.structs import replace
from numpy.typing import DTypeLike
from xxhash import xxh3_64_hexdigest

from tokenmill.core.columns import UTF8, named_type
from tokenmill.core.errors import TokenmillError
from tokenmill.core.samples import ORIGIN
from tokenmill.core.settings import JsonObject
from tokenmill.writers.disk.files import read_json, write_json
from tokenmill.writers.store.folder import (
    CHECKPOINT,
    REJECTS,
    REMOVED,
    ROW_IDS,
    ROW_IN_SHARD,
    TOKENIZER_FOLDER,
    UNFINISHED,
    claimed,
    clear,
    has_manifest,
    is_sharded,
    remove_unfinished_flag,
)
from tokenmill.writers.store.integrity import damaged, sample_checksums_of
from tokenmill.writers.store.manifest import Layout, Manifest, read_manifest
from tokenmill.writers.store.parts import Part, Placement, joined_manifest
from tokenmill.writers.store.writer import StoreWriter

CHECKPOINT_INTERVAL_S = 5.0
_READ_BYTES = 1 << 20


class _MergeCheckpoint(Struct):
    """How far a merge has got. `merged_from` is a hash of the parts."""

    merged_from: str
    parts_done: int = 0
    layout: Layout | None = None


def merge_parts(
    parts: Sequence[Part],
    folder: Path,
    overwrite: bool,
    complete: Callable[[Manifest], None],
    advance: Callable[[int], None],
) -> bool:
    """Copy the parts into `folder`, and tell whether there was anything to do. `complete` amends the manifest."""
    signature, (manifest, placements) = signature_of(parts), joined_manifest(parts)
    layout = merged_layout(manifest, parts)
    has_row_ids = any(part.has_row_ids for part in parts)
    with claimed(folder):
        if not overwrite and is_made_from(folder, signature):
            return False
        start = starting_point(folder, signature, overwrite)
        with closing(StoreWriter(folder, start.layout or layout)) as writer:
            advance(sum(map(size_of, parts[: start.parts_done])))
            saved_at = time.monotonic()
            for number in range(start.parts_done, len(parts)):
                _append(parts[number], placements[number], layout, has_row_ids, writer, advance)
                if time.monotonic() - saved_at >= CHECKPOINT_INTERVAL_S or number + 1 == len(parts):
                    checkpoint = _MergeCheckpoint(signature, number + 1, writer.flush())
                    write_json(folder / UNFINISHED / CHECKPOINT, checkpoint)
                    saved_at = time.monotonic()
            manifest.layout, manifest.run = writer.flush(), replace(manifest.run, merged_from=signature)
            complete(manifest)
            writer.finish(manifest)
    return True


def signature_of(parts: Sequence[Part], *settings: object) -> str:
    """Return a hash of all that decides a store which is made of these parts."""
    checksums = [part.head.layout.checksums for part in parts]
    return xxh3_64_hexdigest(json.dumps(to_builtins([*checksums, *settings])).encode())


def is_made_from(folder: Path, signature: str) -> bool:
    """Tell whether the folder has that store already, and clear what a kill just after its manifest has left."""
    is_done = has_manifest(folder) and read_manifest(folder, with_inputs=False).run.merged_from == signature
    if is_done:
        remove_unfinished_flag(folder)
    return is_done


def merged_layout(manifest: Manifest, parts: Sequence[Part]) -> Layout:
    return replace(manifest.layout, fields={name: _widest(parts, name) for name in manifest.layout.fields})


def size_of(part: Part) -> int:
    return sum(checksum.bytes for checksum in sample_checksums_of(part).values())


def _append(
    part: Part,
    placement: Placement,
    layout: Layout,
    has_row_ids: bool,
    writer: StoreWriter,
    advance: Callable[[int], None],
) -> None:
    def read(name: str, dtype: DTypeLike) -> Iterator[np.ndarray]:
        for chunk in _checked_chunks(part, name, np.dtype(dtype)):
            yield chunk
            advance(chunk.nbytes)

    types = {
        name: (named_type(kind), named_type(layout.fields[name])) for name, kind in part.head.layout.fields.items()
    }
    for name, (own_type, merged_type) in (types | {ROW_IDS: (UTF8, UTF8)} if has_row_ids else types).items():
        data, offsets = writer.file(name), writer.file(f"{name}.offsets")
        base = data.size // merged_type.itemsize
        if not offsets.size:
            offsets.append(np.zeros(1, np.int64))
        if name not in part.head.layout.checksums:  # each of its samples gets an empty id
            for left in range(len(part), 0, -_READ_BYTES):
                offsets.append(np.full(min(left, _READ_BYTES), base, np.int64))
        for chunk in read(name, own_type):
            data.append(chunk.astype(merged_type, copy=False))
        for number, chunk in enumerate(read(f"{name}.offsets", np.int64)):
            offsets.append((chunk if number else chunk[1:]) + base)  # the file has its first 0 already
    for chunk in read("lengths", np.int32):
        writer.file("lengths").append(chunk)

    number_of = {name: number for number, name in enumerate(layout.source_names)}
    sources = np.array([number_of[name] for name in part.head.layout.source_names], np.uint32)
    for origins in read("origins", ORIGIN):
        origins["row"] += (origins["file"] == 0) * np.uint64(placement.rows_before)
        origins["file"] += placement.first_input
        origins["source"] = sources.take(origins["source"], mode="clip")  # the checksum will tell of any damage
        writer.file("origins").append(origins.view(np.uint8))

    copy_records(part, placement, writer)


def copy_records(part: Part, placement: Placement, writer: StoreWriter, with_content: bool = True) -> None:
    """Copy what a part has beside its samples: its tokenizer, its bad rows, and what `select` has removed from it."""
    for name in part.head.layout.checksums:
        if name == REMOVED or (name.startswith(f"{TOKENIZER_FOLDER}/") and len(part) and not writer.file(name).size):
            for chunk in _checked_chunks(part, name, UTF8):
                writer.file(name).append(chunk)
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


def starting_point(folder: Path, signature: str, overwrite: bool) -> _MergeCheckpoint:
    """Return where an earlier try at this merge stopped, or else clear the folder."""
    earlier = require_replaceable(folder, overwrite)
    if earlier and earlier.merged_from == signature and earlier.layout:
        return earlier
    clear(folder)
    start = _MergeCheckpoint(signature)
    write_json(folder / UNFINISHED / CHECKPOINT, start)
    return start


def require_replaceable(folder: Path, overwrite: bool) -> _MergeCheckpoint | None:
    """Require that the folder has no store, unless a merge or a selection left it unfinished. Return its checkpoint."""
    earlier = None
    if not (overwrite or has_manifest(folder)):
        with suppress(FileNotFoundError, ValueError):  # a build's checkpoint has other keys
            earlier = read_json(folder / UNFINISHED / CHECKPOINT, _MergeCheckpoint)
    has_data = any(path.is_file() for path in folder.iterdir() if not path.name.startswith(".")) or is_sharded(folder)
    if has_data and not (overwrite or earlier):
        raise TokenmillError(f"{folder} is another store. Choose another -o, or add --overwrite.")
    return earlier
