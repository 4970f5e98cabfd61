"""`--where`: compares a value of the row itself, before the corpus sees the row."""

import json
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, timezone
from decimal import Decimal
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import numpy as np

from tokenmill.core.conditions import Condition, kind_of
from tokenmill.core.errors import BadRow
from tokenmill.workers.outcomes import as_text, describe

# Each takes the condition's value first, so that `partial` makes a test that runs no Python.
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.gt,
    "<=": operator.ge,
    ">": operator.lt,
    ">=": operator.le,
    "in": operator.contains,
}


class Comparison:
    """One condition. `test` is enough for a value of the `plain_types`, and `holds_for` takes any."""

    def __init__(self, condition: Condition) -> None:
        self.key = condition.key
        self._condition = condition
        self._kind = kind_of(condition.values[0])
        self.test = self._test_against(condition.values)
        numbers = (int,) if condition.operator == "!=" else (int, float)  # NaN must fail that too
        self.plain_types = frozenset(numbers if self._kind is float else [self._kind])

    def in_precision(self, narrow_float: str | None) -> "Comparison":
        """Return the comparison for values of that type. The float32 0.7 is under 0.7 until that is rounded alike."""
        return _rounded(self._condition, narrow_float) if narrow_float and self._kind is float else self

    def holds_for(self, value: Any, is_untyped: bool) -> bool:
        """Tell whether a value meets the condition. An untyped one, such as a cell of CSV, is read as its kind."""
        if isinstance(value, bytes):
            value = as_text(value, self.key)
        if is_untyped and isinstance(value, str) and self._kind is not str:
            value = self._typed(value)
        if isinstance(value, date) and self._kind is str:
            return value == value and self._holds_for_time(value)  # pandas' null is a date that equals none
        if isinstance(value, np.float16 | np.float32):
            return self.in_precision(value.dtype.name).holds_for(value.item(), is_untyped)
        if hasattr(value, "dtype") and not getattr(value, "shape", ()):  # one of NumPy's scalars
            value = value.item()
        if isinstance(value, Decimal | Real) and not isinstance(value, int):
            value = float(value)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return False
        if kind_of(value) is not self._kind:
            raise self._mismatch(value)
        return self.test(value)

    def _test_against(self, values: tuple[Any, ...]) -> Callable[[Any], bool]:
        name = self._condition.operator
        return partial(_OPERATORS[name], frozenset(values) if name == "in" else values[0])

    def _typed(self, cell: str) -> object:
        if not cell.strip():
            return None
        for parse in (int, float, lambda text: json.loads(text.lower())):
            with suppress(ValueError):
                return parse(cell)
        return cell

    def _holds_for_time(self, value: date) -> bool:
        try:
            moments = [datetime.fromisoformat(str(each).replace("Z", "+00:00")) for each in self._condition.values]
        except ValueError:
            raise self._mismatch(value) from None
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        return self._test_against(tuple(map(_with_zone, moments)))(_with_zone(moment))

    def _mismatch(self, value: object) -> BadRow:
        cure = "Write the value in double quotes." if isinstance(value, str) else "Check the condition."
        problem = f"its {self.key!r} is {describe(value)}, which --where {str(self._condition)!r} cannot compare."
        return BadRow("wrong_type", f"{problem} {cure}")


@lru_cache
def _rounded(condition: Condition, narrow_float: str) -> Comparison:
    largest = float(np.finfo(narrow_float).max)
    values = [
        np.array(each, narrow_float).item() if isinstance(each, float) and abs(each) <= largest else each
        for each in condition.values
    ]
    return Comparison(condition._replace(values=tuple(values)))


def _with_zone(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
