"""A prepared vocabulary, and the file that keeps it.

The tables are used as they lie in the file, so a large vocabulary opens as soon as a small one. The file is read and
not mapped: on NFS, a process that has mapped a file crashes once another node replaces or deletes it.
"""

import json
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from tokenmill.core.cache import cache_path, write_cache_file
from tokenmill.core.options import JsonObject
from tokenmill.workers.kernel.tables import Tables
from tokenmill.workers.tokenizers.resolved import versions_of

_ALIGNMENT = 8
_CHECKSUM_BYTES = 8


class Prepared(NamedTuple):
    """The kernel's tables and settings, and `notes` for the Python around it."""

    tables: Tables
    settings: dict[str, float]
    notes: JsonObject


def prepared_once(made_from: list[str], library: str, prepare: Callable[[], Prepared]) -> Prepared:
    """Return what `prepare` gave for these strings, and this version of the reference's library."""
    path = cache_path(
        "vocabularies", [versions_of([library]), *map(str.encode, [unicodedata.unidata_version, *made_from])]
    )
    with suppress(OSError, ValueError):
        return _unpacked(path.read_bytes())
    prepared = prepare()
    write_cache_file(path, _packed(prepared))
    return prepared


def _packed(prepared: Prepared) -> bytes:
    """Return a line of JSON, the tables, and a checksum of both."""
    shapes = {name: [table.dtype.str, len(table)] for name, table in prepared.tables.items()}
    parts = [json.dumps([shapes, prepared.settings, prepared.notes]).encode() + b"\n"]
    parts += [table.tobytes() for table in prepared.tables.values()]
    contents = b"".join(part.ljust(_aligned(len(part)), b"\0") for part in parts)
    return contents + xxh3_64_digest(contents)


def _unpacked(contents: bytes) -> Prepared:
    if xxh3_64_digest(memoryview(contents)[:-_CHECKSUM_BYTES]) != contents[-_CHECKSUM_BYTES:]:
        raise ValueError("it is damaged")
    tables, end = {}, contents.index(b"\n") + 1
    shapes, settings, notes = json.loads(contents[:end])
    for name, (dtype, count) in shapes.items():
        tables[name] = np.frombuffer(contents, dtype, count, _aligned(end))
        end = _aligned(end) + tables[name].nbytes
    return Prepared(tables, settings, notes)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
