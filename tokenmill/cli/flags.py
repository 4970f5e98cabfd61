"""What the commands' flags have in common."""

from collections.abc import Iterable
from typing import Any

import click


def parse_pairs(context: click.Context, parameter: click.Parameter, values: Iterable[str]) -> dict[str, float]:
    """`NAME=NUMBER`, in which the name may have an `=` of its own."""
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
    """Those that the user set, so that the defaults are the library's alone."""
    return {name: value for name, value in flags.items() if value is not None and value != {}}
