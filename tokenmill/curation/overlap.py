"""`--drop-overlap`: finds the samples that share a run of tokens with some held-out texts.

An anchor starts at every few tokens of the samples, and is so much shorter than a run that each run holds one. A cheap
hash of each anchor is looked up in a Bloom filter. The runs around the few that pass are looked up by a long hash, and
then their tokens are compared.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from tokenmill.core.columns import Column, Integers, bounds_of, places_within

NO_MATCH = -1
MAX_HELD_OUT_TOKENS = 50_000_000
MAX_TOKENS_SAVED = 3  # by a space before a text, in place of which its first word may take several tokens

_BLOCK_TOKENS = 1 << 15  # whose arrays stay in a core's cache
_MIN_ANCHOR_TOKENS, _MAX_STRIDE = 8, 4  # shorter anchors are too often common phrases
_HASHES_PER_WORD = 2  # at most; the filter then lets about one in a hundred others pass
_ODD = 0x9E3779B1, 0x85EBCA6B
_LONG_ODD = np.uint64(0x9E3779B97F4A7C15)
_FIRST_TRIED = 32  # the runs at every so many tokens. That settles most samples which overlap at length


class _BloomFilter:
    """A set of hashes that may also claim a few others. A hash has all its bits in one word, for one cache miss."""

    def __init__(self, hashes: NDArray[np.uint32]) -> None:
        self._shift = 32 - max(len(hashes) // _HASHES_PER_WORD, 1).bit_length()
        self._words = np.zeros(1 << 32 - self._shift, np.uint32)
        np.bitwise_or.at(self._words, hashes >> self._shift, self._bits_of(hashes))

    def places_of_known(self, hashes: NDArray[np.uint32]) -> NDArray[np.intp]:
        bits = self._bits_of(hashes)
        return np.flatnonzero((self._words.take(hashes >> self._shift) & bits) == bits)

    @staticmethod
    def _bits_of(hashes: NDArray[np.uint32]) -> NDArray[np.uint32]:
        mixed, one = hashes * np.uint32(_ODD[1]), np.uint32(1)
        bits = one << (mixed >> 27) | one << (mixed >> 22 & 31) | one << (mixed >> 17 & 31)
        return bits.astype(np.uint32, copy=False)


class _Runs(NamedTuple):
    """The distinct runs of one length in the held-out texts: their long hashes, sorted, and where each starts."""

    length: int
    hashes: NDArray[np.uint64]
    starts: Integers
    filter: _BloomFilter  # of the hashes, which spares most of the slow searches


class RunIndex:
    """Matches a sample with the first of `texts` that has one of its runs of `ngram` tokens, or is all in it."""

    def __init__(self, texts: Column, ngram: int) -> None:
        self._tokens, self._bounds = texts.data.astype(np.uint32), bounds_of(texts.lengths)
        self.digest = xxh3_64_hexdigest(b"%d" % ngram + self._tokens.tobytes() + self._bounds.tobytes())
        run_lengths = texts.lengths.clip(max=ngram)
        self._runs = [self._runs_of(length, run_lengths == length) for length in np.unique(run_lengths).tolist()]
        shortest = int(run_lengths.min(initial=ngram))
        self._anchor_length = max(min(shortest, _MIN_ANCHOR_TOKENS), shortest - _MAX_STRIDE + 1)
        self._stride = shortest - self._anchor_length + 1
        self._anchors = _BloomFilter(_short_hashes(self._tokens, self._anchor_length))

    def matches(self, batch: Column) -> NDArray[np.int64]:
        data, lengths = batch
        tokens, bounds = data.view(np.uint32) if data.dtype == np.int32 else data.astype(np.uint32), bounds_of(lengths)
        starts = self._candidates(tokens)
        samples = bounds.searchsorted(starts, "right") - 1
        matches = np.full(len(lengths), NO_MATCH)
        # Counted within each sample, so that a match does not depend on how the samples are batched.
        is_first_tried = (starts - bounds[samples]) % _FIRST_TRIED == 0
        for is_tried in (is_first_tried, ~is_first_tried):
            for runs in self._runs:
                tried = np.flatnonzero(
                    is_tried & (matches[samples] < 0) & (starts + runs.length <= bounds[samples + 1])
                )
                found = self._find(runs, tokens, starts[tried])
                hit_samples, firsts = np.unique(samples[tried[found >= 0]], return_index=True)
                matches[hit_samples] = self._bounds.searchsorted(found[found >= 0][firsts], "right") - 1
        return matches

    def _runs_of(self, length: int, has_them: NDArray[np.bool_]) -> _Runs:
        counts = (np.diff(self._bounds) - length + 1) * has_them
        starts = (np.repeat(self._bounds[:-1], counts) + places_within(counts)).astype(np.int32)
        hashes, firsts = np.unique(_long_hashes(self._tokens, starts, length), return_index=True)
        return _Runs(length, hashes, starts[firsts], _BloomFilter(hashes.astype(np.uint32)))

    def _candidates(self, tokens: NDArray[np.uint32]) -> NDArray[np.intp]:
        """Return where a run may start that a held-out text has."""
        stride, length, anchors = self._stride, self._anchor_length, [np.empty(0, np.intp)]
        block = _BLOCK_TOKENS // stride * stride
        for start in range(0, len(tokens), block):
            hashes = _short_hashes(tokens[start : start + block + length - 1], length)
            anchors.append(start + stride * self._anchors.places_of_known(hashes[::stride]))
        starts = (np.concatenate(anchors)[:, None] + np.arange(1 - stride, 1)).ravel()
        return starts[starts >= 0]

    def _find(self, runs: _Runs, tokens: NDArray[np.uint32], starts: NDArray[np.intp]) -> NDArray[np.int64]:
        """Return where the held-out texts have the run at each of these starts, or `NO_MATCH`."""
        hashes, found = _long_hashes(tokens, starts, runs.length), np.full(len(starts), NO_MATCH)
        hits = runs.filter.places_of_known(hashes.astype(np.uint32))
        if len(hits):
            ours = runs.starts[runs.hashes.searchsorted(hashes[hits]).clip(max=len(runs.hashes) - 1)]
            own_windows, windows = (sliding_window_view(each, runs.length) for each in (self._tokens, tokens))
            found[hits] = np.where((own_windows[ours] == windows[starts[hits]]).all(axis=1), ours, NO_MATCH)
        return found


def _short_hashes(tokens: NDArray[np.uint32], length: int) -> NDArray[np.uint32]:
    """Hash every run of that length. Each pass joins two overlapping runs, and so up to doubles their length."""
    hashes, covered, factor = tokens, 1, _ODD[0]
    while covered < length:
        step = min(covered, length - covered)
        joined = hashes[:-step] * np.uint32(factor)
        joined += hashes[step:]
        hashes, covered, factor = joined, covered + step, factor * _ODD[1] % 2**32
    return hashes * np.uint32(_ODD[0])


def _long_hashes(tokens: NDArray[np.uint32], starts: Integers, length: int) -> NDArray[np.uint64]:
    hashes = np.zeros(len(starts), np.uint64)
    for offset in range(length):
        hashes += tokens[offset:].take(starts)
        hashes *= _LONG_ODD
        hashes ^= hashes >> np.uint64(29)
    return hashes
