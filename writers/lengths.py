"""How long a store's samples are, by source. It reads no tokens, and holds one count for each distinct length."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.writers.sharded.joining import StoreParts


class Lengths(NamedTuple):
    """`counts` samples have each of the ascending `values`."""

    values: NDArray[np.int64]
    counts: NDArray[np.int64]

    def percentile(self, percent: float) -> float:
        """As NumPy's: between two samples, it interpolates."""
        ends = self.counts.cumsum()
        rank, fraction = divmod((int(ends[-1]) - 1) * percent / 100, 1)
        low, high = self.values[ends.searchsorted([rank, min(rank + 1, ends[-1] - 1)], "right")].tolist()
        return float(low + (high - low) * fraction)

    def shares_within(self, limit: int) -> tuple[float, float]:
        """Of the samples that have at most `limit` tokens, and of the tokens that are in those."""
        fits, tokens = self.values <= limit, self.values * self.counts
        return float(self.counts[fits].sum() / self.counts.sum()), float(tokens[fits].sum() / max(tokens.sum(), 1))


def lengths_by_source(store: StoreParts) -> tuple[Lengths, dict[str, Lengths]]:
    """Those of all the samples, and of each source's."""
    names = store.head.layout.source_names
    number_of = {name: number for number, name in enumerate(names)}
    keys = counts = np.empty(0, np.int64)
    for part in filter(len, store.parts):
        sources = np.array([number_of[name] for name in part.head.layout.source_names], np.int64)
        with (part.path / "lengths").open("rb") as file:
            for origins in part.read_origins():
                step = sources[origins["source"]] << 32 | np.fromfile(file, np.int32, len(origins))
                keys, counts = _tally(np.append(keys, step), np.append(counts, np.ones_like(step)))
    bounds, values = keys.searchsorted(np.arange(len(names) + 1) << 32), keys & 0xFFFFFFFF
    each = {name: Lengths(values[a:b], counts[a:b]) for name, a, b in zip(names, bounds, bounds[1:], strict=False)}
    return _tally(values, counts), each


def _tally(values: NDArray[Any], counts: NDArray[np.int64]) -> Lengths:
    distinct, positions = np.unique(values, return_inverse=True)
    return Lengths(distinct, np.bincount(positions, counts).astype(np.int64))
