"""Draws the races against other tools."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from races import ITSELF, RELEASE, Outcome


def draw(outcomes: list[Outcome], path: Path) -> None:
    shown = [outcome for outcome in outcomes if outcome.race.peer not in (ITSELF, RELEASE)]
    figure = Figure(figsize=(8, 0.5 * len(shown) + 1), layout="constrained")
    axes = figure.subplots()
    rows = range(len(shown))
    ours = axes.barh([row - 0.2 for row in rows], [o.our_rate for o in shown], 0.38, color="#1f6feb")
    theirs = axes.barh([row + 0.2 for row in rows], [o.peer_rate for o in shown], 0.38, color="#afb8c1")
    axes.bar_label(ours, [f"{o.our_rate:.0f}  tokenmill" for o in shown], padding=4, fontsize=9)
    axes.bar_label(theirs, [f"{o.peer_rate:.3g}  {o.race.peer}" for o in shown], padding=4, fontsize=9, color="#57606a")
    axes.set_yticks(rows, [o.race.name if "," in o.race.name else f"{o.race.name}, mixed" for o in shown])
    axes.set_xlabel("MB of JSONL a second, whole process, two cores")
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenmill"}):
        figure.savefig(path, metadata={"Date": None})
