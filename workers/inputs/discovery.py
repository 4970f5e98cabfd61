"""Expands files, folders, globs and URLs into the ordered list of inputs."""

import glob
import io
import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from itertools import repeat, takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_64

from tokenmill.core.counts import Position
from tokenmill.core.errors import TokenmillError
from tokenmill.core.settings import JsonObject, StrPath
from tokenmill.workers.inputs.chunks import CHUNK_BYTES, ChunkReader
from tokenmill.workers.inputs.remote import RemoteFile, base_name, is_http, is_url, list_remote
from tokenmill.writers.store.folder import is_store
from tokenmill.writers.store.identity import InputRecord, ShardRange

STDIN = "-"

_GLOB_SYNTAX = re.compile(r"[*?[]")
_FIXED_LIST_KEY = "tokenmill_inputs"
_END_BYTES = 1 << 16
_SAVED_BY_DATASETS = re.compile(r"state\.json|cache-\w+\.arrow")
_NOT_DATA = {
    "hidden": re.compile(r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini"),
    "documentation": re.compile(
        r"(README|LICEN[SC]E|COPYING|NOTICE|CHANGELOG|CITATION)(([._-][\w-]{2,7})?\.(md|txt|rst|cff))?", re.I
    ),
    "checksum": re.compile(r".*\.(md5|sha\d+|crc)(sum)?(\.txt)?|((md5|sha\d+)(sums?)?|checksums?)(\.txt)?", re.I),
    "metadata": re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|dataset_(infos?|dict)\.json"),
}


class InputFile(NamedTuple):
    """One input. `name` is relative to the folder or glob that gave the file, and a pipe has no `size`."""

    path: str
    name: str
    size: int | None

    @classmethod
    def recorded_as(cls, record: InputRecord) -> "InputFile":
        return cls(record.path, record.name, record.size)

    def record(self) -> InputRecord:
        return InputRecord(self.path, self.name, self.size, self.hash_of_ends())

    @property
    def is_local(self) -> bool:
        return not is_url(self.path)

    @property
    def is_pipe(self) -> bool:
        return self.is_local and self.size is None

    def open(self, block_bytes: int = 8 << 20) -> BinaryIO:
        if self.is_local:
            return open(0 if self.path == STDIN else self.path, "rb", closefd=self.path != STDIN)
        return io.BufferedReader(RemoteFile(self.path, self.size, block_bytes if self.size else 0))

    def hash_of_ends(self) -> str | None:
        """Hash the file's first and last bytes, which tells it from another in two reads. A stream has no hash."""
        if self.size is None:
            return None
        try:
            with self.open(block_bytes=_END_BYTES) as file:
                ends = xxh3_64(file.read(min(_END_BYTES, self.size)))
                if not is_http(self.path):  # a web server may not let us seek
                    file.seek(max(self.size - _END_BYTES, file.tell()))
                    ends.update(file.read(self.size - file.tell()))
                return ends.hexdigest()
        except OSError:
            return "unreadable"  # the error is reported when the file is read


@dataclass
class Inputs:
    """The files that a run reads, and why each other file was skipped."""

    files: list[InputFile] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    shard_range: ShardRange | None = None  # if these are one shard's files

    @classmethod
    def from_json(cls, saved: JsonObject) -> "Inputs":
        return cls([InputFile(*file) for file in saved["files"]], saved["skipped"])

    def to_json(self) -> JsonObject:
        return {_FIXED_LIST_KEY: 1, "files": list(map(list, self.files)), "skipped": self.skipped}

    @property
    def stop(self) -> Position:
        """The position at which reading ends, which for a shard may lie within its last file."""
        if not self.shard_range:
            return Position(len(self.files))
        return Position(self.shard_range.stop.file - self.shard_range.start.file, self.shard_range.stop.piece)

    @property
    def total_bytes(self) -> int | None:
        if self.shard_range:
            return self.shard_range.input_bytes
        sizes = [file.size for file in self.files if file.size is not None]
        return sum(sizes) if len(sizes) == len(self.files) else None


def read_file_list(path: StrPath) -> list[str] | Inputs:
    """Return the inputs that a `--files-from` list names, one a line. `submit` writes its list already expanded."""
    listing = sys.stdin.buffer.read() if path == STDIN else Path(path).read_bytes()
    if listing.startswith(b'{"%s"' % _FIXED_LIST_KEY.encode()):
        return Inputs.from_json(json.loads(listing))
    return [line for line in map(os.fsdecode, listing.removeprefix(b"\xef\xbb\xbf").splitlines()) if line.strip()]


def find_inputs(arguments: Iterable[StrPath], exclude: Sequence[str] = ()) -> Inputs:
    """Expand the arguments in the order given, each folder or glob sorted. A file that is named twice is read once."""
    inputs, exclude = Inputs(), [exclude] if isinstance(exclude, str) else exclude
    seen: set[str] = set()
    for argument in arguments:
        for file, reason in _expand(os.fspath(argument).removeprefix("file://")):
            if any(_matches(file.path, file.name, pattern) for pattern in exclude):
                reason = "excluded"
            elif os.path.abspath(file.path) in seen:
                reason = "named twice"
            if reason:
                inputs.skipped[file.path] = reason
            else:
                seen.add(os.path.abspath(file.path))
                inputs.files.append(file)
    if not inputs.files:
        skipped = "".join(f"\n  skipped {path} ({reason})" for path, reason in list(inputs.skipped.items())[:10])
        raise TokenmillError(f"There is no input file to read. Check the inputs and --exclude.{skipped}")
    return inputs


def why_not_data(basename: str) -> str | None:
    return next((reason for reason, pattern in _NOT_DATA.items() if pattern.fullmatch(basename)), None)


_Found = Iterator[tuple[InputFile, str | None]]


def _expand(argument: str) -> _Found:
    """Yield each file that an argument names, with the reason to skip it or None."""
    if is_url(argument):
        yield from _expand_url(argument)
    elif os.path.isdir(argument):
        if is_store(Path(argument)):
            raise TokenmillError(f"{argument} is a store, not a corpus. Name the files that it was built from.")
        yield from _walk(argument, "", ancestors=())
    elif argument == STDIN or os.path.exists(argument):
        yield InputFile(argument, os.path.basename(argument), _size(argument)), None
    elif matches := sorted(glob.glob(os.path.expanduser(argument), recursive=True), key=lambda path: path.split("/")):
        root = os.path.join("", *takewhile(lambda part: not _GLOB_SYNTAX.search(part), Path(argument).parts))
        covered: tuple[str, ...] = ()
        in_store = cache(is_store)
        for match in matches:
            if not match.startswith(covered):  # `**` matches both a folder and what it holds
                name = os.path.relpath(match, os.path.expanduser(root or "."))
                # A glob reaches into a store without a visit to its folder.
                match = next((str(above) for above in Path(match).parents[: name.count("/")] if in_store(above)), match)
                yield from _visit(match, "" if name == "." else name, ancestors=())
                covered = (os.path.join(match, ""),)
    else:
        problem = "matches no file" if _GLOB_SYNTAX.search(argument) else "does not exist"
        raise TokenmillError(f"The input {argument} {problem}. Name a file, a folder, a glob, or - for stdin.")


def _expand_url(argument: str) -> _Found:
    listing = list_remote(argument)
    if not listing:
        raise TokenmillError(f"The input {argument} matches no file.")
    for url, name, size in listing:
        if name is None:
            yield InputFile(url, base_name(url), size), None
        else:
            reason = next(filter(None, map(why_not_data, name.split("/"))), "empty" if size == 0 else None)
            yield InputFile(url, name, size), reason


def _walk(folder: str, name: str, ancestors: tuple[str, ...]) -> _Found:
    ancestors += (os.path.realpath(folder),)
    for entry in sorted(os.listdir(folder)):
        yield from _visit(os.path.join(folder, entry), os.path.join(name, entry), ancestors)


def _visit(path: str, name: str, ancestors: tuple[str, ...]) -> _Found:
    folder, basename = os.path.split(path)
    reason = why_not_data(basename)
    if _SAVED_BY_DATASETS.fullmatch(basename) and os.path.exists(os.path.join(folder, "dataset_info.json")):
        reason = "metadata"
    if not (reason or os.path.isdir(path)):
        size = _size(path)
        yield InputFile(path, name, size), "empty" if size == 0 else None
    elif reason or is_store(Path(path)):
        yield InputFile(path, name, None), reason or "a store"
    elif os.path.realpath(path) in ancestors:
        yield InputFile(path, name, None), "a link to a folder above it"
    else:
        yield from _walk(path, name, ancestors)


def _matches(path: str, name: str, pattern: str) -> bool:
    """Tell whether `--exclude` matches: a bare pattern on a part of the name, one with a slash within the path."""
    pattern = os.path.normpath(pattern).removeprefix("**/")
    if "/" not in pattern:
        return any(fnmatchcase(part, pattern) for part in name.split("/"))
    return fnmatchcase(f"/{os.path.normpath(path)}/", f"*/{pattern.lstrip('/')}/*")


def _size(path: str) -> int | None:
    if path == STDIN:
        return None
    try:
        status = os.stat(path)
    except OSError:
        return os.lstat(path).st_size  # a broken link, which is reported when it is read
    return status.st_size if stat.S_ISREG(status.st_mode) else None


class OpenFile(NamedTuple):
    """A caller's file object as an input, so that its format is detected as any other file's is."""

    source: Any
    path: str = "the stream"
    size: None = None
    is_local: bool = True
    is_pipe: bool = True

    @property
    def name(self) -> str:
        return str(getattr(self.source, "name", ""))

    def open(self) -> BinaryIO:
        parts = takewhile(bool, map(self.source.read, repeat(CHUNK_BYTES)))
        chunks = (part.encode(errors="surrogateescape") if isinstance(part, str) else part for part in parts)
        return io.BufferedReader(ChunkReader(chunks))
