"""What a rule can make of a row, and how it takes values out of one or says what is wrong with it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
from jiter import from_json
from msgspec import Struct

from tokenmill.core.counts import source_name
from tokenmill.core.errors import BadRow
from tokenmill.workers.inputs.formats.row_format import Blank, Row
from tokenmill.workers.tokenizers.ids import IntArray

_MISSING = object()
_JSON_CONTAINER = re.compile(r'\s*({\s*"|\[\s*[\[{"]|\[[-+.,\deE\s]*]$)')  # and not "[deleted]"
_JSON_TYPES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


class Sample(Struct, gc=False):
    """One sample. Its prompt and its text are each either ids, or a string that is encoded with the rest of the batch.

    `source_text` is what the sample says, for its hash and for the filters. If that is unknown, both must be ids.
    """

    prompt: str | IntArray
    text: str | IntArray
    mask: IntArray | None  # run lengths that alternate untrained and trained, in place of a prompt
    source_text: str | None
    prompt_text: str | None = None  # what it answers. Samples that share this stay in one split


class Kept(Struct, gc=False):
    """A row that gives samples. A bare string is a sample of that text with no prompt."""

    samples: Sequence[str | Sample]
    source: str | None = None


class Dropped(Struct, gc=False):
    """A row that is left out on purpose."""

    reason: str
    source: str | None = None


# A bare string is a row of one text that names no source. Most rows are, and this spares them an object each.
Outcome = str | Kept | Dropped
# Stands for a row's text that lies in its piece's column of texts, and has never been a Python string.
IN_COLUMN = ""
# What the worker finds for a line: the rule's outcome, or that the line is bad or blank.
Verdict = Outcome | BadRow | Blank


def lookup(data: Row, key: str, default: object = None) -> Any:
    """Return the value of `key`. Its dots lead into objects, to a list's items, and into JSON within a string."""
    if not isinstance(data, dict):
        raise BadRow("wrong_type", f"it is {describe(data)}, where an object with {key!r} was expected.")
    if key in data:
        return data[key]
    for step in key.split("."):
        if isinstance(data, str) and _JSON_CONTAINER.match(data):
            try:
                data = from_json(data.encode(), cache_mode="keys")
            except ValueError as error:
                raise BadRow("invalid_json", f"{key!r} leads into a string that is not JSON: {error}.") from None
        if isinstance(data, dict) and step in data:
            data = data[step]
        elif isinstance(data, list | tuple | np.ndarray) and step.isdecimal() and int(step) < len(data):
            data = data[int(step)]
        else:
            return default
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


def as_scalar(value: Any, key: str) -> Any:
    """Return a table's or a caller's value as JSON would give it. A NaN is null, and a narrow float stays narrow."""
    if isinstance(value, str | bytes):
        return str(as_text(value, key))
    if isinstance(value, bool | np.bool_ | Integral):
        return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else bool(value)
    if isinstance(value, Decimal | Real | date) and value != value:  # pandas' null is a date that equals none
        return None
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return int(value)
    return (
        float(value) if isinstance(value, Decimal | Real) and not isinstance(value, np.float16 | np.float32) else value
    )


def optional_text(data: Row, key: str) -> str:
    return as_text(lookup(data, key), key)


def required_text(data: Row, key: str) -> str:
    return as_text(required(data, key), key)


def source_of(data: Row, key: str) -> str:
    source = lookup(data, key)
    if isinstance(source, dict | list):
        raise BadRow("wrong_type", f"its {key!r} is {describe(source)}. Point --source-key at a name, as in a.b.")
    return source_name(as_text(source, key) if isinstance(source, bytes) else source)


def describe(value: object) -> str:
    if type(value) in (int, float):
        return "a number"
    return _JSON_TYPES.get(type(value), f"of type {type(value).__name__}")
