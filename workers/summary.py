"""The table that ends a run, and that `tokenmill stats` prints again."""

from collections import Counter
from typing import Any

from tokenmill.writers.errors import printable

_MAX_TABLE_SOURCES = 50


def summarize(statistics: dict[str, Any]) -> str:
    """`statistics` is in the form that the manifest holds."""
    rows = statistics["rows"]
    lines = [
        _table(statistics) + "\n" if statistics["sources"] else f"Rows dropped: {reasons(rows['dropped']) or 'none'}",
        f"Rows: {rows['read']:,} read = {rows['kept']:,} kept + {sum(rows['dropped'].values()):,} dropped"
        f" + {sum(rows['bad'].values()):,} bad",
    ]
    if dropped := statistics["samples_dropped_from_kept_rows"]:
        lines.append(f"Samples dropped from kept rows: {reasons(dropped)}")
    if count := statistics["special_token_strings"]:
        lines.append(f"Special tokens' strings that stayed text: {count:,} (see --special-tokens)")
    return "\n".join(lines)


def reasons(counts: dict[str, int]) -> str:
    return ", ".join(f"{printable(reason)} {count:,}" for reason, count in Counter(counts).most_common())


def _table(statistics: dict[str, Any]) -> str:
    from tabulate import SEPARATING_LINE, tabulate

    size = "text_bytes" if statistics["text_bytes"] and not statistics["tokens"] else "tokens"
    nothing = {"samples": 0, size: 0}

    def line(name: str, counts: dict[str, int], rows: dict[str, Any]) -> list[str]:
        share = f"{counts[size] / statistics[size]:.1%}" if statistics[size] else ""
        return [printable(name, 40), f"{counts['samples']:,}", f"{counts[size]:,}", share, reasons(rows["dropped"])]

    by_source, sources = statistics["rows_by_source"], statistics["sources"]
    names = sorted(by_source, key=lambda name: -sources.get(name, nothing)[size])
    body: list[Any] = [line(name, sources.get(name, nothing), by_source[name]) for name in names[:_MAX_TABLE_SOURCES]]
    if len(names) > _MAX_TABLE_SOURCES:
        body.append([f"{len(names) - _MAX_TABLE_SOURCES:,} more in `stats --json`", "", "", "", ""])
    if len(names) != 1:
        body += [SEPARATING_LINE, line("total", statistics, statistics["rows"])]
    headers = ["source", "samples", size.replace("_", " "), "share", "rows dropped"]
    return tabulate(body, headers, disable_numparse=True, colalign=["left", "right", "right", "right", "left"])
