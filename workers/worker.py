"""The worker: turns a batch of pieces into samples. Every row of every corpus goes through the one loop here.

rows ─▶ --where ─▶ rule ─▶ text filters, classifiers ─▶ encode, one call a batch ─▶ token filters ─▶ columns

Rows that the format gives as columns, and that hold nothing unusual, pass the first two steps all at once.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from tokenmill.core.cells import Cells
from tokenmill.core.columns import UTF8, Column, named_type, texts_in
from tokenmill.core.counts import UNKNOWN_SOURCE
from tokenmill.core.errors import BadRow, TokenmillError, as_bad_row
from tokenmill.core.phrases import printable
from tokenmill.workers.candidates import Candidates
from tokenmill.workers.column_kinds import KnownKinds, misfits
from tokenmill.workers.column_step import judge_columns
from tokenmill.workers.filters.filter import Timing
from tokenmill.workers.filters.where import Comparison
from tokenmill.workers.findings import findings_of
from tokenmill.workers.inputs.formats.row_format import BLANK, Row, RowFormat
from tokenmill.workers.inputs.formats.stored_rows import UNVERIFIED, Decoded
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.pieces import Piece, Range, batch_bytes, batched
from tokenmill.workers.kernel import Scan
from tokenmill.workers.outcomes import IN_COLUMN, Kept, Outcome, Verdict
from tokenmill.workers.producer import Task, pieces_of
from tokenmill.workers.results import JudgedPiece, Result, collect, of_samples
from tokenmill.workers.row_step import RowValues, absent_keys, keys_of, source_named, with_row_step
from tokenmill.workers.rule import Context, Rule
from tokenmill.workers.tokenizers.guard import Guard, SpotCheck
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

_Step = Callable[[Row], Row]
_MAX_ROWS_PER_BATCH = 1 << 15  # or tiny rows would take many times their bytes in memory; a piece stays whole


class Unsettled(NamedTuple):
    """A batch that the consumer must finish. Any `result` has taken the kind of some column from the batch itself."""

    pieces: list[JudgedPiece]
    result: Result | None = None


class Worker:
    """Runs a rule and its filters. `process` runs in each worker process, and `finish` in the consumer."""

    def __init__(self, rule: Rule, inputs: Inputs, column_kinds: Mapping[str, str]) -> None:
        self._rule = rule
        self._inputs = inputs
        self._paths = [file.path for file in inputs.files]
        self._first_input = inputs.shard_range.start.file if inputs.shard_range else 0
        self._comparisons = list(map(Comparison, rule.settings.row_conditions))
        self._kinds = KnownKinds(rule.settings.row_columns, column_kinds)
        self._folder = os.getcwd()  # which a reader may change
        self._stops_at_bad_row = not rule.settings.max_bad_count
        self._stores_text = named_type(rule.settings.dtype) == UTF8
        engine = rule.tokenizer.engine if isinstance(rule.tokenizer, Tokenizer) else None
        self.guard = engine if isinstance(engine, Guard) else None
        self.verify_spot_check: Callable[[SpotCheck], None] | None = None  # in place of the guard's own way
        self._bytes_per_row = 16  # in the last piece; a cautious guess until there is one

    def setup(self) -> None:
        if self.guard and self.verify_spot_check:
            self.guard.take_spot_check = self.verify_spot_check
        self._rule.setup()

    def batches(self, task: Task) -> Iterator[list[Piece]]:
        """Yield a task's batches, reading what the producer has only named. There is one even if that is nothing."""
        is_small = sum(item.size for item in task) < 2 * batch_bytes()  # and so is not worth a second result
        full_bytes = batch_bytes() * (2 if is_small else 1)
        pieces = pieces_of(task, self._inputs, self._rule.input_options)
        found = batched(pieces, lambda _: min(full_bytes, _MAX_ROWS_PER_BATCH * self._bytes_per_row))
        return chain([next(found, [])], found)

    def describe(self, task: Task) -> str:
        if not task:
            return ""
        (file, number), others = task[0].position, f" and {len(task) - 1} more" if len(task) > 1 else ""
        return f"{printable(self._paths[file])}, piece {number + 1}{others}"

    def process(self, batch: list[Piece]) -> Result | Unsettled:
        pieces, known = self._up_to_a_stop(map(self._judge, batch)), self._kinds.now()
        if self._rule.is_ordered:
            return Unsettled(pieces)
        result = self._result(pieces, known)
        return result if self._kinds_in(result).keys() <= known.keys() else Unsettled(pieces, result)

    def finish(self, processed: Result | Unsettled) -> Result:
        """Return a batch's result."""
        if isinstance(processed, Result):
            return processed
        (pieces, result), known = processed, self._kinds.now()
        if result is None or any(known.get(key, kind) != kind for key, kind in self._kinds_in(result).items()):
            result = self._result(pieces if result else self._revised(pieces, self._rule.finish), known)
        self._kinds.learn(self._kinds_in(result))
        return result

    def _kinds_in(self, result: Result) -> dict[str, str]:
        columns = result.samples.columns
        return {
            key: columns[key].kind for key in self._rule.settings.row_columns if columns and columns[key].value_count
        }

    def _judge(self, piece: Piece) -> JudgedPiece:
        rule, place, max_row_bytes = self._rule, piece.place, self._rule.input_options.max_row_bytes
        seed = xxh3_64_intdigest(b"%d %d %d" % (rule.settings.seed, self._first_input + place.file, place.number))
        name = (place.member or self._paths[place.file]).rpartition("/")[2]
        context = Context(name, piece.format, seed, rule.input_options.asked_keys, set(place.unread))
        parse = rule.begin(context)
        contents, place = piece.read(max_row_bytes)
        scan = self._scan(piece.format, contents)
        all_rows = cache(partial(piece.split, contents, max_row_bytes))
        row_count = len(scan.texts.lengths if scan else all_rows())
        self._bytes_per_row = piece.size // row_count + 1 if row_count else self._bytes_per_row
        narrow_float = partial(piece.format.narrow_float, piece.content) if row_count else lambda key: None
        comparisons = [each.in_precision(narrow_float(each.key)) for each in self._comparisons]
        in_columns = judge_columns(scan, comparisons, rule.settings) if scan else None
        numbers = in_columns.left if in_columns else range(row_count)
        rows = [all_rows()[index] for index in numbers] if in_columns else all_rows()
        values = in_columns.values if in_columns else RowValues.empty(rule.settings, row_count)
        outcomes: list[Verdict] = []
        apply = with_row_step(rule, comparisons, piece.format, values, lambda: numbers[len(outcomes)])
        keys = context.unread if rule.input_options.columns else None  # of which those that are read go later
        self._each_row(rows, parse, apply, outcomes, keys)
        rule.end()
        if in_columns:
            outcomes = in_columns.completed(outcomes, self._stops_at_bad_row)
        for key, column in values.columns.items():
            if narrow := narrow_float(key):
                column[:] = [np.dtype(narrow).type(each) if type(each) is float else each for each in column]
        again = partial(_records_again, all_rows, outcomes, lambda row: keys_of(rule, piece.format, parse(row)))
        if keys is not None:  # an ordered rule's parser gives no dict
            keys.update(scan.keys if scan else (), *(again() if rule.is_ordered else ()))
        if not _has_values(scan, rule.sought_keys) and (absent := absent_keys(rule, piece.format, again())):
            place = place._replace(notices=place.notices + absent)
        # Keeping the rows would take a fifth of a batch's memory, and only a bad one is looked at again.
        kept = piece if isinstance(piece.content, Range) else Piece(place, piece.format, contents) if scan else rows
        judged = JudgedPiece(place, piece.format, kept, outcomes, context, values, scan.texts if scan else None)
        if isinstance(contents, Decoded):
            judged.stored = contents.samples
            context.remarks += Counter({UNVERIFIED: int(contents.is_unverified.sum())})
        return judged

    def _scan(self, format: RowFormat, contents: Any) -> Scan | None:
        """Return a piece as columns, if the rule and the format allow that and no row can be too large."""
        rule = self._rule
        is_small = isinstance(contents, bytes) and len(contents) <= rule.input_options.max_row_bytes
        if rule.text_key and (is_small or isinstance(contents, Decoded)):
            return format.scan(contents, rule.text_key, rule.input_options.asked_keys)
        return None

    def _each_row(
        self, rows: Iterable[Row], parse: _Step, apply: _Step, outcomes: list[Verdict], keys: set[str] | None = None
    ) -> list[Verdict]:
        for unparsed in rows:
            try:
                row = parse(unparsed)
                if keys is not None and type(row) is dict:
                    keys.update(row)
                outcomes.append(row if row is BLANK else apply(row))
            except Exception as error:
                outcomes.append(as_bad_row(error))
                if self._stops_at_bad_row:
                    break
        return outcomes

    def _result(self, pieces: list[JudgedPiece], kinds: Mapping[str, str]) -> Result:
        try:
            candidates = self._filter_and_encode(self._candidates(pieces))
        except (TokenmillError, MemoryError):
            raise
        except Exception:  # some row's text is at fault, and trying each row alone shows which
            pieces = self._revised(list(map(_with_texts_as_strings, pieces)), self._tried_alone)
            candidates = self._filter_and_encode(self._candidates(pieces))
        columns = {
            key: of_samples([piece.values.columns[key] for piece in pieces], pieces, candidates)
            for key in self._rule.settings.row_columns
        }
        if bad_rows := {int(candidates.rows[sample]): error for sample, error in misfits(columns, kinds)}:
            numbers = count()
            return self._result(
                self._up_to_a_stop(self._with_bad_rows(each, bad_rows, numbers) for each in pieces), kinds
            )
        candidates.columns |= {key: Cells.of(values) for key, values in columns.items()}
        result = collect(pieces, candidates, self._rule)
        if self._rule.settings.dry_run:
            result.findings = findings_of(pieces, candidates, self._rule)
        return result

    def _with_bad_rows(self, piece: JudgedPiece, bad_rows: Mapping[int, BadRow], numbers: Iterator[int]) -> JudgedPiece:
        outcomes = [bad_rows.get(next(numbers), outcome) for outcome in piece.outcomes]
        return self._revised([replace(piece, outcomes=outcomes)], lambda outcome: outcome)[0]

    def _candidates(self, pieces: list[JudgedPiece]) -> Candidates:
        settings = self._rule.settings
        scanned = Column.joined(list(map(_texts_by_row, pieces))) if any(piece.texts for piece in pieces) else None
        candidates = Candidates(list(chain.from_iterable(piece.outcomes for piece in pieces)), settings.corpus, scanned)
        if settings.classifier_of(settings.source_key):  # until that has seen the row
            candidates.name_sources([UNKNOWN_SOURCE], [len(candidates.row_sources)])
        elif settings.source_name:
            places = ((os.path.join(self._folder, self._paths[each.place.file]), each.place.member) for each in pieces)
            names = [source_named(settings.source_name, *place) for place in places]
            candidates.name_sources(names, [len(piece.outcomes) for piece in pieces])
        elif stored := [(piece.stored, len(piece.outcomes)) for piece in pieces if piece.stored]:
            candidates.inherit_sources([(own.source_names, own.origins["source"][:count]) for own, count in stored])
        return candidates

    def _filter_and_encode(self, candidates: Candidates) -> Candidates:
        self._filter(candidates, Timing.TEXT)
        candidates.encode(self._encode_batch, None if self._stores_text else self._rule.prepare_text)
        if not candidates.are_bare and (lowest := candidates.lowest_id) < 0:
            problem = f"the reader gave the id {lowest}. To leave tokens untrained, use a prompt or a MaskReader."
            raise BadRow("invalid_result", problem)
        self._filter(candidates, Timing.TOKENS)
        return candidates

    def _filter(self, candidates: Candidates, timing: Timing) -> None:
        for each in self._rule.filters:
            if each.timing is timing and candidates:
                candidates.keep(each.keeps(candidates), each.reason, each.detail)

    def _encode_batch(self, texts: Column) -> Column:
        if self._stores_text:
            return texts
        if not len(texts.lengths):
            return Column.of([], np.int32)
        tokenizer = self._rule.tokenizer
        assert isinstance(tokenizer, Tokenizer), "a rule leaves text unencoded only for a tokenizer of ours"
        return tokenizer.encode_batch(texts)

    def _tried_alone(self, outcome: Outcome) -> Outcome:
        try:
            self._filter_and_encode(Candidates([outcome], self._rule.settings.corpus))
        except (TokenmillError, BadRow, MemoryError, UnicodeEncodeError):
            raise
        except Exception as error:
            raise BadRow("reader_error", f"its text cannot be tokenized or filtered: {error}") from None
        return outcome

    def _revised(self, pieces: list[JudgedPiece], revise: Callable[[Row], Outcome]) -> list[JudgedPiece]:
        """Put the pieces' outcomes through the loop again. A bad row stays bad."""
        return self._up_to_a_stop(
            replace(piece, outcomes=self._each_row(piece.outcomes, _unless_bad, revise, [])) for piece in pieces
        )

    def _up_to_a_stop(self, pieces: Iterable[JudgedPiece]) -> list[JudgedPiece]:
        """Take pieces until one ends in a bad row that will end the run."""
        taken = []
        for piece in pieces:
            taken.append(piece)
            if self._stops_at_bad_row and piece.outcomes and isinstance(piece.outcomes[-1], BadRow):
                break
        return taken


def _has_values(scan: Scan | None, sought_keys: list[tuple[str, str]]) -> bool:
    """Tell whether the columns alone show that some row has each of these keys."""
    return all(scan and any(value is not None for value in scan.values.get(key, ())) for _, key in sought_keys)


def _texts_by_row(piece: JudgedPiece) -> Column:
    count = len(piece.outcomes)
    return piece.texts.between(0, count) if piece.texts else Column(np.empty(0, UTF8), np.zeros(count, np.int64))


def _with_texts_as_strings(piece: JudgedPiece) -> JudgedPiece:
    outcomes = list(piece.outcomes)
    for row, text in enumerate(texts_in(_texts_by_row(piece))):
        if text and (outcomes[row] == IN_COLUMN or isinstance(outcomes[row], Kept)):
            outcomes[row] = Kept((text,), getattr(outcomes[row], "source", None))
    return replace(piece, outcomes=outcomes, texts=None)


def _records_again(
    rows: Callable[[], list[Row]], outcomes: list[Verdict], parse: Callable[[Row], Row]
) -> Iterator[Row]:
    """Yield the good rows' records and then, if there was any, those of the bad rows that have some key."""
    has_good_row = False
    for row, outcome in zip(rows(), outcomes, strict=False):
        if outcome is not BLANK and not isinstance(outcome, BadRow):
            with suppress(BadRow):  # which GLM's hooks find out later
                yield parse(row)
                has_good_row = True
    if not has_good_row:
        return
    for row, outcome in zip(rows(), outcomes, strict=False):
        if isinstance(outcome, BadRow):
            with suppress(Exception):
                yield from filter(None, [parse(row)])


def _unless_bad(outcome: Row) -> Row:
    if isinstance(outcome, BadRow):
        raise outcome
    return outcome
