"""What a worker hands the consumer for a batch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.writers.samples import Samples
from tokenmill.writers.statistics import FileCounts, RowCounts, Statistics


class Reject(NamedTuple):
    """A bad row. `problem` says what is wrong with it and, where there is one, the cure."""

    row: int
    reason: str
    problem: str
    content: str


class Place(NamedTuple):
    """Which piece of which input. A piece without rows may bring news: `damage`, or why a member is `skipped`."""

    file: int
    number: int
    input_bytes: int = 0
    member: str | None = None
    is_first: bool = False  # of its file or member
    is_last: bool = False  # of its file
    damage: str | None = None
    skipped: str | None = None


@dataclass
class PieceReport:
    """Rows are numbered within the piece: only the consumer knows how many `lines` of its file came before."""

    place: Place
    lines: int = 0
    samples: int = 0
    rows: RowCounts = field(default_factory=RowCounts)
    rejects: list[Reject] = field(default_factory=list)

    @property
    def counts(self) -> FileCounts:
        """What the piece adds to its file's counts."""
        place, counts = self.place, FileCounts(self.lines, 1, self.samples, self.rows)
        if place.damage:
            counts.damage.append(f"{place.member}: {place.damage}" if place.member else place.damage)
        if place.skipped:
            counts.skipped_members.append(f"{place.member} ({place.skipped})")
        return counts


@dataclass
class Result:
    samples: Samples
    statistics: Statistics
    pieces: list[PieceReport]
