"""Asks finished stores about their samples: by a stored column, by `source` or by `length`. It reads no tokens."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.cells import CELL_TYPES, Cells
from tokenmill.core.columns import Integers
from tokenmill.core.conditions import Condition, Grouping
from tokenmill.core.errors import UsageError
from tokenmill.core.phrases import printable
from tokenmill.core.samples import ORIGIN
from tokenmill.writers.store.integrity import checksums_of, require_intact
from tokenmill.writers.store.names import column_files
from tokenmill.writers.store.parts import Part, StoreParts
from tokenmill.writers.store.stored_columns import read_cells

# A stored column hides the key `source` or `length`. No column's key can be empty.
SOURCE = ""
OWN_KEYS = {SOURCE: "string", "source": "string", "length": "number"}
MAX_GROUPS = {"string": 1 << 20, "number": 1 << 10}


class TooManyGroups(UsageError):
    """A key that has too many values to group by."""


def kind_in(store: StoreParts, key: str) -> str:
    """Return the kind of a key's values, and require that the store has the key."""
    if key in store.column_keys:
        return store.head.layout.columns.get(key, "null")
    if key not in OWN_KEYS:
        listing = printable(", ".join([*store.column_keys, "source", "length"]), 1000)
        raise UsageError(
            f"{store.path} has no column {key!r}. It has: {listing}. A build keeps one with --store-column."
        )
    return OWN_KEYS[key]


def cells_in(store: StoreParts, part: Part, key: str, samples: range) -> Cells:
    """Return the cells of some samples of one of the store's parts."""
    if key in store.column_keys or key not in OWN_KEYS:
        return read_cells(part, key, samples)
    if key == "length":
        return Cells.of_numbers(part.read_lengths(samples))
    origins = np.fromfile(part.path / "origins", ORIGIN, len(samples), offset=ORIGIN.itemsize * samples.start)
    return Cells.of_names(origins["source"] + 1, part.head.layout.source_names)


def steps_of(stores: Sequence[StoreParts], keys: Sequence[str]) -> Iterator[tuple[StoreParts, Part, range]]:
    """Check the files of these columns, and yield all the samples in steps."""
    for store in stores:
        require_intact(checksums_of(store.parts, {name for key in keys for name in column_files(key)}.__contains__))
        for part in store.parts:
            yield from ((store, part, samples) for samples in part.column_steps())
            part.check_unchanged()


def read_column(store: StoreParts, key: str) -> np.ndarray:
    kind = kind_in(store, key)
    steps = (cells_in(store, part, key, samples) for _, part, samples in steps_of([store], [key]))
    if kind == "string":
        return np.concatenate([cells.objects() for cells in steps])
    codes = [cells.codes if cells.kind == kind else np.zeros(len(cells.codes), CELL_TYPES[kind]) for cells in steps]
    return Cells(kind, np.concatenate(codes)).array()


class Where:
    """Some conditions, which every one of the stores can answer."""

    def __init__(self, stores: Sequence[StoreParts], where: Sequence[str]) -> None:
        self._stores, self._conditions = stores, list(map(Condition.parse, where))
        self.nulls = Counter[str]()  # by key, among the samples that have been judged
        for store in stores:
            for condition in self._conditions:
                if (kind := kind_in(store, condition.key)) != "string":
                    condition.require_kind(kind)

    def holds_in(self, store: StoreParts, part: Part, samples: range) -> NDArray[np.bool_]:
        holds, nulls = np.ones(len(samples), bool), Counter[str]()
        for condition in self._conditions:
            cells = cells_in(store, part, condition.key, samples).read_as(condition.kind, condition.key)
            holds &= cells.meet(condition)
            nulls[condition.key] = len(samples) - cells.value_count  # once, though a key may have two conditions
        self.nulls += nulls
        return holds

    def holds(self) -> NDArray[np.bool_]:
        """Tell which of all the samples meet all the conditions."""
        steps = steps_of(self._stores, [each.key for each in self._conditions])
        return np.concatenate([self.holds_in(*step) for step in steps])


class Groups:
    """Numbers the groups of a key as they are met."""

    def __init__(self, stores: Sequence[StoreParts], grouping: Grouping) -> None:
        self.key, self._grouping = grouping.key, grouping
        self._numbers = defaultdict[Any, int](count().__next__)
        kinds = {kind_in(store, self.key) for store in stores} - {"null"}
        if len(kinds) > 1 or (grouping.edges and "boolean" in kinds):
            cure = "Build one of the stores again" if len(kinds) > 1 else "Leave out the edges"
            raise UsageError(f"The column {self.key!r} holds {'s and '.join(sorted(kinds))}s. {cure}.")
        self.has_order = kinds == {"number"} or bool(grouping.edges)

    @property
    def values(self) -> list[Any]:
        """Each group's value or, with edges, the number of its range."""
        return list(self._numbers)

    @property
    def names(self) -> list[Any]:
        return list(map(self._grouping.name_of, self._numbers))

    def of(self, store: StoreParts, part: Part, samples: range) -> Integers:
        """Return the number of each sample's group."""
        cells, edges = cells_in(store, part, self.key, samples), self._grouping.edges
        codes, values = (cells.read_as("number", self.key) if edges else cells).grouped(edges)
        is_used, numbers = np.zeros(len(values), bool), np.zeros(len(values), np.int32)
        is_used[codes] = True
        numbers[is_used] = list(map(self._numbers.__getitem__, compress(values, is_used.tolist())))
        limit = MAX_GROUPS["number" if self.has_order else "string"]
        if len(self._numbers) > limit + 1:
            cure = f"Give edges, as in {self.key}:0.5,0.9" if self.has_order else "Choose a column with fewer"
            raise TooManyGroups(f"{self.key} has over {limit:,} values. {cure}.")
        return numbers[codes]
