"""Makes an export appear whole or not at all: it is written in a hidden folder beside its place, and then moved."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from tokenmill.core.errors import TokenmillError
from tokenmill.writers.disk.files import PARTIAL_SUFFIX, locked, make_folder, sync_folder, sync_tree
from tokenmill.writers.disk.moving import move_together, signals_put_off
from tokenmill.writers.plan.receipt import SUFFIX, receipt_path

_NUMBERED = re.compile(r"(.*?)(\d+)(|\.[a-z]+)")
_INDEX_SUFFIXES = (".idx", ".db")  # a reader needs these, so they go first and come last


@contextmanager
def staged(output: Path, places: Sequence[Path]) -> Iterator[Path]:
    """Yield a folder to write in. If all goes well, its files then replace those of the same names beside `output`.

    `places` are where the splits go. A file that is not named as one of them is one of a numbered series.
    """
    make_folder(output.parent)
    refusal = f"Another export is writing {output}. Wait for it, stop it, or choose another -o."
    with workplace(output.with_name(f".{output.name}{PARTIAL_SUFFIX}"), refusal) as (new, old):
        yield new
        _publish(new, output, old, {place.parts[0] for place in places})


@contextmanager
def workplace(work: Path, refusal: str) -> Iterator[tuple[Path, Path]]:
    """Yield two empty folders within `work`, for new files and for those that they replace. Then remove it all."""
    new, old = work / "new", work / "old"
    work.mkdir(exist_ok=True)
    try:
        with locked(work, refusal):
            try:
                for folder in (new, old):
                    shutil.rmtree(folder, ignore_errors=True)  # what a killed export left
                    folder.mkdir()
                yield new, old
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


def _publish(new: Path, output: Path, old: Path, unnumbered: set[str]) -> None:
    """Move all of the earlier export out, and then the new one in, so that the two are never there together.

    A series goes from its end and comes from its start. So a kill leaves no gap, and the next export finds all of it.
    A receipt goes first and comes last, so it never describes files that are not there.
    """
    sync_tree(new)
    home, receipt = output.parent, receipt_path(output).name
    names = sorted(set(os.listdir(new)) - {receipt})
    for name in os.listdir(new):
        if (new / name).is_file() and (home / name).is_dir():
            raise TokenmillError(f"{home / name} is a folder, and this export writes a file there. Choose another -o.")
    numbered = {name for name in names if name.removesuffix(".db") not in unnumbered}
    earlier = [name for name in names if os.path.lexists(home / name)] + list(further_files(home, numbered))
    receipt_out = [(home / receipt, old / receipt)] if (home / receipt).is_file() else []
    receipt_in = [(new / receipt, home / receipt)] if (new / receipt).exists() else []
    if len(names) == 1 and earlier in ([], names) and not (new / names[0]).is_dir():
        with signals_put_off():
            move_together([receipt_out])
            (new / names[0]).replace(home / names[0])  # one step, which not even a kill can split
            sync_folder(home)
            return move_together([receipt_in])
    out = [[(home / name, old / name) for name in reversed(stage)] for stage in reversed(data_and_indexes(earlier))]
    into = [[(new / name, home / name) for name in stage] for stage in data_and_indexes(names)]
    move_together([receipt_out, *out, *into, receipt_in])


def data_and_indexes(names: Sequence[str]) -> list[list[str]]:
    return [[name for name in names if name.endswith(_INDEX_SUFFIXES) == is_index] for is_index in (False, True)]


def whole_series(name: str, length: int) -> list[str]:
    """Return the names of the first `length` files of the series that has this one."""
    match = _NUMBERED.fullmatch(name)
    return [f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(length)] if match else []


def further_files(home: Path, names: set[str]) -> Iterator[str]:
    """Yield the higher-numbered files of the export that is replaced, which a trainer's glob would find too."""
    for name in sorted(names):
        if (home / name).is_file() and (match := _NUMBERED.fullmatch(name)):
            stem, number, end = match.groups()
            following = (f"{stem}{later:0{len(number)}}{end}" for later in count(int(number) + 1))
            yield from takewhile(lambda later: later not in names and (home / later).is_file(), following)


def files_of_other_splits(stage: Path, home: Path, prefix: str, splits: Mapping[str, float]) -> list[str]:
    """Return the files that seem to be further splits of the export that is about to be replaced.

    Nothing shows that they are, so they cannot be removed. Every split's name follows `prefix`.
    """
    parse = re.compile(rf"{re.escape(prefix)}([^\W\d_]+)(.*)").fullmatch
    found = [match for match in map(parse, sorted(os.listdir(home))) if match and not match[0].endswith(SUFFIX)]
    replaced = [match for match in found if (stage / match[0]).exists()]
    own, endings = {match[1] for match in replaced}, {match[2] for match in replaced}
    own |= {name for name, weight in splits.items() if weight}  # which another shard may have written
    return [str(home / match[0]) for match in found if match[1] not in own and match[2] in endings]
