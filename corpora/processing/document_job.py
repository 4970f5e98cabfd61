"""The job for a built-in corpus of plain documents: one call to the engine a batch, not one a row.

It gives the same bytes as `process_line` would, at about twice the speed on short rows.
"""

from contextlib import suppress
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np
from jiter import from_json

from tokenmill.corpora.base import DataReader, punctuation_standardization
from tokenmill.corpora.document_reader import DocumentReader, Dropped
from tokenmill.corpora.processing.collector import Collector
from tokenmill.corpora.processing.encoding import Encoded
from tokenmill.corpora.processing.job import ReaderJob
from tokenmill.workers.inputs.formats.parsing import BLANK, PARSERS, Syntax
from tokenmill.workers.inputs.pieces import Piece
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

_BYPASSED = ("process_line", "process_sample", "drop")


def tokenizes_in_batches(reader: DataReader) -> bool:
    """Not if a user has overridden a method that this job passes by, or if a filter needs each sample's ids."""
    if not (isinstance(reader, DocumentReader) and reader.tokenize and type(reader.tokenizer) is Tokenizer):
        return False
    options = reader._options
    if options.sample or options.min_tokens or options.max_tokens or (options.lang and not reader._filters_language):
        return False
    return all(getattr(reader, name).__module__.startswith("tokenmill.") for name in _BYPASSED)


class DocumentJob(ReaderJob):
    reader: DocumentReader

    def _process_rows(self, lines: list[Any], syntax: Syntax, collector: Collector) -> bool:
        if texts := self._plain_texts(lines, syntax):
            collector.keep_each(np.arange(1, len(texts) + 1), texts)
            collector.end(len(texts), 0)
            return True
        if syntax is Syntax.PARSED:
            return super()._process_rows(lines, syntax, collector)
        select = self.reader._select
        try:
            selections = [row if row is BLANK else select(row) for row in map(PARSERS[syntax], lines)]
        except Exception:
            return super()._process_rows(lines, syntax, collector)  # which finds the row at fault
        kept = [type(selection) is tuple for selection in selections]
        others = [] if all(kept) else [selection for selection in selections if type(selection) is not tuple]
        if len(others) < len(lines):
            texts, sources = zip(*compress(selections, kept), strict=True)
            collector.keep_each(np.flatnonzero(kept) + 1, texts, sources)
        drops = [other for other in others if other is not BLANK]
        for dropped in drops:
            collector.drop(*dropped)
        collector.end(len(lines), len(others) - len(drops))
        return True

    def _plain_texts(self, lines: list[Any], syntax: Syntax) -> list[str] | None:
        """The usual piece, in which every row is kept as it is, needs no Python code for any of them."""
        if (key := self.reader._plain_key) and syntax in (Syntax.JSON, Syntax.ARROW):
            with suppress(ValueError, TypeError, KeyError):
                texts = list(map(itemgetter(key), map(from_json, lines) if syntax is Syntax.JSON else lines))
                return texts if all(map(str.__len__, texts)) else None
        return None

    def _take(self, number: int, row: Any, collector: Collector) -> None:
        selection = self.reader._select(row)
        if isinstance(selection, Dropped):
            collector.drop(*selection)
        else:
            text, source = selection
            text.encode()  # a caller's own row may hold a lone surrogate, which must fail here and not in the batch
            collector.keep(number, [text], source)

    def _seed(self, piece: Piece) -> None:
        """No code here draws, and seeding is a fifth of the work on a file of one row."""

    def _encode(self, samples: list[str]) -> Encoded:
        mapped = samples if type(self.reader).reserve_punct else list(map(punctuation_standardization, samples))
        return self._encoding.of_documents(self._tokenizer.encode_batch(mapped), samples)
