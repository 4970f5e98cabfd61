"""The kind of each stored column: that of the first value stored in it. A row with a value of another kind is bad."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenmill.core.cells import CELL_TYPES, KINDS
from tokenmill.core.errors import BadRow

_NUMBERED = list(CELL_TYPES)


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
    """Yield each sample that has a value of another kind than its column."""
    if all(_is_of_one_kind(values, known.get(key, "null")) for key, values in columns.items()):
        return
    kinds = dict(known)
    for index, values in enumerate(zip(*columns.values(), strict=True)):
        own = {key: KINDS[type(value)] for key, value in zip(columns, values, strict=True) if value is not None}
        if key := next((key for key, kind in own.items() if kinds.get(key, kind) != kind), ""):
            problem = f"its {key!r} is a {own[key]}, and the earlier rows of that --store-column have {kinds[key]}s."
            yield index, BadRow("wrong_type", f"{problem} Write a missing value as null.")
        else:
            kinds |= own


def _is_of_one_kind(values: list[Any], known: str) -> bool:
    return len({known, *map(KINDS.__getitem__, set(map(type, values)))} - {"null"}) <= 1
