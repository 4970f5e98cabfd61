"""A field: items of varying length back to back in one file, and their offsets in another."""

import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.files import GrowingFile, map_array
from tokenmill.writers.length_pickle import is_foreign, length_pickle_path, read_offsets, write_length_pickle

UTF8 = np.dtype(np.uint8)
_ITEMS_PER_STEP = 1 << 16


class Column(NamedTuple):
    """Some items of a field: their elements back to back, and how many each has."""

    data: NDArray[Any]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, items: Sequence[Any], dtype: DTypeLike) -> "Column":
        """`items` are buffers of `dtype`."""
        return cls(np.frombuffer(b"".join(items), dtype), lengths_of(items))

    @classmethod
    def joined(cls, columns: Sequence["Column"]) -> "Column":
        return cls(*map(np.concatenate, zip(*columns, strict=True)))

    def occurrences(self, value: int) -> NDArray[np.int64]:
        """How often each item has it."""
        return np.diff(np.flatnonzero(self.data == value).searchsorted(self.lengths.cumsum()), prepend=0)


def lengths_of(items: Sequence[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(len, items), np.int64, len(items))


def type_name(dtype: np.dtype[Any]) -> str:
    return "utf-8" if dtype == UTF8 else dtype.name


def named_type(name: str) -> np.dtype[Any]:
    return UTF8 if name == "utf-8" else np.dtype(name)


def offsets_path(field_path: Path) -> Path:
    return field_path.with_name(field_path.name + ".offsets")


class FieldWriter:
    def __init__(self, path: Path, open_file: Callable[[Path], GrowingFile] = GrowingFile) -> None:
        self.path = path
        self._data, self._offsets = self.files = open_file(path), open_file(offsets_path(path))
        self._end = int(map_array(self._offsets.path, np.int64)[-1]) if self._offsets.size else 0
        if not self._offsets.size:
            self._offsets.append(np.zeros(1, np.int64))

    def extend(self, column: Column) -> None:
        self._data.append(column.data)
        self._offsets.append(column.lengths.cumsum() + self._end)
        self._end += len(column.data)

    def write_length_pickle(self) -> None:
        """Call after closing the files: GLM takes the pickle to mean that the field is complete."""
        write_length_pickle(length_pickle_path(self.path), map_array(self._offsets.path, np.int64))


class Field:
    """Random access to a finished field. It has no file position or lock, so any process may share it."""

    def __init__(self, path: Path, dtype: DTypeLike, count: int | None = None) -> None:
        """With a `count`, whatever an unfinished append has put after that many items is ignored."""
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

    def __getitem__(self, index: SupportsIndex) -> NDArray[Any]:
        position = checked_index(index, len(self))
        return self.data[self.offsets[position] : self.offsets[position + 1]]

    def __reduce__(self) -> tuple[Any, ...]:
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


class Differences(Sequence[int]):
    """`ends - starts`, acting as the list of ints that GLM keeps, at no cost in memory."""

    def __init__(self, ends: NDArray[np.int64], starts: NDArray[np.int64] | None = None) -> None:
        self._ends = ends
        self._starts = np.broadcast_to(0, ends.shape) if starts is None else starts

    def __len__(self) -> int:
        return len(self._ends)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return (self._ends[index] - self._starts[index]).tolist()

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), _ITEMS_PER_STEP):
            yield from self[start : start + _ITEMS_PER_STEP]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._ends - self._starts, dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))

    def __add__(self, other: Sequence[int]) -> list[int]:
        return [*self, *other]

    def __radd__(self, other: Sequence[int]) -> list[int]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(self[:]) if len(self) <= 100 else f"<{len(self):,} ints>"
