"""A store's successor: the store that is to replace it, which is written in a hidden folder within it."""

from contextlib import suppress
from pathlib import Path

from tokenmill.core.errors import TokenmillError
from tokenmill.writers.disk.files import make_folder
from tokenmill.writers.disk.publishing import LOCK, WORK, Publisher
from tokenmill.writers.store.field import length_pickle_path
from tokenmill.writers.store.folder import (
    claimed,
    clear,
    has_manifest,
    is_being_appended_to,
    is_flat_store,
    is_glm_store,
    is_sharded,
    own_files,
    part_folders,
    remove_unfinished_flag,
)
from tokenmill.writers.store.manifest import read_manifest
from tokenmill.writers.store.names import CHECKPOINT_FILES, MANIFEST, REJECTS, UNFINISHED
from tokenmill.writers.store.parts import open_shards


def successor_of(store: Path) -> Path:
    return Publisher(store).stage


def is_whole(store: Path) -> bool:
    """Tell whether a store is finished, and so is worth keeping until its successor is."""
    if not is_sharded(store):
        return has_manifest(store) or is_glm_store(store)
    with suppress(TokenmillError):
        return bool(open_shards(store))
    return False


def make_way(store: Path) -> Path:
    """Return the folder in which to write a store anew: its successor's if it is whole, or else its own."""
    _discard_successor(store)
    folder = successor_of(store) if is_whole(store) else store
    make_folder(folder)
    clear(folder)
    return folder


def publish_successor(store: Path) -> None:
    Publisher(store).publish(new=_files_of(successor_of(store)), old=_files_of(store, with_checkpoints=True))


def tidy(store: Path) -> None:
    """Clear what a kill or an abandoned replacement has left in a current store. Other shards' finished parts stay."""
    if not any((store / name).exists() for name in (UNFINISHED, WORK, LOCK)):
        return
    with suppress(TokenmillError, OSError), claimed(store):  # it may be in use, or read-only
        if not any(map(has_manifest, part_folders(successor_of(store)))):
            _discard_successor(store)
        checksums = read_manifest(store, with_inputs=False).layout.checksums
        is_appending = any((store / name).stat().st_size != each.bytes for name, each in checksums.items())
        if not is_appending:
            remove_unfinished_flag(store)


def _discard_successor(store: Path) -> None:
    for part in part_folders(successor_of(store)):
        with claimed(part):  # which is refused if a shard is writing it
            pass
    Publisher(store).clear()


def _files_of(store: Path, with_checkpoints: bool = False) -> list[str]:
    """Return the files that a store's manifests list or, where there is none to go by, all that it may have."""
    files = []
    for folder in [store, *part_folders(store)]:
        names = own_files(folder) if is_flat_store(folder) else []
        with suppress(TokenmillError):
            layout = read_manifest(folder, with_inputs=False).layout
            pickles = [length_pickle_path(Path(name)).name for name in layout.fields]
            names = [MANIFEST, *layout.checksums, *pickles, *[REJECTS] * is_being_appended_to(folder)]
        checkpoint = [f"{UNFINISHED}/{name}" for name in CHECKPOINT_FILES] * with_checkpoints
        paths = [folder / name for name in [*names, *checkpoint]]
        files += [str(path.relative_to(store)) for path in paths if path.exists()]
    return files
