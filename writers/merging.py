"""Copies parts into one store. It goes a file at a time, and holds each to its checksum on the way."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_64_hexdigest

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.field import UTF8
from tokenmill.writers.files import replacing
from tokenmill.writers.joining import Placement, joined_manifest
from tokenmill.writers.manifest import CHECKPOINT_FILES, UNFINISHED, has_manifest, is_store, read_manifest
from tokenmill.writers.part import Part
from tokenmill.writers.samples import ORIGIN
from tokenmill.writers.store_folder import REJECTS, ROW_IN_SHARD, TOKENIZER_FOLDER, claimed, clear, unmark
from tokenmill.writers.store_writer import StoreWriter

CHECKPOINT_INTERVAL_S = 5.0
_READ_BYTES = 1 << 20
_LAYOUT_KEYS = ("format", "format_version", "fields", "source_names", "largest_id")


def merge_parts(
    parts: Sequence[Part],
    folder: Path,
    overwrite: bool,
    describe: Callable[[dict[str, Any]], dict[str, Any]],
    advance: Callable[[int], None],
) -> bool:
    """Returns whether there was anything to do. `describe` has the last word on the manifest."""
    signature = xxh3_64_hexdigest(json.dumps([part.head["checksums"] for part in parts]).encode())
    checkpoint = folder / UNFINISHED / CHECKPOINT_FILES[0]
    manifest, placements = joined_manifest(parts)
    types = {name: _widest(parts, name) for name in manifest["fields"]}
    saved = {"merged_from": signature, "parts_done": 0, "layout": None}
    with claimed(folder):
        if (
            has_manifest(folder)
            and not overwrite
            and read_manifest(folder, False)["run"].get("merged_from") == signature
        ):
            unmark(folder)
            return False
        earlier = {} if overwrite or has_manifest(folder) else _read_checkpoint(checkpoint)
        if earlier.get("merged_from") == signature:
            saved = earlier
        elif is_store(folder) and not (overwrite or "merged_from" in earlier or _holds_nothing(folder)):
            raise TokenmillError(f"{folder} is another store. Choose another -o, or add --overwrite.")
        if not saved["layout"]:
            clear(folder)
            _save(checkpoint, saved)
        layout = saved["layout"] or {**manifest, "fields": types, "checksums": {}}
        with closing(StoreWriter(folder, layout)) as writer:  # type: ignore[arg-type]
            saved_at = time.monotonic()
            for done, (part, placement) in enumerate(zip(parts, placements, strict=True), 1):
                if done <= saved["parts_done"]:  # type: ignore[operator]
                    advance(size_of(part))
                    continue
                _append(part, placement, manifest["source_names"], types, writer, advance)
                if time.monotonic() - saved_at >= CHECKPOINT_INTERVAL_S or done == len(parts):
                    _save(checkpoint, {**saved, "parts_done": done, "layout": writer.flush()})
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
        base = data.size // _dtype(types[name]).itemsize
        for chunk in read(name, _dtype(kind)):
            data.append(chunk.astype(_dtype(types[name]), copy=False))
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


def _dtype(kind: str) -> np.dtype[Any]:
    return UTF8 if kind == "utf-8" else np.dtype(kind)


def _holds_nothing(folder: Path) -> bool:
    """As after a kill before the first checkpoint."""
    return not any(path.is_file() and path.suffix != ".partial" and path.name != ".lock" for path in folder.rglob("*"))


def _read_checkpoint(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _save(path: Path, checkpoint: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(checkpoint).encode())
