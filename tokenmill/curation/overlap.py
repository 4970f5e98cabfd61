"""`--drop-overlap`: the samples that quote an item of a test set."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from xxhash import xxh3_64

from tokenmill.core.columns import Column, Integers, bounds_of, places_within, stable_order
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, listed
from tokenmill.core.settings import SelectOptions
from tokenmill.curation.criteria import NO_MATCH, Criterion, Matches
from tokenmill.curation.evidence import Evidence, Spans, texts_of
from tokenmill.curation.folding import folding
from tokenmill.curation.held_out import read_items
from tokenmill.curation.stock import Stock, as_json
from tokenmill.curation.words import Words, spelled
from tokenmill.workers.kernel.wording import Phrases

_ANSWERS_SHIFT = 32  # a match is the number of a span and, above it, a bit for each answer that followed a question
_MAX_NAMED_ITEMS = 3
_REMEMBERED_TEXTS = 1 << 12


class _SpanFinder:
    """Finds some spans of the held-out words. They are numbered from `first`, and several may have the same words."""

    def __init__(self, words: Column, spans: Spans, first: int) -> None:
        self.phrases = Phrases(words.data, *spans)
        self.counts = np.bincount(self.phrases.numbers)
        self._spans, self._bounds = stable_order(self.phrases.numbers.astype(np.int32)) + first, bounds_of(self.counts)

    def first_spans(self, phrases: Integers) -> Integers:
        return self._spans[self._bounds[phrases]]

    def all_spans(self, phrases: Integers) -> Integers:
        counts = self.counts[phrases]
        return self._spans[self._bounds[phrases].repeat(counts) + places_within(counts)]


class Overlap(Criterion):
    """Its items are the rows of the test sets, and each file is a test set."""

    option, reason = "drop_overlap", "overlap"

    def __init__(self, options: SelectOptions, stock: Stock) -> None:
        self._words = Words(stock, options.tokenizer)
        self._items, self._paths = read_items(options)
        self._texts = self._words.as_stored(texts_of(self._items))
        self._text_bounds, words = bounds_of(self._texts.lengths), folding().words(self._texts)
        self._evidence = evidence = Evidence(self._items, words, options.ngram)
        kinds = evidence.asked, evidence.runs, evidence.whole  # a question's span has its own number
        self._spans, firsts = Spans.joined(*kinds), bounds_of(np.array([len(each.starts) for each in kinds])).tolist()
        self._questions, *self._finders = (_SpanFinder(words, *each) for each in zip(kinds, firsts, strict=False))
        self._item_of_span = evidence.item_of_text[evidence.texts_at(self._spans.starts)]
        self._folded = lru_cache(_REMEMBERED_TEXTS)(self._fold)
        self._is_seen, self._removed = np.zeros(len(self._items), bool), np.zeros(len(self._items), np.int64)
        digest = xxh3_64(repr(self._items).encode(errors="backslashreplace"))
        self.digest, self.record = digest.hexdigest(), {"drop_overlap": self._paths, "ngram": options.ngram}

    def matches(self, positions: Integers) -> Matches:
        """A sample matches the first of its phrases that the fewest items have."""
        words = self._words.of(positions)
        bounds, numbers, seen = bounds_of(words.lengths), np.full(len(positions), NO_MATCH), []
        for sample, match in reversed(list(self._answered(words, bounds))):
            numbers[sample] = match
            seen.append(np.array([match & (1 << _ANSWERS_SHIFT) - 1]))
        for finder in self._finders:
            starts, phrases = finder.phrases.find(words)
            order = finder.counts[phrases].argsort(kind="stable")
            samples, firsts = np.unique(bounds.searchsorted(starts[order], "right") - 1, return_index=True)
            numbers[samples] = finder.first_spans(phrases[order[firsts]])
            seen.append(finder.all_spans(np.unique(phrases)))
        causes = numbers[numbers >= 0] & (1 << _ANSWERS_SHIFT) - 1
        return Matches(numbers, self._item_of_span[causes], self._item_of_span[np.concatenate(seen)])

    def _answered(self, words: Column, bounds: Integers) -> Iterator[tuple[int, int]]:
        """Yield each sample in which a question stands before its answers, with that match."""
        starts, phrases = self._questions.phrases.find(words)
        starts = starts.repeat(self._questions.counts[phrases])
        samples, spans = bounds.searchsorted(starts, "right") - 1, self._questions.all_spans(phrases)
        for start, sample, span in zip(starts.tolist(), samples.tolist(), spans.tolist(), strict=True):
            question = self._evidence.questions[span]
            if answers := question.answers_in(words.data[start + question.length : bounds[sample + 1]]):
                yield sample, answers << _ANSWERS_SHIFT | span

    def describe(self, match: int) -> object:
        answers, span = divmod(match, 1 << _ANSWERS_SHIFT)
        start, stop, item = self._spans.starts[span], self._spans.stops[span], self._items[self._item_of_span[span]]
        text = int(self._evidence.texts_at(start))
        shared = self._folded(text)[start - self._evidence.bounds[text] :][: stop - start]
        for number, answer in enumerate(self._evidence.questions[span].answers if answers else ()):
            shared += self._folded(answer.text) * (answers >> number & 1)
        return {"file": as_json(self._paths[item.file]), "row": item.row, "words": spelled(shared)}

    def _fold(self, text: int) -> list[bytes]:
        own = self._texts.data[self._text_bounds[text] : self._text_bounds[text + 1]]
        return folding().folded(Column(own, np.array([len(own)]))).data.tobytes().split()

    def note(self, items: Integers, removed: Integers) -> None:
        self._is_seen[items] = True
        np.add.at(self._removed, items, removed)

    def findings(self) -> JsonObject:
        files = np.array([item.file for item in self._items])
        bounds, can_match = files.searchsorted(np.arange(len(self._paths) + 1)), np.zeros(len(files), bool)
        can_match[self._item_of_span] = True
        test_sets = []
        for path, start, stop in zip(self._paths, bounds.tolist(), bounds[1:].tolist(), strict=False):
            removed = self._removed[start:stop]
            most = [at for at in (-removed).argsort(kind="stable")[:_MAX_NAMED_ITEMS].tolist() if removed[at]]
            counts = {"items": stop - start, "found": int(self._is_seen[start:stop].sum())}
            counts |= {"without_evidence": int((~can_match[start:stop]).sum()), "removed": int(removed.sum())}
            rows = [{"row": self._items[start + at].row, "removed": int(removed[at])} for at in most]
            test_sets.append({"file": path, **counts, "removed_most": rows})
        return {"test_sets": test_sets}


def summary_of_test_sets(test_sets: list[JsonObject]) -> list[str]:
    return listed([_summary_of(each) for each in sorted(test_sets, key=lambda each: -each["found"])])


def _summary_of(test_set: JsonObject) -> str:
    line = f"{test_set['file']}: {test_set['found']:,} of {counted(test_set['items'], 'item')} found"
    if test_set["removed"]:
        most = ", ".join("row {row} ({removed:,})".format_map(each) for each in test_set["removed_most"])
        line += f", and {counted(test_set['removed'], 'sample')} removed, the most by {most}"
    if count := test_set["without_evidence"]:
        line += f". {count:,} cannot match: too short, mostly numbers, or common"
    return line + "."
