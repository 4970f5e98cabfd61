"""The table that ends a run, and that `tokenmill stats` prints again."""

import os
from collections.abc import Iterator, Mapping, Sequence

from tokenmill.core.counts import MAX_UNREAD_KEYS, RowCounts, SampleCounts, Statistics
from tokenmill.core.options import StrPath
from tokenmill.core.phrases import counted, listed, printable, reasons, table
from tokenmill.workers.consumer import Files
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.layouts import SkipRule, excluded_members
from tokenmill.writers.store.parts import StoreParts

MAX_TABLE_SOURCES = 50


def summarize(statistics: Statistics, files: Files, skipped: Mapping[str, str]) -> str:
    """Return the table of sources, and the account of the rows and of the files that were `skipped`."""
    rows = statistics.rows
    lines = [
        _table(statistics) + "\n" if statistics.sources else f"Rows dropped: {reasons(rows.dropped) or 'none'}",
        f"Rows: {rows.read:,} read = {rows.kept:,} kept + {rows.dropped_count:,} dropped + {rows.bad_count:,} bad",
    ]
    if statistics.samples_dropped_from_kept_rows:
        lines.append(f"Samples dropped from kept rows: {reasons(statistics.samples_dropped_from_kept_rows)}")
    if statistics.special_token_strings:
        strings, samples = statistics.special_token_strings, statistics.samples_with_special_token_strings
        where = f", in {counted(samples, 'sample')}" if samples else ""
        lines.append(f"Special tokens' strings that stayed text: {strings:,}{where} (see --special-tokens)")
    if statistics.cut_samples:
        lines.append(f"Samples cut at --max-tokens: {statistics.cut_samples:,}")
    lines += describe_notes(statistics)
    if skipped:
        path, reason = next(iter(skipped.items()))
        lines.append(f"Files and folders skipped: {len(skipped):,}; the first is {printable(path)} ({reason})")
    lines += listed([f"Skipped in {path}: {name}" for path, counts in files for name in counts.skipped_members])
    return "\n".join(lines)


def describe_notes(statistics: Statistics) -> Iterator[str]:
    yield from (f"Rows in which {remark}: {count:,}" for remark, count in statistics.remarks.items())
    if keys := statistics.unread_keys:
        yield f"Keys not read: {', '.join(keys)}{', ...' * (len(keys) == MAX_UNREAD_KEYS)}"


def describe_spare_patterns(inputs: Inputs, files: Files = ()) -> str:
    """Name the patterns of `--exclude` that match neither a file nor a member of one of `files`."""
    spare = [pattern for pattern, has_matched in inputs.exclude.items() if not has_matched]
    for path, counts in files if spare else ():
        for member in excluded_members(counts):
            matching = SkipRule(spare).matching_patterns(f"{path}/{member}", member)
            spare = [pattern for pattern in spare if pattern not in matching]
    return f"Patterns of --exclude that match nothing: {', '.join(map(repr, spare))}" if spare else ""


def describe_losses(rows: RowCounts, files: Files, rejects_path: StrPath | None) -> str:
    """Return a warning about bad rows and damaged files that cannot be overlooked, or nothing if there are none."""
    lines = []
    if rows.bad:
        share = f"{100 * rows.bad_count / rows.read:.3g}%"
        lines.append(f"WARNING: {counted(rows.bad_count, 'bad row')} left out ({share}): {reasons(rows.bad)}")
        lines += [f"  Each is in {printable(str(rejects_path))}"] if rejects_path else []
    damaged = [
        f"  {path}: {counted(counts.rows.read, 'row')} read; {'; '.join(counts.damage)}"
        for path, counts in files
        if counts.damage
    ]
    if damaged:
        lines += [f"WARNING: {counted(len(damaged), 'damaged file')}, read only in part:", *listed(damaged)]
    return "\n".join(["", "!" * 79, *lines, "!" * 79]) if lines else ""


def summarize_store(store: StoreParts, name: StrPath, remark: str) -> str:
    """Return the summary of a finished store, then the remark, and last any losses. `name` is the user's path to it."""
    statistics, files = store.manifest.statistics, store.manifest.counts_by_file
    losses = describe_losses(statistics.rows, files, os.path.join(name, store.rejects_name))
    summary = summarize(statistics, files, store.head.identity.skipped)
    return "\n".join([summary, remark]) + losses


def _table(statistics: Statistics) -> str:
    from tabulate import SEPARATING_LINE

    size = "text_bytes" if statistics.text_bytes and not statistics.tokens else "tokens"
    columns = ["samples", size, *(["trained_tokens"] if statistics.has_untrained else [])]
    sources = {name: statistics.sources.get(name, SampleCounts()) for name in sorted(statistics.rows_by_source)}

    def line(name: str, counts: SampleCounts, rows: RowCounts) -> list[str]:
        share = f"{getattr(counts, size) / getattr(statistics, size):.1%}" if getattr(statistics, size) else ""
        return [printable(name, 40), *(f"{getattr(counts, key):,}" for key in columns), share, reasons(rows.dropped)]

    names = sorted(sources, key=lambda name: -getattr(sources[name], size))
    body: list[Sequence[str]] = [
        line(name, sources[name], statistics.rows_by_source[name]) for name in names[:MAX_TABLE_SOURCES]
    ]
    if len(names) > MAX_TABLE_SOURCES:
        body.append([f"{len(names) - MAX_TABLE_SOURCES:,} more in `stats --json`", *[""] * (len(columns) + 2)])
    if len(names) != 1:
        body += [SEPARATING_LINE, line("total", statistics, statistics.rows)]
    headers = ["source", *(column.replace("_", " ") for column in columns), "share", "rows dropped"]
    return table(body, headers, texts=(0, len(headers) - 1))
