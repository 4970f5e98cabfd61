"""What a worker hands the consumer for a batch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.writers.samples import Samples
from tokenmill.writers.statistics import RowCounts, Statistics


class Reject(NamedTuple):
    """A bad row. `problem` says what is wrong with it and, where there is one, the cure."""

    row: int
    reason: str
    problem: str
    content: str


@dataclass
class PieceReport:
    """Rows are numbered within the piece: only the consumer knows how many `lines` of its file came before."""

    file: int
    input_bytes: int
    lines: int = 0
    samples: int = 0
    rows: RowCounts = field(default_factory=RowCounts)
    rejects: list[Reject] = field(default_factory=list)


@dataclass
class Result:
    samples: Samples
    statistics: Statistics
    pieces: list[PieceReport]
