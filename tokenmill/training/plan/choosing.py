"""Chooses which samples each split gets, how often, and in what order."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.core.columns import UTF8, Column, Integers, gathered, index_type, positions_in
from tokenmill.core.conditions import Grouping, value_name
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.export_settings import ExportSettings, shares_of
from tokenmill.core.phrases import printable
from tokenmill.core.samples import PROMPT_HASHES, ROW_IDS
from tokenmill.training.plan.catalog import Catalog, in_steps, prompt_of
from tokenmill.training.plan.packing import Segments, check_size, kept_lengths
from tokenmill.writers.store.field import Field
from tokenmill.writers.store.numbered import NumberedSamples
from tokenmill.writers.store.parts import Part, StoreParts, parts_in
from tokenmill.writers.store.query import SOURCE, Groups, Where, steps_of

_MAX_START_TOKENS = 1  # an untrained start token is no prompt


class HeldOut(NamedTuple):
    """What the first phase holds out, as every later one must."""

    keys: NDArray[np.uint64]  # of all the samples that fell into a smaller split, sorted
    samples: dict[str | None, Integers]  # those that are evaluated, by split and in order


class Supply(NamedTuple):
    """What there is to draw from: the samples, each cut into stretches wherever earlier phases have used only a part.

    In a first phase, a stretch is a whole sample and has its number, and only the `sizes` are needed.
    """

    sizes: NDArray[np.int32]  # what `--overflow` leaves of each stretch
    uses: Integers | None = None
    samples: Integers | None = None
    starts: NDArray[np.int32] | None = None
    held_out: HeldOut | None = None

    def samples_of(self, stretches: Integers) -> Integers:
        return stretches if self.samples is None else self.samples[stretches]

    def joined(self, stretches: Integers) -> Segments:
        """Return the stretches, with those that follow each other in a sample made one again."""
        samples, sizes = self.samples_of(stretches), self.sizes[stretches]
        if self.starts is None or not len(stretches):
            return samples, np.zeros_like(sizes), sizes
        firsts = np.flatnonzero(np.append(True, (np.diff(stretches) != 1) | (np.diff(samples) != 0)))
        return samples[firsts], self.starts[stretches[firsts]], np.add.reduceat(sizes, firsts, dtype=np.int32)


class Pool:
    """The stretches of one store or source in one split."""

    def __init__(self, name: str, catalog: Catalog, supply: Supply, stretches: Integers) -> None:
        self.name, self._catalog, self._supply, self._samples = name, catalog, supply, stretches
        self._sizes, self._uses = sizes, uses = supply.sizes, supply.uses
        self.available = self.tokens_of(stretches)
        # The tokens that were used never, once, twice and so on.
        self._tokens_by_uses = [self.available]
        if uses is not None and self.available:
            by_uses = np.bincount(uses[stretches], sizes[stretches])
            self._tokens_by_uses = np.trim_zeros(by_uses, "b").astype(int).tolist()
        self.taken_before = sum(times * tokens for times, tokens in enumerate(self._tokens_by_uses))

    def __len__(self) -> int:
        return len(self._samples)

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
        candidates = samples[self._sizes[samples] > 0]
        candidates = random.permutation(candidates[self._catalog.by_checksum(self._supply.samples_of(candidates))])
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
    """The samples of one split, in order, and what they were drawn from. `keys` are those of all that it holds out."""

    split: str | None
    segments: Segments
    ingredients: list[Ingredient]
    keys: NDArray[np.uint64]


def generator(seed: int, *stream: int) -> np.random.RandomState:
    """Return the generator whose stream is the same in every release of NumPy."""
    return np.random.RandomState([*divmod(seed % 2**64, 2**32), *stream])


def choose(
    catalog: Catalog, store_weights: Sequence[float] | None, settings: ExportSettings, where: Where, supply: Supply
) -> Iterator[Choice]:
    """Yield each split's samples. Splitting comes before mixing, so that a sample's repeats stay in its split.

    Only the largest split repeats samples, and goes on from phase to phase. The others are the first phase's.
    """
    kept = supply.sizes if supply.samples is None else kept_lengths(catalog.lengths, settings)
    names, pool_of = _pools(catalog.stores, settings)
    uncut = pool_of
    if settings.where:
        pool_of = np.where(where.holds(), uncut, uncut.dtype.type(len(names)))
        if pool_of.min() == len(names):
            raise TokenmillError(f"No sample meets --where {' and '.join(settings.where)}. See `tokenmill stats --by`.")
    weights = list(settings.source.values()) or store_weights
    has_tokens = np.zeros(len(names) + 1, bool)
    has_tokens[pool_of[kept > 0]] = True
    for number, weight in enumerate(weights or ()):
        if weight and not has_tokens[number]:
            lacking = "tokens that meet --where" if settings.where else "tokens"
            name = "The source " * bool(settings.source) + printable(names[number])
            raise TokenmillError(f"{name} has no {lacking}, so it cannot be mixed. Leave it out.")
    for split, is_member, keys in _splits(catalog, settings, supply.held_out):
        members, own = np.where(is_member, pool_of, len(names)).astype(pool_of.dtype), supply
        if split != settings.largest_split:
            # What a cut leaves out is held out too, so that all ablations on these stores can share a validation set.
            is_mixed = (np.append(weights or [1] * len(names), 0) > 0) | bool(settings.source_key)
            own, keys = Supply(kept), keys[is_member & is_mixed[uncut]]
        if supply.held_out and split != settings.largest_split:
            samples = supply.held_out.samples[split]
            taken = np.bincount(uncut[samples], kept[samples], len(names)).astype(int).tolist()
            ingredients = [Ingredient(name, n, n, n, 0, False) for name, n in zip(names, taken, strict=False)]
            yield Choice(split, own.joined(samples), ingredients, keys)
        else:
            stretches = _grouped(members if own.samples is None else members[own.samples], len(names))
            pools = [Pool(name, catalog, own, stretches.pop(0)) for name in names]
            yield Choice(split, *_choose_from(own, pools, weights, split, settings), keys)


def _choose_from(
    supply: Supply, pools: list[Pool], weights: Sequence[float] | None, split: str | None, settings: ExportSettings
) -> tuple[Segments, list[Ingredient]]:
    if settings.token_count:
        share = shares_of(settings.split).get(split, Fraction(1))
        wanted = _divided(settings.token_count * share, weights or [pool.available for pool in pools])
    else:
        wanted = _without_repeats(pools, weights)
    max_repeats = settings.max_repeats if split == settings.largest_split else None
    allowed = _capped(wanted, [pool.room(max_repeats) for pool in pools]) if max_repeats else wanted
    if split != settings.largest_split:
        allowed = [min(tokens, pool.available) for tokens, pool in zip(wanted, pools, strict=True)]
    check_size(sum(len(pool) * tokens // max(pool.available, 1) for pool, tokens in zip(pools, allowed, strict=True)))

    drawn, ingredients = [], []
    for want, allowance in zip(wanted, allowed, strict=True):
        pool = pools.pop(0)  # to free its memory
        random = generator(settings.seed)  # anew for each pool, so that its draw does not depend on the others
        drawn.append(pool.draw(allowance, random))
        capped = bool(max_repeats and pool.available and allowance < want)
        taken = pool.tokens_of(drawn[-1])
        ingredients.append(Ingredient(pool.name, pool.available, want, taken, pool.taken_before, capped))
    stretches = np.concatenate(drawn)
    del drawn, pool
    if settings.shuffle and supply.starts is None:
        random.shuffle(stretches)
    samples, starts, sizes = supply.joined(stretches)
    order = random.permutation(len(samples)) if settings.shuffle and supply.starts is not None else slice(None)
    return (samples[order], starts[order], sizes[order]), ingredients


def _pools(stores: Sequence[StoreParts], settings: ExportSettings) -> tuple[list[str], Integers]:
    """Return the names of the stores or sources that are mixed, and for each sample which of them it is from."""
    sources = settings.source
    if not (sources or settings.source_key):
        numbers = np.arange(len(stores), dtype=np.min_scalar_type(len(stores)))
        counts = [store.head.statistics.samples for store in stores]
        return [store.path.name for store in stores], np.repeat(numbers, counts)
    groups = Groups(stores, Grouping.parse(settings.source_key or SOURCE))
    found = [groups.of(*step) for step in steps_of(stores, [groups.key])]
    names = list(map(value_name, groups.names))
    if not sources or sources.keys() - names:
        problem = f"--source names {min(sources.keys() - names)!r}, which no sample has" if sources else ""
        problem = problem or "--source-key needs --source NAME=WEIGHT for each value to mix"
        raise UsageError(f"{problem}. The sources are: {printable(', '.join(sorted(set(names))), 1000)}.")
    number_of = {name: number for number, name in enumerate(sources)}
    numbers = np.array([number_of.get(name, len(sources)) for name in names], np.min_scalar_type(len(sources)))
    return list(sources), np.concatenate([numbers[own] for own in found])


def _splits(
    catalog: Catalog, settings: ExportSettings, held_out: HeldOut | None
) -> Iterator[tuple[str | None, Any, NDArray[np.uint64]]]:
    """Yield each split with whether each sample is in it, and for a smaller one each sample's key."""
    shares, no_keys = {name: share for name, share in shares_of(settings.split).items() if share}, np.empty(0, "u8")
    if not shares:
        yield None, True, no_keys
        return
    # The splits divide the range of the keys, in the order of their names.
    ends = np.array([int(end * 2**64) for end in accumulate(map(shares.__getitem__, sorted(shares)))][:-1], np.uint64)
    keys = np.concatenate([_split_keys(part, settings.split_by) for part in parts_in(catalog.stores) if len(part)])
    for name in shares:
        is_largest = name == settings.largest_split
        if held_out:  # samples that have come since are all trained, unless they share a key with those held out
            evaluated = [keys[samples] for samples in held_out.samples.values()]
            is_member = is_largest and positions_in(np.sort(np.concatenate([held_out.keys, *evaluated])), keys) < 0
        else:
            is_member = ends.searchsorted(keys, "right") == sorted(shares).index(name)
        yield name, is_member, no_keys if is_largest else keys


def _grouped(pool_of: Integers, count: int) -> list[Integers]:
    """Return the samples of each pool, in order. Those with the number `count` are in none."""
    order = pool_of.argsort(kind="stable").astype(index_type(len(pool_of)))
    return np.split(order, np.bincount(pool_of, minlength=count)[:count].cumsum())[:count]


def _divided(total: Fraction, weights: Sequence[float]) -> list[int]:
    return [round(total * share) for share in shares_of(dict(enumerate(weights))).values()]


def _without_repeats(pools: list[Pool], weights: Sequence[float] | None) -> list[int]:
    """Return how many tokens each pool gives to the largest mix that repeats nothing."""
    unused = [pool.room(1) for pool in pools]
    if not weights:
        return unused
    limits = []
    for pool, tokens, share in zip(pools, unused, shares_of(dict(enumerate(weights))).values(), strict=True):
        if share and pool.available:
            if not tokens:
                cure = "Leave it out, or give --tokens to repeat it"
                raise TokenmillError(f"The earlier phases used all of {printable(pool.name)}. {cure}.")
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


def _split_keys(part: Part, by: str | None) -> NDArray[np.uint64]:
    """Return the hash by which each sample falls into a split. It depends on that sample alone, in any store."""
    keys = np.concatenate([origins["hash"].copy() for origins in part.read_origins()])
    if by == "id" or (by == "prompt" and part.head.statistics.has_untrained):
        stored = NumberedSamples([part])
        for samples, fields in in_steps(part):
            column = stored.column(ROW_IDS if by == "id" else PROMPT_HASHES, samples, UTF8)
            has_one = column.lengths > 0
            if by == "prompt":
                keys[samples[has_one]] = np.frombuffer(column.data.tobytes(), "<u8")
                _hash_prompts(fields, samples[~has_one], keys)
            elif has_one.all():
                keys[samples] = _hashes(column)
            else:
                raise UsageError(f"Some samples of {part.path} have no id to --split-by. Build it again with --id-key.")
    return keys


def _hash_prompts(fields: dict[str, Field], samples: NDArray[np.int64], keys: NDArray[np.uint64]) -> None:
    """Go by the ids of prompts whose text the build did not know, as with a MaskReader or an adopted store."""
    field, lengths = prompt_of(fields, samples)
    samples, lengths = samples[lengths > _MAX_START_TOKENS], lengths[lengths > _MAX_START_TOKENS]
    ids = gathered(field.data, field.offsets[samples], lengths)
    keys[samples] = _hashes(ids._replace(data=ids.data.astype(np.int32)))


def _hashes(column: Column) -> NDArray[np.uint64]:
    return np.fromiter(map(xxh3_64_intdigest, column.items()), np.uint64)
