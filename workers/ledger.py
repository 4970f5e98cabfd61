"""The consumer's books: the true number of each row, what became of it, and how far the input is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenmill.workers.results import PieceReport, Place, Position, Reject, Result
from tokenmill.writers.errors import TokenmillError, printable, printable_lines
from tokenmill.writers.statistics import RowCounts, Statistics

MAX_SOURCES = 65_536


class Tolerance(NamedTuple):
    """How much bad input a run accepts. A share can be judged only at the end."""

    bad_rows: float = 0
    bad_percent: float = 100
    bad_files: bool = False


@dataclass(slots=True)
class FileAccount:
    lines: int = 0
    pieces: int = 0
    samples: int = 0
    rows: RowCounts = field(default_factory=RowCounts)
    damage: list[str] = field(default_factory=list)
    skipped_members: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "FileAccount":
        notes = (saved.get(key, []) for key in ("damage", "skipped_members"))
        return cls(saved["lines"], saved["pieces"], saved["samples"], RowCounts.from_json(saved["rows"]), *notes)

    def to_json(self) -> dict[str, Any]:
        notes = {key: getattr(self, key) for key in ("damage", "skipped_members") if getattr(self, key)}
        return {
            "lines": self.lines,
            "pieces": self.pieces,
            "samples": self.samples,
            "rows": self.rows.to_json(),
            **notes,
        }


class Ledger:
    def __init__(self, paths: Sequence[str], tolerance: Tolerance) -> None:
        self.paths = paths
        self.tolerance = tolerance
        self.statistics = Statistics()
        self.files = [FileAccount() for _ in paths]
        self.position = Position()
        self.input_bytes = 0
        self.name_row_of_first_file: Callable[[int], str] = "row {}".format  # a shard may begin within it
        self._lines_of_member = 0
        self._bad_rows = 0
        self._stopped_by_file: int | None = None

    def save(self) -> dict[str, Any]:
        """All but the accounts of finished files, which never change and may be a million."""
        return {
            "statistics": self.statistics.to_json(),
            "position": self.position,
            "input_bytes": self.input_bytes,
            "stopped_by_file": self._stopped_by_file,
            "lines_of_member": self._lines_of_member,
            "unfinished_files": [
                account.to_json() for account in self.files[self.position.file : self.position.file + 1]
            ],
        }

    def restore(self, finished_files: list[dict[str, Any]], saved: dict[str, Any]) -> None:
        accounts = [*finished_files, *saved.get("unfinished_files", [])]
        self.files[: len(accounts)] = map(FileAccount.from_json, accounts)
        self.statistics = Statistics.from_json(saved["statistics"])
        self.position = Position(*saved.get("position", [len(finished_files)]))
        self.input_bytes = saved["input_bytes"]
        self._lines_of_member = saved.get("lines_of_member", 0)
        self._bad_rows = self.statistics.rows.bad.total()

    def check(self, result: Result) -> None:
        """Raise at the first thing in the next result that the run does not tolerate. This books nothing."""
        bad_rows = self._bad_rows
        for piece, lines_before in zip(result.pieces, self._lines_before(result), strict=True):
            if piece.place.damage and not self.tolerance.bad_files:
                self._stopped_by_file = piece.place.file
                is_untouched = self.position <= Position(piece.place.file)
                cure = "Replace the file and run again, or add" if is_untouched else "Add"
                raise TokenmillError(
                    f"Cannot read {self._name(piece.place)}: {printable(piece.place.damage)}.\n"
                    f"{cure} --skip-bad-files to keep what can be read of it and go on."
                )
            for reject in piece.rejects:
                bad_rows += 1
                if bad_rows > self.tolerance.bad_rows:
                    raise self._refusal(piece.place, reject._replace(row=lines_before + reject.row), bad_rows)
        if len(self.statistics.rows_by_source) + len(result.statistics.rows_by_source) > MAX_SOURCES and (
            len(self.statistics.rows_by_source.keys() | result.statistics.rows_by_source.keys()) > MAX_SOURCES
        ):
            raise TokenmillError(
                f"The rows name more than {MAX_SOURCES:,} sources, which is the limit. "
                "A source is a kind of document: choose a --source-key with fewer values."
            )

    def enter(self, result: Result) -> None:
        """Book a result that has been checked, and turn its row numbers from the piece's into the file's."""
        bases = []
        for piece, lines_before in zip(result.pieces, self._lines_before(result), strict=True):
            bases.append(self.files[piece.place.file].lines)
            piece.rejects = [reject._replace(row=lines_before + reject.row) for reject in piece.rejects]
            self._lines_of_member = lines_before + piece.lines
            self._book(piece)
        counts = [piece.samples for piece in result.pieces]
        result.samples.origins["row"] += np.repeat(np.array(bases, np.uint64), counts)
        self.statistics.add(result.statistics)

    def check_totals(self) -> None:
        """At the end. It also holds a resumed run to its own flags, not to those of the run before."""
        rows = self.statistics.rows
        if self._bad_rows > min(self.tolerance.bad_rows, self.tolerance.bad_percent * rows.read / 100):
            raise TokenmillError(
                f"{self._bad_rows:,} of {rows.read:,} rows are bad ({self._bad_rows / rows.read:.2%}), "
                "which is more than --max-bad-rows allows. Raise it to accept them."
            )
        for path, account in zip(self.paths, self.files, strict=True):
            if account.damage and not self.tolerance.bad_files:
                raise TokenmillError(
                    f"{printable(path)} is damaged, and was skipped. Add --skip-bad-files to accept that."
                )

    def _lines_before(self, result: Result) -> list[int]:
        """For each piece, how many lines of its file precede it. In an archive, of its member."""
        counts, lines = [], self._lines_of_member
        for piece in result.pieces:
            counts.append(0 if piece.place.is_first else lines)
            lines = counts[-1] + piece.lines
        return counts

    def _book(self, piece: PieceReport) -> None:
        place, account = piece.place, self.files[piece.place.file]
        account.lines += piece.lines
        account.pieces += 1
        account.samples += piece.samples
        account.rows.add(piece.rows)
        if place.damage:
            account.damage.append(f"{place.member}: {place.damage}" if place.member else place.damage)
        if place.skipped:
            account.skipped_members.append(f"{place.member} ({place.skipped})")
        self._bad_rows += len(piece.rejects)
        self.input_bytes += place.input_bytes
        self.position = Position(place.file + 1) if place.is_last else Position(place.file, place.number + 1)

    def _name(self, place: Place) -> str:
        return printable(self.paths[place.file] + (f", member {place.member}" if place.member else ""))

    def _refusal(self, place: Place, reject: Reject, count: int) -> TokenmillError:
        problem = printable_lines(reject.problem)
        cure = (
            "To set bad rows aside and go on, add" if count == 1 else f"That makes {count:,} bad rows. To go on, raise"
        )
        row = f"row {reject.row}" if place.file else self.name_row_of_first_file(reject.row)
        return TokenmillError(
            f"{self._name(place)}, {row} is bad ({reject.reason}): {problem}\n"
            f"The row: {printable(reject.content, 200)}\n{cure} --max-bad-rows N|P%|all."
        )
