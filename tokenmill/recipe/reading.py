"""Reads a recipe, and checks its keys and their types against the steps' options."""

import datetime
import os
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import tomli
from msgspec import ValidationError, convert

from tokenmill.core.errors import UsageError
from tokenmill.core.export_settings import ExportOptions
from tokenmill.core.options import Option, declared
from tokenmill.core.phrases import bulleted, printable
from tokenmill.core.settings import BuildOptions, SelectOptions

Keywords = dict[str, Any]

_OPTIONS = {"build": BuildOptions, "select": SelectOptions, "export": ExportOptions}
_KEYS = {step: {each.name: each for each in declared(kind) if each.is_in_recipe} for step, kind in _OPTIONS.items()}
del _KEYS["build"]["output"]  # which is the table's name
_FOLDER = Option(kind=str, is_path=True)
_TABLES = ("stores", "select", "export")


class Recipe(NamedTuple):
    """The keywords of each step. `folder` is where the stores go."""

    folder: Path
    stores: dict[str, Keywords]
    select: Keywords | None
    export: Keywords | None


def read_recipe(path: Path) -> Recipe:
    """Read a recipe, or raise an error that lists all its wrong keys."""
    try:
        top = tomli.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{path} is not TOML: {error}.") from None
    problems: list[str] = []
    stores, select, export = (top.pop(name, None) for name in _TABLES)
    defaults = _checked(top, _KEYS["build"] | {"folder": _FOLDER}, "the top of the recipe", problems, _TABLES)
    recipe = Recipe(Path(defaults.pop("folder", ".")), {}, None, None)
    for name, table in stores.items() if isinstance(stores, dict) else ():
        if not re.fullmatch(r"\w[\w.-]*", name):
            problems.append(f"[stores.{name}] names a folder, so it may have only letters, digits, and _ - .")
        recipe.stores[name] = defaults | _checked(table, _KEYS["build"], f"[stores.{name}]", problems)
    if not recipe.stores:
        problems.append("it has no store. Add a table such as [stores.web], with its `inputs`.")
    if select is not None:
        recipe = recipe._replace(select=_checked(select, _KEYS["select"], "[select]", problems))
    if export is not None:
        seed = {"seed": defaults["seed"]} if "seed" in defaults else {}
        recipe = recipe._replace(export=seed | _checked(export, _KEYS["export"], "[export]", problems))
        missing = [key for key in ("output", "format") if isinstance(export, dict) and key not in export]
        problems += [f"[export] needs the key `{key}`." for key in missing]
    if problems:
        raise UsageError(f"{path} cannot run:{bulleted(list(map(printable, problems)))}")
    return recipe


def _checked(
    table: object, options: Mapping[str, Option], where: str, problems: list[str], tables: Sequence[str] = ()
) -> Keywords:
    """Return a table's good keywords, and add a line to `problems` for each other."""
    if not isinstance(table, dict):
        problems.append(f"{where} should be a table of keys.")
        return {}
    keywords = {}
    for key, value in table.items():
        if key not in options:
            problems.append(f"{where} has the unknown key `{key}`. {_advice(key, [*sorted(options), *tables])}")
            continue
        try:
            option, value = options[key], _spelled_out(options[key], value)
            is_as_flags = isinstance(value, list) and option.is_repeatable and not option.parse  # such as NAME=KEY
            keywords[key] = convert(value, Sequence[str] if is_as_flags else option.kind)
        except ValidationError as error:
            problems.append(f"`{key}` in {where} cannot be {value!r}. {error}.")
    return keywords


def _spelled_out(option: Option, value: Any) -> object:
    """Return a value as the keyword takes it, where TOML or a shell would have read it in another way."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, float) and value.is_integer():  # such as 1e9
        return int(value)
    if isinstance(value, str) and option.kind == Sequence[str]:
        value = [value]
    if isinstance(value, list):
        return [_spelled_out(option._replace(kind=str), each) for each in value]
    return os.path.expanduser(value) if option.is_path and isinstance(value, str) else value


def _advice(key: str, known: Sequence[str]) -> str:
    owners: Mapping[str, str] = {"build": "a store's table", "select": "[select]", "export": "[export]"}
    if any(each.name == key and not each.is_in_recipe for kind in _OPTIONS.values() for each in declared(kind)):
        return "`tokenmill run` sees to that itself."
    if owner := next((place for step, place in owners.items() if key in _KEYS[step]), None):
        return f"It belongs in {owner}."
    return f"The nearest is `{get_close_matches(key.replace('-', '_'), known, n=1, cutoff=0)[0]}`."
