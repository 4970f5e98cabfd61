"""The samples of one batch, on their way from the rule through the filters and the tokenizer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from operator import countOf
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.cells import Cells
from tokenmill.core.columns import UTF8, Column, Integers, column_of_texts, reordered, texts_in
from tokenmill.core.counts import source_name
from tokenmill.workers.outcomes import Dropped, Kept, Sample, Verdict
from tokenmill.workers.tokenizers.ids import IntArray

_NO_IDS = IntArray("i")


class Candidates:
    """The samples that no filter has dropped yet, as columns, and the fate of every row of the batch.

    `samples`, `contents` and `rows` have an item for each candidate, and so have `fields` once they are encoded.
    The contents are what is hashed: a sample's UTF-8 if it `has_text`, and otherwise its ids. `scanned` has an item for
    each row, which is its text if the row's sample is IN_COLUMN.
    Sources and reasons are numbers in `source_numbers` and `reason_numbers`, so that NumPy can count them.
    """

    def __init__(self, outcomes: list[Verdict], default_source: str, scanned: Column | None = None) -> None:
        self.source_numbers = defaultdict(count(1).__next__, {default_source: 0})
        self.reason_numbers = defaultdict[str | None, int](count(1).__next__, {None: 0})  # 0 is for what is kept
        self.row_sources = np.zeros(len(outcomes), np.intp)
        self._row_reasons = np.zeros(len(outcomes), np.intp)  # why the rule dropped each row
        self.unjudged: list[int] = []  # the blank lines and the bad rows
        self.samples: list[Any] = []
        self.are_bare = countOf(map(type, outcomes), str) == len(outcomes)  # each sample is a string
        if self.are_bare:
            self.samples, self.rows = cast(list[str], outcomes), np.arange(len(outcomes))
        else:
            self.rows = self._unpack(outcomes)
            self.are_bare = countOf(map(type, self.samples), str) == len(self.samples)
        if self.are_bare:
            self.has_text = np.ones(len(self.samples), bool)
            self.contents = self._bare_texts(scanned)
        else:
            if scanned is not None:
                by_row = texts_in(scanned)
                self.samples = [each or by_row[row] for each, row in zip(self.samples, self.rows.tolist(), strict=True)]
            texts = list(map(_text_of, self.samples))
            self.has_text = np.array([text is not None for text in texts], bool)
            self.contents = Column.of(list(map(_content_of, self.samples, texts)), UTF8)
        self.fields: dict[str, Column] = {}
        self.columns: dict[str, Cells] = {}  # that the classifiers give
        self.scores: dict[str, Cells] = {}  # the same, of all the samples that each classifier saw
        self.first_drops: dict[str, tuple[int, dict[str, Cells]]] = {}  # of each filter: the row, and its columns
        self._source_key = ""
        self.is_cut = np.zeros(len(self.samples), bool)
        self._all_rows = self.rows
        self._all_reasons = np.zeros_like(self.rows)  # why a filter dropped each sample that the rule gave
        self._positions = np.arange(len(self.samples))

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def sources(self) -> NDArray[np.intp]:
        return self.row_sources[self.rows]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The length of each encoded sample, prompt included."""
        return self.fields["text"].lengths + (self.fields["prompt"].lengths if "prompt" in self.fields else 0)

    @property
    def lowest_id(self) -> int:
        """The lowest id of the encoded samples, if that is below 0, and otherwise 0."""
        return min(int(column.data.min(initial=0)) for column in self.fields.values())

    def name_sources(self, names: list[str], row_counts: list[int]) -> None:
        """Give each run of rows the source of that name, in place of any that the rule gave."""
        self.row_sources[:] = np.repeat([self.source_numbers[name] for name in names], row_counts)

    def inherit_sources(self, runs: list[tuple[list[str], Integers]]) -> None:
        """Give the rows for which the rule named no source their own. Each run has names, and its rows' indices."""
        numbers = []
        for names, indices in runs:
            used, places = np.unique(indices, return_inverse=True)
            numbers.append(np.array([self.source_numbers[names[index]] for index in used.tolist()])[places])
        self.row_sources = np.where(self.row_sources, self.row_sources, np.concatenate(numbers))

    def add_columns(self, columns: dict[str, Cells]) -> None:
        self.columns, self.scores = self.columns | columns, self.scores | columns

    def take_sources_from(self, key: str) -> None:
        """Give each row as its source the value in a column of its first sample that is kept."""
        self._source_key = key
        cells, (rows, firsts) = self.columns[key], np.unique(self.rows, return_index=True)
        numbers = np.array([self.source_numbers[source_name(value)] for value in cells.values])
        self.row_sources[rows] = numbers[cells.codes[firsts]]

    def keep(self, is_kept: NDArray[np.bool_], reason: str, detail: str = "") -> None:
        """Drop the other samples for that reason."""
        if not is_kept.all():
            first = np.flatnonzero(~is_kept)[:1]
            own = {key: cells.take(first) for key, cells in self.columns.items()}
            self.first_drops.setdefault(f"{reason} {detail}".strip(), (int(self.rows[first[0]]), own))
            self._all_reasons[self._positions[~is_kept]] = self.reason_numbers[reason]
            kept = np.flatnonzero(is_kept)
            self.samples = list(map(self.samples.__getitem__, kept.tolist()))
            self.contents, self.has_text = reordered(self.contents, kept), self.has_text[kept]
            self.rows, self.is_cut, self._positions = self.rows[kept], self.is_cut[kept], self._positions[kept]
            self.fields = {name: reordered(column, kept) for name, column in self.fields.items()}
            self.columns = {key: cells.take(kept) for key, cells in self.columns.items()}
            if self._source_key:
                self.take_sources_from(self._source_key)

    def encode(self, encode_batch: Callable[[Column], Column], prepare: Callable[[str], str] | None) -> None:
        """Make the fields, with one call for all the text that the rule has left unencoded."""
        if self.are_bare:
            ids = encode_batch(column_of_texts(list(map(prepare, self.samples))) if prepare else self.contents)
            self.fields = {"prompt": Column(ids.data[:0], np.zeros_like(ids.lengths)), "text": ids}
            return
        samples = [Sample(_NO_IDS, each, None, each) if type(each) is str else each for each in self.samples]
        names = ("text", "mask") if samples and samples[0].mask is not None else ("prompt", "text")
        parts = {name: [getattr(sample, name) for sample in samples] for name in names}
        # A row's samples often share their prompt, which is then encoded once.
        texts = list(dict.fromkeys(part for name in names for part in parts[name] if isinstance(part, str)))
        encoded = encode_batch(column_of_texts(list(map(prepare, texts)) if prepare else texts))
        ids_of = dict(zip(texts, encoded.items(), strict=True))
        self.fields = {
            name: Column.of(
                [ids_of[part] if isinstance(part, str) else part for part in parts[name]], encoded.data.dtype
            )
            for name in names
        }

    def settle(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the reason of each row, and the reasons of the samples that were dropped from kept rows.

        A row is kept if any of its samples is. Otherwise it has the reason of its first sample.
        """
        is_kept = np.zeros(len(self._row_reasons), bool)
        is_kept[self.rows] = True
        in_kept_row = is_kept[self._all_rows]
        decides = ~in_kept_row & (np.diff(self._all_rows, prepend=-1) > 0)
        self._row_reasons[self._all_rows[decides]] = self._all_reasons[decides]
        in_kept_row[self._positions] = False
        return self._row_reasons, self._all_reasons[in_kept_row]

    def _bare_texts(self, scanned: Column | None) -> Column:
        if scanned is None:
            return column_of_texts(self.samples)
        if not any(self.samples):
            return scanned if len(self.rows) == len(scanned.lengths) else reordered(scanned, self.rows)
        own = column_of_texts(self.samples)
        return reordered(
            Column.joined([scanned, own]), np.where(own.lengths, len(scanned.lengths) + np.arange(len(self)), self.rows)
        )

    def _unpack(self, outcomes: Sequence[Verdict]) -> NDArray[np.intp]:
        """Gather the samples, sources and reasons, and return the row of each sample."""
        sample_counts, sources, reasons = ([0] * len(outcomes) for _ in range(3))
        for row, outcome in enumerate(outcomes):
            if type(outcome) is str:
                self.samples.append(outcome)
                sample_counts[row] = 1
            elif type(outcome) is Kept:
                self.samples += outcome.samples
                sample_counts[row] = len(outcome.samples)
                sources[row] = self.source_numbers[outcome.source] if outcome.source else 0
            elif type(outcome) is Dropped:
                reasons[row] = self.reason_numbers[outcome.reason]
                sources[row] = self.source_numbers[outcome.source] if outcome.source else 0
            else:
                self.unjudged.append(row)
        self.row_sources[:], self._row_reasons[:] = sources, reasons
        return np.repeat(np.arange(len(outcomes)), np.array(sample_counts, np.intp))


def _text_of(sample: str | Sample) -> str | None:
    return sample if isinstance(sample, str) else sample.source_text


def _content_of(sample: Any, text: str | None) -> bytes:
    return sample.prompt.tobytes() + sample.text.tobytes() if text is None else text.encode()
