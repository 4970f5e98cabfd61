"""What is slow to work out about a tokenizer, kept under a hash of its source and of the libraries' versions.

Arrays are used as they lie in the file, so a large vocabulary opens as soon as a small one. The file is read and
not mapped: on NFS, a process that has mapped a file crashes once another node replaces or deletes it.
"""

import json
from collections.abc import Callable, Iterable
from importlib.metadata import version
from itertools import chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest

from tokenmill.core.cache import cache_path, write_cache_file

Values = dict[str, Any]  # each is an array, bytes, or what JSON holds. Bytes are read back as an array

_LAYOUT_VERSION = 11  # raise it with any change to what an entry holds, or how that is made
_ALIGNMENT = 8
_CHECKSUM_BYTES = 8


class CacheEntry:
    """Some named values in a file: a line of JSON, the arrays, and a checksum of both."""

    def __init__(self, made_from: Iterable[str | bytes], libraries: Iterable[str] = ()) -> None:
        parts = chain([repr([_LAYOUT_VERSION, *map(version, libraries)])], made_from)
        self._path = cache_path("tokenizers", (part.encode() if isinstance(part, str) else part for part in parts))

    def get(self, make: Callable[[], Values]) -> Values:
        if not (values := self.read()):
            self.write(values := make())
        return values

    def read(self) -> Values | None:
        try:
            contents = self._path.read_bytes()
        except OSError:
            return None
        if xxh3_64_digest(memoryview(contents)[:-_CHECKSUM_BYTES]) != contents[-_CHECKSUM_BYTES:]:
            return None
        end = contents.index(b"\n") + 1
        values, shapes = json.loads(contents[:end])
        for name, (dtype, count) in shapes.items():
            values[name] = np.frombuffer(contents, dtype, count, _aligned(end))
            end = _aligned(end) + values[name].nbytes
        return values

    def write(self, values: Values) -> None:
        arrays = {name: np.frombuffer(each, np.uint8) for name, each in values.items() if isinstance(each, bytes)}
        arrays |= {name: each for name, each in values.items() if isinstance(each, np.ndarray)}
        others = {name: each for name, each in values.items() if name not in arrays}
        shapes = {name: [array.dtype.str, len(array)] for name, array in arrays.items()}
        parts = [json.dumps([others, shapes]).encode() + b"\n", *(array.tobytes() for array in arrays.values())]
        contents = b"".join(part.ljust(_aligned(len(part)), b"\0") for part in parts)
        write_cache_file(self._path, contents + xxh3_64_digest(contents))


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
