"""Resolved tokenizers, kept under a hash of their files and of the libraries' versions."""

import json
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jiter
from platformdirs import user_cache_path
from xxhash import xxh3_128

_LAYOUT_VERSION = 2
# Anything larger in a model's folder is weights.
_MAX_FILE_BYTES = 64 << 20
_version = cache(version)


class CacheEntry:
    """Holds a `definition`, which is the text of a `tokenizer.json`, and whatever else goes with it."""

    def __init__(self, contents: Iterable[bytes], libraries: Iterable[str]) -> None:
        key = xxh3_128(repr([_LAYOUT_VERSION, *map(_version, libraries)]).encode())
        for content in contents:
            key.update(xxh3_128(content).digest())
        folder = Path(os.environ.get("TOKENMILL_CACHE") or user_cache_path("tokenmill"))
        self._path = folder / "tokenizers" / f"{key.hexdigest()}.json"

    def read(self) -> dict[str, Any] | None:
        with suppress(OSError, ValueError):
            return _read(self._path)
        return None

    def write(self, **values: Any) -> None:
        with suppress(OSError):  # a read-only home costs only time
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # Under a name of its own first, since many tasks of a cluster job get here at once.
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as file:
                file.write(json.dumps(values, ensure_ascii=False).encode())
            os.replace(file.name, self._path)


def json_entry(contents: bytes) -> CacheEntry:
    return CacheEntry([contents], libraries=["tokenizers"])


def byte_level_entry(model: bytes) -> CacheEntry:
    """For a Llama-style model as it is restated over bytes."""
    return CacheEntry([model], libraries=[])


def model_entry(name: str) -> CacheEntry | None:
    """The entry for the model's files as they are on this machine, so that a known name needs no network."""
    folder = Path(name) if os.path.isdir(name) else _downloaded_snapshot(name)
    if folder is None:
        return None
    files = [file for file in sorted(folder.iterdir()) if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES]
    contents = (os.fsencode(file.name) + file.read_bytes() for file in files)
    return CacheEntry(contents, libraries=["transformers", "tokenizers"])


@lru_cache(maxsize=1)  # the head start has read it a moment before
def _read(path: Path) -> dict[str, Any]:
    return jiter.from_json(path.read_bytes())


def _downloaded_snapshot(name: str) -> Path | None:
    """Follows the documented layout of the Hub's cache: its own look-up takes 0.3 s to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    with suppress(OSError):
        return (repository / "snapshots" / (repository / "refs" / "main").read_text().strip()).resolve(strict=True)
    return None
