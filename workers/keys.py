"""Takes values out of a parsed row, or says exactly what is wrong with it."""

import shlex
from collections.abc import Iterator
from typing import Any

from tokenmill.core.errors import BadRow
from tokenmill.workers.inputs.formats.row_format import Row

_MISSING = object()
_JSON_TYPES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


def lookup(data: Row, key: str, default: object = None) -> Any:
    """Return the value of `key`, in which dots may lead into nested objects."""
    if not isinstance(data, dict):
        raise BadRow("wrong_type", f"it is {describe(data)}, where an object with {key!r} was expected.")
    if key in data:
        return data[key]
    for step in key.split("."):
        if not (isinstance(data, dict) and step in data):
            return default
        data = data[step]
    return data


def required(data: Row, key: str, cure: str = "Check that the file is of this corpus.") -> Any:
    value = lookup(data, key, _MISSING)
    if value is _MISSING:
        keys = ", ".join(map(repr, list(data)[:30])) or "none"
        if records := next(_lists_of_rows(data, key), None):
            cure = f"If its {records!r} holds the rows, add --records-key {shlex.quote(records)}."
        elif texts := next((name for name, value in data.items() if isinstance(value, list) and value), None):
            cure += f" If its {texts!r} holds the rows, add --records-key {shlex.quote(str(texts))}."
        raise BadRow("missing_key", f"it has no {key!r}. Its keys are: {keys}. {cure}")
    return value


def _lists_of_rows(data: dict[str, Row], key: str) -> Iterator[str]:
    """Yield the dotted key of each list in the object whose first element has `key`."""
    for name, value in data.items():
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _lists_of_rows(value, key))
        elif isinstance(value, list) and value and isinstance(value[0], dict) and lookup(value[0], key) is not None:
            yield str(name)


def as_text(value: object, key: str) -> str:
    """Return a value that must be a string. Null counts as empty."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRow("invalid_utf8", f"its {key!r} has bytes that are not UTF-8.") from None
    raise BadRow("wrong_type", f"its {key!r} is {describe(value)}, not a string.")


def optional_text(data: Row, key: str) -> str:
    return as_text(lookup(data, key), key)


def required_text(data: Row, key: str) -> str:
    return as_text(required(data, key), key)


def source_of(data: Row, key: str) -> str:
    source = lookup(data, key)
    if isinstance(source, dict | list):
        raise BadRow("wrong_type", f"its {key!r} is {describe(source)}. Point --source-key at a name, as in a.b.")
    source = as_text(source, key) if isinstance(source, bytes) else source
    return "unknown" if source is None or source == "" else str(source)


def describe(value: object) -> str:
    if type(value) in (int, float):
        return "a number"
    return _JSON_TYPES.get(type(value), f"of type {type(value).__name__}")
