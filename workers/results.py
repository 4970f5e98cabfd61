"""What a worker hands the consumer for a batch."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from tokenmill.core.counts import FileCounts, Notice, RowCounts, Statistics
from tokenmill.core.lease import Lease
from tokenmill.core.samples import Samples
from tokenmill.workers.inputs.pieces import Place


class Reject(NamedTuple):
    """A bad row. `problem` says what is wrong with it and, where there is one, the cure."""

    row: int
    reason: str
    problem: str
    content: str


class PieceReport(Struct, gc=False):
    """What became of a piece's rows. They are numbered within the piece, until the consumer renumbers them."""

    place: Place
    lines: int = 0
    samples: int = 0
    rows: RowCounts = field(default_factory=RowCounts)
    rejects: list[Reject] = []

    @property
    def counts(self) -> FileCounts:
        """What the piece adds to its file's counts."""
        place = self.place
        counts = FileCounts(self.lines, 1, self.samples, self.rows, hashed=place.span)
        for name, detail in place.notices:
            counts.notices[name] = Notice(self.rows.judged_count, detail)
        if place.damage:
            counts.damage.append(f"{place.member}: {place.damage}" if place.member else place.damage)
        if place.skipped:
            counts.skipped_members.append(f"{place.member} ({place.skipped})")
        return counts


@dataclass
class Result:
    """A batch's samples, its counts, and a report for each of its pieces."""

    samples: Samples
    statistics: Statistics
    pieces: list[PieceReport]
    lease: Lease | None = None  # a sink holds it to keep the arrays past the next result

    @property
    def input_bytes(self) -> int:
        return sum(piece.place.input_bytes for piece in self.pieces)
