"""Chooses which samples each split gets, how often, and in what order."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Integers, index_type
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.export_settings import ExportSettings, shares_of
from tokenmill.core.phrases import printable
from tokenmill.training.plan.catalog import Catalog
from tokenmill.training.plan.packing import check_size, kept_lengths
from tokenmill.writers.store.parts import Part


class SamplePool:
    """The samples of one store or source in one split.

    `sizes` and `uses` cover the whole catalog: how many tokens each sample gives, and how often earlier phases took it.
    """

    def __init__(self, catalog: Catalog, samples: Integers, sizes: NDArray[np.int32], uses: Integers | None) -> None:
        self._catalog, self._samples, self._sizes, self._uses = catalog, samples, sizes, uses
        self.available = self.tokens_of(samples)
        # The tokens of the samples that were used never, once, twice and so on.
        self._tokens_by_uses = [self.available]
        if uses is not None and self.available:
            self._tokens_by_uses = np.trim_zeros(np.bincount(uses[samples], sizes[samples]), "b").astype(int).tolist()

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def taken_before(self) -> int:
        return sum(uses * tokens for uses, tokens in enumerate(self._tokens_by_uses))

    def tokens_of(self, samples: Integers) -> int:
        return int(self._sizes[samples].sum(dtype=np.int64))

    def room(self, repeats: int) -> int:
        """Return how many tokens can be drawn before any sample has been taken more often than `repeats`."""
        return sum((repeats - uses) * tokens for uses, tokens in enumerate(self._tokens_by_uses[:repeats]))

    def draw(self, wanted: int, random: np.random.RandomState) -> Integers:
        """Return whole passes over the least used samples while they fit, and then a random part of the next pass."""
        if not self.available:
            return self._samples
        passes: list[Integers] = []
        for uses, tokens in enumerate(accumulate(self._tokens_by_uses[:-1])):
            if tokens and self._uses is not None:
                least_used = self._samples[self._uses[self._samples] <= uses]
                if tokens > wanted:
                    return np.concatenate([*passes, self._part_of(least_used, wanted, random)])
                passes.append(least_used)
                wanted -= tokens
        count, missing = divmod(wanted, self.available)
        return np.concatenate([*passes, np.tile(self._samples, count), self._part_of(self._samples, missing, random)])

    def _part_of(self, samples: Integers, missing: int, random: np.random.RandomState) -> Integers:
        if not missing:
            return samples[:0]
        candidates = random.permutation(self._catalog.by_checksum(samples[self._sizes[samples] > 0]))
        part = [samples[:0]]
        while len(candidates):
            ends = self._sizes[candidates].cumsum(dtype=np.int64)
            fitting = int(ends.searchsorted(missing, "right"))
            part.append(candidates[:fitting])
            missing -= int(ends[fitting - 1]) if fitting else 0
            candidates = candidates[fitting:]
            candidates = candidates[self._sizes[candidates] <= missing]  # shorter samples close the last gap
        return np.sort(np.concatenate(part))


class Ingredient(NamedTuple):
    """A store or a source in a split: how many tokens it has there, how many the mix wanted, and how many it got."""

    name: str
    available: int
    wanted: int
    taken: int
    taken_before: int  # by earlier phases
    capped: bool  # by --max-repeats


class Choice(NamedTuple):
    """The samples of one split, in order, and what they were drawn from."""

    split: str | None
    samples: Integers
    ingredients: list[Ingredient]


def choose(
    catalog: Catalog, store_weights: Sequence[float] | None, settings: ExportSettings, uses: Integers | None
) -> Iterator[Choice]:
    """Yield each split's samples. Splitting comes before mixing, so that a sample's repeats stay in its split.

    Only the largest split repeats samples: a sample that is evaluated twice tells nothing new. And only that split
    minds the `uses` of earlier phases, so that every phase is evaluated on the same samples.
    """
    sizes = kept_lengths(catalog.lengths, settings)
    names, pool_of = _pools(catalog, settings.source)
    weights = list(settings.source.values()) or store_weights
    has_tokens = np.zeros(len(names) + 1, bool)
    has_tokens[pool_of[sizes > 0]] = True
    for number, weight in enumerate(weights or ()):
        if weight and not has_tokens[number]:
            raise TokenmillError(f"{printable(names[number])} has no tokens, so it cannot be mixed. Leave it out.")
    shares = {name: share for name, share in shares_of(settings.split).items() if share}
    split_of = _splits(catalog, shares) if shares else None
    for split, share in (shares or {None: Fraction(1)}).items():
        is_largest = split == settings.largest_split
        members = pool_of if split is None else np.where(split_of == sorted(shares).index(split), pool_of, len(names))
        pools = [
            SamplePool(catalog, samples, sizes, uses if is_largest else None)
            for samples in _grouped(members, len(names))
        ]
        yield _choose_from(pools, names, weights, split, share, settings)


def _choose_from(
    pools: list[SamplePool],
    names: list[str],
    weights: Sequence[float] | None,
    split: str | None,
    share: Fraction,
    settings: ExportSettings,
) -> Choice:
    if settings.token_count:
        wanted = _divided(settings.token_count * share, weights or [pool.available for pool in pools])
    else:
        wanted = _without_repeats(pools, names, weights)
    max_repeats = settings.max_repeats if split == settings.largest_split else None
    if split != settings.largest_split:
        allowed = [min(tokens, pool.available) for tokens, pool in zip(wanted, pools, strict=True)]
    else:
        allowed = _capped(wanted, [pool.room(max_repeats) for pool in pools]) if max_repeats else wanted
    check_size(sum(len(pool) * tokens // max(pool.available, 1) for pool, tokens in zip(pools, allowed, strict=True)))

    drawn, ingredients = [], []
    for name, want, allowance in zip(names, wanted, allowed, strict=True):
        pool = pools.pop(0)  # to free its memory
        # Each pool starts the generator anew. Its stream is the same in every release of NumPy.
        random = np.random.RandomState(divmod(settings.seed % 2**64, 2**32))
        drawn.append(pool.draw(allowance, random))
        capped = bool(max_repeats and pool.available and allowance < want)
        ingredients.append(Ingredient(name, pool.available, want, pool.tokens_of(drawn[-1]), pool.taken_before, capped))
    samples = np.concatenate(drawn)
    if settings.shuffle:
        random.shuffle(samples)
    return Choice(split, samples, ingredients)


def _pools(catalog: Catalog, sources: Mapping[str, float]) -> tuple[list[str], Integers]:
    """Return the names of the stores or sources that are mixed, and for each sample which of them it is from."""
    if not sources:
        numbers = np.arange(len(catalog.stores), dtype=np.min_scalar_type(len(catalog.stores)))
        counts = [store.head.statistics.samples for store in catalog.stores]
        return [store.path.name for store in catalog.stores], np.repeat(numbers, counts)
    known = {name for store in catalog.stores for name in store.head.layout.source_names}
    if unknown := sources.keys() - known:
        listing = printable(", ".join(sorted(known)), 1000)
        raise UsageError(f"--source names {min(unknown)!r}, which no sample has. The sources are: {listing}.")
    number_of = {name: number for number, name in enumerate(sources)}

    def label(part: Part, origins: NDArray[np.void]) -> Integers:
        numbers = [number_of.get(name, len(sources)) for name in part.head.layout.source_names]
        return np.array(numbers, np.min_scalar_type(len(sources)))[origins["source"]]

    return list(sources), catalog.classify(label)


def _splits(catalog: Catalog, shares: Mapping[Any, Fraction]) -> Integers:
    """Return each sample's split. The splits divide the range of the hash in the order of their names."""
    ends = np.array([int(end * 2**64) for end in accumulate(map(shares.__getitem__, sorted(shares)))][:-1], np.uint64)
    return catalog.classify(lambda _, origins: ends.searchsorted(origins["hash"], "right").astype(np.uint8))


def _grouped(pool_of: Integers, count: int) -> list[Integers]:
    """Return the samples of each pool, in order. Those with the number `count` are in none."""
    order = pool_of.argsort(kind="stable").astype(index_type(len(pool_of)))
    return np.split(order, np.bincount(pool_of, minlength=count)[:count].cumsum())[:count]


def _divided(total: Fraction, weights: Sequence[float]) -> list[int]:
    return [round(total * share) for share in shares_of(dict(enumerate(weights))).values()]


def _without_repeats(pools: list[SamplePool], names: list[str], weights: Sequence[float] | None) -> list[int]:
    """Return how many tokens each pool gives to the largest mix that repeats nothing."""
    unused = [pool.room(1) for pool in pools]
    if not weights:
        return unused
    limits = []
    for pool, name, tokens, share in zip(
        pools, names, unused, shares_of(dict(enumerate(weights))).values(), strict=True
    ):
        if share and pool.available:
            if not tokens:
                raise TokenmillError(
                    f"The earlier phases used all of {printable(name)}. Leave it out, or give --tokens to repeat it."
                )
            limits.append(tokens / share)
    return _divided(min(limits, default=Fraction(0)), weights)


def _capped(wanted: list[int], rooms: list[int]) -> list[int]:
    """Hold each pool to its room, and share what is then missing among the others, by their weights."""
    allowed, tokens_left, weight_left = [0] * len(wanted), sum(wanted), sum(wanted)
    weighted = [number for number, tokens in enumerate(wanted) if tokens]
    for number in sorted(weighted, key=lambda number: Fraction(rooms[number], wanted[number])):
        allowed[number] = min(rooms[number], tokens_left * wanted[number] // weight_left)
        tokens_left, weight_left = tokens_left - allowed[number], weight_left - wanted[number]
    return allowed
