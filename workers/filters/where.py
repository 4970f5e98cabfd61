"""`--where` on a value of the row itself, which is compared before the corpus sees the row."""

from contextlib import suppress
from datetime import date, datetime, timezone
from functools import lru_cache
from typing import Any

import numpy as np
from jiter import from_json

from tokenmill.core.cells import in_precision, typed_cell
from tokenmill.core.conditions import LIST_OPERATORS, Condition, kind_of
from tokenmill.core.errors import BadRow
from tokenmill.workers.outcomes import as_scalar, describe


class Comparison:
    """One condition. `test` is enough for a value that `is_plain`, and `holds_for` takes any."""

    def __init__(self, condition: Condition) -> None:
        self.key, self.test, self._kind, self._condition = condition.key, condition.test, condition.kind, condition
        numbers = {int} if condition.operator == "!=" else {int, float}  # NaN must fail that too
        self.plain_types = numbers if self._kind == "number" else {type(condition.values[0])}

    def is_plain(self, value: object) -> bool:
        return type(value) in self.plain_types and not (type(value) is str and value.startswith("["))

    def in_precision(self, narrow_float: str | None) -> "Comparison":
        return _rounded(self._condition, narrow_float) if narrow_float and self._kind == "number" else self

    def holds_for(self, value: Any, is_untyped: bool) -> bool:
        """Tell whether a value meets the condition. An untyped one, such as a cell of CSV, is read as its kind."""
        value = as_scalar(value, self.key)
        if isinstance(value, str) and self._kind == "string":
            return self._condition.holds_for_string(self.test, value)
        if is_untyped and isinstance(value, str):
            value = typed_cell(value)
        if isinstance(value, str) and value.startswith("["):
            with suppress(ValueError):
                value = from_json(value.encode())
        if isinstance(value, list | tuple | np.ndarray) and self._condition.operator in LIST_OPERATORS:
            return self._condition.holds_for_items([self.holds_for(each, False) for each in value if each is not None])
        if isinstance(value, date) and self._kind == "string":
            return self._holds_for_time(value)
        if isinstance(value, np.floating):
            return self.in_precision(value.dtype.name).test(value.item())
        if value is not None and kind_of(value) != self._kind:
            raise self._mismatch(value)
        return value is not None and self.test(value)

    def _holds_for_time(self, value: date) -> bool:
        try:
            moments = [datetime.fromisoformat(each.replace("Z", "+00:00")) for each in self._condition.values]
        except ValueError:
            raise self._mismatch(value) from None
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        return self._condition._replace(values=tuple(map(_with_zone, moments))).test(_with_zone(moment))

    def _mismatch(self, value: object) -> BadRow:
        cures: dict[type, str] = {
            str: "Write the value in double quotes.",
            list: f"Name one of its items, as in {self.key}.0.",
        }
        problem = f"its {self.key!r} is {describe(value)}, which --where {str(self._condition)!r} cannot compare."
        return BadRow("wrong_type", f"{problem} {cures.get(type(value), 'Check the condition.')}")


@lru_cache
def _rounded(condition: Condition, narrow_float: str) -> Comparison:
    return Comparison(condition._replace(values=in_precision(condition.values, np.dtype(narrow_float).type)))


def _with_zone(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
