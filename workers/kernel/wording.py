"""The kernel's work on a store's words: ids to text, text to the hashes of folded words, and runs of those."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.core.columns import UTF8, Column, Integers, bounds_of, positions_in
from tokenmill.workers import kernel

if kernel.IS_BUILT:
    from tokenmill.workers.kernel import _native

BANDS, MAX_ROWS = 16, 8  # as in ngrams.h
_SPELLING_BLOCK = 16  # as in decoding.h
_PREFIXES_PER_CELL = 4  # at most. The filter then lets about one in fifty other runs pass


class Decoder:
    """Turns ids into the bytes of their `spellings`. An id that has none becomes a space."""

    def __init__(self, spellings: Column) -> None:
        self._bytes = spellings.data.tobytes() + b" " * (1 + _SPELLING_BLOCK)
        self._offsets = bounds_of(np.append(spellings.lengths, 1)).astype(np.uint32)

    def decode(self, ids: Column) -> Column:
        texts, sizes = _native.decode(self._bytes, self._offsets, _of_type(ids, np.int32))
        return Column(np.frombuffer(texts, UTF8), np.frombuffer(sizes, np.int64))

    def sizes(self, ids: Integers) -> Integers:
        known = np.minimum(ids.astype(np.uint32), len(self._offsets) - 2)
        return self._offsets[known + 1] - self._offsets[known]


class FoldedKind(IntEnum):
    SEPARATOR, WORD_LETTER, LONE_LETTER, MARK = range(4)


class Folding(NamedTuple):
    """What each code point becomes. `folding.h` describes the tables."""

    firsts: np.ndarray
    characters: np.ndarray

    def folded(self, texts: Column) -> Column:
        """Return each text's words as UTF-8, with some spaces around each."""
        return self._run(0, texts, UTF8)

    def words(self, texts: Column) -> Column:
        """Return a hash of each word. It is odd if the word begins with a digit."""
        return self._run(1, texts, np.uint64)

    def word_starts(self, texts: Column) -> Column:
        """Return where in its text each word begins."""
        return self._run(2, texts, np.uint32)

    def _run(self, job: int, texts: Column, dtype: DTypeLike) -> Column:
        items, sizes = _native.fold(*self, _of_type(texts, UTF8), job, kernel.ALLOWS_AVX2)
        return Column(np.frombuffer(items, dtype), np.frombuffer(sizes, np.int64) // np.dtype(dtype).itemsize)


class Phrases:
    """Finds some phrases, each the `words` from a start to a stop. They are told apart by hashes of 64 bits.

    Equal phrases have one number, and `numbers` has that of each.
    """

    def __init__(self, words: NDArray[np.uint64], starts: Integers, stops: Integers) -> None:
        lengths, spans = stops - starts, np.column_stack([starts, stops]).astype(np.uint64)
        self._anchor = int(lengths.min()) if len(lengths) else 1
        prefixes = int((lengths - self._anchor + 1).sum())
        self._cells = np.zeros(2 << (prefixes // _PREFIXES_PER_CELL // 2).bit_length(), np.uint64)
        hashes = np.frombuffer(_native.index_phrases(self._cells, self._anchor, words, spans), np.uint64)
        self._hashes, self.numbers = np.unique(hashes, return_inverse=True)

    def find(self, texts: Column) -> tuple[Integers, Integers]:
        """Return where in the texts' data each occurrence starts, in order, and its phrase's number."""
        found = _native.find_phrases(self._cells, self._anchor, texts, kernel.ALLOWS_AVX2) if len(self._hashes) else b""
        starts, hashes = np.frombuffer(found, np.uint64).reshape(-1, 2).T
        numbers = positions_in(self._hashes, hashes)
        return starts[numbers >= 0].astype(np.int64), numbers[numbers >= 0]


def band_keys(words: Column, rows: int) -> NDArray[np.uint64]:
    """Return a row of MinHash keys for each text. Two of similarity J share a band's with a chance of J ** rows."""
    return np.frombuffer(_native.band_keys(words, rows, kernel.ALLOWS_AVX2), np.uint64).reshape(-1, BANDS)


def similarities(ones: Column, others: Column) -> NDArray[np.float64]:
    """Return the Jaccard similarity of each pair's sets of 5-grams. A text of fewer words is one as a whole."""
    return np.frombuffer(_native.similarities(ones, others), np.float64)


def _of_type(column: Column, dtype: DTypeLike) -> Column:
    return Column(np.ascontiguousarray(column.data, dtype), np.ascontiguousarray(column.lengths, np.int64))
