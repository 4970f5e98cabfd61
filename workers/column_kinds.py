"""The kind of each stored column: that of the first value stored in it. A row with a value of another kind is bad."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tokenmill.core.cells import CELL_TYPES, KINDS
from tokenmill.core.errors import BadRow
from tokenmill.workers.outcomes import typed_cell

_NUMBERED = list(CELL_TYPES)


class Untyped(str):
    """A cell of CSV, or a folder's value. It stays a string in a column of strings, whatever it looks like."""


class KnownKinds:
    """The kinds that the consumer has met so far, in memory that it shares with the workers."""

    def __init__(self, keys: Sequence[str], kinds: Mapping[str, str]) -> None:
        self._keys, self._numbers = keys, mmap.mmap(-1, len(keys) + 1)
        self.learn(kinds)

    def learn(self, kinds: Mapping[str, str]) -> None:
        for index, key in enumerate(self._keys):
            self._numbers[index] = self._numbers[index] or _NUMBERED.index(kinds.get(key, "null"))

    def now(self) -> dict[str, str]:
        return {key: _NUMBERED[number] for key, number in zip(self._keys, self._numbers[:], strict=False) if number}


def misfits(columns: Mapping[str, list[Any]], known: Mapping[str, str]) -> Iterator[tuple[int, BadRow]]:
    """Give the untyped values their types, and yield each sample that has a value of another kind than its column."""
    if all(_is_of_one_kind(values, known.get(key)) for key, values in columns.items()):
        return
    kinds = dict(known)
    for index, values in enumerate(zip(*columns.values(), strict=True)):
        own: dict[str, str] = {}
        for key, value in zip(columns, values, strict=True):
            if type(value) is Untyped:
                columns[key][index] = value = _typed(value, kinds.get(key))
            own |= {} if value is None else {key: KINDS[type(value)]}
        if key := next((key for key, kind in own.items() if kinds.get(key, kind) != kind), ""):
            problem = f"its {key!r} is a {own[key]}, and the earlier rows of that --store-column have {kinds[key]}s."
            yield index, BadRow("wrong_type", f"{problem} Write a missing value as null.")
        else:
            kinds |= own


def _typed(cell: str, kind: str | None) -> Any:
    with suppress(BadRow):  # a number that no column can hold is some code
        return str(cell) if kind == "string" else within_64_bits(typed_cell(cell), "")
    return str(cell)


def within_64_bits(value: Any, key: str) -> Any:
    if type(value) is not int or -(2**63) <= value < 2**63:
        return value
    if not 0 < value < 2**64:
        raise BadRow("wrong_type", f"its {key!r} is an integer of over 64 bits. Write it as a string.")
    return np.uint64(value)


def _is_of_one_kind(values: list[Any], known: str | None) -> bool:
    kinds = {KINDS.get(each, "untyped") for each in set(map(type, values))} | {known or "null"}
    return len(kinds - {"null"}) <= 1 and "untyped" not in kinds
