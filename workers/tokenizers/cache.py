"""Resolved tokenizers, kept under a hash of their files and of the libraries' versions."""

import json
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import jiter
from platformdirs import user_cache_path
from xxhash import xxh3_128

from tokenmill.workers.tokenizers.references import TokenizersReference

_LAYOUT_VERSION = 1


class CacheEntry:
    def __init__(self, files: Iterable[Path], libraries: Iterable[str]) -> None:
        key = xxh3_128(repr([_LAYOUT_VERSION, *map(version, libraries)]).encode())
        for file in files:
            key.update(os.fsencode(file.name) + xxh3_128(file.read_bytes()).digest())
        cache = Path(os.environ.get("TOKENMILL_CACHE") or user_cache_path("tokenmill"))
        self._path = cache / "tokenizers" / f"{key.hexdigest()}.json"

    def read(self) -> tuple[TokenizersReference, dict[str, str]] | None:
        with suppress(OSError, ValueError):
            cached = jiter.from_json(self._path.read_bytes())
            return TokenizersReference(cached["definition"]), cached["roles"]
        return None

    def write(self, reference: TokenizersReference, roles: dict[str, str]) -> None:
        with suppress(OSError):  # a read-only home costs only time
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # Under a name of its own first, since many tasks of a cluster job get here at once.
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as file:
                file.write(
                    json.dumps({"definition": reference.definition, "roles": roles}, ensure_ascii=False).encode()
                )
            os.replace(file.name, self._path)
