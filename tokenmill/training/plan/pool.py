"""Draws samples from one store or source. What is drawn does not depend on the rest of the mix."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Integers
from tokenmill.training.plan.catalog import Catalog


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
