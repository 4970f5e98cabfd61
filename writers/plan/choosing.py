"""Chooses which samples each split gets, how often, and in what order."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Integers, index_type
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.phrases import printable
from tokenmill.writers.plan.catalog import Catalog
from tokenmill.writers.plan.packing import check_size, kept_lengths
from tokenmill.writers.plan.settings import ExportSettings
from tokenmill.writers.store.parts import Part


class Ingredient(NamedTuple):
    """A store or a source in a split: how many tokens it has there, how many the mix wanted, and how many it got."""

    name: str
    available: int
    wanted: int
    taken: int


class Choice(NamedTuple):
    """The samples of one split, in order, and what they were drawn from."""

    split: str | None
    samples: Integers
    ingredients: list[Ingredient]


def choose(catalog: Catalog, store_weights: Sequence[float] | None, settings: ExportSettings) -> Iterator[Choice]:
    """Yield each split's samples. Splitting comes before mixing, so that a sample's repeats stay in its split.

    Only the largest split repeats samples: a sample that is evaluated twice tells nothing new.
    """
    sizes = kept_lengths(catalog.lengths, settings)
    names, pool_of = _pools(catalog, settings.source)
    weights = list(settings.source.values()) or store_weights
    shares = {name: share for name, share in _shares(settings.split).items() if share}
    split_of = _splits(catalog, shares) if shares else None
    for split, share in (shares or {None: Fraction(1)}).items():
        in_split = True if split is None else split_of == sorted(shares).index(split)
        pools = [_members((pool_of == number) & in_split) for number in range(len(names))]
        available = [int(sizes[pool].sum(dtype=np.int64)) for pool in pools]
        for number, weight in enumerate(weights or ()):
            if weight and not available[number] and not sizes[pool_of == number].any():
                raise TokenmillError(f"{printable(names[number])} has no tokens, so it cannot be mixed. Leave it out.")
        wanted = _wanted(available, weights, settings.tokens and settings.tokens * share)
        allowed = wanted if split == settings.largest_split else list(map(min, wanted, available))
        check_size(
            sum(len(pool) * want // max(has, 1) for pool, want, has in zip(pools, allowed, available, strict=True))
        )

        # This generator's stream is the same in every release of NumPy.
        random = np.random.RandomState(divmod(settings.seed % 2**64, 2**32))
        pools = list(map(partial(_draw, sizes, random), pools, available, allowed))
        taken = [int(sizes[pool].sum(dtype=np.int64)) for pool in pools]
        samples = np.concatenate(pools)
        del pools
        if settings.shuffle:
            random.shuffle(samples)
        yield Choice(split, samples, list(map(Ingredient, names, available, wanted, taken)))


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


def _members(is_member: NDArray[np.bool_]) -> Integers:
    return np.flatnonzero(is_member).astype(index_type(len(is_member)))


def _shares(weights: Mapping[Any, float]) -> dict[Any, Fraction]:
    """Return exact fractions of the weights as they were written, so that 0.98 and 0.02 act as 98 and 2."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    total = sum(exact.values()) or 1
    return {name: weight / total for name, weight in exact.items()}


def _wanted(available: list[int], weights: Sequence[float] | None, total: Fraction | int | None) -> list[int]:
    """Return how many tokens to take of each pool. With no total, that is the largest mix that repeats nothing."""
    if not any(available):
        return available
    shares = list(_shares(dict(enumerate(weights or available))).values())
    limits = [tokens / share for tokens, share in zip(available, shares, strict=True) if tokens and share]
    total = total or min(limits, default=0)
    return [round(total * share) for share in shares]


def _draw(
    sizes: NDArray[np.int32], random: np.random.RandomState, pool: Integers, available: int, wanted: int
) -> Integers:
    """Return as many whole passes over the pool as fit, and then a random part of it."""
    passes, missing = divmod(wanted, available) if available else (1, 0)
    candidates = random.permutation(pool[sizes[pool] > 0]) if missing else pool[:0]
    part = [pool[:0]]
    while len(candidates):
        ends = sizes[candidates].cumsum(dtype=np.int64)
        fitting = int(ends.searchsorted(missing, "right"))
        part.append(candidates[:fitting])
        missing -= int(ends[fitting - 1]) if fitting else 0
        candidates = candidates[fitting:]
        candidates = candidates[sizes[candidates] <= missing]  # shorter samples close the last gap
    return np.concatenate([np.tile(pool, passes), np.sort(np.concatenate(part))])
