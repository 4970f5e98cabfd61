"""Down-sampling that keeps the same documents however the files are cut, ordered or stored."""

from collections.abc import Mapping
from functools import cache

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.workers.candidates import Candidates
from tokenmill.workers.filters.filter import Filter, Phase


class DownSample(Filter):
    """`--sample`: keeps a share of each named source."""

    phase, reason = Phase.TEXT, "downsampled"

    def __init__(self, rates: Mapping[str, float], seed: int) -> None:
        self._rates = rates
        self._seed = seed

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        rates, samples = self._rates, zip(candidates.sources, candidates.contents(), strict=True)
        return np.array([source not in rates or is_drawn(text, rates[source], self._seed) for source, text in samples])


def is_drawn(content: bytes, rate: float, seed: int) -> bool:
    return xxh3_64_intdigest(content, _salt(seed)) < rate * 2.0**64


@cache
def _salt(seed: int) -> int:
    """Without a salt the draw would follow the sample's stored hash, and so would any split that goes by that hash."""
    return xxh3_64_intdigest(b"sample %d" % seed)
