"""Resolved tokenizers, kept under a hash of their files and of the libraries' versions."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from xxhash import xxh3_64_intdigest

from tokenmill.core.cache import cache_path, write_cache_file
from tokenmill.core.options import JsonObject

_LAYOUT_VERSION = 10  # raise it with any change to what an entry or a prepared vocabulary holds, or how that is made
# Anything larger in a model's folder is weights.
_MAX_FILE_BYTES = 64 << 20


class CacheEntry:
    """Some cached values. A `definition`, which is a `tokenizer.json`, follows their JSON, and is read as bytes."""

    def __init__(self, contents: Iterable[bytes], libraries: Iterable[str] = ()) -> None:
        self._path = cache_path("tokenizers", chain([versions_of(libraries)], contents))

    def read(self) -> JsonObject | None:
        with suppress(OSError), self._path.open("rb") as file:
            checksum, values, definition = file.readline(), file.readline(), file.read()
            if checksum == _checksum_line(values, definition):
                return json.loads(values) | {"definition": definition}
        return None

    def get(self, make: Callable[[], JsonObject]) -> JsonObject:
        if not (values := self.read()):
            self.write(**(values := make()))
        return values

    def write(self, definition: str = "", **values: object) -> None:
        parts = json.dumps(values).encode() + b"\n", definition.encode()
        write_cache_file(self._path, b"".join([_checksum_line(*parts), *parts]))


def _checksum_line(values: bytes, definition: bytes) -> bytes:
    return b"%d\n" % xxh3_64_intdigest(definition, xxh3_64_intdigest(values))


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
