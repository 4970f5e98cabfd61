"""A reader as work for the pipeline."""

import os
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.core.phrases import printable
from tokenmill.core.settings import Settings
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.processing.collector import Collector, reject_of
from tokenmill.corpora.processing.encoding import Encoded, Encoding
from tokenmill.corpora.processing.filters import Filters
from tokenmill.corpora.registry import corpus_name
from tokenmill.workers.inputs import pieces
from tokenmill.workers.inputs.formats.parsing import BLANK, PARSERS, Syntax
from tokenmill.workers.inputs.options import InputOptions
from tokenmill.workers.inputs.pieces import Piece
from tokenmill.workers.results import Result
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.identity import CutRule

UNEXPLAINED = "no_samples"  # the reason of a row that gave nothing and did not call `drop`


class ReaderJob:
    """`process` runs in the workers, and `finish` on each of its results in the consumer."""

    def __init__(self, reader: DataReader, dtype: np.dtype[Any]) -> None:
        reader._check_ready()
        self.reader = reader
        self.paths: Sequence[str] = ()  # of the inputs, once a run has them
        self.first_input = 0  # how many inputs earlier shards have before those
        self._tokenizer = reader.tokenizer
        if type(reader).parse_special_tokens and isinstance(reader.tokenizer, Tokenizer):
            self._tokenizer = reader.tokenizer.variant(parse_special_tokens=True, reference_only=False)
        self._encoding = Encoding(dtype)
        self._filters = Filters(reader)
        self._stops_at_bad_row = not reader._options.max_bad_count
        self.input_options = _input_options(reader)

    @property
    def settings(self) -> Settings:
        return self.reader._options

    def setup(self) -> None:
        self.reader.setup()

    def describe(self, batch: list[Piece]) -> str:
        others = f" and {len(batch) - 1} more pieces" if len(batch) > 1 else ""
        return f"{printable(self.paths[batch[0].place.file])}, piece {batch[0].place.number + 1}{others}"

    def process(self, batch: list[Piece]) -> Any:
        collector = self._collector()
        for piece in batch:
            self._seed(piece)
            self.reader._file_name = os.path.basename(piece.place.member or self.paths[piece.place.file])
            self.reader._file_is_table = piece.syntax is Syntax.ARROW
            collector.begin(piece.place)
            if not self._process_rows(piece.rows(self.reader._options.max_row_bytes), piece.syntax, collector):
                break
        return collector.result(self._encode)

    def finish(self, outcome: Any) -> Result:
        assert isinstance(outcome, Result)
        return outcome

    def close(self) -> None:
        """Runs in the consumer after the last result."""

    def _process_rows(self, lines: list[Any], syntax: Syntax, collector: Collector) -> bool:
        """Returns whether to go on: a bad row ends the run, unless some are allowed."""
        parse, take = PARSERS[syntax], self._take
        number = blank_lines = 0
        for number, line in enumerate(lines, 1):
            try:
                row = parse(line)
                if row is BLANK:
                    blank_lines += 1
                else:
                    take(number, row, collector)
            except Exception as error:
                collector.reject(reject_of(number, line, error))
                if self._stops_at_bad_row:
                    collector.end(number, blank_lines)
                    return False
        collector.end(number, blank_lines)
        return True

    def _take(self, number: int, row: Any, collector: Collector) -> None:
        reader = self.reader
        reader._last_drop = None
        firsts, seconds, source = reader._split(reader.process_line(row, self._tokenizer, reader.tokenize))
        if seconds:
            to_sample = self._encoding.masked_sample if reader._writes_masks else self._encoding.prompt_sample
            collector.keep(number, list(map(to_sample, firsts, seconds)), source)
        else:
            reason, named_source = reader._last_drop or (UNEXPLAINED, None)
            collector.drop(str(reason), named_source or source)

    def _encode(self, samples: list[Any]) -> Encoded:
        return self._encoding.of_samples(samples)

    def _collector(self) -> Collector:
        return Collector(self._filters, self._tokenizer, corpus_name(type(self.reader)))

    def _seed(self, piece: Piece) -> None:
        """Make a reader's own draws the same whichever worker gets the piece."""
        seed = xxh3_64_intdigest(
            b"%d %d %d" % (self.reader._options.seed, self.first_input + piece.place.file, piece.place.number)
        )
        random.seed(seed)
        np.random.seed([seed >> 32, seed & 0xFFFFFFFF])


def _input_options(reader: DataReader) -> InputOptions:
    options = reader._options
    is_built_in = type(reader).__module__.startswith("tokenmill.")
    return InputOptions(
        json=reader.is_json or not reader.split_row,
        text=reader._reads_text_key and not (options.text_key or options.source_key),
        arrays=reader.split_row and (reader._reads_arrays or not is_built_in),
        columns=reader._keys if is_built_in else (),  # a subclass may read more
        encoding=options.encoding,
        max_row_bytes=options.max_row_bytes,
        cut_rule=CutRule(piece_bytes=pieces.PIECE_BYTES),
    )
