"""`--drop-overlap`: which runs of a test set's words are evidence of a quotation, and the samples that have one."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from tokenmill.core.columns import Column, Integers, bounds_of, lengths_of, places_within, stable_order
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, listed
from tokenmill.core.settings import SelectOptions
from tokenmill.curation.criteria import NO_MATCH, Criterion, Matches
from tokenmill.curation.held_out import Item, read_items
from tokenmill.curation.stock import Stock, as_json
from tokenmill.curation.words import Words, folding, spelled
from tokenmill.workers.kernel.wording import Phrases

MIN_WORDS = 7  # docs/curating.md has the measurements
MANY_ITEMS, FEW_ITEMS, COMMON_SHARE = 10, 3, 1 / 4  # a phrase is common in so many, or in a few that are that share
MAX_CHOICES = 30
WORDS_BEFORE_A_CHOICE = 3  # such as "Options: (a)"

_IS_A_CODE = re.compile(r"[!-~]*\d[!-~]*|[A-Za-z]").fullmatch  # an id, a number or a choice's letter
_IS_A_LETTER = re.compile(r"\W*[A-Za-z]\W*").fullmatch
_IS_UNBROKEN = re.compile(r"[!-~]*").fullmatch  # as a URL is

_ANSWERS_SHIFT = 32  # a match is the number of a span and, above it, a bit for each answer that followed a question
_MAX_NAMED_ITEMS = 3
_REMEMBERED_TEXTS = 1 << 12


class Spans(NamedTuple):
    """Runs of the held-out words, each within one text."""

    starts: Integers
    stops: Integers

    def where(self, which: Integers | NDArray[np.bool_]) -> "Spans":
        return Spans(self.starts[which], self.stops[which])

    def runs(self, length: int) -> "Spans":
        """Return every run of that length within these."""
        counts = (self.stops - self.starts - length + 1).clip(min=0)
        starts = self.starts.repeat(counts) + places_within(counts)
        return Spans(starts, starts + length)

    @classmethod
    def joined(cls, *spans: "Spans") -> "Spans":
        return cls(*map(np.concatenate, zip(*spans, strict=True)))


class Answer(NamedTuple):
    """A short choice or answer. `spelling` is its words' hashes."""

    text: int
    spelling: bytes
    is_choice: bool
    is_common: bool


class Question(NamedTuple):
    """A short text that is evidence where some of its `answers` follow within `reach` words."""

    text: int
    length: int
    is_common: bool
    answers: list[Answer]
    reach: int

    def answers_in(self, following: NDArray[np.uint64]) -> int:
        """Return a bit for each answer that these words have, if those are enough, or else 0."""
        words = following[: self.reach].tobytes()
        found = {number: each for number, each in enumerate(self.answers) if each.spelling in words}
        choices = sum(each.is_choice for each in self.answers)
        has_its_choices = 2 * sum(each.is_choice for each in found.values()) >= choices
        is_long = self.length + sum(len(each.spelling) // 8 for each in found.values()) >= MIN_WORDS
        is_common = self.is_common and all(each.is_common for each in found.values())
        return sum(1 << number for number in found) if has_its_choices and is_long and not is_common else 0


def texts_of(items: Sequence[Item]) -> list[str]:
    return [text for item in items for text in chain(item.texts, item.choices)]


class Evidence:
    """The `runs` of `ngram` words, the texts that match `whole`, and the `questions`, given the texts' `words`."""

    def __init__(self, items: Sequence[Item], words: Column, ngram: int) -> None:
        self._items, self._strings, self._words, self._ngram = items, texts_of(items), words, ngram
        self.bounds = bounds_of(words.lengths)
        self._texts = texts = Spans(self.bounds[:-1], self.bounds[1:])
        counts = np.array([len(item.texts) + len(item.choices) for item in items])
        self._first_texts, self.item_of_text = bounds_of(counts), np.arange(len(items)).repeat(counts)
        self._spellings = [each.tobytes() for each in words.items()]
        self._files, self._originals = np.array([item.file for item in items]), self._first_equals()
        self._numbers_before = bounds_of((words.data & np.uint64(1)).astype(bool))
        self._is_choice = self._choices()
        self._is_common = self._are_common(texts)

        floor = min(MIN_WORDS, ngram)
        own = self._uncommon_stretches(floor)
        self.runs = self._wordy(own.runs(ngram))
        # A text with common phrases may be a filled-in template, or a short question within its instructions.
        owners, lengths = self.texts_at(own.starts), own.stops - own.starts
        is_cut = np.bincount(owners, lengths, len(words.lengths)) < words.lengths
        is_prose = ~np.fromiter(map(bool, map(_IS_UNBROKEN, self._strings)), bool)
        may_match = is_prose & ~self._is_choice & ~self._is_common
        is_whole = may_match & (words.lengths >= floor) & (is_cut | (words.lengths < ngram))
        is_alone = (may_match & is_cut)[owners] & (np.bincount(owners)[owners] == 1)
        self.whole = self._wordy(Spans.joined(texts.where(is_whole), own.where(is_alone & (lengths >= floor))))
        may_ask = (is_prose & ~self._is_choice & (words.lengths > 1)).tolist()
        several = np.flatnonzero((counts > 1) & (np.bincount(self.item_of_text, words.lengths < ngram, len(items)) > 1))
        self.questions = [each for item in several.tolist() for each in self._questions_of(item, may_ask)]
        self.asked = texts.where(np.array([each.text for each in self.questions], np.intp))

    def texts_at(self, starts: Integers) -> Integers:
        return self.bounds.searchsorted(starts, "right") - 1

    def _texts_of(self, item: int) -> range:
        return range(*self._first_texts[item : item + 2].tolist())

    def _first_equals(self) -> Integers:
        """Return, for each item, the first of its file that differs from it at most in ids and numbers."""
        firsts: dict[object, int] = {}
        said = [b"" if _IS_A_CODE(text) else each for text, each in zip(self._strings, self._spellings, strict=True)]
        bounds = self._first_texts.tolist()
        keys = ((item.file, *said[bounds[at] : bounds[at + 1]]) for at, item in enumerate(self._items))
        return np.array([firsts.setdefault(key, at) for at, key in enumerate(keys)])

    def _choices(self) -> NDArray[np.bool_]:
        """Tell which texts are choices. An answer that repeats one is."""
        is_choice = np.zeros(len(self._strings), bool)
        for number, item in enumerate(self._items):
            if item.choices:
                own = self._texts_of(number)
                choices = self._spellings[own.start + len(item.texts) : own.stop]
                is_choice[own.start : own.stop] = [self._spellings[text] in choices for text in own]
        return is_choice

    def _are_common(self, spans: Spans) -> NDArray[np.bool_]:
        """Tell which spans many items have: of all the files together, or as a share of the span's own."""
        is_common, some = np.zeros(len(spans.starts), bool), np.flatnonzero(spans.stops > spans.starts)
        phrases = Phrases(self._words.data, *spans.where(some)).numbers
        is_repeated = np.bincount(phrases)[phrases] >= FEW_ITEMS
        some, phrases = some[is_repeated], phrases[is_repeated]
        items = self._originals[self.item_of_text[self.texts_at(spans.starts[some])]]
        files, count = self._files[items], len(self._items)
        sizes = np.bincount(self._files[np.unique(self._originals)])

        def items_in_each(groups: Integers) -> Integers:
            groups = np.unique(groups, return_inverse=True)[1]
            return np.bincount(np.unique(groups * count + items) // count)[groups]

        in_file = items_in_each(phrases * len(sizes) + files)
        is_much_of_file = (in_file >= FEW_ITEMS) & (in_file >= COMMON_SHARE * sizes[files])
        is_common[some] = is_much_of_file | (items_in_each(phrases) >= MANY_ITEMS)
        return is_common

    def _uncommon_stretches(self, length: int) -> Spans:
        """Return what is left of the texts without their common phrases of that length."""
        runs, size = self._texts.runs(length), len(self._words.data) + 1
        starts, stops = runs.where(self._are_common(runs))
        is_own = (np.bincount(starts, minlength=size) - np.bincount(stops, minlength=size)).cumsum() == 0
        cuts = np.union1d(self.bounds, np.flatnonzero(is_own[1:] != is_own[:-1]) + 1)
        return Spans(cuts[:-1], cuts[1:]).where(is_own[cuts[:-1]])

    def _wordy(self, spans: Spans) -> Spans:
        """Return the spans of which at most half is numbers."""
        numbers = self._numbers_before[spans.stops] - self._numbers_before[spans.starts]
        return spans.where(2 * numbers <= spans.stops - spans.starts)

    def _questions_of(self, item: int, may_ask: list[bool]) -> Iterator[Question]:
        own, lengths = self._texts_of(item), self._words.lengths
        asking = [text for text in own if may_ask[text]]
        asking = [text for text in asking if not self._is_common[text]] or asking
        # Without choices, a later text may be the answer, which can stand anywhere.
        for text in asking if self._items[item].choices else asking[:1]:
            others = {
                self._spellings[each]: Answer(each, self._spellings[each], self._is_choice[each], self._is_common[each])
                for each in own
                if 0 < lengths[each] < self._ngram and not _IS_A_LETTER(self._strings[each])
            }
            others.pop(self._spellings[text], None)
            answers = list(others.values())[-MAX_CHOICES:]
            length, spans = int(lengths[text]), self._texts.where(np.array([text]))
            most = length + sum(lengths_of(list(others)).tolist()) // 8
            if answers and length < self._ngram and most >= MIN_WORDS and len(self._wordy(spans).starts):
                followers = [at for at in own if at != text and (self._is_choice[at] or lengths[at] < self._ngram)]
                reach = int(lengths[followers].sum()) + WORDS_BEFORE_A_CHOICE * len(followers)
                yield Question(text, length, bool(self._is_common[text]), answers, reach)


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
