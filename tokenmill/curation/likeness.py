"""The reasons for which a sample may go because it is like another. Keys propose pairs, and each pair is compared."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.core.columns import Column, Integers, bounds_of, places_within, positions_in, reordered
from tokenmill.curation.spill import Records, joined, records_of
from tokenmill.curation.stock import Stock
from tokenmill.curation.words import Words
from tokenmill.workers.kernel import hashes_of
from tokenmill.workers.kernel.wording import BANDS, MAX_ROWS, band_keys, similarities

KEY = np.dtype([("hash", "<u8"), ("position", "<i8")])
_LEAST_CHANCE = 0.9  # that a pair just at the threshold is proposed

Bucket = Callable[[], Iterable[Records]]  # reads some keys, in the order of their samples


class Pairs(NamedTuple):
    """Some samples, and for each one that it is like."""

    positions: Integers
    matches: Integers
    similarities: NDArray[np.float64] | None = None


class Likeness:
    """A way in which a sample may be like another."""

    reason: str
    keys_per_sample = 1

    def __init__(self, stock: Stock) -> None:
        self._stock = stock

    def keys(self, positions: Integers, listed: Integers) -> Records:
        """Return the keys of samples that no criterion removes. `listed` are those that a takedown does."""
        return records_of(KEY, _hashes_of_contents(self._stock, positions), positions)

    def proposed(self, bucket: Bucket) -> Iterator[Pairs]:
        raise NotImplementedError

    def confirmed(self, pairs: Pairs) -> Pairs:
        """Return a true pair for each sample that has one. Here, their ids and their masks must be the same."""
        is_equal, (positions, matches, _) = np.ones(len(pairs.positions), bool), pairs
        for one, other in zip(_contents(self._stock, positions), _contents(self._stock, matches), strict=True):
            if not (np.array_equal(one.lengths, other.lengths) and np.array_equal(one.data, other.data)):
                is_equal &= [mine == theirs for mine, theirs in zip(one.items(), other.items(), strict=True)]
        return Pairs(positions[is_equal], matches[is_equal])


class ListedCopy(Likeness):
    """It equals a sample that a takedown removes, before it or after."""

    reason = "listed_copy"

    def keys(self, positions: Integers, listed: Integers) -> Records:
        """A listed sample has the complement of its position. No sample of `--against` has a key."""
        own = positions[positions >= 0]
        return records_of(KEY, _hashes_of_contents(self._stock, np.append(own, listed)), np.append(own, ~listed))

    def proposed(self, bucket: Bucket) -> Iterator[Pairs]:
        listed = joined(keys[keys["position"] < 0] for keys in bucket())
        hashes, firsts = np.unique(listed["hash"], return_index=True)
        for keys in bucket():
            found = positions_in(hashes, keys["hash"])
            is_copy = (found >= 0) & (keys["position"] >= 0)
            yield Pairs(keys["position"][is_copy], ~listed["position"][firsts[found[is_copy]]])


class Duplicate(Likeness):
    """It equals an earlier sample. Without `within`, only those of `--against` count."""

    reason = "duplicate"

    def __init__(self, stock: Stock, within: bool) -> None:
        self._stock, self._within = stock, within

    def proposed(self, bucket: Bucket) -> Iterator[Pairs]:
        for positions, firsts, _ in _repeats(bucket):
            is_wanted = self._within | (firsts < 0)
            yield Pairs(positions[is_wanted], firsts[is_wanted])


class NearDuplicate(Likeness):
    """Its 5-grams of words have at least this Jaccard similarity to an earlier sample's.

    Of the samples that share a band's key, each is proposed only with the first and with the one before it. So the
    work is linear however many they are.
    """

    reason, keys_per_sample = "near_duplicate", BANDS

    def __init__(self, stock: Stock, words: Words, threshold: float) -> None:
        self._stock, self._words, self._threshold = stock, words, threshold
        likely = [rows for rows in range(1, MAX_ROWS + 1) if 1 - (1 - threshold**rows) ** BANDS >= _LEAST_CHANCE]
        self._rows = max(likely, default=1)

    def keys(self, positions: Integers, listed: Integers) -> Records:
        words = self._words.of(positions)
        has_words = words.lengths > 0
        keys = band_keys(words._replace(lengths=words.lengths[has_words]), self._rows)
        return records_of(KEY, keys.ravel(), positions[has_words].repeat(BANDS))

    def proposed(self, bucket: Bucket) -> Iterator[Pairs]:
        for positions, firsts, previous in _repeats(bucket):
            is_other = (previous != firsts) & (previous != positions)
            yield Pairs(np.append(positions, positions[is_other]), np.append(firsts, previous[is_other]))

    def confirmed(self, pairs: Pairs) -> Pairs:
        """Try each sample's proposals in turn, the most frequent first, until one holds."""
        samples, owners = np.unique(pairs.positions, return_inverse=True)
        others, numbers = np.unique(pairs.matches, return_inverse=True)
        distinct, votes = np.unique(owners * len(others) + numbers, return_counts=True)
        owners, numbers = np.divmod(distinct[np.lexsort((-votes, distinct // len(others)))], len(others))
        turns, words = places_within(np.bincount(owners)), self._words.of(samples)
        matches, figures = np.zeros(len(samples), np.int64), np.zeros(len(samples))
        for turn in range(turns.max() + 1):
            tried = np.flatnonzero((turns == turn) & (figures[owners] < self._threshold))
            own, match = owners[tried], others[numbers[tried]]
            matches[own], figures[own] = match, self._similarities(samples[own], reordered(words, own), match)
        is_near = figures >= self._threshold
        return Pairs(samples[is_near], matches[is_near], figures[is_near])

    def _similarities(self, positions: Integers, words: Column, matches: Integers) -> NDArray[np.float64]:
        """Return each pair's similarity, or 0 if it is owed to an untrained opening such as a long system turn."""
        distinct, numbers = np.unique(matches, return_inverse=True)
        others = reordered(self._words.of(distinct), numbers)
        figures = similarities(words, others)
        if self._stock.manifest.statistics.has_untrained:
            lengths = np.minimum(self._words.count_untrained(positions), others.lengths).clip(max=words.lengths)
            differs = np.flatnonzero(words.heads(lengths).data != others.heads(lengths).data)
            starts = bounds_of(lengths)[:-1]
            shared = np.minimum(np.append(differs, lengths.sum())[differs.searchsorted(starts)] - starts, lengths)
            if shared.any():
                figures[similarities(words.tails(shared), others.tails(shared)) < self._threshold] = 0
        return figures


def _repeats(bucket: Bucket) -> Iterator[tuple[Integers, Integers, Integers]]:
    """Yield the samples whose key an earlier one has, each with the first and the latest of those."""
    carried = np.empty(0, KEY)
    for chunk in bucket():  # several, if one sample has very many copies
        keys = joined([carried, chunk])
        order = keys["hash"].argsort()
        hashes = keys["hash"][order]
        is_repeat = np.append(False, hashes[1:] == hashes[:-1])[: len(keys)]
        in_group = is_repeat | np.roll(is_repeat, -1)
        is_repeat, order = is_repeat[in_group], order[in_group]
        groups = (~is_repeat).cumsum() - 1
        order = np.sort(groups << 32 | order) & 0xFFFFFFFF  # far quicker than a stable sort of all the keys
        positions = keys["position"][order]
        new = np.flatnonzero(is_repeat & (order >= len(carried)) & (positions >= 0))
        yield positions[new], positions[~is_repeat][groups[new]], positions[new - 1]
        carried = np.delete(keys.view("V16"), order[is_repeat & np.roll(is_repeat, -1)]).view(KEY)


def _hashes_of_contents(stock: Stock, positions: Integers) -> NDArray[np.uint64]:
    """Hash each sample's ids and mask. The stored hash would not do, since it is of the text."""
    text, other = (
        Column(np.ascontiguousarray(each.data).view(np.uint8), each.lengths * each.data.itemsize)
        for each in _contents(stock, positions)
    )
    return hashes_of(text) ^ (hashes_of(other, seed=1) if len(other.data) else np.uint64(xxh3_64_intdigest(b"", 1)))


def _contents(stock: Stock, positions: Integers) -> tuple[Column, Column]:
    fields = stock.fields(positions)
    return fields["text"], fields["prompt"] if "prompt" in fields else _turning_points(fields["mask"])


def _turning_points(masks: Column) -> Column:
    """Return where each mask turns between untrained and trained. Unlike its runs, these have only one spelling."""
    run_ends, mask_bounds = bounds_of(masks.data), bounds_of(masks.lengths)
    owners = np.repeat(np.arange(len(masks.lengths)), masks.lengths)
    is_inside = run_ends[1:] < run_ends[mask_bounds[1:]][owners]
    points = (owners << 32 | run_ends[1:] - run_ends[mask_bounds[:-1]][owners])[is_inside]
    points, counts = np.unique(points, return_counts=True)
    points = points[counts % 2 == 1]  # an empty run turns the mask back at once
    return Column(points.astype(np.int32), np.bincount(points >> 32, minlength=len(masks.lengths)))
