"""The consumer's books: the true number of each row, and what became of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenmill.workers.results import Reject, Result
from tokenmill.writers.errors import TokenmillError, printable
from tokenmill.writers.statistics import RowCounts, Statistics

MAX_SOURCES = 65_536


@dataclass
class FileAccount:
    lines: int = 0
    samples: int = 0
    rows: RowCounts = field(default_factory=RowCounts)


class Ledger:
    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self.statistics = Statistics()
        self.files = [FileAccount() for _ in paths]

    def enter(self, result: Result) -> None:
        """Book the next result, and turn its row numbers from the piece's into the file's."""
        lines_before = []
        for piece in result.pieces:
            account = self.files[piece.file]
            if piece.rejects:
                raise self._refusal(piece.file, piece.rejects[0])
            lines_before.append(account.lines)
            account.lines += piece.lines
            account.samples += piece.samples
            account.rows.add(piece.rows)
        if len(result.samples):
            counts = [piece.samples for piece in result.pieces]
            result.samples.origins["row"] += np.repeat(np.array(lines_before, np.uint64), counts)
        self.statistics.add(result.statistics)
        if len(self.statistics.rows_by_source) > MAX_SOURCES:
            raise TokenmillError(
                f"The rows name more than {MAX_SOURCES:,} sources, which is the limit. "
                "A source is a kind of document: choose a --source-key with fewer values."
            )

    def _refusal(self, file: int, reject: Reject) -> TokenmillError:
        place = f"{printable(self._paths[file])}, row {self.files[file].lines + reject.row}"
        problem = "\n".join(map(printable, reject.problem.split("\n")))
        return TokenmillError(f"{place} is bad ({reject.reason}): {problem}\nThe row: {printable(reject.content, 200)}")
