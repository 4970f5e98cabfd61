"""What the commands' flags have in common."""

from collections.abc import Iterable
from typing import Any

import click

FORMATS_OF_TEXT = ["jsonl", "json", "csv", "tsv", "lines", "paragraphs", "files"]


def parse_pairs(context: click.Context, parameter: click.Parameter, values: Iterable[str]) -> dict[str, float]:
    """Parse values of the form `NAME=NUMBER`, in which the name may have an `=` of its own."""
    pairs = {}
    for value in values:
        name, _, number = value.rpartition("=")
        if not name:
            raise click.BadParameter(f"{value!r} is not of the form {parameter.metavar}.")
        if name in pairs:
            raise click.BadParameter(f"{name!r} is named twice.")
        pairs[name] = click.FLOAT(number, parameter, context)
    return pairs


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that the user set, so that only the library has defaults."""
    return {name: value for name, value in flags.items() if value is not None and value != {}}
