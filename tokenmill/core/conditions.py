"""The conditions of `--where` and the keys of `--by`, as they are written. Nothing in them is ever run."""

import json
import math
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from tokenmill.core.counts import source_name
from tokenmill.core.errors import UsageError
from tokenmill.core.options import as_tuple

Scalar = str | int | float | bool

_CONDITION = re.compile(r"\s*(.+?)\s*(==|!=|<=|>=|<|>|(?<=\s)in(?=[\s\[]))\s*(.+?)\s*", re.S)
_BARE_WORD = re.compile(r"[^\s\"'\[\]{}<>=!&|()]+")
_NUMBER = re.compile(r"[+-]?(0|[1-9]\d*(_\d{3})*|(?=\.\d))(\.\d*)?([eE][+-]?\d+)?")
_LIKE_A_NUMBER = re.compile(r"(?!\d{4}-\d\d)[-+\u2212.$]*\d.*")  # and no date
_LIKE_A_NULL = re.compile(r"[+-]?(null|none|nan|inf|infinity)", re.I)
_MAX_EDGES = 250
LIST_OPERATORS = ("==", "!=", "in")
# Each takes the condition's value first, so that `partial` makes a test that runs no Python.
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.gt,
    "<=": operator.ge,
    ">": operator.lt,
    ">=": operator.le,
    "in": operator.contains,
}


class Condition(NamedTuple):
    """A dotted key, an operator, and the values to compare with: one, except for `in`."""

    key: str
    operator: str
    values: tuple[Any, ...]

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = _CONDITION.fullmatch(text) if isinstance(text, str) else None
        if not match or "=" in match[1]:
            raise _refusal(text, "it is not KEY OP VALUE, where OP is one of == != < <= > >= in")
        key, operator, written = match.groups()
        try:
            value = json.loads(written, parse_constant=_no_number)
        except (ValueError, RecursionError):
            if not _BARE_WORD.fullmatch(written):
                raise _refusal(
                    text,
                    'its value is neither JSON nor one word. Write a string as "a b" and a list as ["a", "b"], and '
                    "give --where again for each further condition",
                ) from None
            value = _bare_value(text, written, operator)
        if isinstance(value, list) != (operator == "in"):
            raise _refusal(text, 'a list goes with `in`, and `in` with a list, as in: lang in ["en", "fr"]')
        values = value if isinstance(value, list) else [value]
        if None in values:
            raise _refusal(text, "a null fails every comparison, so nothing can be compared with it")
        if len(set(map(kind_of, values))) != 1 or kind_of(values[0]) is None:
            raise _refusal(text, "it must compare with numbers, with strings or with booleans")
        return cls(key, operator, tuple(values))

    def __str__(self) -> str:
        value = list(self.values) if self.operator == "in" else self.values[0]
        return f"{self.key} {self.operator} {json.dumps(value, ensure_ascii=False)}"

    @property
    def kind(self) -> str | None:
        return kind_of(self.values[0])

    @property
    def test(self) -> Callable[[Any], Any]:
        """What tells whether a value of the condition's kind meets it."""
        return partial(_OPERATORS[self.operator], frozenset(self.values) if self.operator == "in" else self.values[0])

    def holds_for_items(self, verdicts: list[bool]) -> bool:
        """Judge a list, given whether each item meets the condition."""
        return bool(verdicts) and (all if self.operator == "!=" else any)(verdicts)

    def holds_for_string(self, test: Callable[[Any], Any], text: str) -> bool:
        """Judge a string, or the list of strings that it holds as JSON. `test` is this condition's, made once."""
        if text.startswith("[") and self.operator in LIST_OPERATORS and text not in self.values:
            with suppress(ValueError, RecursionError):
                items = json.loads(text)
                if all(isinstance(item, str | None) for item in items):
                    return self.holds_for_items([test(item) for item in items if item is not None])
        return test(text)

    def against(self, value: Scalar) -> "Condition":
        """Return the comparison with one of the values, whose test also takes an array."""
        return Condition(self.key, "==" if self.operator == "in" else self.operator, (value,))

    def require_kind(self, kind: str) -> None:
        """Require that a column of this kind can be compared."""
        if kind not in (self.kind, "null"):
            cure = "Write the value in double quotes" if kind == "string" else f"Compare it with a {kind}"
            raise _refusal(str(self), f"the column holds {kind}s. {cure}")


class Grouping(NamedTuple):
    """A key by which samples are grouped and, for numbers, the edges at which each group begins."""

    key: str
    edges: tuple[Scalar, ...] = ()
    words: Sequence[str] = ()  # the edges as they were written

    @classmethod
    def parse(cls, text: str) -> "Grouping":
        key, _, written = text.rpartition(":")
        words = [word.strip() for word in written.split(",")]
        if not (key and all(map(_NUMBER.fullmatch, words))):  # a key may have a colon of its own
            return cls(text)
        edges = tuple(map(_number, words))
        if len(edges) > _MAX_EDGES or any(low >= high for low, high in pairwise(edges)):
            raise UsageError(f"{text} must have up to {_MAX_EDGES} edges that rise, as in score:0.5,0.9.")
        return cls(key, edges, words)

    def name_of(self, value: Any) -> Any:
        """Return a group's value or, given the number of a range, a name such as `0.5..0.9`."""
        if value is None or not self.edges:
            return str(value) if value in (math.inf, -math.inf) else value  # which JSON cannot hold
        return "..".join(map(str, ["", *(self.words or self.edges), ""][value : value + 2]))


def value_name(value: object) -> str:
    """Return the name by which `--source` knows a column's value."""
    return str(value).lower() if isinstance(value, bool) else source_name(value)


def _number(word: str) -> int | float:
    return int(word) if word.lstrip("+-").replace("_", "").isdigit() else float(word)


def _no_number(word: str) -> NoReturn:
    raise ValueError(word)


def _bare_value(text: str, word: str, operator: str) -> Scalar:
    """Return what a word that is not JSON stands for. As a string, a mistyped number or list would match no row."""
    if _NUMBER.fullmatch(word):
        return _number(word)
    is_doubtful_number = _LIKE_A_NUMBER.fullmatch(word) and (operator not in ("==", "!=") or word.isdigit())
    if is_doubtful_number or _LIKE_A_NULL.fullmatch(word) or re.search("[,;]", word):
        raise _refusal(
            text,
            f'{word} could be meant in several ways. Write a number as 0.5, a list as in ["en", "fr"], and a string in '
            "double quotes. For several != give --where again",
        )
    return {"true": True, "false": False}.get(word.lower(), word)


def kind_of(value: object) -> str | None:
    """Return a value's kind, if it is one of those that can be compared."""
    if isinstance(value, bool):
        return "boolean"
    return "number" if isinstance(value, int | float) else "string" if isinstance(value, str) else None


def spelled_alike(conditions: Any) -> tuple[str, ...]:
    """Return one condition or several in the one spelling in which they are compared and recorded."""
    return tuple(str(Condition.parse(each)) for each in as_tuple(conditions))


def _refusal(text: object, problem: str) -> UsageError:
    return UsageError(f"Cannot use --where {text!r}: {problem}.")
