"""Makes an export appear whole or not at all: it is written in a hidden folder beside its place, and then moved."""

import glob
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.files import PARTIAL_SUFFIX
from tokenmill.writers.store_folder import locked

_NUMBERED = re.compile(r"(.*_)\d{6}(\.\w+)")
_INDEX_SUFFIXES = (".idx", ".db")  # a reader needs these, so they go first and come last


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """A folder to write in. If all goes well, what it then holds replaces its namesakes beside `output`."""
    work = output.with_name(f".{output.name}{PARTIAL_SUFFIX}")
    new, old = work / "new", work / "old"
    work.mkdir(parents=True, exist_ok=True)
    try:
        with locked(work, f"Another export is writing {output}. Wait for it, stop it, or choose another -o."):
            try:
                for folder in (new, old):
                    shutil.rmtree(folder, ignore_errors=True)  # what a killed export left
                    folder.mkdir()
                yield new
                _publish(new, output.parent, old)
            finally:
                for folder in (new, old):
                    shutil.rmtree(folder, ignore_errors=True)
    finally:
        with suppress(OSError):
            work.rmdir()


def check_replaceable(path: Path, own_files: str | None) -> None:
    """A file replaces a file. A folder replaces one in which every file's name matches `own_files`."""
    if own_files is None:
        if path.is_dir():
            raise TokenmillError(f"{path} is a folder, and this export writes a file there. Choose another -o.")
    elif path.is_file():
        raise TokenmillError(f"{path} is a file, and this export writes a folder there. Choose another -o.")
    elif other := next((f for f in path.rglob("*") if not (f.is_dir() or re.fullmatch(own_files, f.name))), None):
        raise TokenmillError(f"{path} holds more than an export, such as {other}. Give -o a new or an empty folder.")


def _publish(new: Path, home: Path, old: Path) -> None:
    for file in filter(Path.is_file, new.rglob("*")):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    names = sorted(os.listdir(new), key=lambda name: name.endswith(_INDEX_SUFFIXES))
    for name in names:
        if (new / name).is_file():
            check_replaceable(home / name, None)
    # An earlier export may have had more shards, and a trainer's glob would find those too.
    series = {match.groups() for match in map(_NUMBERED.fullmatch, names) if match}
    stale = [
        name for stem, end in series for name in glob.glob(f"{glob.escape(stem)}{'[0-9]' * 6}{end}", root_dir=home)
    ]
    for name in [*reversed(names), *stale]:
        with suppress(FileNotFoundError):
            (home / name).rename(old / name)
    for name in names:
        (new / name).rename(home / name)
