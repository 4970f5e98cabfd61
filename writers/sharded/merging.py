"""Copies parts into one store. It goes a file at a time, and holds each to its checksum on the way."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_64_hexdigest

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.field import named_type
from tokenmill.writers.files import replacing
from tokenmill.writers.manifest import CHECKPOINT_FILES, UNFINISHED, has_manifest, is_sharded, read_manifest
from tokenmill.writers.part import Part
from tokenmill.writers.samples import ORIGIN
from tokenmill.writers.sharded.joining import Placement, joined_manifest
from tokenmill.writers.store_folder import REJECTS, ROW_IN_SHARD, TOKENIZER_FOLDER, claimed, clear, unmark
from tokenmill.writers.store_writer import StoreWriter

CHECKPOINT_INTERVAL_S = 5.0
_READ_BYTES = 1 << 20
_LAYOUT_KEYS = ("format", "format_version", "fields", "source_names", "largest_id")


class _Checkpoint(NamedTuple):
    merged_from: str
    parts_done: int = 0
    layout: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> "_Checkpoint | None":
        with suppress(FileNotFoundError, ValueError, TypeError):  # a build's has other keys
            return cls(**json.loads((folder / UNFINISHED / CHECKPOINT_FILES[0]).read_bytes()))
        return None

    def save(self, folder: Path) -> None:
        with replacing(folder / UNFINISHED / CHECKPOINT_FILES[0]) as file:
            file.write(json.dumps(self._asdict()).encode())


def merge_parts(
    parts: Sequence[Part],
    folder: Path,
    overwrite: bool,
    describe: Callable[[dict[str, Any]], dict[str, Any]],
    advance: Callable[[int], None],
) -> bool:
    """Returns whether there was anything to do. `describe` has the last word on the manifest."""
    signature = xxh3_64_hexdigest(json.dumps([part.head["checksums"] for part in parts]).encode())
    manifest, placements = joined_manifest(parts)
    types = {name: _widest(parts, name) for name in manifest["fields"]}
    with claimed(folder):
        run = read_manifest(folder, with_inputs=False)["run"] if has_manifest(folder) else {}
        if run.get("merged_from") == signature and not overwrite:
            unmark(folder)
            return False
        start = _starting_point(folder, signature, overwrite)
        with closing(StoreWriter(folder, start.layout or {**manifest, "fields": types, "checksums": {}})) as writer:
            advance(sum(map(size_of, parts[: start.parts_done])))
            saved_at = time.monotonic()
            for number in range(start.parts_done, len(parts)):
                _append(parts[number], placements[number], manifest["source_names"], types, writer, advance)
                if time.monotonic() - saved_at >= CHECKPOINT_INTERVAL_S or number + 1 == len(parts):
                    _Checkpoint(signature, number + 1, writer.flush()).save(folder)
                    saved_at = time.monotonic()
            description = describe({key: value for key, value in manifest.items() if key not in _LAYOUT_KEYS})
            writer.finish({**description, "run": {**description["run"], "merged_from": signature}})
    return True


def size_of(part: Part) -> int:
    return sum(checksum["bytes"] for checksum in part.head["checksums"].values())


def _append(
    part: Part,
    placement: Placement,
    source_names: list[str],
    types: dict[str, str],
    writer: StoreWriter,
    advance: Callable[[int], None],
) -> None:
    def read(name: str, dtype: DTypeLike) -> Iterator[NDArray[Any]]:
        for chunk in _checked_chunks(part, name, np.dtype(dtype)):
            yield chunk
            advance(chunk.nbytes)

    for name, kind in part.head["fields"].items():
        data, offsets = writer.file(name), writer.file(f"{name}.offsets")
        base = data.size // named_type(types[name]).itemsize
        for chunk in read(name, named_type(kind)):
            data.append(chunk.astype(named_type(types[name]), copy=False))
        for number, chunk in enumerate(read(f"{name}.offsets", np.int64)):
            offsets.append(chunk[number == 0 :] + base)
    for chunk in read("lengths", np.int32):
        writer.file("lengths").append(chunk)

    number_of = {name: number for number, name in enumerate(source_names)}
    sources = np.array([number_of[name] for name in part.head["source_names"]], np.uint32)
    for origins in read("origins", ORIGIN):
        origins["row"] += (origins["file"] == 0) * np.uint64(placement.rows_before)
        origins["file"] += placement.first_input
        origins["source"] = sources.take(origins["source"], mode="clip")  # the checksum will tell of any damage
        writer.file("origins").append(origins.view(np.uint8))

    for name in part.head["checksums"]:
        if name.startswith(f"{TOKENIZER_FOLDER}/") and len(part) and not writer.file(name).size:
            for chunk in read(name, np.uint8):
                writer.file(name).append(chunk)
    for _ in read(REJECTS, np.uint8):  # for its checksum alone
        pass
    for reject in _rejects(part):
        reject = {"row" if key == ROW_IN_SHARD else key: value for key, value in reject.items()}
        row = reject["row"] + (0 if reject["input"] else placement.rows_before)
        writer.add_reject({**reject, "input": reject["input"] + placement.first_input, "row": row})


def _checked_chunks(part: Part, name: str, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    """Each lasts until the next is taken."""
    if not (checksum := part.head["checksums"].get(name)):
        return
    buffer, value = np.empty(_READ_BYTES // dtype.itemsize * dtype.itemsize, np.uint8), 0
    with (part.path / name).open("rb") as file:
        for left in range(checksum["bytes"], 0, -len(buffer)):
            chunk = buffer[: file.readinto(buffer[:left].data)]
            value = crc32(chunk.data, value)
            yield chunk.view(dtype)
    if value != int(checksum["crc32"], 16):
        raise TokenmillError(f"{part.path / name} does not match its checksum. Copy or build that part again.")


def _rejects(part: Part) -> Iterator[dict[str, Any]]:
    if REJECTS in part.head["checksums"]:
        with (part.path / REJECTS).open("rb") as file:
            count = sum(part.head["statistics"]["rows"]["bad"].values())
            yield from (json.loads(line) for _, line in zip(range(count), file, strict=False))


def _widest(parts: Sequence[Part], field: str) -> str:
    types = {part.head["fields"][field] for part in parts if len(part)}
    return "int32" if len(types) > 1 else types.pop()


def _starting_point(folder: Path, signature: str, overwrite: bool) -> _Checkpoint:
    """Where an earlier try at this merge stopped. Otherwise the folder is cleared, if that loses nothing unasked."""
    earlier = None if overwrite or has_manifest(folder) else _Checkpoint.read(folder)
    if earlier and earlier.merged_from == signature and earlier.layout:
        return earlier
    has_data = any(path.is_file() for path in folder.iterdir() if not path.name.startswith(".")) or is_sharded(folder)
    if has_data and not (overwrite or earlier):
        raise TokenmillError(f"{folder} is another store. Choose another -o, or add --overwrite.")
    clear(folder)
    (start := _Checkpoint(signature)).save(folder)
    return start
