"""One page about some stores, which needs no network and runs no script."""

import io
import shlex
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import jinja2
import numpy as np
from markupsafe import Markup

from tokenmill.core.console import scaled
from tokenmill.core.errors import TokenmillError, UsageError, install_hint, writing
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import printable, printable_lines
from tokenmill.inspection import figures, showing
from tokenmill.inspection.breakdown import breakdown, label_of, overview
from tokenmill.writers.disk.files import replacing
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ModuleNotFoundError:
    raise TokenmillError(f"A report needs Matplotlib. {install_hint('report')}") from None

KEPT, DROPPED, BAD, READ = "#2a7f62", "#c98a1b", "#c2413b", "#7b8794"
_WIDTH_INCHES = 4.6
_STYLE: Any = {
    "font.size": 10,
    "svg.fonttype": "none",  # text stays text, in the browser's fonts
    "svg.hashsalt": "tokenmill",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": READ,
}

CONTEXT_LENGTHS = {"2k": 2048, "4k": 4096, "8k": 8192, "32k": 32768}
_MAX_BARS = 15
_SAMPLES = 4


def bars(labels: Sequence[str], values: Sequence[int], total: int, colours: Sequence[str] | str = KEPT) -> Markup:
    axes = _new_chart(0.27 * len(labels) + 0.15)
    amounts = [(scaled(n) if n >= 10**6 else f"{n:,}") + f" · {n / max(total, 1):.1%}" for n in values]
    axes.bar_label(axes.barh(range(len(labels)), values, 0.72, color=colours), amounts, padding=4, fontsize=9)
    axes.set_yticks(range(len(labels)), [printable(label, 22) for label in labels])
    axes.set(xlim=(0, max(*values, 1) * 1.6), ylim=(len(labels) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines["bottom"].set_visible(False)
    return _as_svg(axes)


def histogram(lengths: figures.Lengths, longest: int, unit: str) -> Markup:
    """Draw the lengths. The axis goes up to `longest`, so that the charts of several stores can be compared."""
    axes, octaves = _new_chart(1.9), max(longest.bit_length(), 4)
    edges = np.unique(np.ceil(2 ** np.linspace(0, octaves, 3 * octaves + 1)))
    counts, _ = np.histogram(lengths.values.clip(min=1), edges, weights=lengths.counts)
    axes.stairs(counts / counts.sum(), edges, fill=True, color=KEPT)
    axes.set_xscale("log", base=2)
    ticks = [1 << power for power in range(0, octaves + 1, octaves // 7 + 1)]
    axes.set_xticks(ticks, [f"{n >> 20}M" if n >> 20 else f"{n >> 10}k" if n >> 10 else str(n) for n in ticks])
    axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    axes.set(xlabel=f"{unit} in a sample", ylabel="of the samples", xlim=(1, edges[-1]))
    axes.minorticks_off()
    return _as_svg(axes)


def _new_chart(height_inches: float) -> Axes:
    return Figure(figsize=(_WIDTH_INCHES, height_inches), layout="constrained").subplots()


def _as_svg(axes: Axes) -> Markup:
    """Return a chart as markup for a page. Matplotlib has escaped the labels."""
    svg, no_metadata = io.StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
    cast(Figure, axes.figure).savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    return Markup("<svg" + svg.getvalue().partition("<svg")[2])


def write_report(stores: Sequence[StoreParts], output: Path, seed: int, by: Sequence[str]) -> None:
    if output.suffix.lower() not in (".html", ".htm"):  # or a slip could overwrite a corpus
        raise UsageError(f"A report is a page, and {output} is not named as one. Give -o a name such as report.html.")
    measured = list(map(figures.statistics_with_figures, stores))
    longest = max(statistics["max_length"] for statistics, _ in measured)
    names = [store.path.name for store in stores]
    names = names if len(set(names)) == len(names) else [str(store.path) for store in stores]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # from its own font, which only measures
        views = [
            {"name": name, **_view(store, *own, longest, seed), "breakdowns": dict(_breakdowns(store, by))}
            for name, store, own in zip(names, stores, measured, strict=True)
        ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(scaled=scaled, visible=printable_lines)
    page = environment.get_template("report.html").render(stores=views, headers=figures.HEADERS)
    with writing(output, "run again"):
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as file:
            file.write(page.encode())


def _view(whole: StoreParts, statistics: JsonObject, lengths: figures.Lengths, longest: int, seed: int) -> JsonObject:
    head, rows = whole.head, statistics["rows"]
    size, unit = ("tokens", "tokens") if head.identity.tokenizer else ("text_bytes", "bytes")
    sources = _largest({source: counts[size] for source, counts in statistics["sources"].items()}, "sources")
    fates = [
        ("read", rows["read"], READ),
        *((reason, count, DROPPED) for reason, count in _largest(rows["dropped"], "reasons").items()),
        *((f"bad: {reason}", count, BAD) for reason, count in _largest(rows["bad"], "reasons").items()),
        ("kept", rows["kept"], KEPT),
    ]
    labels, counts, colours = zip(*fates, strict=True)
    shown = showing.Excerpt(count=_SAMPLES, seed=seed).samples(Store(whole.path))
    return {
        "unit": unit,
        "size": statistics[size],
        "statistics": statistics,
        "source_chart": bars(list(sources), list(sources.values()), statistics[size]),
        "row_chart": bars(labels, counts, rows["read"], list(colours)),  # Matplotlib 3.8 misreads a pair
        "length_chart": histogram(lengths, longest, unit),
        "fits": {label: lengths.shares_within(limit) for label, limit in CONTEXT_LENGTHS.items()},
        "figures": figures.figure_rows(statistics),
        "samples": [(showing.heading(sample), sample["spans"]) for sample in shown],
        "damaged": [path for path, counts in whole.manifest.counts_by_file if counts.damage],
        "files": len(whole.manifest.files),
        "parts": len(whole.parts),
        "head": head,
        "command": head.run.command and shlex.join(["tokenmill", *head.run.command[1:]]),
    }


def _breakdowns(store: StoreParts, by: Sequence[str]) -> Iterator[tuple[str, Markup]]:
    """Draw the keys that were asked for together, and then each stored column that has few enough values."""
    for keys in [*[by] * bool(by), *([key] for key in store.column_keys if [key] != list(by))]:
        groups = breakdown(store, by) if keys is by else overview(store, keys[0])
        if groups:
            unit = "tokens" if "tokens" in groups[0] else "bytes"
            sizes = Counter[str]()
            for each in groups:
                sizes[", ".join(map(label_of, each["values"].values()))] += each[unit]
            drawn = _largest(sizes, "groups") if len(sizes) > _MAX_BARS else sizes
            yield " and ".join(groups[0]["values"]), bars(list(drawn), list(drawn.values()), sizes.total())


def _largest(counts: dict[str, int], noun: str) -> dict[str, int]:
    ranked = Counter(counts).most_common()
    rest = ranked[_MAX_BARS:]
    return dict(ranked[:_MAX_BARS]) | ({f"{len(rest):,} more {noun}": sum(n for _, n in rest)} if rest else {})
