"""What the pipeline itself takes from a row: whether it meets `--where`, its id, its columns and its source's name."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from numbers import Integral
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from tokenmill.core.cells import KINDS
from tokenmill.core.errors import BadRow
from tokenmill.core.phrases import printable
from tokenmill.core.settings import Settings
from tokenmill.workers.filters.where import Comparison
from tokenmill.workers.inputs.file_reading import stem_of
from tokenmill.workers.inputs.formats.lines import JSON
from tokenmill.workers.inputs.formats.row_format import BLANK, Row, RowFormat
from tokenmill.workers.outcomes import (
    Dropped,
    Outcome,
    as_scalar,
    as_text,
    describe,
    lookup,
    required,
    source_of,
)
from tokenmill.workers.rule import Rule

_DROPPED = Dropped("where")


class RowValues(NamedTuple):
    """For each row of a piece, its id and its value in each stored column. Only those of kept rows mean anything."""

    ids: list[str]
    columns: dict[str, list[Any]]

    @classmethod
    def empty(cls, settings: Settings, count: int) -> "RowValues":
        return cls([""] * count * bool(settings.id_key), {key: [None] * count for key in settings.row_columns})


def with_row_step(
    rule: Rule, comparisons: list[Comparison], format: RowFormat, values: RowValues, current_row: Callable[[], int]
) -> Callable[[Row], Outcome]:
    """Return the rule's `apply` with this step before it, which fills in the `values`."""
    id_key, source_key = rule.settings.id_key, rule.settings.row_source_key

    def holds(comparison: Comparison, record: dict[str, Row]) -> bool:
        value = lookup(record, comparison.key)
        if comparison.is_plain(value):
            return comparison.test(value)
        return comparison.holds_for(value, format.is_untyped(comparison.key))

    def step(row: Row) -> Outcome:
        record = row if type(row) is dict else keys_of(rule, format, row)
        for comparison in comparisons:
            if not holds(comparison, record):
                return Dropped("where", source_of(record, source_key)) if source_key else _DROPPED
        if id_key:
            values.ids[current_row()] = _id_in(record, id_key)
        for key, column in values.columns.items():
            column[current_row()] = _storable(record, key)
        return rule.apply(row)

    return step if comparisons or id_key or values.columns else rule.apply


def _storable(record: dict[str, Row], key: str) -> Any:
    """Return a row's value as `Cells` takes it."""
    value = as_scalar(lookup(record, key), key)
    if type(value) is str:
        value.encode()  # which refuses half of a surrogate pair
    if type(value) not in KINDS:
        cure = f" Name one of its items, as in {key}.0 or {key}.NAME." * isinstance(value, list | dict)
        problem = f"its {key!r} is {describe(value)}, and --store-column takes a number, a boolean or a string.{cure}"
        raise BadRow("wrong_type", problem)
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise BadRow("wrong_type", f"its {key!r} is an integer of over 64 bits. Write it as a string.")
    return np.uint64(value) if type(value) is int and value >= 2**63 else value


def keys_of(rule: Rule, format: RowFormat, parsed: Row) -> dict[str, Row]:
    """Return the keys of a row that the rule does not take as a dict. Bare text has only those of its folders."""
    row = rule.row_behind(parsed)
    if isinstance(row, str) and not rule.input_options.json and row.lstrip().startswith("{"):
        row = JSON.parse(row.encode())  # for a reader that parses its lines itself
    return {**format.folder_columns, **(row if hasattr(row, "keys") else {})}


def absent_keys(rule: Rule, format: RowFormat, records: Iterable[dict[str, Row]]) -> tuple[tuple[str, str], ...]:
    """Return a notice for each key that is asked for and that no row of a piece has. Mostly, the first has all."""
    columns_apply = format.is_table or not rule.input_options.has_own_columns
    absent = [(kind, key) for kind, key in rule.sought_keys if kind != "absent" or columns_apply]
    first: dict[str, Row] | None = None
    for record in records if absent else ():
        first = record if first is None else first
        # Bare text has no keys, and the corpus that takes it looks for none.
        with suppress(BadRow):  # in a key that comes after a condition which the row has failed
            absent = [
                (kind, key)
                for kind, key in absent
                if lookup(record, key, BLANK) is BLANK and (record or kind != "absent")
            ]
        if not absent:
            break
    keys = printable(", ".join(map(str, first or ())), 200) or "no key"
    return () if first is None else tuple((f"{kind}:{key}", keys) for kind, key in absent)


def _id_in(record: dict[str, Row], key: str) -> str:
    value = required(record, key, "Check --id-key.")
    if value is None or (isinstance(value, str | bytes) and not value):
        raise BadRow("missing_key", f"its id, {key!r}, is empty.")
    if isinstance(value, str | bytes):
        return as_text(value, key).encode().decode()  # which refuses half of a surrogate pair
    if isinstance(value, Integral | UUID | Decimal) and not isinstance(value, bool):
        return str(value)
    kind = "a fraction" if isinstance(value, float) else describe(value)
    raise BadRow("wrong_type", f"its {key!r} is {kind}. Point --id-key at a string or an integer.")


def source_named(pattern: str, path: str, member: str | None) -> str:
    """Fill in `{file}` and `{folder}`. An archive stands for a folder, and a name is taken without its extensions."""
    if "{" not in pattern:
        return pattern
    folder, file = os.path.split(os.path.normpath(f"{stem_of(path)}/{member}" if member else path))
    return pattern.format(folder=os.path.basename(folder), file=stem_of(file))
