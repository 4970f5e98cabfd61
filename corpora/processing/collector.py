"""Gathers a batch's samples and counts its rows, so that the consumer need do neither."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.corpora.errors import BadRow
from tokenmill.corpora.formats.parsing import row_as_text
from tokenmill.corpora.processing.encoding import Encoding, Sample, lengths_of
from tokenmill.corpora.processing.filters import Filters
from tokenmill.workers.processes.messages import users_traceback
from tokenmill.workers.results import PieceReport, Reject, Result
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.field import Column
from tokenmill.writers.samples import ORIGIN, Samples
from tokenmill.writers.statistics import SampleCounts, Statistics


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

    def __init__(self, encoding: Encoding, filters: Filters, tokenizer: Any, default_source: str) -> None:
        self._encoding = encoding
        self._filters = filters or None
        self._tokenizer = tokenizer
        self._default_source = default_source
        self._statistics = Statistics()
        self._pieces: list[PieceReport] = []
        self._samples: list[Sample] = []
        self._kept: list[tuple[int, str, int]] = []  # a row's number, its source, and how many samples it gave
        self._kept_before_piece = self._samples_before_piece = 0

    def begin(self, file: int, input_bytes: int) -> None:
        self._pieces.append(PieceReport(file, input_bytes))
        self._kept_before_piece, self._samples_before_piece = len(self._kept), len(self._samples)

    def keep(self, row: int, samples: list[Sample], source: Any) -> None:
        source = str(source) if source else self._default_source
        if self._filters is not None and samples:
            reasons = [self._filters.reason_to_drop(sample, source) for sample in samples]
            if None not in reasons:
                return self.drop(str(reasons[0]), source)
            self._statistics.samples_dropped_from_kept_rows.update(filter(None, reasons))
            samples = [sample for sample, reason in zip(samples, reasons, strict=True) if reason is None]
        self._samples += samples
        self._kept.append((row, source, len(samples)))

    def drop(self, reason: str, source: Any) -> None:
        self._pieces[-1].rows.dropped[reason] += 1
        self._statistics.rows_by_source[str(source) if source else self._default_source].dropped[reason] += 1

    def reject(self, reject: Reject) -> None:
        self._pieces[-1].rejects.append(reject)
        self._pieces[-1].rows.bad[reject.reason] += 1
        self._statistics.rows_by_source[self._default_source].bad[reject.reason] += 1

    def end(self, lines: int, blank_lines: int) -> None:
        piece = self._pieces[-1]
        piece.lines = lines
        piece.rows.kept = len(self._kept) - self._kept_before_piece
        piece.samples = len(self._samples) - self._samples_before_piece
        assert piece.rows.read == lines - blank_lines, "a row was neither kept, dropped nor rejected"

    def result(self) -> Result:
        rows, sources, counts = zip(*self._kept, strict=True) if self._kept else ((), (), ())
        kept_by_source = Counter(sources)
        for name, kept in kept_by_source.items():
            self._statistics.rows_by_source[name].kept += kept
        origins = np.empty(len(self._samples), ORIGIN)
        if not self._samples:
            return Result(Samples({}, np.empty(0, np.int32), origins, [], -1), self._statistics, self._pieces)
        numbers = {name: number for number, name in enumerate(kept_by_source)}
        origins["source"] = np.repeat(list(map(numbers.__getitem__, sources)), counts)
        origins["row"] = np.repeat(rows, counts)
        origins["file"] = np.repeat([piece.file for piece in self._pieces], [piece.samples for piece in self._pieces])
        return Result(self._columns(origins, list(numbers)), self._statistics, self._pieces)

    def _columns(self, origins: Any, source_names: list[str]) -> Samples:
        prompts, texts, masks, source_texts, contents = zip(*self._samples, strict=True)
        origins["hash"] = np.fromiter(map(xxh3_64_intdigest, contents), np.uint64, len(contents))
        prompt, largest_in_prompts = self._encoding.narrowed(self._encoding.column(prompts))
        text, largest_in_texts = self._encoding.narrowed(self._encoding.column(texts))
        lengths = prompt.lengths + text.lengths
        if masks[0] is None:
            fields, trained = {"prompt": prompt, "text": text}, text.lengths
        else:
            fields = {"text": text, "mask": Column(np.frombuffer(b"".join(masks), np.int32), lengths_of(masks))}
            trained = np.array([sum(runs[1::2]) for runs in masks])

        text_bytes = lengths_of(contents)
        if None in source_texts:
            text_bytes *= np.array([known is not None for known in source_texts])
        in_tokens = not self._encoding.is_text
        self._count(origins, source_names, [1, lengths * in_tokens, trained * in_tokens, text_bytes])
        if in_tokens and isinstance(self._tokenizer, Tokenizer) and not self._tokenizer.parse_special_tokens:
            known_texts = list(filter(None, source_texts))
            self._statistics.special_token_strings = self._tokenizer.count_special_strings(known_texts)
        largest_id = max(largest_in_prompts, largest_in_texts)
        return Samples(fields, lengths.astype(np.int32), origins, source_names, largest_id)

    def _count(self, origins: Any, source_names: list[str], amounts: Sequence[Any]) -> None:
        """Sum each sample's `amounts`, which are in the order of `SampleCounts`, by source."""
        sums = [np.bincount(origins["source"], np.broadcast_to(amount, len(origins))) for amount in amounts]
        for name, totals in zip(source_names, np.transpose(sums).astype(np.int64).tolist(), strict=True):
            self._statistics.sources[name] = SampleCounts(*totals)
