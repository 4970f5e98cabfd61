"""A stored column: a cell of fixed size for each sample and, for strings, a field that the cells point into."""

from collections.abc import Callable, Iterable
from itertools import repeat, takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.cells import CELL_TYPES, Cells
from tokenmill.core.columns import UTF8, Column, Integers, bounds_of, reordered
from tokenmill.core.errors import TokenmillError
from tokenmill.writers.disk.files import map_array
from tokenmill.writers.disk.growing import GrowingFile
from tokenmill.writers.store.field import Field, FieldWriter, offsets_path
from tokenmill.writers.store.names import column_files
from tokenmill.writers.store.parts import Part

# Later samples point to a string again if it is among the first. That keeps the writer's memory flat.
SHARED_STRINGS, SHARED_BYTES = 1 << 16, 1 << 24
MAX_STRINGS = 2**32 - 1
_NULLS_PER_STEP = 1 << 20
_SKETCH_BITS, _ODD = 20, np.uint64(0x9E3779B97F4A7C15)


class SharedStrings:
    """The first distinct strings of a column, each with its code."""

    def __init__(self) -> None:
        self._codes: dict[bytes, int] = {}
        self._bytes = 0
        self._has_sketch = np.zeros(1 << _SKETCH_BITS, bool)  # spares a lookup for most URLs and ids

    @property
    def has_room(self) -> bool:
        return len(self._codes) < SHARED_STRINGS and self._bytes < SHARED_BYTES

    def add(self, strings: Iterable[bytes]) -> Column:
        """Take new strings while there is room, and return those."""
        new = []
        for string in takewhile(lambda _: self.has_room, strings):
            if string not in self._codes:
                self._codes[string], self._bytes = len(self._codes) + 1, self._bytes + len(string)
                new.append(string)
        self._has_sketch[_sketches(column := Column.of(new, UTF8))] = True
        return column

    def codes_of(self, cells: Cells) -> NDArray[np.uint32]:
        """Return each cell's code, which is 0 unless its string is shared."""
        may_be_shared = self._has_sketch[_sketches(cells.strings)]
        codes, strings = np.zeros(1 + len(may_be_shared), "<u4"), reordered(cells.strings, may_be_shared).items()
        codes[1:][may_be_shared] = list(map(self._codes.get, map(bytes, strings), repeat(0)))
        return codes[cells.codes]


def _sketches(strings: Column) -> Integers:
    """Return a cheap hash of each string: of its length, and of eight bytes that are spread over it."""
    places = bounds_of(strings.lengths)[:-1, None] + (strings.lengths[:, None] * np.arange(1, 16, 2) >> 4)
    sampled = np.append(strings.data, np.uint8(0))[places].view("<i8")[:, 0] * (strings.lengths > 0)
    return (sampled + strings.lengths).view("<u8") * _ODD >> np.uint64(64 - _SKETCH_BITS)


class ColumnWriter:
    """Appends cells. Its files depend on the values alone, and not on how those came in batches."""

    def __init__(self, folder: Path, key: str, kind: str, open_file: Callable[[Path], GrowingFile]) -> None:
        cells_path, strings_path = (folder / name for name in column_files(key)[:2])
        self.kind, self._key, self._cells, self._count = kind, key, open_file(cells_path), 0
        if kind == "string":
            is_new = not open_file(offsets_path(strings_path)).size
            self._strings, self._shared = FieldWriter(strings_path, open_file), SharedStrings()
            if not is_new:
                stored = Field(strings_path, UTF8)
                self._count = len(stored)
                self._shared.add(stored[index].tobytes() for index in range(self._count))

    def extend(self, cells: Cells) -> None:
        codes = self._string_codes(cells) if self.kind == "string" else cells.codes
        self._cells.append(np.ascontiguousarray(codes).view(np.uint8))

    def skip(self, count: int) -> None:
        """Append that many nulls."""
        for left in range(count, 0, -_NULLS_PER_STEP):
            self._cells.append(np.zeros(min(left, _NULLS_PER_STEP) * CELL_TYPES[self.kind].itemsize, np.uint8))

    def _string_codes(self, cells: Cells) -> np.ndarray:
        """Return the cells' codes in the store, and add the strings that it lacks."""
        codes, has_string = self._shared.codes_of(cells), cells.codes > 0
        if self._shared.has_room and (is_new := has_string & (codes == 0)).any():
            in_order = np.array(list(dict.fromkeys(cells.codes[is_new].tolist())))
            self._add(self._shared.add(map(bytes, reordered(cells.strings, in_order - 1).items())))
            codes = self._shared.codes_of(cells)
        is_new = has_string & (codes == 0)
        codes[is_new] = self._add(reordered(cells.strings, cells.codes[is_new] - 1))
        return codes

    def _add(self, strings: Column) -> Integers:
        """Append strings, and return their codes."""
        before, self._count = self._count, self._count + len(strings.lengths)
        if self._count > MAX_STRINGS:
            raise TokenmillError(
                f"The column {self._key!r} has over {MAX_STRINGS:,} strings. Keep the store in shards."
            )
        self._strings.extend(strings)
        return np.arange(before, self._count) + 1


def read_cells(part: Part, key: str, samples: range) -> Cells:
    """Return some samples' cells. Those of a part that lacks the column are null."""
    kind, (cells_name, strings_name, _) = part.head.layout.columns.get(key), column_files(key)
    if kind is None or not samples:
        return Cells("null", np.zeros(len(samples), CELL_TYPES["null"]))
    dtype = CELL_TYPES[kind]
    codes = np.fromfile(part.path / cells_name, dtype, len(samples), offset=samples.start * dtype.itemsize)
    if kind != "string":
        return Cells(kind, codes)
    path = part.path / strings_name
    return Cells.of_strings(codes, map_array(path, UTF8), map_array(offsets_path(path), np.int64))
