"""`search`: finds some words in a row, in stores or in the rows of a receipt. It reads them all, and needs no index."""

from collections.abc import Generator, Iterator

import numpy as np

from tokenmill.core.columns import Column, Integers, bounds_of, column_of_texts, reordered, stable_order
from tokenmill.core.console import advance, progress, say
from tokenmill.core.errors import UsageError
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, printable, ranges
from tokenmill.core.settings import SearchOptions
from tokenmill.curation.stock import Stock, on_workers
from tokenmill.curation.words import Words, folding
from tokenmill.inspection.showing import is_receipt
from tokenmill.training.plan.catalog import GETS_BOS
from tokenmill.training.plan.planner import Planner
from tokenmill.training.plan.saving import SplitPlan, split_plans
from tokenmill.training.plan.usage import Replay
from tokenmill.workers.kernel.wording import Phrases
from tokenmill.writers.store.integrity import checksums_of, require_intact, require_intact_description
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import paths_of

CONTEXT_BYTES = 80  # on each side


class _Search:
    """Finds the text in one store. `with_tokens` gives a hit the `tokens` at which its occurrences begin and end."""

    def __init__(self, options: SearchOptions, store: StoreParts, with_tokens: bool = False) -> None:
        require_intact_description(store)
        self._stock, self._workers, self._with_tokens = Stock([store]), options.workers, with_tokens
        self._words, text = Words(self._stock, options.tokenizer), options.text.encode(errors="replace").decode()
        sought, given = folding().words(self._words.as_stored([text])), folding().words(column_of_texts([text]))
        if not len(given.data):
            raise UsageError(f"search goes by letters and digits, and '{printable(text, 80)}' has none.")
        if len(sought.data) < len(given.data):
            raise UsageError(
                f"The tokenizer of {store.path} has no tokens for some of that text. Leave those words out."
            )
        self._phrase, self._length = Phrases(sought.data, np.array([0]), sought.lengths), len(sought.data)

    def hits(self) -> Iterator[JsonObject]:
        stock, checksums = self._stock, checksums_of(self._stock.parts)
        size = sum(each.bytes for each in checksums.values())
        with progress(size):
            require_intact(checksums)  # or damage would pass for "not found"
        with progress(size):
            for (step, hits), _ in on_workers(self._hits_in, stock.steps(range(len(stock))), self._workers):
                yield from hits
                advance(size * len(step) // len(stock))

    def _hits_in(self, step: range) -> Iterator[tuple[range, list[JsonObject]]]:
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
            hit = {"store": path, "index": index, "source": source, "file": file, "row": row, "id": row_id}
            hit["context"] = str(text[max(start - CONTEXT_BYTES, 0) : last + CONTEXT_BYTES], "utf-8", "ignore")
            if self._with_tokens:
                edges = np.asarray(offsets)[np.add.outer([0, self._length - 1], own)]
                hit["tokens"] = self._words.token_ends(index).searchsorted(edges, "right").tolist()
            hits.append(hit)
        yield step, hits


def search(options: SearchOptions) -> Generator[JsonObject, None, None]:
    """Check the arguments at once, and return a generator that reads the stores."""
    paths = paths_of(options.stores)
    if not any(map(is_receipt, paths)):
        searches = [_Search(options, StoreParts(path)) for path in paths]
        return (hit for each in searches for hit in each.hits())
    if len(paths) > 1:
        raise UsageError("Name some stores, or one receipt.")
    planner = Replay(paths[0]).planner()
    return _in_rows([_Search(options, store, with_tokens=True) for store in planner.catalog.stores], planner)


def _in_rows(searches: list[_Search], planner: Planner) -> Generator[JsonObject, None, None]:
    splits, unused = {split: _RowFinder(plan) for split, plan in split_plans(planner).items()}, 0
    for each, first in zip(searches, planner.catalog.store_bounds.tolist(), strict=False):
        for hit in each.hits():
            firsts, lasts = np.array(hit.pop("tokens"))
            rows = {split: own.rows_with(first + hit["index"], firsts, lasts) for split, own in splits.items()}
            yield from (hit | {"split": split, "rows": own} for split, own in rows.items() if own)
            unused += not any(rows.values())
    if unused:
        say(f"The stores also have the text in {counted(unused, 'sample')} where no row of the receipt does.")


class _RowFinder:
    def __init__(self, split: SplitPlan) -> None:
        self._plan, self._marks, self._order = split.plan, split.marks, stable_order(split.plan.samples)
        self._samples = split.plan.samples[self._order]

    def rows_with(self, sample: int, firsts: Integers, lasts: Integers) -> list[int]:
        """Return the rows that have some of these stretches of a sample, each given by its first and last token."""
        segments = self._order[slice(*self._samples.searchsorted(np.array([sample, sample + 1], self._samples.dtype)))]
        starts = self._plan.starts[segments] - (self._marks[segments] & GETS_BOS).astype(np.int64)
        begun, ended = firsts.searchsorted(starts + self._plan.lengths[segments]), lasts.searchsorted(starts)
        return np.unique(self._plan.row_bounds.searchsorted(segments[begun > ended], "right") - 1).tolist()


def lines_of(hit: JsonObject) -> Iterator[str]:
    """Yield a hit for a terminal."""
    heading = "{store}: Sample {index} ({source}), from {file}, row {row}".format_map(hit)
    yield printable(heading + (f", id {hit['id']}" if hit["id"] is not None else ""))
    if "rows" in hit:
        yield printable(f"  In the rows {ranges(hit['rows'])}" + (f" of {hit['split']}" if hit["split"] else ""))
    yield "  " + printable(" ".join(hit["context"].split()))
