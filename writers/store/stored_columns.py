"""A stored column: a cell of fixed size for each sample and, for strings, a field that the cells point into."""

from collections.abc import Callable
from itertools import repeat
from pathlib import Path

import numpy as np

from tokenmill.core.cells import CELL_TYPES, Cells
from tokenmill.core.columns import UTF8, column_of_texts, gathered, texts_in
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


class ColumnWriter:
    """Appends cells. Its files depend on the values alone, and not on how those came in batches."""

    def __init__(self, folder: Path, key: str, kind: str, open_file: Callable[[Path], GrowingFile]) -> None:
        cells_path, strings_path = (folder / name for name in column_files(key)[:2])
        self.kind, self._key, self._cells = kind, key, open_file(cells_path)
        self._shared: dict[str | None, int] = {}
        self._shared_bytes = self._count = 0
        if kind == "string":
            is_new = not open_file(offsets_path(strings_path)).size
            self._strings = FieldWriter(strings_path, open_file)
            if not is_new:
                stored = Field(strings_path, UTF8)
                self._count = len(stored)
                for index in range(self._count):
                    if not self._has_room:
                        break
                    self._share(stored[index].tobytes().decode())

    def extend(self, cells: Cells) -> None:
        codes = self._string_codes(cells) if self.kind == "string" else cells.codes
        self._cells.append(np.ascontiguousarray(codes).view(np.uint8))

    def skip(self, count: int) -> None:
        """Append that many nulls."""
        for left in range(count, 0, -_NULLS_PER_STEP):
            self._cells.append(np.zeros(min(left, _NULLS_PER_STEP) * CELL_TYPES[self.kind].itemsize, np.uint8))

    def _string_codes(self, cells: Cells) -> np.ndarray:
        """Return the cells' codes in the store, and add the strings that it lacks."""
        known = np.fromiter(map(self._shared.get, cells.values, repeat(0)), CELL_TYPES["string"], len(cells.values))
        lacking = np.flatnonzero((known[cells.codes] == 0) & (cells.codes > 0))
        added = []
        for code in dict.fromkeys(cells.codes[lacking].tolist()) if self._has_room else ():
            if self._has_room:
                known[code] = self._share(cells.values[code])
                added.append(cells.values[code])
        codes = known[cells.codes]
        unshared = lacking[codes[lacking] == 0]
        added += map(cells.values.__getitem__, cells.codes[unshared].tolist())
        self._count += len(added)
        if self._count > MAX_STRINGS:
            raise TokenmillError(
                f"The column {self._key!r} has over {MAX_STRINGS:,} strings. Keep the store in shards."
            )
        codes[unshared] = np.arange(self._count - len(unshared), self._count) + 1
        self._strings.extend(column_of_texts(added))
        return codes

    @property
    def _has_room(self) -> bool:
        return len(self._shared) < SHARED_STRINGS and self._shared_bytes < SHARED_BYTES

    def _share(self, string: str) -> int:
        self._shared_bytes += len(string.encode())
        return self._shared.setdefault(string, len(self._shared) + 1)


def read_cells(part: Part, key: str, samples: range) -> Cells:
    """Return some samples' cells. Those of a part that lacks the column are null."""
    kind, (cells_name, strings_name, _) = part.head.layout.columns.get(key), column_files(key)
    if kind is None or not samples:
        return Cells("null", np.zeros(len(samples), CELL_TYPES["null"]))
    dtype = CELL_TYPES[kind]
    codes = np.fromfile(part.path / cells_name, dtype, len(samples), offset=samples.start * dtype.itemsize)
    if kind != "string":
        return Cells(kind, codes)
    used, offsets = (
        np.unique(np.append(codes, np.uint32(0))),
        map_array(offsets_path(part.path / strings_name), np.int64),
    )
    starts, stops = offsets[used[1:] - 1], offsets[used[1:]]
    strings = gathered(map_array(part.path / strings_name, UTF8), starts, stops - starts)
    return Cells(kind, used.searchsorted(codes).astype(codes.dtype), [None, *texts_in(strings)])
