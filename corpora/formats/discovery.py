"""Expands files, folders and globs into the ordered list of inputs."""

import glob
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.manifest import is_store

STDIN = "-"
StrPath = str | os.PathLike[str]

_GLOB_SYNTAX = re.compile(r"[*?[]")
_NOT_DATA = {
    "hidden": re.compile(r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini"),
    "documentation": re.compile(r"(README|LICEN[SC]E|COPYING|NOTICE|CHANGELOG|CITATION)(\.(md|txt|rst|cff))?", re.I),
    "checksum": re.compile(r".*\.(md5|sha\d+|crc)(sum)?(\.txt)?|((md5|sha\d+)(sums?)?|checksums?)(\.txt)?", re.I),
    "metadata": re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|dataset_(infos?|dict)\.json"),
}


class InputFile(NamedTuple):
    """`name` is relative to the folder or glob that gave the file. A pipe has no `size`."""

    path: str
    name: str
    size: int | None


@dataclass
class Inputs:
    files: list[InputFile] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def total_bytes(self) -> int | None:
        sizes = [file.size for file in self.files if file.size is not None]
        return sum(sizes) if len(sizes) == len(self.files) else None


def read_file_list(path: StrPath) -> list[str]:
    """The inputs that a `--files-from` list names, one a line."""
    listing = sys.stdin.buffer.read() if path == STDIN else Path(path).read_bytes()
    return [line for line in map(os.fsdecode, listing.removeprefix(b"\xef\xbb\xbf").splitlines()) if line.strip()]


def find_inputs(arguments: Iterable[StrPath], exclude: Sequence[str] = ()) -> Inputs:
    """The arguments in the order given, each folder or glob sorted. A file that is named twice is read once."""
    inputs = Inputs()
    seen: set[str] = set()
    for argument in arguments:
        for path, name, reason in _expand(os.fspath(argument)):
            if any(_matches(path, name, pattern) for pattern in exclude):
                reason = "excluded"
            elif os.path.abspath(path) in seen:
                reason = "named twice"
            if reason:
                inputs.skipped[path] = reason
            else:
                seen.add(os.path.abspath(path))
                inputs.files.append(InputFile(path, name, _size(path)))
    if not inputs.files:
        skipped = "".join(f"\n  skipped {path} ({reason})" for path, reason in list(inputs.skipped.items())[:10])
        raise TokenmillError(f"There is no input file to read. Check the inputs and --exclude.{skipped}")
    return inputs


_Found = Iterator[tuple[str, str, str | None]]


def _expand(argument: str) -> _Found:
    """Each path with its relative name and, if it is plainly not data, why."""
    if os.path.isdir(argument):
        if is_store(Path(argument)):
            raise TokenmillError(f"{argument} is a store, not a corpus. Name the files that it was built from.")
        yield from _walk(argument, argument, ancestors=())
    elif argument == STDIN or os.path.exists(argument):
        yield argument, os.path.basename(argument), None
    elif matches := sorted(glob.glob(os.path.expanduser(argument), recursive=True), key=lambda path: path.split("/")):
        root = os.path.join("", *takewhile(lambda part: not _GLOB_SYNTAX.search(part), Path(argument).parts))
        covered: tuple[str, ...] = ()
        for match in matches:
            if not match.startswith(covered):  # `**` matches both a folder and what it holds
                yield from _visit(match, os.path.expanduser(root or "."), ancestors=())
                covered = (os.path.join(match, ""),)
    else:
        problem = "matches no file" if _GLOB_SYNTAX.search(argument) else "does not exist"
        raise TokenmillError(f"The input {argument} {problem}. Name a file, a folder, a glob, or - for stdin.")


def _walk(folder: str, root: str, ancestors: tuple[str, ...]) -> _Found:
    ancestors += (os.path.realpath(folder),)
    for entry in sorted(os.listdir(folder)):
        yield from _visit(os.path.join(folder, entry), root, ancestors)


def _visit(path: str, root: str, ancestors: tuple[str, ...]) -> _Found:
    basename, name = os.path.basename(path), os.path.relpath(path, root)
    if reason := next((reason for reason, pattern in _NOT_DATA.items() if pattern.fullmatch(basename)), None):
        yield path, name, reason
    elif not os.path.isdir(path):
        yield path, name, "empty" if os.path.isfile(path) and not os.path.getsize(path) else None
    elif is_store(Path(path)):
        yield path, name, "a store"
    elif os.path.realpath(path) in ancestors:
        yield path, name, "a link to a folder above it"
    else:
        yield from _walk(path, root, ancestors)


def _matches(path: str, name: str, pattern: str) -> bool:
    """A bare pattern is tried on each part of the relative name, and one with a slash on any stretch of the path."""
    pattern = os.path.normpath(pattern).removeprefix("**/")
    if "/" not in pattern:
        return any(fnmatchcase(part, pattern) for part in name.split("/"))
    return fnmatchcase(f"/{os.path.normpath(path)}/", f"*/{pattern.lstrip('/')}/*")


def _size(path: str) -> int | None:
    if path == STDIN:
        return None
    status = os.stat(path)
    return status.st_size if stat.S_ISREG(status.st_mode) else None
