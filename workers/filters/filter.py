"""What every filter has, and those that go by a sample's length or its hash alone."""

from collections.abc import Mapping
from enum import Enum, auto
from functools import cache

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.core.columns import Column, bounds_of, gathered
from tokenmill.core.samples import trained_lengths
from tokenmill.workers.candidates import Candidates
from tokenmill.workers.kernel import hashes_of


class Timing(Enum):
    """When a filter runs. The cheapest come first, so that the dearer steps see fewer samples."""

    TEXT = auto()  # before encoding
    TOKENS = auto()


class Filter:
    """Drops some samples of a batch. `detail` tells apart the filters that have one `reason`."""

    timing = Timing.TEXT
    reason = detail = ""

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        """Tell which of a batch's samples stay."""
        raise NotImplementedError


class NoTokens(Filter):
    """Drops a sample that has no token at all, as when a tokenizer's normalizer removes all of its text."""

    timing, reason = Timing.TOKENS, "empty"

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        return candidates.lengths > 0


class MinTokens(Filter):
    """`--min-tokens`: drops shorter samples."""

    timing, reason = Timing.TOKENS, "min_tokens"

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        return candidates.lengths >= self._limit


class MaxTokens(Filter):
    """`--max-tokens`: cuts longer samples, and drops those that are left with no trained token.

    A cut sample keeps its text and so its hash, because its split must not depend on the tokenizer.
    """

    timing, reason = Timing.TOKENS, "max_tokens"

    def __init__(self, limit: int) -> None:
        self._limit = int(min(limit, np.iinfo(np.int32).max))

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        fields, excess = candidates.fields, (candidates.lengths - self._limit).clip(min=0)
        candidates.is_cut = excess > 0
        if not excess.any():
            return ~candidates.is_cut
        text = fields["text"]
        fields["text"] = gathered(text.data, bounds_of(text.lengths)[:-1], (text.lengths - excess).clip(min=0))
        if "mask" in fields:
            fields["mask"] = self._cut_masks(fields["mask"], candidates.is_cut)
        trained = trained_lengths(fields["mask"]) if "mask" in fields else fields["text"].lengths
        return ~candidates.is_cut | (trained > 0)

    def _cut_masks(self, masks: Column, is_cut: NDArray[np.bool_]) -> Column:
        run_bounds, mask_bounds = bounds_of(masks.data), bounds_of(masks.lengths)
        room = self._limit - (run_bounds[:-1] - np.repeat(run_bounds[mask_bounds[:-1]], masks.lengths))
        stays = (room > 0) | np.repeat(~is_cut, masks.lengths)
        return Column(np.minimum(masks.data, room)[stays].astype(np.int32), np.diff(bounds_of(stays)[mask_bounds]))


class DownSample(Filter):
    """`--sample`: keeps a fraction of each named source."""

    timing, reason = Timing.TEXT, "downsampled"

    def __init__(self, rates: Mapping[str, float], seed: int) -> None:
        self._rates = rates
        self._seed = seed

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        draws = hashes_of(candidates.contents, _salt(self._seed))
        rates = np.array([self._rates.get(name, 1) for name in candidates.source_numbers], float)[candidates.sources]
        # As integers, or NumPy would round the draws and disagree with `is_drawn`.
        return (rates == 1) | (draws < np.ceil(rates % 1 * 2.0**64).astype(np.uint64))


def is_drawn(content: bytes, rate: float, seed: int) -> bool:
    return xxh3_64_intdigest(content, _salt(seed)) < rate * 2.0**64


@cache
def _salt(seed: int) -> int:
    """Without a salt the draw would follow the sample's stored hash, and so would any split that goes by that hash."""
    return xxh3_64_intdigest(b"sample %d" % seed)
