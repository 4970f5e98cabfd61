"""Finds the samples of a store that have some words in a row. It reads all of the store, and needs no index."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.core.columns import Column, Integers, bounds_of, column_of_texts, reordered
from tokenmill.core.console import advance, progress
from tokenmill.core.errors import UsageError
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import printable
from tokenmill.core.settings import SearchOptions
from tokenmill.curation.folding import folding
from tokenmill.curation.mapping import on_workers
from tokenmill.curation.stock import Stock
from tokenmill.curation.words import Words
from tokenmill.workers.kernel.wording import Phrases
from tokenmill.writers.store.integrity import checksums_of, require_intact, require_intact_description
from tokenmill.writers.store.parts import StoreParts

CONTEXT_BYTES = 80  # on each side


class Hit(NamedTuple):
    """A sample that has the text. If they are asked for, `tokens` has a row with each occurrence's first and last."""

    described: JsonObject
    tokens: Integers | None


class Search:
    """A search of one store, which is checked as far as that is quick."""

    def __init__(self, options: SearchOptions, store: StoreParts, with_tokens: bool = False) -> None:
        require_intact_description(store)
        self._stock, self._workers, self._with_tokens = Stock([store]), options.workers, with_tokens
        self._words, text = Words(self._stock, options.tokenizer), options.text.encode(errors="replace").decode()
        sought, given = (
            folding().words(each).data for each in (self._words.as_stored([text]), column_of_texts([text]))
        )
        if not len(given):
            raise UsageError(f"search goes by letters and digits, and '{printable(text, 80)}' has none.")
        if len(sought) < len(given):
            raise UsageError(
                f"The tokenizer of {store.path} has no tokens for some of that text. Leave those words out."
            )
        self._phrase, self._length = Phrases(sought, np.array([0]), np.array([len(sought)])), len(sought)

    def hits(self) -> Iterator[Hit]:
        stock, checksums = self._stock, checksums_of(self._stock.parts)
        size = sum(each.bytes for each in checksums.values())
        with progress(size):
            require_intact(checksums)  # or damage would pass for "not found"
        with progress(size):
            for (step, hits), _ in on_workers(self._hits_in, stock.steps(range(len(stock))), self._workers):
                yield from (hit._replace(tokens=None if hit.tokens is None else hit.tokens.copy()) for hit in hits)
                advance(size * len(step) // len(stock))

    def _hits_in(self, step: range) -> Iterator[tuple[range, list[Hit]]]:
        texts = self._words.texts(np.arange(step.start, step.stop))
        words = folding().words(texts)
        bounds, starts = bounds_of(words.lengths), self._phrase.find(words)[0]
        owners = bounds.searchsorted(starts, "right") - 1
        samples, counts = np.unique(owners, return_counts=True)
        texts, places = reordered(texts, samples), Column(starts - bounds[owners], counts).items()
        _, *origins = self._stock.described(samples + step.start, name=str)
        path, hits = str(self._stock.stores[0].path), []
        for text, offsets, own, index, source, file, row, row_id in zip(
            texts.items(), folding().word_starts(texts).items(), places, *origins, strict=True
        ):
            start, last = offsets[own[0]], offsets[own[0] + self._length - 1]
            context = str(text[max(start - CONTEXT_BYTES, 0) : last + CONTEXT_BYTES], "utf-8", "ignore")
            origin = {"source": source, "file": file, "row": row, "id": row_id}
            tokens = None
            if self._with_tokens:
                spans = np.asarray(offsets)[np.add.outer(own, [0, self._length - 1])]
                tokens = self._words.token_ends(index).searchsorted(spans, "right")
            hits.append(Hit({"store": path, "index": index, **origin, "context": context}, tokens))
        yield step, hits
