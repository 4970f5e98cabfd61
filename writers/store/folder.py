"""A store's folder: who may write to it, and which of its files are the store's own."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenmill.core.errors import TokenmillError
from tokenmill.core.urls import local_path
from tokenmill.writers.disk.files import PARTIAL_SUFFIX, sync_folder
from tokenmill.writers.disk.publishing import LOCK, WORK, Publisher
from tokenmill.writers.store.names import (
    CHECKPOINT_FILES,
    COLUMN_FILE,
    MANIFEST,
    PARTS,
    SLURM,
    STORE_FILES,
    TOKENIZER_FOLDER,
    UNFINISHED,
)

_PART_NAME = re.compile(r"(\d+)-of-(\d+)")


def has_manifest(folder: Path) -> bool:
    """Tell whether the folder has a manifest of ours. Many datasets ship a `manifest.json` of their own."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError), (folder / MANIFEST).open("rb") as file:
        return b'"format":"tokenmill"' in b"".join(file.read(100).split())
    return False


def is_unfinished(folder: Path) -> bool:
    """Tell whether a build has begun and not finished. A user's own UNFINISHED folder does not count."""
    if not (folder / UNFINISHED).is_dir() or has_manifest(folder):
        return False
    return all(name.startswith((*CHECKPOINT_FILES, ".nfs")) for name in _names_in(folder / UNFINISHED))


def is_being_appended_to(folder: Path) -> bool:
    return (folder / UNFINISHED).exists() and has_manifest(folder)


def part_path(store: Path, index: int, count: int) -> Path:
    return store / PARTS / f"{index}-of-{count}"


def part_numbers(folder: Path, but_of: int | None = None) -> Iterator[tuple[int, int]]:
    """Yield I and N of each `parts/I-of-N` that is a store, except where N is `but_of`.

    A user's own corpus may have such folders too. This looks into as few as it can, since each shard calls it.
    """
    for match in map(_PART_NAME.fullmatch, _names_in(folder / PARTS)):
        if match and int(match[2]) != but_of and is_flat_store(folder / PARTS / match[0]):
            yield int(match[1]), int(match[2])


def part_folders(store: Path) -> list[Path]:
    return [part_path(store, *numbers) for numbers in sorted(part_numbers(store))]


def is_flat_store(folder: Path) -> bool:
    """Tell whether the folder is a store that is not in parts: finished or not, ours or GLM's."""
    return has_manifest(folder) or is_unfinished(folder) or (folder / "text.len.pkl").exists()


def is_glm_store(folder: Path) -> bool:
    """Tell whether GLM or a `LazyWriter` wrote the folder, which then has no manifest."""
    return is_flat_store(folder) and not (has_manifest(folder) or is_unfinished(folder))


def is_sharded(folder: Path) -> bool:
    return not is_flat_store(folder) and (any(part_numbers(folder)) or (folder / SLURM / "submissions.json").exists())


def is_store(folder: Path) -> bool:
    return is_flat_store(folder) or is_sharded(folder)


def require_own(folder: Path) -> None:
    """Require that the folder is a store or holds nothing. Another shard may have just made empty folders in it."""
    if local_path(folder).exists() and not folder.is_dir():
        raise TokenmillError(f"{folder} is a file, and a store is a folder. Choose another -o.")
    Publisher(folder).settle()
    has_files = any(set(files) - {LOCK} for name in (PARTS, SLURM) for _, _, files in os.walk(folder / name))
    if (has_files or set(_names_in(folder)) - {LOCK, WORK, PARTS, SLURM}) and not is_store(folder):
        raise TokenmillError(f"{folder} holds other things than a store. Give -o a new or an empty folder.")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other builds."""
    require_own(folder)
    with Publisher(folder).claimed(f"Another build is writing {folder}. Wait for it, stop it, or choose another -o."):
        yield


def clear(folder: Path) -> None:
    """Remove an unfinished store's own files. At no moment does what is left look finished or resumable."""
    (folder / UNFINISHED).mkdir(exist_ok=True)
    _remove(folder / UNFINISHED, CHECKPOINT_FILES)
    _remove_data(folder)
    for part in part_folders(folder):
        with claimed(part):
            _remove_data(part)
            remove_unfinished_flag(part)
            Publisher(part).clear()
        with suppress(OSError):
            part.rmdir()
    with suppress(OSError):
        (folder / PARTS).rmdir()
    sync_folder(folder)  # or a power cut could bring the old manifest back, over new data


def remove_unfinished_flag(folder: Path) -> None:
    _remove(folder / UNFINISHED, CHECKPOINT_FILES)
    with suppress(FileNotFoundError):
        (folder / UNFINISHED).rmdir()


def own_files(folder: Path) -> list[str]:
    """Return the names that a store's files may have, for when there is no manifest to go by."""
    return [*STORE_FILES, *filter(COLUMN_FILE.fullmatch, _names_in(folder))]


def _names_in(folder: Path) -> list[str]:
    """List a folder, which another shard may remove at any moment."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def _remove_data(folder: Path) -> None:
    _remove(folder, own_files(folder))
    with suppress(OSError):
        (folder / TOKENIZER_FOLDER).rmdir()


def _remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
        (folder / (name + PARTIAL_SUFFIX)).unlink(missing_ok=True)
