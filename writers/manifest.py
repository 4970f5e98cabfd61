"""`manifest.json`, whose presence alone says that a store is finished."""

import json
from pathlib import Path
from typing import Any

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.files import replacing

MANIFEST = "manifest.json"
# Written before anything else and removed after the manifest, so that a folder is known to be ours throughout.
UNFINISHED_MARK = "UNFINISHED"
FORMAT_VERSION = 1


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    manifest = {"format": "tokenmill", "format_version": FORMAT_VERSION, **contents}
    with replacing(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=1).encode() + b"\n")


def has_manifest(folder: Path) -> bool:
    """Many datasets ship a `manifest.json` of their own, so the name is not enough."""
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as file:
        return b'"format":"tokenmill"' in b"".join(file.read(100).split())


def is_unfinished(folder: Path) -> bool:
    return (folder / UNFINISHED_MARK).exists() and not has_manifest(folder)


def is_store(folder: Path) -> bool:
    """Whether the folder is a store of any kind: finished or not, ours or GLM's."""
    return has_manifest(folder) or is_unfinished(folder) or (folder / "text.len.pkl").exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    if is_unfinished(folder):
        raise TokenmillError(f"{folder} is not finished: its build is still running, or it stopped. Run it again.")
    if not has_manifest(folder):
        problem = f"has no {MANIFEST} from tokenmill" if folder.exists() else "does not exist"
        raise TokenmillError(f"{folder} {problem}. Name the folder that `tokenmill build -o` wrote.")
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    except ValueError as error:
        raise TokenmillError(f"{folder / MANIFEST} is damaged: {error}. Copy or build the store again.") from None
    if manifest["format_version"] > FORMAT_VERSION:
        raise TokenmillError(
            f"{folder} has format version {manifest['format_version']}, and this tokenmill reads up to "
            f"{FORMAT_VERSION}. Upgrade tokenmill."
        )
    return manifest
