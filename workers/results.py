"""What a worker hands the consumer for a batch. It does all counting and hashing, so that the consumer need not."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32
from msgspec import Struct, field
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.core.columns import (
    UTF8,
    Column,
    Integers,
    bounds_of,
    column_of_texts,
    lengths_of,
    named_type,
    places_within,
    reordered,
    tallied,
)
from tokenmill.core.counts import FileCounts, Notice, RowCounts, SampleCounts, Statistics
from tokenmill.core.errors import BadRow, TokenmillError
from tokenmill.core.lease import Lease
from tokenmill.core.phrases import printable
from tokenmill.core.samples import EXTRA_NAMES, ORIGIN, PROMPT_HASHES, ROW_IDS, Samples, amounts_of
from tokenmill.workers.candidates import Candidates
from tokenmill.workers.inputs.formats.row_format import Row, RowFormat
from tokenmill.workers.inputs.formats.stored_rows import STORE_CORPUS
from tokenmill.workers.inputs.pieces import Piece, Place
from tokenmill.workers.kernel import hashes_of
from tokenmill.workers.outcomes import Verdict
from tokenmill.workers.row_step import RowValues
from tokenmill.workers.rule import Context, Rule
from tokenmill.workers.tokenizers.tokenizer import Tokenizer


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


class Findings(NamedTuple):
    """What a dry run shows of a batch: each score of the rows or samples that had one, and a drop for each reason."""

    scores: dict[str, list[Any]]
    examples: dict[str, str]


@dataclass
class Result:
    """A batch's samples, its counts, and a report for each of its pieces."""

    samples: Samples
    statistics: Statistics
    pieces: list[PieceReport]
    findings: Findings | None = None  # in a dry run
    lease: Lease | None = None  # a sink holds it to keep the arrays past the next result

    @property
    def input_bytes(self) -> int:
        return sum(piece.place.input_bytes for piece in self.pieces)


class JudgedPiece(Struct, gc=False):
    """A piece's unparsed rows, or the piece to read them from again, and the outcome of each.

    The outcomes end early if a bad row ends the run.
    """

    place: Place
    format: RowFormat
    rows: list[Row] | Piece
    outcomes: list[Verdict]
    context: Context
    values: RowValues
    texts: Column | None = None  # by row, for the outcomes that are IN_COLUMN
    stored: Samples | None = None  # that the rows are, if the input is a store

    def unparsed(self, row: int, max_row_bytes: int) -> Row:
        if isinstance(self.rows, Piece):
            self.rows = self.rows.rows(max_row_bytes)
        return self.rows[row]

    def show(self, row: int, max_row_bytes: int) -> str:
        return self.format.show(self.unparsed(row, max_row_bytes))


def of_samples(by_row: Sequence[list[Any]], pieces: Sequence[JudgedPiece], candidates: Candidates) -> list[Any]:
    """Return each sample's value, given a list for each piece with that of each row."""
    values: list[Any] = []
    for own, piece in zip(by_row, pieces, strict=True):
        values += own[: len(piece.outcomes)]
    is_one_each = np.array_equal(candidates.rows, np.arange(len(values)))
    return values if is_one_each else list(map(values.__getitem__, candidates.rows.tolist()))


def collect(pieces: Sequence[JudgedPiece], candidates: Candidates, rule: Rule) -> Result:
    """Return the result of a batch whose candidates have passed every filter, and have all their columns."""
    statistics = Statistics(cut_samples=int(candidates.is_cut.sum()))
    unread = {str(key) for piece in pieces for key in piece.context.unread} - set(rule.input_options.read_keys)
    statistics.add_unread_keys(printable(key, 80) for key in unread)
    statistics.remarks = dict(sum((piece.context.remarks for piece in pieces if piece.context.remarks), Counter[str]()))
    bounds = bounds_of(lengths_of([piece.outcomes for piece in pieces]))
    sample_counts = np.diff(candidates.rows.searchsorted(bounds))
    stored = _stored_behind(pieces)
    numbers = stored.origins["row"].astype(np.int64) if stored else places_within(np.diff(bounds)) + 1
    reports = _count_rows(pieces, candidates, bounds, numbers, rule, statistics)
    for report, count in zip(reports, sample_counts.tolist(), strict=True):
        report.samples = count

    origins = np.empty(len(candidates), ORIGIN)
    if not candidates:
        return Result(Samples({}, np.empty(0, np.int32), origins, [], -1), statistics, reports)
    same = stored if rule.settings.corpus == STORE_CORPUS else None  # whose hashes hold, since its texts are unchanged
    origins["hash"] = same.origins["hash"][candidates.rows] if same else hashes_of(candidates.contents)
    origins["row"] = numbers[candidates.rows]
    origins["file"] = np.repeat([piece.place.file for piece in pieces], sample_counts)
    source_names, origins["source"] = _in_order_of_appearance(candidates.sources, list(candidates.source_numbers))

    dtype, tokens = named_type(rule.settings.dtype), {**candidates.fields}
    tokens.pop("mask", None)
    fields = candidates.fields | {name: _narrowed(column, dtype) for name, column in tokens.items()}
    largest_id = -1 if dtype == UTF8 else max(int(column.data.max(initial=-1)) for column in tokens.values())
    crc32s = {name: crc32(column.data.data) for name, column in fields.items()}
    samples = Samples(fields, candidates.lengths.astype(np.int32), origins, source_names, largest_id, crc32s)
    samples.columns = {key: candidates.columns[key] for key in rule.settings.store_column}
    prompts = [] if candidates.are_bare else [getattr(sample, "prompt_text", "") for sample in candidates.samples]
    if any(prompts):
        hashes = [xxh3_64_intdigest(each.encode()).to_bytes(8, "little") if each else b"" for each in prompts]
        samples.extras[PROMPT_HASHES] = Column.of(hashes, UTF8)
    for name, by_row in stored.extras.items() if stored else ():
        if (same or name == ROW_IDS) and len((column := reordered(by_row, candidates.rows)).data):
            samples.extras[name] = column
    if rule.settings.id_key:
        samples.extras[ROW_IDS] = column_of_texts(of_samples([each.values.ids for each in pieces], pieces, candidates))
    _count_samples(samples, candidates, rule, statistics)
    return Result(samples, statistics, reports)


class _Stored(NamedTuple):
    """What a store has of each row of a batch."""

    origins: NDArray[np.void]
    extras: dict[str, Column]


def _stored_behind(pieces: Sequence[JudgedPiece]) -> _Stored | None:
    runs = [(piece.stored, len(piece.outcomes)) for piece in pieces if piece.stored]
    if not runs:
        return None
    extras = {name: Column.joined([own.extras[name].between(0, count) for own, count in runs]) for name in EXTRA_NAMES}
    return _Stored(np.concatenate([own.origins[:count] for own, count in runs]), extras)


def _count_rows(
    pieces: Sequence[JudgedPiece],
    candidates: Candidates,
    bounds: Integers,
    numbers: Integers,
    rule: Rule,
    statistics: Statistics,
) -> list[PieceReport]:
    reports = [PieceReport(piece.place, len(piece.outcomes) + piece.place.other_lines) for piece in pieces]
    sources, reasons = list(candidates.source_numbers), list(candidates.reason_numbers)
    row_reasons, lost_samples = candidates.settle()

    def rows_of(reason: int, count: int) -> RowCounts:
        return RowCounts(count, dropped={str(reasons[reason]): count}) if reason else RowCounts(count, count)

    owners, unjudged = np.repeat(np.arange(len(pieces)), np.diff(bounds)), np.array(candidates.unjudged, np.intp)
    judged = [np.delete(each, unjudged) for each in (owners, candidates.row_sources, row_reasons, numbers)]
    if any(piece.stored for piece in pieces):
        counted, lost = _one_of_each_row(judged[0], judged[3], judged[2])
        judged, lost_samples = [each[counted] for each in judged], np.append(lost_samples, lost)
    statistics.samples_dropped_from_kept_rows = dict(Counter(str(reasons[lost]) for lost in lost_samples.tolist()))
    for (number, reason), count in tallied(judged[0], judged[2]):
        reports[number].rows.add(rows_of(reason, count))
    for (source, reason), count in tallied(judged[1], judged[2]):
        statistics.count_rows(sources[source], rows_of(reason, count))

    others = owners[unjudged], unjudged - bounds[owners[unjudged]], candidates.row_sources[unjudged], numbers[unjudged]
    for number, row, source, line in np.column_stack(others).tolist():
        piece, outcome = pieces[number], pieces[number].outcomes[row]
        if isinstance(outcome, BadRow):
            content = piece.show(row, rule.input_options.max_row_bytes)
            reports[number].rejects.append(Reject(line, outcome.reason, outcome.problem, content))
            reports[number].rows.add(rows := RowCounts(1, bad={outcome.reason: 1}))
            statistics.count_rows(sources[source], rows)
    return reports


def _one_of_each_row(pieces: Integers, rows: Integers, reasons: Integers) -> tuple[Integers, Integers]:
    """Choose, of a store's samples, the one that stands for each row. Return too what a kept row's others went for."""
    order = np.lexsort((reasons > 0, rows, pieces))
    is_first = (np.diff(rows[order], prepend=-1) | np.diff(pieces[order], prepend=-1)) != 0
    chosen, own = order[is_first], reasons[order]
    return chosen, own[(own > 0) & (reasons[chosen][is_first.cumsum() - 1] == 0)]


def _in_order_of_appearance(numbers: NDArray[np.intp], names: list[str]) -> tuple[list[str], NDArray[np.intp]]:
    """Return the names that occur, in the order in which they first do, and the numbers as indices into those."""
    used, firsts = np.unique(numbers, return_index=True)
    used = used[firsts.argsort()]
    renumbered = np.empty(len(names), np.intp)
    renumbered[used] = np.arange(len(used))
    return [names[number] for number in used.tolist()], renumbered[numbers]


def _count_samples(samples: Samples, candidates: Candidates, rule: Rule, statistics: Statistics) -> None:
    tokenizer, contents = rule.tokenizer if isinstance(rule.tokenizer, Tokenizer) else None, candidates.contents
    amounts = amounts_of(samples.fields, tokenizer.unknown_id if tokenizer else None)
    amounts[3] = contents.lengths * candidates.has_text
    if tokenizer and not tokenizer.parse_special_tokens:
        found = tokenizer.count_special_strings(
            contents if candidates.are_bare else reordered(contents, candidates.has_text)
        )
        statistics.special_token_strings, statistics.samples_with_special_token_strings = sum(found), len(found)
    sums = np.array([np.bincount(samples.origins["source"], amount) for amount in amounts], np.int64)
    for source, totals in zip(samples.source_names, sums.T.tolist(), strict=True):
        statistics.count_samples(source, SampleCounts(*totals))


def _narrowed(column: Column, dtype: np.dtype) -> Column:
    data = column.data.astype(dtype, copy=False)
    if data is not column.data and len(misfits := column.data[data != column.data]):
        raise TokenmillError(f"The id {misfits[0]:,} does not fit in {dtype}. Use --dtype int32.")
    return Column(data, column.lengths)
