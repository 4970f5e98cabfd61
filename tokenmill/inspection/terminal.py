"""Draws samples for a terminal. Nothing in their text can act on it, or pass for one of our own brackets."""

import os
import re
import sys
from collections.abc import Iterable

import click

from tokenmill.core.phrases import printable
from tokenmill.inspection.decoding import TextSpan

_BRACKETS = re.compile("[⟦⟧⟨⟩]")
_GUTTER = "│ "
LEGEND = ", ".join(
    [click.style("⟦trained⟧", fg="green"), click.style("not trained", dim=True), click.style("⟨special⟩", bold=True)]
)


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def draw(heading: str, spans: Iterable[TextSpan]) -> str:
    """Return a sample with both colours and brackets, so that it can be read without the colours too."""
    body, in_trained = "", False
    for span in [*spans, TextSpan("", False)]:
        if span.trained != in_trained:
            body += click.style("⟦" if span.trained else "⟧", fg="green")
            in_trained = span.trained
        lines = [_BRACKETS.sub(lambda match: ascii(match[0])[1:-1], printable(line)) for line in span.text.split("\n")]
        if span.special:
            lines = ["⟨" + "\\n".join(lines) + "⟩"]
        elif span.left_out:
            lines = [f"⟨… {span.left_out:,} more …⟩"]
        colour, dim, bold = "green" if span.trained else None, not span.trained or None, span.special or None
        body += f"\n{_GUTTER}".join(line and click.style(line, fg=colour, dim=dim, bold=bold) for line in lines)
    return f"\n{click.style(printable(heading), bold=True)}\n{_GUTTER}{body}"
