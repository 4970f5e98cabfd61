"""Reads a recipe, and checks its keys and their types against those of the public functions."""

import datetime
import os
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import tomli
from msgspec import ValidationError, convert

from tokenmill import api
from tokenmill.core.console import say
from tokenmill.core.errors import UsageError
from tokenmill.core.phrases import bulleted, printable
from tokenmill.core.settings import ROW_SETTINGS, Settings

Keywords = dict[str, Any]

_SETTINGS = get_type_hints(Settings) | {"chat_template": str}
_SETTINGS |= {name: _SETTINGS[name] | Sequence[str] for name in ("column", "template_arg")}  # or as the flags
_TYPES: dict[str, Keywords] = {
    "build": _SETTINGS | {"inputs": Sequence[str], "tokenizer": str, "shards": int},
    "select": {name: _SETTINGS[name] for name in [*ROW_SETTINGS, "corpus", "workers"]}
    | {"dedup": bool, "drop_ids": Sequence[str], "drop_overlap": Sequence[str], "ngram": int, "keep": str}
    | {"tokenizer": str, "output": str},
    "export": get_type_hints(api.export) | {"output": str, "after": str},
}
# Flags that say how one run goes, or that the recipe's layout stands for.
_NOT_KEYS = {"append", "overwrite", "quiet", "dry_run", "shard", "stores", "return"}
_TABLES = ("stores", "select", "export")
_PATHS = {"inputs", "files_from", "tokenizer", "corpus", "chat_template", "lang_model", "folder", "output"}
_PATHS |= {"drop_ids", "drop_overlap", "keep", "after"}
_SEEDED_EXPORT_KEYS = {"shuffle", "source", "tokens"}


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
    defaults = _checked(top, _TYPES["build"] | {"folder": str}, "the top of the recipe", problems, _TABLES)
    recipe = Recipe(Path(defaults.pop("folder", ".")), {}, None, None)
    for name, table in stores.items() if isinstance(stores, dict) else ():
        if not re.fullmatch(r"\w[\w.-]*", name):
            problems.append(f"[stores.{name}] names a folder, so it may have only letters, digits, and _ - .")
        recipe.stores[name] = defaults | _checked(table, _TYPES["build"], f"[stores.{name}]", problems)
    if not recipe.stores:
        problems.append("it has no store. Add a table such as [stores.web], with its `inputs`.")
    if select is not None:
        recipe = recipe._replace(select=_checked(select, _TYPES["select"], "[select]", problems))
    if export is not None:
        recipe = recipe._replace(export=_checked(export, _TYPES["export"], "[export]", problems))
        missing = [key for key in ("output", "format") if isinstance(export, dict) and key not in export]
        problems += [f"[export] needs the key `{key}`." for key in missing]
    if problems:
        raise UsageError(f"{path} cannot run:{bulleted(list(map(printable, problems)))}")
    export_keys = (recipe.export or {}).keys()
    if "seed" in defaults and "seed" not in export_keys and export_keys & _SEEDED_EXPORT_KEYS:
        say("Warning: the `seed` at the top is for the stores, and the export draws with 0. Give [export] its own.")
    return recipe


def _checked(table: object, types: Keywords, where: str, problems: list[str], tables: Sequence[str] = ()) -> Keywords:
    """Return a table's good keywords, and add a line to `problems` for each other."""
    if not isinstance(table, dict):
        problems.append(f"{where} should be a table of keys.")
        return {}
    known, keywords = types.keys() - _NOT_KEYS, {}
    for key, value in table.items():
        if key not in known:
            problems.append(f"{where} has the unknown key `{key}`. {_advice(key, [*sorted(known), *tables])}")
            continue
        try:
            keywords[key] = convert(_spelled_out(key, value, types[key]), types[key])
        except ValidationError as error:
            problems.append(f"`{key}` in {where} cannot be {value!r}. {error}.")
    return keywords


def _spelled_out(key: str, value: Any, kind: object) -> object:
    """Return a value as the keyword takes it, where TOML or a shell would have read it in another way."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, float) and value.is_integer():  # such as 1e9
        return int(value)
    if isinstance(value, str) and kind == Sequence[str]:
        value = [value]
    if isinstance(value, list):
        return [_spelled_out(key, each, str) for each in value]
    return os.path.expanduser(value) if key in _PATHS and isinstance(value, str) else value


def _advice(key: str, known: Sequence[str]) -> str:
    owners: Mapping[str, str] = {"build": "a store's table", "select": "[select]", "export": "[export]"}
    if key in _NOT_KEYS:
        return "`tokenmill run` sees to that itself."
    if owner := next((place for step, place in owners.items() if key in _TYPES[step]), None):
        return f"It belongs in {owner}."
    return f"The nearest is `{get_close_matches(key.replace('-', '_'), known, n=1, cutoff=0)[0]}`."
