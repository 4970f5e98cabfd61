"""Turns declared options into a command's flags."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import MISSING
from functools import partial
from typing import Any

import click

from tokenmill.core.errors import UsageError
from tokenmill.core.options import Option, Options, declared


def flags_of(options: type[Options], without: Collection[str] = ()) -> list[click.Parameter]:
    """Return the flags. Those that Python takes by position come first."""
    by_position = options.__match_args__
    ordered = sorted(declared(options), key=lambda each: each.name not in by_position)
    return [_parameter(each) for each in ordered if each.name not in without]


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that the user set, so that only the library has defaults."""
    return {name: value for name, value in flags.items() if value is not None}


def require_flags_once(command: click.Command, arguments: Sequence[str]) -> None:
    """Refuse a flag of one value that is given twice, of which click would take the last."""
    context = click.Context(command, **command.context_settings, resilient_parsing=True)
    for flag, count in Counter(command.make_parser(context).parse_args(list(arguments))[2]).items():
        if (
            count > 1
            and isinstance(flag, click.Option)
            and not flag.multiple
            and (flag.secondary_opts or not flag.is_flag)
        ):
            cure = "Name several languages as in --lang de,fr" if flag.name == "lang" else "Leave one out"
            raise click.UsageError(f"{flag.opts[-1]} takes one value, and is given {count} times. {cure}.")


def _parameter(option: Option) -> click.Parameter:
    shared: dict[str, Any] = {"metavar": option.metavar, "callback": option.parse and partial(_parsed, option.parse)}
    if option.is_argument:
        return click.Argument([option.name], nargs=-1, required=option.name == "stores", **shared)
    names, text = [*filter(None, [option.short]), option.flag, option.name], option.help
    if option.kind is bool:
        if option.default is None:
            return click.Option([f"{option.flag}/--no-{option.flag[2:]}"], default=None, help=text)
        return click.Option(names, is_flag=True, flag_value=not option.default, default=None, help=text)
    text += " Repeatable." * option.is_repeatable
    text += f"  [default: {option.default}]" if option.default not in (None, (), MISSING) else ""
    kind = click.Choice(option.choices) if option.choices else option.kind if option.kind in (int, float) else str
    is_required = option.default is MISSING and option.name != "output"  # which a dry run does without
    return click.Option(names, type=kind, multiple=option.is_repeatable, required=is_required, help=text, **shared)


def _parsed(parse: Callable[[Any], Any], context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    try:
        return parse(value) if value else None
    except UsageError:
        raise
    except ValueError as error:
        raise click.BadParameter(f"{error}. The form is {parameter.metavar}.") from None
