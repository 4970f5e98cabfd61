"""The report's charts, as SVG that is narrow enough to read on a phone."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from markupsafe import Markup

from tokenmill.core.console import scaled
from tokenmill.core.errors import TokenmillError, install_hint
from tokenmill.core.phrases import printable
from tokenmill.inspection.figures import Lengths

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


def bars(labels: Sequence[str], values: Sequence[int], total: int, colours: Sequence[str] | str = KEPT) -> Markup:
    with _chart(0.27 * len(labels) + 0.15) as (axes, svg):
        drawn = axes.barh(range(len(labels)), values, 0.72, color=colours)
        axes.bar_label(
            drawn, [f"{_short(value)} · {value / max(total, 1):.1%}" for value in values], padding=4, fontsize=9
        )
        axes.set_yticks(range(len(labels)), [printable(label, 22) for label in labels])
        axes.set(xlim=(0, max(*values, 1) * 1.6), ylim=(len(labels) - 0.5, -0.5), xticks=[])
        axes.tick_params(length=0)
        axes.spines["bottom"].set_visible(False)
    return _inline(svg)


def histogram(lengths: Lengths, longest: int, unit: str) -> Markup:
    """Draw the lengths. The axis goes up to `longest`, so that the charts of several stores can be compared."""
    octaves = max(longest.bit_length(), 4)
    edges = np.unique(np.ceil(2 ** np.linspace(0, octaves, 3 * octaves + 1)))
    counts, _ = np.histogram(lengths.values.clip(min=1), edges, weights=lengths.counts)
    with _chart(1.9) as (axes, svg):
        axes.stairs(counts / counts.sum(), edges, fill=True, color=KEPT)
        axes.set_xscale("log", base=2)
        ticks = [1 << power for power in range(0, octaves + 1, octaves // 7 + 1)]
        axes.set_xticks(ticks, [f"{n >> 20}M" if n >> 20 else f"{n >> 10}k" if n >> 10 else str(n) for n in ticks])
        axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
        axes.set(xlabel=f"{unit} in a sample", ylabel="of the samples", xlim=(1, edges[-1]))
        axes.minorticks_off()
    return _inline(svg)


def _short(count: int) -> str:
    return f"{count:,}" if count < 10**6 else scaled(count)


@contextmanager
def _chart(height_inches: float) -> Iterator[tuple[Axes, io.StringIO]]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # from its own font, which only measures
        figure, svg = Figure(figsize=(_WIDTH_INCHES, height_inches), layout="constrained"), io.StringIO()
        yield figure.subplots(), svg
        figure.savefig(
            svg, format="svg", transparent=True, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )


def _inline(svg: io.StringIO) -> Markup:
    """Return the SVG as markup for a page. Matplotlib has escaped the labels."""
    return Markup("<svg" + svg.getvalue().partition("<svg")[2])
