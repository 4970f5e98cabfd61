"""`manifest.json`, whose presence alone says that a store is finished."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from isal.isal_zlib import crc32

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.files import replacing

MANIFEST = "manifest.json"
# A folder for the checkpoints. It is made first and removed last, so that a store is known to be ours throughout.
UNFINISHED = "UNFINISHED"
HEARTBEAT = "heartbeat.json"
CHECKPOINT_FILES = ("checkpoint.json", "recipe.json", "files.jsonl", HEARTBEAT)
PARTS, SLURM = "parts", "slurm"
FORMAT_VERSION = 1

_PART_NAME = re.compile(r"(\d+)-of-(\d+)")
_SEAL = re.compile(rb'(\n  "manifest_crc32": ")[0-9a-f]{8}')


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    manifest = {"format": "tokenmill", "format_version": FORMAT_VERSION, **contents}
    manifest["run"] = {**manifest["run"], "manifest_crc32": "00000000"}
    # One input a line: as easy to read, and many times faster to write for a million of them.
    inputs = ",\n  ".join(map(json.dumps, manifest.pop("inputs")))
    text = f'{json.dumps(manifest, indent=1)[:-2]},\n "inputs": [\n  {inputs}\n ]\n}}\n'
    with replacing(folder / MANIFEST) as file:
        file.write(sealed(text.encode()))


def sealed(manifest: bytes) -> bytes:
    """The manifest with its own checksum filled in, which is taken while that checksum's digits are zeros."""
    blank = _SEAL.sub(rb"\g<1>00000000", manifest, count=1)
    return _SEAL.sub(rb"\g<1>%08x" % crc32(blank), blank, count=1)


def has_manifest(folder: Path) -> bool:
    """Many datasets ship a `manifest.json` of their own, so the name is not enough."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError), (folder / MANIFEST).open("rb") as file:
        return b'"format":"tokenmill"' in b"".join(file.read(100).split())
    return False


def is_unfinished(folder: Path) -> bool:
    """A user's own folder of that name must not be taken for ours, and cleared."""
    if not (folder / UNFINISHED).is_dir() or has_manifest(folder):
        return False
    return all(name.startswith((*CHECKPOINT_FILES, ".nfs")) for name in _names_in(folder / UNFINISHED))


def is_being_appended_to(folder: Path) -> bool:
    return (folder / UNFINISHED).exists() and has_manifest(folder)


def part_numbers(folder: Path, but_of: int | None = None) -> Iterator[tuple[int, int]]:
    """I and N of each `parts/I-of-N` that is a store: a user's own corpus may have such folders too.

    It looks into no more of them than it must, since every one of thousands of shards comes here.
    """
    for match in map(_PART_NAME.fullmatch, _names_in(folder / PARTS)):
        if match and int(match[2]) != but_of and is_flat_store(folder / PARTS / match[0]):
            yield int(match[1]), int(match[2])


def is_flat_store(folder: Path) -> bool:
    """Finished or not, ours or GLM's."""
    return has_manifest(folder) or is_unfinished(folder) or (folder / "text.len.pkl").exists()


def is_sharded(folder: Path) -> bool:
    return not is_flat_store(folder) and (any(part_numbers(folder)) or (folder / SLURM / "submissions.json").exists())


def is_store(folder: Path) -> bool:
    return is_flat_store(folder) or is_sharded(folder)


def read_manifest(folder: Path, with_inputs: bool = True) -> dict[str, Any]:
    """The inputs, which come last and may be a million, can be left unread."""
    if is_unfinished(folder):
        raise TokenmillError(
            f"{folder} is not finished: its build is still running, or it stopped. "
            "`tokenmill status` tells which, and why. The same command resumes."
        )
    if not has_manifest(folder):
        problem = f"has no {MANIFEST} from tokenmill" if folder.exists() else "does not exist"
        raise TokenmillError(f"{folder} {problem}. Name the folder that `tokenmill build -o` wrote.")
    try:
        manifest: dict[str, Any] = json.loads(_read(folder / MANIFEST, with_inputs))
    except ValueError as error:
        raise TokenmillError(f"{folder / MANIFEST} is damaged: {error}. Copy or build the store again.") from None
    if not isinstance(manifest.get("format_version"), int):
        raise TokenmillError(
            f"{folder / MANIFEST} is damaged: it has no format version. Copy or build the store again."
        )
    if manifest["format_version"] > FORMAT_VERSION:
        raise TokenmillError(
            f"{folder} has format version {manifest['format_version']}, and this tokenmill reads up to "
            f"{FORMAT_VERSION}. Upgrade tokenmill."
        )
    return manifest


def _names_in(folder: Path) -> list[str]:
    """Another shard may remove the folder at any moment."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def _read(path: Path, with_inputs: bool) -> bytes:
    if with_inputs:
        return path.read_bytes()
    with path.open("rb") as file:
        head = b"".join(takewhile(b' "inputs": [\n'.__ne__, file))
    return head.removesuffix(b",\n") + b"}" if head.endswith(b",\n") else head
