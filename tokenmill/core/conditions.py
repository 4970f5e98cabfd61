"""The conditions of `--where`, as they are written. Each is one comparison, and nothing in it is ever run."""

import json
import re
from typing import NamedTuple, NoReturn

from tokenmill.core.errors import UsageError

Scalar = str | int | float | bool

_CONDITION = re.compile(r"\s*(.+?)\s*(==|!=|<=|>=|<|>|(?<=\s)in(?=[\s\[]))\s*(.+?)\s*", re.S)
_BARE_WORD = re.compile(r"[^\s\"'\[\]{}<>=!&|()]+")
_NUMBER = re.compile(r"[+-]?(0|[1-9]\d*(_\d{3})*|(?=\.\d))(\.\d*)?([eE][+-]?\d+)?")
_LIKE_A_NUMBER = re.compile(r"(?!\d{4}-\d\d)[-+\u2212.$]*\d.*")  # and no date
_LIKE_A_NULL = re.compile(r"[+-]?(null|none|nan|inf|infinity)", re.I)


class Condition(NamedTuple):
    """A dotted key, an operator, and the values to compare with: one, except for `in`."""

    key: str
    operator: str
    values: tuple[Scalar, ...]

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


def _no_number(word: str) -> NoReturn:
    raise ValueError(word)


def _bare_value(text: str, word: str, operator: str) -> Scalar:
    """Return what a word that is not JSON stands for. As a string, a mistyped number or list would match no row."""
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").replace("_", "").isdigit() else float(word)
    is_doubtful_number = _LIKE_A_NUMBER.fullmatch(word) and (operator not in ("==", "!=") or word.isdigit())
    if is_doubtful_number or _LIKE_A_NULL.fullmatch(word) or re.search("[,;]", word):
        raise _refusal(
            text,
            f'{word} could be meant in several ways. Write a number as 0.5, a list as in ["en", "fr"], and a string in '
            "double quotes. For several != give --where again",
        )
    return {"true": True, "false": False}.get(word.lower(), word)


def kind_of(value: object) -> type | None:
    """Return bool, float or str: the kinds of which two values can be compared."""
    if isinstance(value, bool):
        return bool
    return float if isinstance(value, int | float) else str if isinstance(value, str) else None


def _refusal(text: object, problem: str) -> UsageError:
    return UsageError(f"Cannot use --where {text!r}: {problem}.")
