"""The figures that `tokenmill stats` and the report add to a store's counts."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import printable, table
from tokenmill.workers.summary import MAX_TABLE_SOURCES
from tokenmill.writers.store.parts import StoreParts

HEADERS = ["source", "mean", "median", "99%", "longest", "bytes/token", "trained", "unknown"]


class Lengths(NamedTuple):
    """A histogram of lengths: `counts` samples have each of the ascending `values`."""

    values: NDArray[np.int64]
    counts: NDArray[np.int64]

    def percentile(self, percent: float) -> float:
        """Return a percentile, interpolated between two samples as NumPy does."""
        ends = self.counts.cumsum()
        rank, fraction = divmod((int(ends[-1]) - 1) * percent / 100, 1)
        low, high = self.values[ends.searchsorted([rank, min(rank + 1, ends[-1] - 1)], "right")].tolist()
        return float(low + (high - low) * fraction)

    def shares_within(self, limit: int) -> tuple[float, float]:
        """Return the fraction of the samples that have at most `limit` tokens, and of the tokens that are in those."""
        fits, tokens = self.values <= limit, self.values * self.counts
        return float(self.counts[fits].sum() / self.counts.sum()), float(tokens[fits].sum() / max(tokens.sum(), 1))


def lengths_by_source(store: StoreParts) -> tuple[Lengths, dict[str, Lengths]]:
    """Return the lengths of all the samples, and of each source's."""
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


def _tally(values: NDArray[np.int64], counts: NDArray[np.int64]) -> Lengths:
    distinct, positions = np.unique(values, return_inverse=True)
    return Lengths(distinct, np.bincount(positions, counts).astype(np.int64))


def statistics_with_figures(store: StoreParts) -> tuple[JsonObject, Lengths]:
    statistics, (whole, by_source) = store.head.statistics.to_json(), lengths_by_source(store)
    sources = {name: {**counts, **_figures(counts, by_source[name])} for name, counts in statistics["sources"].items()}
    return {**statistics, **_figures(statistics, whole), "sources": sources}, whole


def figure_rows(statistics: JsonObject) -> list[list[str]]:
    """Return the rows under HEADERS: for the largest sources, and then for all."""
    sources = sorted(statistics["sources"].items(), key=lambda item: -item[1]["tokens"])
    rows = [_row(*item) for item in sources[:MAX_TABLE_SOURCES]]
    if len(sources) > MAX_TABLE_SOURCES:
        rows.append([f"{len(sources) - MAX_TABLE_SOURCES:,} more", *[""] * (len(HEADERS) - 1)])
    return [*rows, _row("total", statistics)] if len(sources) > 1 else rows


def figure_table(statistics: JsonObject) -> str:
    unit = "tokens" if statistics["tokens"] else "bytes"
    return f"Lengths of samples, in {unit}:\n\n{table(figure_rows(statistics), HEADERS)}"


def _figures(counts: JsonObject, lengths: Lengths) -> JsonObject:
    def per_token(name: str) -> float | None:
        return counts[name] / counts["tokens"] if counts["tokens"] else None

    return {
        "mean_length": float(lengths.values @ lengths.counts / lengths.counts.sum()),
        "median_length": lengths.percentile(50),
        "p99_length": lengths.percentile(99),
        "max_length": int(lengths.values[-1]),
        "bytes_per_token": per_token("text_bytes") or None,  # a reader may have lost track of its text
        "trained_share": per_token("trained_tokens"),
        "unknown_rate": per_token("unknown_tokens"),
    }


def _row(name: str, figures: JsonObject) -> list[str]:
    layouts = dict.fromkeys(["mean_length", "median_length", "p99_length", "max_length"], ",.0f")
    layouts |= {"bytes_per_token": ".2f", "trained_share": ".1%", "unknown_rate": ".3%"}
    return [
        printable(name, 40),
        *("-" if figures[key] is None else format(figures[key], layouts[key]) for key in layouts),
    ]
