"""Files that only save time, each named by a hash of what it was made from."""

import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from xxhash import xxh3_128


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("TOKENMILL_CACHE") or user_cache_path("tokenmill"), kind)


def cache_path(kind: str, made_from: Iterable[bytes]) -> Path:
    key = xxh3_128(b"".join(xxh3_128(contents).digest() for contents in made_from)).hexdigest()
    return cache_folder(kind) / key


def write_cache_file(path: Path, contents: bytes) -> None:
    # Under a name of its own first, since many tasks of a cluster job get here at once.
    own = path.with_name(uuid.uuid4().hex)
    with suppress(OSError):  # a read-only or full home costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            own.write_bytes(contents)
            own.replace(path)
        finally:
            own.unlink(missing_ok=True)
