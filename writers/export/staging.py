"""Makes an export appear whole or not at all: it is written in a hidden folder beside its place, and then moved."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from tokenmill.core.errors import TokenmillError
from tokenmill.writers.disk.files import PARTIAL_SUFFIX, locked

_NUMBERED = re.compile(r"(.*?)(\d+)(|\.[a-z]+)")
_INDEX_SUFFIXES = (".idx", ".db")  # a reader needs these, so they go first and come last


@contextmanager
def staged(output: Path, is_sharded: bool) -> Iterator[Path]:
    """Yield a folder to write in. If all goes well, its files then replace those of the same names beside `output`."""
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
                _publish(new, output.parent, old, is_sharded)
            finally:
                for folder in (new, old):
                    shutil.rmtree(folder, ignore_errors=True)
    finally:
        with suppress(OSError):
            work.rmdir()


def check_replaceable(folder: Path, places: Sequence[Path], own_files: str) -> None:
    """Require that a folder holds nothing but `own_files`, in the `places` that are about to be written."""
    if folder.is_file():
        raise TokenmillError(f"{folder} is a file, and this export writes a folder there. Choose another -o.")
    is_own = re.compile(f"({'|'.join(re.escape(str(place)) for place in places)})/({own_files})").fullmatch
    for file in folder.rglob("*"):
        if not (file.is_dir() or is_own(str(file))):
            raise TokenmillError(
                f"{folder} holds more than this export, such as {file}. Give -o a new or an empty folder."
            )


def _publish(new: Path, home: Path, old: Path, is_sharded: bool) -> None:
    for file in filter(Path.is_file, new.rglob("*")):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    names = sorted(os.listdir(new), key=lambda name: name.endswith(_INDEX_SUFFIXES))
    for name in names:
        if (new / name).is_file() and (home / name).is_dir():
            raise TokenmillError(f"{home / name} is a folder, and this export writes a file there. Choose another -o.")
    stale = list(_further_files(home, set(names))) if is_sharded else []
    for name in [*reversed(names), *stale]:
        with suppress(FileNotFoundError):
            (home / name).rename(old / name)
    for name in names:
        (new / name).rename(home / name)


def _further_files(home: Path, names: set[str]) -> Iterator[str]:
    """Yield the higher-numbered files of the export that is replaced, which a trainer's glob would find too."""
    for name in names:
        if (home / name).is_file() and (match := _NUMBERED.fullmatch(name)):
            stem, number, end = match.groups()
            following = (f"{stem}{later:0{len(number)}}{end}" for later in count(int(number) + 1))
            yield from takewhile(lambda later: later not in names and (home / later).is_file(), following)
