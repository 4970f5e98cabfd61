"""One page about some stores, which needs no network and runs no script."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from tokenmill.core.console import scaled
from tokenmill.core.errors import UsageError, writing
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import printable_lines
from tokenmill.inspection import charts, figures, picking
from tokenmill.inspection.decoding import tokenizer_of
from tokenmill.inspection.figures import Lengths
from tokenmill.writers.disk.files import replacing
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store

CONTEXT_LENGTHS = {"2k": 2048, "4k": 4096, "8k": 8192, "32k": 32768}
_MAX_BARS = 15
_SAMPLES = 4


def write_report(stores: Sequence[StoreParts], output: Path, seed: int) -> None:
    if output.suffix.lower() not in (".html", ".htm"):  # or a slip could overwrite a corpus
        raise UsageError(f"A report is a page, and {output} is not named as one. Give -o a name such as report.html.")
    measured = list(map(figures.statistics_with_figures, stores))
    longest = max(statistics["max_length"] for statistics, _ in measured)
    names = [store.path.name for store in stores]
    names = names if len(set(names)) == len(names) else [str(store.path) for store in stores]
    views = [_view(name, store, *own, longest, seed) for name, store, own in zip(names, stores, measured, strict=True)]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(scaled=scaled, visible=printable_lines)
    page = environment.get_template("report.html").render(stores=views, headers=figures.HEADERS)
    with writing(output, "run again"):
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as file:
            file.write(page.encode())


def _view(
    name: str, whole: StoreParts, statistics: JsonObject, lengths: Lengths, longest: int, seed: int
) -> JsonObject:
    store = Store(whole.path)
    head, rows, tokenizer = whole.head, statistics["rows"], tokenizer_of(store)
    size, unit = ("tokens", "tokens") if head.identity.tokenizer else ("text_bytes", "bytes")
    sources = _largest({source: counts[size] for source, counts in statistics["sources"].items()}, "sources")
    fates = [
        ("read", rows["read"], charts.READ),
        *((reason, count, charts.DROPPED) for reason, count in _largest(rows["dropped"], "reasons").items()),
        *((f"bad: {reason}", count, charts.BAD) for reason, count in _largest(rows["bad"], "reasons").items()),
        ("kept", rows["kept"], charts.KEPT),
    ]
    labels, counts, colours = zip(*fates, strict=True)
    shown = [
        picking.describe(store, index, tokenizer, False) for index in picking.pick(store, None, (), _SAMPLES, seed)
    ]
    return {
        "name": name,
        "unit": unit,
        "size": statistics[size],
        "statistics": statistics,
        "source_chart": charts.bars(list(sources), list(sources.values()), statistics[size]),
        "row_chart": charts.bars(labels, counts, rows["read"], list(colours)),  # Matplotlib 3.8 misreads a pair
        "length_chart": charts.histogram(lengths, longest, unit),
        "fits": {label: lengths.shares_within(limit) for label, limit in CONTEXT_LENGTHS.items()},
        "figures": figures.figure_rows(statistics),
        "samples": [(picking.heading(sample), sample["spans"]) for sample in shown],
        "damaged": [path for path, counts in whole.manifest.counts_by_file if counts.damage],
        "files": len(whole.manifest.files),
        "parts": len(whole.parts),
        "head": head,
        "command": head.run.command and shlex.join(["tokenmill", *head.run.command[1:]]),
    }


def _largest(counts: dict[str, int], noun: str) -> dict[str, int]:
    ranked = Counter(counts).most_common()
    rest = ranked[_MAX_BARS:]
    return dict(ranked[:_MAX_BARS]) | ({f"{len(rest):,} more {noun}": sum(n for _, n in rest)} if rest else {})
