"""Gathers a batch's samples and counts its rows, so that the consumer need do neither."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from operator import is_not
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import UTF8
from tokenmill.core.counts import RowCounts, SampleCounts, Statistics
from tokenmill.core.errors import BadRow, TokenmillError, users_traceback
from tokenmill.core.samples import ORIGIN, Samples
from tokenmill.corpora.processing.encoding import Encoded
from tokenmill.corpora.processing.filters import Filters
from tokenmill.workers.inputs.formats.parsing import row_as_text
from tokenmill.workers.inputs.pieces import Place
from tokenmill.workers.results import PieceReport, Reject, Result
from tokenmill.workers.tokenizers.tokenizer import Tokenizer


def reject_of(row: int, content: Any, error: Exception) -> Reject:
    """What an exception says about a row. One that is no fault of the row is raised again."""
    if isinstance(error, TokenmillError | MemoryError):
        raise error
    if isinstance(error, BadRow):
        return Reject(row, error.reason, error.problem, row_as_text(content))
    if isinstance(error, UnicodeEncodeError) and error.reason == "surrogates not allowed":
        return Reject(
            row, "lone_surrogate", "it has half of a surrogate pair, which is not text.", row_as_text(content)
        )
    return Reject(row, "reader_error", f"the reader raised an error.\n{users_traceback(error)}", row_as_text(content))


class Collector:
    """Between `begin` and `end` of a piece, each of its rows is given to one of `keep`, `drop` and `reject`."""

    def __init__(self, filters: Filters, tokenizer: Any, default_source: str) -> None:
        self._filters = filters or None
        self._tokenizer = tokenizer
        self._default_source = default_source
        self._statistics = Statistics()
        self._pieces: list[PieceReport] = []
        self._samples: list[Any] = []
        self._rows = array("Q")
        self._sources = array("I")
        self._source_numbers: defaultdict[str, int] = defaultdict(count().__next__)

    def begin(self, place: Place) -> None:
        self._pieces.append(PieceReport(place))

    def keep(self, row: int, samples: list[Any], source: Any) -> None:
        source = str(source) if source else self._default_source
        if self._filters is not None and samples:
            outcomes = [self._filters.apply(sample, source) for sample in samples]
            reasons = [outcome for outcome in outcomes if isinstance(outcome, str)]
            if len(reasons) == len(samples):
                return self.drop(reasons[0], source)
            self._statistics.add(Statistics(samples_dropped_from_kept_rows=Counter(reasons)))
            self._statistics.cut_samples += sum(map(is_not, outcomes, samples)) - len(reasons)
            samples = [outcome for outcome in outcomes if not isinstance(outcome, str)]
        self._samples += samples
        for _ in samples:
            self._rows.append(row)
            self._sources.append(self._source_numbers[source])
        self._pieces[-1].samples += len(samples)
        self._count_rows(source, RowCounts(1, 1))

    def keep_each(self, rows: NDArray[np.intp], samples: Sequence[Any], sources: Sequence[str | None] = ()) -> None:
        """`keep` for many rows of one sample each, where there are no filters. `sources` may be left out."""
        names = [source or self._default_source for source in sources]
        self._samples += samples
        self._rows.frombytes(rows.astype(np.uint64).tobytes())
        if names:
            self._sources.extend(map(self._source_numbers.__getitem__, names))
        else:
            self._sources += array("I", [self._source_numbers[self._default_source]]) * len(rows)
        self._pieces[-1].samples += len(rows)
        for name, kept in (Counter(names) or {self._default_source: len(rows)}).items():
            self._count_rows(name, RowCounts(kept, kept))

    def drop(self, reason: str, source: Any) -> None:
        self._count_rows(str(source) if source else self._default_source, RowCounts(1, dropped={reason: 1}))

    def reject(self, reject: Reject) -> None:
        self._pieces[-1].rejects.append(reject)
        self._count_rows(self._default_source, RowCounts(1, bad={reject.reason: 1}))

    def _count_rows(self, source: str, rows: RowCounts) -> None:
        self._pieces[-1].rows.add(rows)
        self._statistics.count_rows(source, rows)

    def end(self, lines: int, blank_lines: int) -> None:
        piece = self._pieces[-1]
        piece.lines = lines
        assert piece.rows.read == lines - blank_lines, "a row was neither kept, dropped nor rejected"

    def result(self, encode: Callable[[list[Any]], Encoded]) -> Result:
        origins = np.empty(len(self._samples), ORIGIN)
        if not self._samples:
            return Result(Samples({}, np.empty(0, np.int32), origins, [], -1), self._statistics, self._pieces)

        encoded = encode(self._samples)
        origins["hash"] = encoded.hashes
        origins["row"] = np.frombuffer(self._rows, np.uint64)
        origins["source"] = np.frombuffer(self._sources, np.uint32)
        files, counts = zip(*((piece.place.file, piece.samples) for piece in self._pieces), strict=True)
        origins["file"] = np.repeat(files, counts)
        samples = Samples(encoded.fields, encoded.lengths, origins, list(self._source_numbers), encoded.largest_id)
        self._count(samples, encoded)
        return Result(samples, self._statistics, self._pieces)

    def _count(self, samples: Samples, encoded: Encoded) -> None:
        has_ids = encoded.fields["text"].data.dtype != UTF8
        amounts: list[Any] = [None, encoded.lengths * has_ids, encoded.trained * has_ids, encoded.text_bytes]
        if has_ids and isinstance(self._tokenizer, Tokenizer) and (unknown := self._tokenizer.unknown_id) is not None:
            amounts.append(
                sum(column.occurrences(unknown) for name, column in encoded.fields.items() if name != "mask")
            )
        sums = np.array([np.bincount(samples.origins["source"], amount) for amount in amounts], np.int64)
        for name, totals in zip(samples.source_names, sums.T.tolist(), strict=True):
            self._statistics.count_samples(name, SampleCounts(*totals))
        if has_ids and isinstance(self._tokenizer, Tokenizer) and not self._tokenizer.parse_special_tokens:
            counts = self._tokenizer.count_special_strings(encoded.texts)
            self._statistics.special_token_strings = sum(counts)
            self._statistics.samples_with_special_token_strings = len(counts)
