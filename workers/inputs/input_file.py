"""An input file, the list of those that a run reads, and how they are to be read."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple, cast

from xxhash import xxh3_64_hexdigest, xxh32_hexdigest

from tokenmill.core.counts import Position, Span
from tokenmill.core.options import JsonObject
from tokenmill.core.urls import is_http, is_url, without_secrets
from tokenmill.workers.inputs.chunks import REQUEST_BYTES
from tokenmill.workers.inputs.file_state import FileState, require_damage
from tokenmill.workers.inputs.layouts import SkipRule
from tokenmill.writers.disk.files import read_at
from tokenmill.writers.store.identity import CutRule, InputRecord, ShardRange

STDIN, OWN_ROWS = "-", "the stream"
FIXED_LIST_KEY = "tokenmill_inputs"

_END_BYTES = 1 << 16
BUFFER_BYTES = 1 << 13  # by default it is the file system's block, which is 4 MB on Lustre
_HASHED_BYTES = 1 << 19  # at a time
_ARCHIVE_NAME = re.compile(r"\.(tar|tgz|tbz2?|txz|zip)\b")


class PlaceInStore(NamedTuple):
    """Where a store has the samples of one of its inputs, and how many rows of that lie in the parts before."""

    store: str
    part: int
    start: int
    stop: int
    rows_before: int
    last_row: int  # as the part numbers it
    # The range of parts of which this is the first input that is read.
    led_start: int = 0
    led_stop: int = 0


class InputFile(NamedTuple):
    """One input. `name` is relative to the folder or glob that gave the file, and a pipe has no `size`."""

    path: str  # may be shown and recorded
    name: str
    size: int | None
    version: int | str | None = None
    url: str | None = None  # of a remote file, with any secrets
    changed_at: int = 0  # its ctime, which unlike the version cannot be set back
    folder: str = ""  # that a relative path starts from, if that may not be the working folder
    stream: BinaryIO | None = None  # a caller's open file, whose format is detected as any other file's is
    stored: PlaceInStore | None = None  # what is read in the file's place. The version is then the store's fingerprint

    @classmethod
    def at(cls, place: str, name: str, state: FileState) -> "InputFile":
        return cls(without_secrets(place), name, *state, place) if is_url(place) else cls(place, name, *state)

    @classmethod
    def recorded_as(cls, record: InputRecord) -> "InputFile":
        return cls.at(record.path, record.name, FileState(record.size))

    def record(self) -> InputRecord:
        store = self.stored.store if self.stored else ""
        return InputRecord(self.path, self.name, self.size, self.hash_of_ends(), self.stamp, store)

    @property
    def stamp(self) -> str:
        """A hash of the size and the times. While it is the same, the bytes need not be hashed again."""
        return xxh32_hexdigest(f"{self.size} {self.version} {self.changed_at}".encode())

    @property
    def state(self) -> FileState:
        return FileState(self.size, self.version)

    @property
    def is_local(self) -> bool:
        return self.url is None

    @property
    def absolute_path(self) -> str:
        is_absolute = self.url or self.stream or self.path.startswith("/")
        return self.path if is_absolute else f"{self.folder or os.getcwd()}/{self.path}"

    @property
    def is_archive(self) -> bool:
        """Whether the file's name says so. Only its contents decide how it is read."""
        return bool(_ARCHIVE_NAME.search(self.name))

    @property
    def is_pipe(self) -> bool:
        return self.is_local and self.size is None

    def open(self) -> BinaryIO:
        if self.url:
            from tokenmill.workers.inputs.remote import RemoteFile

            return cast(BinaryIO, RemoteFile(self.url, self.state))
        if self.path == STDIN:
            return open(0, "rb", closefd=False)
        return self.stream or open(self.absolute_path if self.folder else self.path, "rb", BUFFER_BYTES)

    def read_at_once(self, size: int, checks_state: bool = False) -> bytes:
        """Return up to `size` bytes of a local file. For a small file, a file object would take as long again."""
        descriptor = os.open(self.absolute_path if self.folder else self.path, os.O_RDONLY)
        try:
            data = read_at(descriptor, size, 0)
            if checks_state:
                self.state.require_of(descriptor, self.path)
            return data
        finally:
            os.close(descriptor)

    def span(self, start: int, stop: int) -> Span:
        """Read a range of the file for its checksum alone."""
        span = Span(start, start)
        with self.open() as file:
            file.seek(start)
            while chunk := file.read(min(stop - span.stop, _HASHED_BYTES if self.is_local else REQUEST_BYTES)):
                span = span.extended(chunk)
        return span

    def hash_of_ends(self) -> str | None:
        """Hash the file's first and last bytes, which tells it from another in two reads. A stream has no hash."""
        if self.size is None:
            return None
        if self.stored:
            return xxh3_64_hexdigest(f"{self.version} {self.stored.part} {self.stored.start}".encode())
        if self.url:
            from tokenmill.workers.inputs.remote import hash_on_hub

            if listed := hash_on_hub(self.url, self.version):
                return listed
        try:
            if self.is_local and self.size <= _END_BYTES:
                return xxh3_64_hexdigest(self.read_at_once(self.size))
            with self.open() as file:
                ends = file.read(min(_END_BYTES, self.size))
                if self.size > len(ends) and not is_http(self.path):  # a web server may not let us seek
                    ends += file.read(self.size - file.seek(max(self.size - _END_BYTES, len(ends))))
                return xxh3_64_hexdigest(ends)
        except OSError as error:
            require_damage(error, self.path)
            return "unreadable"  # the error is reported when the file is read


@dataclass
class Inputs:
    """The files that a run reads, and why each other file was skipped."""

    files: list[InputFile] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    shard_range: ShardRange | None = None  # if these are one shard's files
    exclude: dict[str, bool] = field(default_factory=dict)  # each pattern, and whether it has matched a file
    rows: Any = None  # a caller's own rows, table or open file, for which the last of `files` stands

    @classmethod
    def of_rows(cls, rows: object) -> "Inputs":
        return cls([InputFile(OWN_ROWS, OWN_ROWS, None)], rows=rows)

    @classmethod
    def from_json(cls, saved: JsonObject) -> "Inputs":
        files = [InputFile.at(place, name, FileState(*state)) for place, name, *state in saved["files"]]
        files += [InputFile(*file)._replace(stored=PlaceInStore(*stored)) for *file, stored in saved.get("stored", ())]
        for index, file in enumerate(files):
            if file.version is None and file.is_local and file.size and os.path.exists(file.path):
                status = os.stat(file.path)
                files[index] = file._replace(version=status.st_mtime_ns, changed_at=status.st_ctime_ns)
        return cls(files, saved["skipped"], exclude=saved.get("exclude", {}))

    def to_json(self) -> JsonObject:
        """Return the list for a cluster's tasks, which need the URLs with their secrets."""
        stored = [[own.path, own.name, own.size, own.version, own.stored] for own in self.files if own.stored]
        files = [[own.url or own.path, own.name, own.size, own.url and own.version] for own in self.files]
        return {
            FIXED_LIST_KEY: 1,
            "files": [] if stored else files,
            "stored": stored,
            "skipped": self.skipped,
            "exclude": self.exclude,
        }

    def for_a_part(self, files: list[InputFile], shard_range: ShardRange | None = None) -> "Inputs":
        """Return the inputs of a run that reads only some of the input, and so not every member of an archive."""
        has_archives = any(file.is_archive for file in self.files if self.exclude)
        exclude = {pattern: has_matched or has_archives for pattern, has_matched in self.exclude.items()}
        return replace(self, files=files, shard_range=shard_range, exclude=exclude)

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


class InputOptions(NamedTuple):
    """How input files are to be read: what a rule can take as a row, and how the files are cut."""

    json: bool  # lines are parsed as JSON
    text: bool  # a .txt file holds a row on each line
    arrays: bool  # a row may be a JSON array
    columns: Sequence[str]  # of a table, only these are read; none stands for all
    encoding: str | None
    max_row_bytes: int
    cut_rule: CutRule
    is_built_in: bool  # the corpus is one of ours, whose columns follow from the settings
    has_own_columns: bool = False  # a user has named them, for tables alone
    skip_bad_files: bool = False
    hashes_files: bool = False  # for a store, which records their checksums
    read_as: str | None = None
    records_key: str | None = None
    asked_keys: Sequence[str] = ()  # that flags name: of the source, the id and the conditions
    expected_keys: Sequence[str] = ()  # of the `columns`, those that no whole file may lack
    skip_rule: SkipRule = SkipRule()  # for the members of an archive
    folder_keys: Collection[str] = ()  # the columns that the path of the file at hand gives

    @property
    def read_keys(self) -> list[str]:
        """The keys of a row's top level that the corpus or a flag leads to."""
        return [name for key in [*self.columns, *self.asked_keys] for name in (key, key.partition(".")[0])]
