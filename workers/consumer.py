"""The consumer: takes the workers' results in input order, numbers the rows, and keeps and checks the accounts."""

import shlex
from collections.abc import Callable, Collection, Sequence
from itertools import groupby

from tokenmill.core.counts import UNKNOWN_SOURCE, FileCounts, Ledger, Position, Statistics
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import printable, printable_lines
from tokenmill.core.settings import Settings
from tokenmill.workers.inputs.input_file import InputOptions, Inputs
from tokenmill.workers.inputs.layouts import require_one_split
from tokenmill.workers.inputs.pieces import Place
from tokenmill.workers.inputs.shard_ranges import name_of_row
from tokenmill.workers.results import PieceReport, Reject, Result

MAX_SOURCES = 65_536

Sink = Callable[[Result], None]  # a store, the caller's writers, or whatever else a run is for

Files = Sequence[tuple[str, FileCounts]]  # each input's path, and what it gave

_MIN_FILE_ROWS = 10  # fewer may lack a key by chance


class Consumer:
    """Books each result in the ledger and hands it to a sink. It stops at bad input that the settings do not allow."""

    def __init__(self, inputs: Inputs, options: InputOptions, settings: Settings, ledger: Ledger) -> None:
        self._inputs, self._options, self._settings, self._ledger = inputs, options, settings, ledger
        self.has_seen_samples = bool(ledger.statistics.samples)
        self.is_between_results = True  # so the ledger and the sink agree, and a checkpoint may be taken
        # A shard may begin within its first file.
        self._start = Position(0, inputs.shard_range.start.piece if inputs.shard_range and inputs.files else 0)
        ledger.position = max(ledger.position, self._start)
        ledger.files += [FileCounts.zero() for _ in inputs.files[len(ledger.files) :]]

    def take(self, result: Result, sink: Sink) -> None:
        self.has_seen_samples |= bool(len(result.samples))
        lines = self._ledger.lines_of_member
        for piece in result.pieces:  # a bad row is numbered within its file or, in an archive, within its member
            lines = 0 if piece.place.is_first else lines
            if piece.rejects:
                piece.rejects = [reject._replace(row=lines + reject.row) for reject in piece.rejects]
            lines += piece.lines
        self._check(result)
        self.is_between_results = False
        self._book(result, lines)
        sink(result)
        self.is_between_results = True

    def _check(self, result: Result) -> None:
        """Raise at the first thing in the next result that the run does not allow."""
        ledger = self._ledger
        bad_rows = ledger.statistics.rows.bad_count
        for piece in result.pieces:
            if piece.place.damage and not self._settings.skip_bad_files:
                is_replaceable = piece.place.is_unverified or ledger.position <= Position(piece.place.file)
                cure = "Replace the file and run again, or add" if is_replaceable else "Add"
                raise TokenmillError(
                    f"Cannot read {self._name(piece.place)}: {printable(piece.place.damage)}.\n"
                    f"{cure} --skip-bad-files to keep what can be read of it and go on."
                )
            for reject in piece.rejects:
                bad_rows += 1
                if bad_rows > self._settings.max_bad_count:
                    raise self._refusal(piece.place, reject, bad_rows)
        self._check_files(result.pieces)
        known = ledger.statistics.rows_by_source
        require_few_sources(len(known) + sum(source not in known for source in result.statistics.rows_by_source))

    def _check_files(self, pieces: list[PieceReport]) -> None:
        booked = self._ledger.files
        if any(piece.place.notices for piece in pieces) or (pieces and booked[pieces[0].place.file].notices):
            for file, own in groupby(pieces, lambda piece: piece.place.file):
                counts = FileCounts.zero()
                counts.add(booked[file])
                for piece in own:
                    counts.add(piece.counts)
                is_whole = piece.place.is_last and Position(file) >= self._start
                require_sound_file(self._inputs.files[file].path, counts, is_whole)

    def _book(self, result: Result, lines_of_member: int) -> None:
        """Count a result that has been checked, and turn its samples' row numbers from the piece's into the file's."""
        ledger, rows, start = self._ledger, result.samples.origins["row"], 0
        for piece in result.pieces:
            place = piece.place
            if (earlier := ledger.files[place.file]).pieces:
                rows[start : start + piece.samples] += earlier.lines
                earlier.add(piece.counts)
            else:
                ledger.files[place.file] = piece.counts
            start += piece.samples
            ledger.input_bytes += place.input_bytes
        if result.pieces:
            ledger.position = Position(place.file + 1) if place.is_last else Position(place.file, place.number + 1)
        ledger.lines_of_member = lines_of_member
        ledger.statistics.add(result.statistics)

    def _name(self, place: Place) -> str:
        return printable(self._inputs.files[place.file].path + (f", member {place.member}" if place.member else ""))

    def _refusal(self, place: Place, reject: Reject, count: int) -> TokenmillError:
        row, cure = f"row {reject.row}", "To set bad rows aside and go on, add"
        if Position(place.file) < self._start:
            row = name_of_row(self._inputs.files[0], self._options, self._start.piece, reject.row)
        if count > 1:
            cure = f"That makes {count:,} bad rows. To go on, raise"
        return TokenmillError(
            f"{self._name(place)}, {row} is bad ({reject.reason}): {printable_lines(reject.problem)}\n"
            f"The row: {printable(reject.content, 200)}\n{cure} --max-bad-rows N|P%|all."
        )


def require_few_bad_rows(bad: int, read: int, settings: Settings) -> None:
    if bad > min(settings.max_bad_count, settings.max_bad_percent * read / 100):
        raise TokenmillError(
            f"{bad:,} of {read:,} rows are bad ({bad / read:.2%}), "
            "which is more than --max-bad-rows allows. Raise it to accept them."
        )


def require_few_sources(count: int) -> None:
    if count > MAX_SOURCES:
        raise TokenmillError(
            f"The rows name more than {MAX_SOURCES:,} sources, which is the limit. "
            "A source is a kind of document: choose a --source-key with fewer values."
        )


def require_sound_input(settings: Settings, statistics: Statistics, files: Files) -> None:
    """Check each file and then the flags, where no single consumer has seen all the rows."""
    for path, counts in files:
        require_sound_file(path, counts, is_whole=True)
    require_used_flags(settings, statistics, files)


def require_sound_file(path: str, counts: FileCounts, is_whole: bool) -> None:
    """Refuse an archive of several splits, and a whole file of which no row has a key that is asked for."""
    notices = {tuple(name.split(":", 1)): notice for name, notice in counts.notices.items() if notice.rows}
    require_one_split(path, [notice.detail for (kind, _), notice in notices.items() if kind == "split"], "unpack it")
    for (kind, key), notice in notices.items() if is_whole and counts.rows.judged_count >= _MIN_FILE_ROWS else ():
        if kind in ("where", "absent") and counts.all_lack(f"{kind}:{key}"):
            asker, cure = "--where compares", "Check its spelling"
            if kind == "absent":
                asker, cure = "the corpus reads", f"Check --corpus, accept that with --ignore-key {shlex.quote(key)}"
            raise TokenmillError(
                f"No row of {printable(path)} has the key {key!r}, which {asker}. The first has: {notice.detail}. "
                f"{cure}, or leave the file out with --exclude."
            )


def require_used_flags(settings: Settings, statistics: Statistics, files: Files) -> None:
    """Refuse a flag that no row of the whole input has answered to."""
    sources = [name for name, rows in statistics.rows_by_source.items() if rows.judged_count]
    if not sources:
        return
    if settings.row_source_key and sources == [UNKNOWN_SOURCE]:
        raise TokenmillError(f"No row has the --source-key {settings.source_key!r}. Mend it, or leave it out.")
    require_known_sources(settings, sources)
    for flag, keys in [("--column", list(settings.column.values())), ("--store-column", settings.row_columns)]:
        for key in keys:
            if all(counts.all_lack(f"column:{key}") for _, counts in files):
                raise TokenmillError(f"No row has the key {key!r} of {flag}. Mend it, or leave it out.")


def require_known_sources(settings: Settings, sources: Collection[str]) -> None:
    if unknown := settings.sample.keys() - sources:
        raise TokenmillError(
            f"--sample names the source {min(unknown)!r}, which no row has. The sources are: "
            f"{printable(', '.join(sorted(sources)), 1000)}. Mend it, or leave it out."
        )
