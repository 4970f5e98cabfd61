"""Cells: the values of one column for some samples. Each is a number, a boolean, a string or null."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, count
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import UTF8, Column, Integers, bounds_of, column_of_texts, gathered
from tokenmill.core.conditions import Condition, Scalar
from tokenmill.core.errors import UsageError

# A number keeps its type, so that 64-bit ids stay exact and a float32 is compared in its own precision.
NUMBER_TYPES: tuple[Any, ...] = (NoneType, int, np.uint64, float, np.float32, np.float16)
NUMBER = np.dtype([("type", "u1"), ("bits", "<u8")])
# The cells of each kind of column. One of all zeros is null.
CELL_TYPES: dict[str, np.dtype] = {
    "null": np.dtype("u1"),
    "boolean": np.dtype("u1"),
    "string": np.dtype("<u4"),
    "number": NUMBER,
}
KINDS = {**dict.fromkeys(NUMBER_TYPES, "number"), NoneType: "null", bool: "boolean", str: "string"}
BOOLEANS = (None, False, True)
_WORDS = {"true": True, "false": False, "null": None, "": None}
_TYPE_NUMBERS = {each: number for number, each in enumerate(NUMBER_TYPES)}
_BITS: tuple[Any, ...] = (None, "<i8", "<u8", "<f8", "<f8", "<f8")


class Cells(NamedTuple):
    """`codes` are the numbers themselves, or else indices into `values`. The `strings` need not be distinct."""

    kind: str
    codes: np.ndarray
    strings: Column = Column.of([], UTF8)

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Cells":
        """Take values of one kind, and None for nulls."""
        kind = KINDS[type(next((value for value in values if value is not None), None))]
        if kind == "string":
            code_of = defaultdict[Any, int](count(1).__next__, {None: 0})
            codes = np.fromiter(map(code_of.__getitem__, values), CELL_TYPES[kind], len(values))
            return cls(kind, codes, column_of_texts(list(code_of)[1:]))
        if kind != "number":
            return cls(kind, np.fromiter(map(BOOLEANS.index, values), CELL_TYPES[kind], len(values)))
        codes = np.zeros(len(values), NUMBER)
        codes["type"] = np.frombuffer(bytes(map(_TYPE_NUMBERS.__getitem__, map(type, values))), np.uint8)
        for number, is_own in _types_in(codes):
            own = values if is_own.all() else compress(values, is_own.tolist())
            codes["bits"][is_own] = np.fromiter(own, _BITS[number]).view("<u8")
        return cls(kind, codes)

    @classmethod
    def of_numbers(cls, numbers: np.ndarray) -> "Cells":
        """Take an array of integers, or of floats with NaN for null."""
        number, codes = _TYPE_NUMBERS[float if numbers.dtype.kind == "f" else int], np.empty(len(numbers), NUMBER)
        codes["type"], codes["bits"] = number, numbers.astype(_BITS[number]).view("<u8")
        codes[np.isnan(numbers)] = 0
        return cls("number", codes)

    @classmethod
    def of_names(cls, codes: Integers, names: Sequence[str]) -> "Cells":
        """Take codes that count the names from 1. A name that comes from a file's may hold a lone surrogate."""
        return cls("string", codes, Column.of([name.encode(errors="surrogatepass") for name in names], UTF8))

    @classmethod
    def of_strings(cls, codes: Integers, data: np.ndarray, bounds: Integers) -> "Cells":
        """Take codes that count the strings of `data` from 1, and keep only the strings that occur."""
        used = np.unique(np.append(codes, np.uint32(0)))
        starts, stops = bounds[used[1:] - 1], bounds[used[1:]]
        return cls("string", used.searchsorted(codes).astype(np.uint32), gathered(data, starts, stops - starts))

    @property
    def values(self) -> Sequence[Any]:
        if self.kind != "string":
            return BOOLEANS
        return [None, *(str(each, "utf-8", "surrogatepass") for each in self.strings.items())]

    @property
    def value_count(self) -> int:
        """How many cells are not null."""
        return int(np.count_nonzero(self.codes["type"] if self.kind == "number" else self.codes))

    def take(self, which: Integers | NDArray[np.bool_] | slice) -> "Cells":
        codes = self.codes[which]
        if len(codes) < len(self.strings.lengths):
            return Cells.of_strings(codes, self.strings.data, bounds_of(self.strings.lengths))
        return self._replace(codes=codes)

    def read_as(self, kind: str | None, key: str) -> "Cells":
        """Read strings, such as the cells of CSV, as the numbers or booleans that they spell."""
        if self.kind != "string" or kind == "string":
            return self
        values: list[Any] = [None]
        for text in self.values[1:]:
            if KINDS[type(value := typed_cell(text))] not in (kind, "null"):
                raise UsageError(f"The column {key!r} holds {text!r:.80}, which is no {kind}. Take it as strings.")
            values.append(float(text) if type(value) is int and abs(value) >= 2**63 else value)
        return Cells.of(values).take(self.codes)

    def meet(self, condition: Condition) -> NDArray[np.bool_]:
        """Tell which cells meet a condition of their kind. A null meets none."""
        if self.kind == "string" or self.kind == "boolean":
            test = partial(condition.holds_for_string, condition.test) if self.kind == "string" else condition.test
            return np.array([False, *map(test, self.values[1:])])[self.codes]
        meets = np.zeros(len(self.codes), bool)
        for is_own, number_type, numbers in self._numbers():
            for value in in_precision(condition.values, number_type):
                meets[is_own] |= condition.against(value).test(numbers)
        return meets

    def grouped(self, edges: Sequence[Scalar] = ()) -> tuple[Integers, Sequence[Any]]:
        """Return an index for each cell into some values: its own or, with edges, the number of its range."""
        if self.kind != "number":
            return self.codes, self.values
        codes, values = np.zeros(len(self.codes), np.intp), [None, *range(len(edges) + 1 if edges else 0)]
        for is_own, number_type, numbers in self._numbers():
            if edges:
                codes[is_own] = 1 + sum((numbers >= edge).astype(np.uint8) for edge in in_precision(edges, number_type))
            else:
                distinct = np.unique(numbers)
                codes[is_own] = len(values) + distinct.searchsorted(numbers)
                values += (
                    [float(str(number_type(each))) for each in distinct]
                    if _is_narrow(number_type)
                    else distinct.tolist()
                )
        return codes, values

    def objects(self) -> NDArray[np.object_]:
        """Return the values as `of` takes them."""
        if self.kind != "number":
            return np.array(self.values, object)[self.codes]
        objects = np.full(len(self.codes), None)
        for is_own, number_type, numbers in self._numbers():
            objects[is_own] = np.fromiter(map(number_type, numbers.tolist()), object, len(numbers))
        return objects

    def array(self) -> np.ndarray:
        """Return the values in a type that holds all of them exactly. A null is NaN among floats, or else None."""
        if self.kind == "boolean" and self.codes.all():
            return self.codes == BOOLEANS.index(True)
        if self.kind != "number":
            return self.objects()
        parts = list(self._numbers())
        types, has_nulls = {number_type for _, number_type, _ in parts}, not self.codes["type"].all()
        whole = [numbers for _, _, numbers in parts if numbers.dtype.kind != "f"]
        if types <= {int, np.uint64} and not has_nulls and (len(types) == 1 or whole[0].min() >= 0):
            return self.codes["bits"].astype(np.int64 if types == {int} else np.uint64)
        if any(int(numbers.max()) > 2**53 or int(numbers.min()) < -(2**53) for numbers in whole):
            return self.objects()
        floats = np.full(len(self.codes), math.nan, types.pop() if len(types) == 1 and not whole else float)
        for is_own, _, numbers in parts:
            floats[is_own] = numbers
        return floats

    def _numbers(self) -> Iterator[tuple[NDArray[np.bool_], Any, np.ndarray]]:
        """Yield, for each type of number that occurs, which cells have it, the type, and their numbers."""
        for number, is_own in _types_in(self.codes) if self.kind == "number" else ():
            yield is_own, NUMBER_TYPES[number], self.codes["bits"][is_own].view(_BITS[number])


def typed_cell(cell: str) -> Any:
    """Return the null, the number or the boolean that a cell of CSV spells, or else the cell."""
    for parse in (int, float, lambda text: _WORDS[text.strip().lower()]):
        with suppress(ValueError, KeyError):
            value = parse(cell)
            return None if value != value else value  # NaN
    return str(cell)


def _types_in(codes: NDArray[np.void]) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    types = codes["type"].copy()
    return ((number, is_own) for number in range(1, len(NUMBER_TYPES)) if (is_own := types == number).any())


def _is_narrow(number_type: Any) -> bool:
    return number_type in (np.float32, np.float16)


def in_precision(values: Sequence[Scalar], number_type: Any) -> tuple[Scalar, ...]:
    """Round a condition's values for numbers of that type. The float32 0.7 is under 0.7 until that is rounded alike."""
    if number_type in (int, np.uint64):  # which NumPy would round, to compare them with a float
        return tuple(int(each) if type(each) is float and each.is_integer() else each for each in values)
    largest = float(np.finfo(number_type).max) if _is_narrow(number_type) else -1
    return tuple(number_type(each).item() if type(each) is float and abs(each) <= largest else each for each in values)
