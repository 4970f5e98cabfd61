"""A field: a ragged array on disk, with its values in one file and its offsets in another."""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.core.columns import Column, type_name
from tokenmill.core.errors import TokenmillError
from tokenmill.core.lease import Lease
from tokenmill.writers.disk.files import map_array
from tokenmill.writers.disk.growing import GrowingFile
from tokenmill.writers.store.length_pickle import is_foreign, length_pickle_path, read_offsets, write_length_pickle

_ITEMS_PER_STEP = 1 << 20


def offsets_path(field_path: Path) -> Path:
    return field_path.with_name(field_path.name + ".offsets")


class FieldWriter:
    """Appends items to a field."""

    def __init__(self, path: Path, open_file: Callable[[Path], GrowingFile] = GrowingFile) -> None:
        self.path = path
        self.can_finish = True  # until a failure leaves the field incomplete
        self._data, self._offsets = self.files = open_file(path), open_file(offsets_path(path))
        self._end = int(map_array(self._offsets.path, np.int64)[-1]) if self._offsets.size else 0
        if not self._offsets.size:
            self._offsets.append(np.zeros(1, np.int64))

    def extend(self, column: Column, crc32: int | None = None, lease: Lease | None = None) -> None:
        self._data.append(column.data, crc32, lease)
        self._offsets.append(
            column.lengths.cumsum() + self._end if len(column.data) else np.full(len(column.lengths), self._end)
        )
        self._end += len(column.data)

    def skip(self, count: int) -> None:
        """Append that many empty items."""
        for left in range(count, 0, -_ITEMS_PER_STEP):
            self._offsets.append(np.full(min(left, _ITEMS_PER_STEP), self._end))

    def write_length_pickle(self) -> None:
        """Write GLM's list of lengths. Close the files first: GLM takes it to mean that the field is complete."""
        write_length_pickle(length_pickle_path(self.path), map_array(self._offsets.path, np.int64))


class Field:
    """Random access to a finished field. It has no file position or lock, so any process may share it."""

    def __init__(self, path: Path, dtype: DTypeLike, count: int | None = None) -> None:
        """Map the field. With a `count`, whatever an unfinished append has put after that many items is ignored."""
        self.path = path.absolute()
        self.offsets = _open_offsets(path)[: None if count is None else count + 1]
        self.data = map_array(path, dtype)
        expected_bytes, found_bytes = int(self.offsets[-1]) * self.data.itemsize, path.stat().st_size
        if found_bytes < expected_bytes or (found_bytes > expected_bytes and count is None):
            kind = type_name(self.data.dtype)
            raise TokenmillError(
                f"{path} has {found_bytes:,} bytes, but as {kind} its lengths add up to {expected_bytes:,}. "
                "Either it holds another type (see is_array and array_data_type), or it is damaged."
            )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: SupportsIndex) -> np.ndarray:
        position = checked_index(index, len(self))
        return self.data[self.offsets[position] : self.offsets[position + 1]]

    def sizes(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.offsets[items + 1] - self.offsets[items]

    def __reduce__(self) -> tuple[object, ...]:
        return Field, (self.path, self.data.dtype, len(self))


def _open_offsets(field_path: Path) -> NDArray[np.int64]:
    offsets, lengths = offsets_path(field_path), length_pickle_path(field_path)
    # GLM may have written the field anew since, and it leaves our offsets lying there.
    if lengths.exists() and (is_foreign(lengths) or not offsets.exists()):
        return read_offsets(lengths)
    if not offsets.exists() or offsets.stat().st_size < np.dtype(np.int64).itemsize:
        raise TokenmillError(f"{offsets} is missing or empty. Copy or build the store again.")
    return map_array(offsets, np.int64)


def checked_index(index: SupportsIndex, count: int) -> int:
    position = operator.index(index)
    if not -count <= position < count:
        raise IndexError(f"index {position} is out of range for {count} samples")
    return position % count
