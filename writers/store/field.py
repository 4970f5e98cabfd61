"""A field: a ragged array on disk, as its values, its offsets and, for GLM, a pickled list of its lengths."""

import operator
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NoReturn, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.core.columns import Column, type_name
from tokenmill.core.errors import TokenmillError
from tokenmill.core.lease import Lease
from tokenmill.writers.disk.files import MALFORMED, map_array, replacing, write_all
from tokenmill.writers.disk.growing import GrowingFile

_ITEMS_PER_STEP = 1 << 20

LIST_HEADER = pickle.PROTO + b"\x02" + pickle.EMPTY_LIST
_FOREIGN_HEADERS = [pickle.PROTO + bytes([protocol]) for protocol in range(3, pickle.HIGHEST_PROTOCOL + 1)]
_PICKLED_INT = np.dtype([("opcode", "S1"), ("value", "<i4")])
_ITEMS_PER_APPEND = 1 << 16
_APPEND_BYTES = len(pickle.MARK) + _ITEMS_PER_APPEND * _PICKLED_INT.itemsize + len(pickle.APPENDS)
_THREADS = 4


def offsets_path(field_path: Path) -> Path:
    return field_path.with_name(field_path.name + ".offsets")


def length_pickle_path(field_path: Path) -> Path:
    return field_path.with_name(field_path.name + ".len.pkl")


class FieldWriter:
    def __init__(self, path: Path, open_file: Callable[[Path], GrowingFile] = GrowingFile) -> None:
        self.path = path
        self.can_finish = True  # until a failure leaves the field incomplete
        self._data, self._offsets = self.files = open_file(path), open_file(offsets_path(path))
        self._end = int(map_array(self._offsets.path, np.int64)[-1]) if self._offsets.size else 0
        if not self._offsets.size:
            self._offsets.append(np.zeros(1, np.int64))

    def extend(self, column: Column, crc32: int | None = None, lease: Lease | None = None) -> None:
        self._data.append(column.data, crc32, lease)
        ends = column.lengths.cumsum() + self._end if len(column.data) else np.full(len(column.lengths), self._end)
        self._offsets.append(ends)
        self._end += len(column.data)

    def skip(self, count: int) -> None:
        """Append that many empty items."""
        for left in range(count, 0, -_ITEMS_PER_STEP):
            self._offsets.append(np.full(min(left, _ITEMS_PER_STEP), self._end))

    def copy(self, data: Iterable[np.ndarray], offsets: Iterable[NDArray[np.int64]]) -> None:
        """Append another field, given the chunks of its two files."""
        base = self._end
        for chunk in data:
            self._data.append(chunk)
            self._end += len(chunk)
        for number, chunk in enumerate(offsets):
            self._offsets.append((chunk if number else chunk[1:]) + base)  # the file has its first 0 already

    def write_length_pickle(self) -> None:
        """Write GLM's list of lengths. Close the files first: GLM takes it to mean that the field is complete."""
        mapped = partial(map_array, self._offsets.path, np.int64)  # anew for each append, or the pages would add up
        starts = range(0, len(mapped()) - 1, _ITEMS_PER_APPEND)
        size = len(starts) // _THREADS + 1

        def write_share(first: int) -> None:
            for number, start in enumerate(starts[first : first + size], first):
                write_all(file.fileno(), _one_append(mapped(), start).data, len(LIST_HEADER) + number * _APPEND_BYTES)

        # On threads, since a build ends with this, and its workers' cores are idle by then.
        with replacing(length_pickle_path(self.path)) as file, ThreadPoolExecutor(_THREADS) as threads:
            file.write(LIST_HEADER)
            list(threads.map(write_share, range(0, len(starts), size)))
            file.seek(0, os.SEEK_END)
            file.write(pickle.STOP)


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
    if lengths.exists() and (_is_foreign(lengths) or not offsets.exists()):
        return _read_offsets(lengths)
    if not offsets.exists() or offsets.stat().st_size < np.dtype(np.int64).itemsize:
        raise TokenmillError(f"{offsets} is missing or empty. Copy or build the store again.")
    return map_array(offsets, np.int64)


def checked_index(index: SupportsIndex, count: int, noun: str = "samples") -> int:
    position = operator.index(index)
    if not -count <= position < count:
        raise IndexError(f"index {position} is out of range for {count} {noun}")
    return position % count


def length_pickle_chunks(offsets: NDArray[np.int64]) -> Iterator[bytes]:
    """Yield the pickle's opcodes. `pickle.dump` would need a billion lengths as one list in memory."""
    yield LIST_HEADER
    for start in range(0, len(offsets) - 1, _ITEMS_PER_APPEND):
        yield _one_append(offsets, start).tobytes()
    yield pickle.STOP


def _one_append(offsets: NDArray[np.int64], start: int) -> NDArray[np.uint8]:
    items = pickled_ints(np.diff(offsets[start : start + _ITEMS_PER_APPEND + 1])).view(np.uint8)
    return np.concatenate([np.frombuffer(pickle.MARK, np.uint8), items, np.frombuffer(pickle.APPENDS, np.uint8)])


def pickled_ints(values: np.ndarray) -> np.ndarray:
    items = np.empty(len(values), _PICKLED_INT)
    items["opcode"], items["value"] = pickle.BININT, values
    return items


def _is_foreign(path: Path) -> bool:
    """Tell whether GLM wrote this file. Its pickles use the default protocol, which is over 2 in Python 3."""
    with path.open("rb") as file:
        return file.read(2) in _FOREIGN_HEADERS


def _read_offsets(path: Path) -> NDArray[np.int64]:
    """Return the running sum of the pickled lengths, from 0. Nothing in the file is executed."""
    try:
        with path.open("rb") as file:
            lengths = _PlainUnpickler(file).load()
        if type(lengths) is not list or not all(type(length) is int and length >= 0 for length in lengths):
            raise pickle.UnpicklingError("it holds something else")
        return np.cumsum([0, *lengths], dtype=np.int64)
    except (pickle.UnpicklingError, EOFError, OverflowError, *MALFORMED) as error:
        raise TokenmillError(f"{path} is not a pickled list of lengths: {error}. Write the store again.") from None


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {f'{module}.{name}'!r}")
