"""A store's folder: who may write to it, and which of its files are the store's own."""

import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.files import PARTIAL_SUFFIX
from tokenmill.writers.manifest import CHECKPOINT_FILES, MANIFEST, UNFINISHED, is_store
from tokenmill.writers.samples import FIELD_NAMES

TOKENIZER_FOLDER = "tokenizer"
ROLES_FILE = "tokenmill_roles.json"
REJECTS = "rejects.jsonl"

_LOCK = ".lock"
# In the order of removal: what makes a store look finished goes first.
_OWN_FILES = [
    MANIFEST,
    *(name + suffix for suffix in (".len.pkl", ".offsets", "") for name in FIELD_NAMES),
    *("lengths", "origins", REJECTS),
    *(f"{TOKENIZER_FOLDER}/{name}" for name in ("tokenizer.json", "tokenizer.model", ROLES_FILE)),
]


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other builds."""
    if folder.exists() and not folder.is_dir():
        raise TokenmillError(f"{folder} is a file, and a store is a folder. Choose another -o.")
    folder.mkdir(parents=True, exist_ok=True)
    if set(os.listdir(folder)) - {_LOCK} and not is_store(folder):
        raise TokenmillError(f"{folder} holds other things than a store. Give -o a new or an empty folder.")
    with locked(folder, f"Another build is writing {folder}. Wait for it, stop it, or choose another -o."):
        yield


@contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """The kernel lets go when the holder dies, so no lock goes stale."""
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A holder that finished just now has unlinked this file, and a third may have made a new one.
            is_ours = os.path.samestat(os.fstat(lock.fileno()), os.stat(folder / _LOCK))
        except OSError as error:
            is_ours = error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre without flock
        if not is_ours:
            raise TokenmillError(refusal)
        try:
            yield
        finally:
            (folder / _LOCK).unlink(missing_ok=True)


def clear(folder: Path) -> None:
    """Remove the store's own files and nothing else. At no moment does a part of it look finished or resumable."""
    (folder / UNFINISHED).mkdir(exist_ok=True)
    _remove(folder / UNFINISHED, CHECKPOINT_FILES)
    _remove(folder, _OWN_FILES)
    with suppress(OSError):
        (folder / TOKENIZER_FOLDER).rmdir()


def unmark(folder: Path) -> None:
    _remove(folder / UNFINISHED, CHECKPOINT_FILES)
    with suppress(FileNotFoundError):
        (folder / UNFINISHED).rmdir()


def unmark_if_idle(folder: Path, manifest: dict[str, Any]) -> None:
    """Tidy up after a build that was killed between its manifest and its end. An append under way is left."""
    if all((folder / name).stat().st_size == checksum["bytes"] for name, checksum in manifest["checksums"].items()):
        unmark(folder)


def _remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
        (folder / (name + PARTIAL_SUFFIX)).unlink(missing_ok=True)
