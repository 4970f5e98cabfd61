"""The figures that `tokenmill stats` and the report add to a store's counts."""

from typing import Any

from tokenmill.workers.summary import MAX_TABLE_SOURCES
from tokenmill.writers.errors import printable
from tokenmill.writers.lengths import Lengths, lengths_by_source
from tokenmill.writers.sharded.joining import StoreParts

HEADERS = ["source", "mean", "median", "99%", "longest", "bytes/token", "trained", "unknown"]


def statistics_with_figures(store: StoreParts) -> tuple[dict[str, Any], Lengths]:
    statistics, (whole, by_source) = store.head.statistics.to_json(), lengths_by_source(store)
    sources = {name: {**counts, **_figures(counts, by_source[name])} for name, counts in statistics["sources"].items()}
    return {**statistics, **_figures(statistics, whole), "sources": sources}, whole


def figure_rows(statistics: dict[str, Any]) -> list[list[str]]:
    """Under HEADERS, for the largest sources and then for all."""
    sources = sorted(statistics["sources"].items(), key=lambda item: -item[1]["tokens"])
    rows = [_row(*item) for item in sources[:MAX_TABLE_SOURCES]]
    if len(sources) > MAX_TABLE_SOURCES:
        rows.append([f"{len(sources) - MAX_TABLE_SOURCES:,} more", *[""] * (len(HEADERS) - 1)])
    return [*rows, _row("total", statistics)] if len(sources) > 1 else rows


def figure_table(statistics: dict[str, Any]) -> str:
    from tabulate import tabulate

    table = tabulate(figure_rows(statistics), HEADERS, disable_numparse=True, colalign=["left", *["right"] * 7])
    return f"Lengths of samples, in {'tokens' if statistics['tokens'] else 'bytes'}:\n\n{table}"


def _figures(counts: dict[str, Any], lengths: Lengths) -> dict[str, Any]:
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


def _row(name: str, figures: dict[str, Any]) -> list[str]:
    layouts = dict.fromkeys(["mean_length", "median_length", "p99_length", "max_length"], ",.0f")
    layouts |= {"bytes_per_token": ".2f", "trained_share": ".1%", "unknown_rate": ".3%"}
    return [
        printable(name, 40),
        *("-" if figures[key] is None else format(figures[key], layouts[key]) for key in layouts),
    ]
