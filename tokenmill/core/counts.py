"""What became of every row, by source and by file. The fields have the names and the order of the manifest's keys."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from isal.isal_zlib import crc32, crc32_combine
from msgspec import Struct, field, to_builtins
from msgspec.structs import replace

from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import reasons

UNKNOWN_SOURCE = "unknown"  # of a row that lacks the --source-key
MAX_UNREAD_KEYS = 100  # rows may have any number


class RowCounts(Struct, gc=False):
    """How many rows were read, and how many of them were kept, dropped and bad, by reason."""

    read: int = 0
    kept: int = 0
    dropped: dict[str, int] = {}
    bad: dict[str, int] = {}

    @property
    def dropped_count(self) -> int:
        return sum(self.dropped.values())

    @property
    def bad_count(self) -> int:
        return sum(self.bad.values())

    @property
    def judged_count(self) -> int:
        return self.read - self.bad_count

    def __str__(self) -> str:
        fates = {"dropped": self.dropped, "bad": self.bad}
        return f"Rows read: {self.read:,}" + "".join(f"; {fate}: {reasons(why)}" for fate, why in fates.items() if why)

    def add(self, other: "RowCounts") -> None:
        self.read += other.read
        self.kept += other.kept
        if other.dropped or other.bad:
            self.dropped, self.bad = _summed(self.dropped, other.dropped), _summed(self.bad, other.bad)


class SampleCounts(Struct):
    """How many samples were kept, and how large they are."""

    samples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    text_bytes: int = 0
    unknown_tokens: int = 0

    @property
    def has_untrained(self) -> bool:
        return self.trained_tokens < self.tokens

    def add_samples(self, other: "SampleCounts") -> None:
        self.samples += other.samples
        self.tokens += other.tokens
        self.trained_tokens += other.trained_tokens
        self.text_bytes += other.text_bytes
        self.unknown_tokens += other.unknown_tokens


class Statistics(SampleCounts):
    """The counts of a batch, a run or a store. Every run over the same input agrees on them, so none is a timing."""

    rows: RowCounts = field(default_factory=RowCounts)
    sources: dict[str, SampleCounts] = {}
    rows_by_source: dict[str, RowCounts] = {}
    samples_dropped_from_kept_rows: dict[str, int] = {}
    special_token_strings: int = 0
    samples_with_special_token_strings: int = 0
    cut_samples: int = 0
    unread_keys: list[str] = []  # the first in sorted order
    remarks: dict[str, int] = {}  # on kept rows, with the number of those

    def count_rows(self, source: str, rows: RowCounts) -> None:
        self.rows.add(rows)
        self.rows_by_source.setdefault(source, RowCounts()).add(rows)

    def count_samples(self, source: str, samples: SampleCounts) -> None:
        self.add_samples(samples)
        self.sources.setdefault(source, SampleCounts()).add_samples(samples)

    def add(self, other: "Statistics") -> None:
        for source, rows in other.rows_by_source.items():
            self.count_rows(source, rows)
        for source, samples in other.sources.items():
            self.count_samples(source, samples)
        self.samples_dropped_from_kept_rows = _summed(
            self.samples_dropped_from_kept_rows, other.samples_dropped_from_kept_rows
        )
        self.special_token_strings += other.special_token_strings
        self.samples_with_special_token_strings += other.samples_with_special_token_strings
        self.cut_samples += other.cut_samples
        self.remarks = _summed(self.remarks, other.remarks)
        self.add_unread_keys(other.unread_keys)

    def add_unread_keys(self, keys: Iterable[str]) -> None:
        self.unread_keys = sorted({*self.unread_keys, *keys})[:MAX_UNREAD_KEYS]

    def to_json(self) -> JsonObject:
        """Return the counts as a manifest holds them: the rows first, and the sources in sorted order."""
        counts = {"rows": None, **to_builtins(self, order="deterministic")}
        return {name: each for name, each in counts.items() if each or name not in ("unread_keys", "remarks")}


class Notice(Struct, omit_defaults=True, frozen=True):
    """What holds for some rows of a file, and is refused if it holds for all: how many they are, and some detail."""

    rows: int
    detail: str = ""


Notices = dict[str, Notice]  # by kind and subject, as in "where:score"


class Span(Struct, array_like=True, frozen=True, gc=False):
    """A range of a file's bytes, with their CRC-32. Those of pieces and of shards join up to the whole file's."""

    start: int = 0
    stop: int = 0
    crc32: int = 0

    @classmethod
    def of(cls, data: bytes, start: int = 0) -> "Span":
        return cls(start, start + len(data), crc32(data))

    def extended(self, data: bytes) -> "Span":
        return Span(self.start, self.stop + len(data), crc32(data, self.crc32))

    def joined(self, later: "Span") -> "Span":
        """Add the span that follows. One that starts at 0, as each of a stream does, covers this one too."""
        if later.start != self.stop:
            return self if later.start else later
        return Span(self.start, later.stop, crc32_combine(self.crc32, later.crc32, later.stop - later.start))


class FileCounts(Struct, omit_defaults=True, gc=False):
    """What one input file gave. `lines` counts blank lines and lost rows too, as row numbers do."""

    lines: int
    pieces: int
    samples: int
    rows: RowCounts
    damage: list[str] = []
    skipped_members: list[str] = []
    notices: Notices = {}
    hashed: Span | None = None  # the bytes that these rows came from

    @classmethod
    def zero(cls) -> "FileCounts":
        return cls(0, 0, 0, RowCounts())

    def all_lack(self, notice: str) -> bool:
        """Tell whether a notice holds for every row that is not bad."""
        return self.notices.get(notice, Notice(0)).rows >= self.rows.judged_count

    def add(self, other: "FileCounts") -> None:
        """Add the counts of the rows that come next in the file."""
        for name, later in other.notices.items():
            first = self.notices.get(name) or replace(later, rows=0)
            self.notices[name] = replace(first, rows=first.rows + later.rows)
        self.lines += other.lines
        self.pieces += other.pieces
        self.samples += other.samples
        self.rows.add(other.rows)
        self.damage += other.damage
        self.skipped_members += other.skipped_members
        if other.hashed:
            self.hashed = self.hashed.joined(other.hashed) if self.hashed else other.hashed


class Position(NamedTuple):
    """A place in the input: the first piece of this file that has at least this number."""

    file: int = 0
    piece: int = 0


class Ledger(Struct):
    """How far a run has read, and what it has counted. With the store's files, it is all that a resume needs."""

    statistics: Statistics = field(default_factory=Statistics)
    position: Position = Position()
    input_bytes: int = 0
    lines_of_member: int = 0  # read so far of the current file or, in an archive, of its current member
    files: list[FileCounts] = field(default_factory=list, name="unfinished_files")  # a checkpoint journals the others


def source_name(value: object) -> str:
    return UNKNOWN_SOURCE if value is None or value == "" else str(value)


def _summed(counts: dict[str, int], more: Mapping[str, int]) -> dict[str, int]:
    """Add counts by reason. The result is sorted, so that the order of the batches leaves no trace."""
    return dict(sorted((Counter(counts) + Counter(more)).items())) if more else counts
