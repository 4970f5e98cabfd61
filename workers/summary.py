"""The table that ends a run, and that `tokenmill stats` prints again."""

from collections import Counter
from typing import Any

from tokenmill.writers.errors import printable

MAX_TABLE_SOURCES = 50
_MAX_LISTED_FILES = 20


def summarize(statistics: dict[str, Any], inputs: list[dict[str, Any]]) -> str:
    """Both are in the form that the manifest holds."""
    rows = statistics["rows"]
    lines = [
        _table(statistics) + "\n" if statistics["sources"] else f"Rows dropped: {reasons(rows['dropped']) or 'none'}",
        f"Rows: {rows['read']:,} read = {rows['kept']:,} kept + {sum(rows['dropped'].values()):,} dropped"
        f" + {sum(rows['bad'].values()):,} bad",
    ]
    if dropped := statistics["samples_dropped_from_kept_rows"]:
        lines.append(f"Samples dropped from kept rows: {reasons(dropped)}")
    if count := statistics["special_token_strings"]:
        samples = statistics.get("samples_with_special_token_strings")
        where = f", in {counted(samples, 'sample')}" if samples else ""
        lines.append(f"Special tokens' strings that stayed text: {count:,}{where} (see --special-tokens)")
    if count := statistics.get("cut_samples"):
        lines.append(f"Samples cut at --max-tokens: {count:,}")
    lines += listed(
        [f"Skipped in {file['path']}: {name}" for file in inputs for name in file.get("skipped_members", ())]
    )
    return "\n".join(lines)


def describe_losses(statistics: dict[str, Any], inputs: list[dict[str, Any]], rejects_path: str | None) -> str:
    """Bad rows and damaged files, set off so that they cannot be overlooked. Empty if there are none."""
    lines = []
    if count := sum(statistics["rows"]["bad"].values()):
        share = f"{100 * count / statistics['rows']['read']:.3g}%"
        lines.append(f"WARNING: {counted(count, 'bad row')} left out ({share}): {reasons(statistics['rows']['bad'])}")
        lines += [f"  Each is in {printable(rejects_path)}"] if rejects_path else []
    if damaged := [file for file in inputs if file.get("damage")]:
        lines.append(f"WARNING: {counted(len(damaged), 'damaged file')}, read only in part:")
        lines += listed(
            [
                f"  {file['path']}: {counted(file['rows']['read'], 'row')} read; {'; '.join(file['damage'])}"
                for file in damaged
            ]
        )
    return "\n".join(["", "!" * 79, *lines, "!" * 79]) if lines else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(lines: list[str]) -> list[str]:
    rest = len(lines) - _MAX_LISTED_FILES
    return [
        *map(printable, lines[:_MAX_LISTED_FILES]),
        *([f"... and {rest:,} more in the manifest."] if rest > 0 else []),
    ]


def reasons(counts: dict[str, int]) -> str:
    return ", ".join(f"{printable(reason)} {count:,}" for reason, count in Counter(counts).most_common())


def _table(statistics: dict[str, Any]) -> str:
    from tabulate import SEPARATING_LINE, tabulate

    size = "text_bytes" if statistics["text_bytes"] and not statistics["tokens"] else "tokens"
    columns = ["samples", size, *(["trained_tokens"] if statistics["trained_tokens"] < statistics["tokens"] else [])]
    nothing = dict.fromkeys(columns, 0)

    def line(name: str, counts: dict[str, int], rows: dict[str, Any]) -> list[str]:
        share = f"{counts[size] / statistics[size]:.1%}" if statistics[size] else ""
        return [printable(name, 40), *(f"{counts[column]:,}" for column in columns), share, reasons(rows["dropped"])]

    by_source, sources = statistics["rows_by_source"], statistics["sources"]
    names = sorted(by_source, key=lambda name: -sources.get(name, nothing)[size])
    body: list[Any] = [line(name, sources.get(name, nothing), by_source[name]) for name in names[:MAX_TABLE_SOURCES]]
    if len(names) > MAX_TABLE_SOURCES:
        body.append([f"{len(names) - MAX_TABLE_SOURCES:,} more in `stats --json`", *[""] * (len(columns) + 2)])
    if len(names) != 1:
        body += [SEPARATING_LINE, line("total", statistics, statistics["rows"])]
    headers = ["source", *(column.replace("_", " ") for column in columns), "share", "rows dropped"]
    return tabulate(body, headers, disable_numparse=True, colalign=["left", *["right"] * (len(columns) + 1), "left"])
