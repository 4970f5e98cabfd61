"""Down-sampling that keeps the same documents however the files are cut, ordered or stored."""

from collections.abc import Mapping
from functools import cache
from itertools import repeat

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.workers.candidates import Candidates
from tokenmill.workers.filters.filter import Filter, Timing


class DownSample(Filter):
    """`--sample`: keeps a fraction of each named source."""

    timing, reason = Timing.TEXT, "downsampled"

    def __init__(self, rates: Mapping[str, float], seed: int) -> None:
        self._rates = rates
        self._seed = seed

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        draws = np.fromiter(map(xxh3_64_intdigest, candidates.contents(), repeat(_salt(self._seed))), np.uint64)
        rates = np.array([self._rates.get(name, 1) for name in candidates.source_numbers], float)[candidates.sources]
        # As integers, or NumPy would round the draws and disagree with `is_drawn`.
        return (rates == 1) | (draws < np.ceil(rates % 1 * 2.0**64).astype(np.uint64))


def is_drawn(content: bytes, rate: float, seed: int) -> bool:
    return xxh3_64_intdigest(content, _salt(seed)) < rate * 2.0**64


@cache
def _salt(seed: int) -> int:
    """Without a salt the draw would follow the sample's stored hash, and so would any split that goes by that hash."""
    return xxh3_64_intdigest(b"sample %d" % seed)
