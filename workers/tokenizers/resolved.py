"""Resolved tokenizers, kept under a hash of their files and of the libraries' versions."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import jiter
from xxhash import xxh3_64_hexdigest

from tokenmill.core.cache import cache_path, write_cache_file
from tokenmill.core.options import JsonObject

_LAYOUT_VERSION = 8  # raise it with any change to what an entry or a prepared vocabulary holds, or how that is made
# Anything larger in a model's folder is weights.
_MAX_FILE_BYTES = 64 << 20


class CacheEntry:
    """One cached tokenizer: its `definition`, which is the text of a `tokenizer.json`, and whatever goes with that."""

    def __init__(self, contents: Iterable[bytes], libraries: Iterable[str] = ()) -> None:
        self._path = cache_path("tokenizers", chain([versions_of(libraries)], contents))

    def read(self) -> JsonObject | None:
        with suppress(OSError):
            checksum, _, contents = self._path.read_bytes().partition(b"\n")
            if checksum == xxh3_64_hexdigest(contents).encode():
                return jiter.from_json(contents)
        return None

    def get(self, make: Callable[[], JsonObject]) -> JsonObject:
        if not (values := self.read()):
            self.write(**(values := make()))
        return values

    def write(self, **values: object) -> None:
        contents = json.dumps(values, ensure_ascii=False).encode()
        write_cache_file(self._path, xxh3_64_hexdigest(contents).encode() + b"\n" + contents)


def versions_of(libraries: Iterable[str]) -> bytes:
    return repr([_LAYOUT_VERSION, *map(version, libraries)]).encode()


def model_entry(name: str) -> CacheEntry | None:
    """Return the entry for a model's files as they are on this machine, so that a known name needs no network."""
    folder = Path(name) if os.path.isdir(name) else _downloaded_snapshot(name)
    if folder is None:
        return None
    entries = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
    files = [file for file in entries if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES]
    contents = (os.fsencode(file.name) + file.read_bytes() for file in files)
    return CacheEntry(contents, libraries=["transformers", "tokenizers"])


def _downloaded_snapshot(name: str) -> Path | None:
    """Find a model by the documented layout of the Hub's cache. The Hub's own look-up takes 0.3 s to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    with suppress(OSError):
        return (repository / "snapshots" / (repository / "refs" / "main").read_text().strip()).resolve(strict=True)
    return None
