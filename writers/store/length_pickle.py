"""GLM's `.len.pkl`: a pickled list with the length of each item of a field."""

import os
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError
from tokenmill.writers.disk.files import MALFORMED, replacing, write_all

LIST_HEADER = pickle.PROTO + b"\x02" + pickle.EMPTY_LIST
_FOREIGN_HEADERS = [pickle.PROTO + bytes([protocol]) for protocol in range(3, pickle.HIGHEST_PROTOCOL + 1)]
_PICKLED_INT = np.dtype([("opcode", "S1"), ("value", "<i4")])
_ITEMS_PER_APPEND = 1 << 16
_APPEND_BYTES = len(pickle.MARK) + _ITEMS_PER_APPEND * _PICKLED_INT.itemsize + len(pickle.APPENDS)
_THREADS = 4


def length_pickle_path(field_path: Path) -> Path:
    return field_path.with_name(field_path.name + ".len.pkl")


def write_length_pickle(path: Path, offsets: NDArray[np.int64]) -> None:
    """Write the lengths, on threads: a build ends with this, and its workers' cores are idle by then."""
    starts = range(0, len(offsets) - 1, _ITEMS_PER_APPEND)

    def write_share(descriptor: int, share: range) -> None:
        for start in share:
            position = len(LIST_HEADER) + start // _ITEMS_PER_APPEND * _APPEND_BYTES
            write_all(descriptor, _one_append(offsets, start).data, position)

    with replacing(path) as file, ThreadPoolExecutor(_THREADS) as threads:
        file.write(LIST_HEADER)
        size = len(starts) // _THREADS + 1
        shares = [starts[first : first + size] for first in range(0, len(starts), size)]
        list(threads.map(partial(write_share, file.fileno()), shares))
        file.seek(0, os.SEEK_END)
        file.write(pickle.STOP)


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


def is_foreign(path: Path) -> bool:
    """Tell whether GLM wrote this file. Its pickles use the default protocol, which is over 2 in Python 3."""
    with path.open("rb") as file:
        return file.read(2) in _FOREIGN_HEADERS


def read_offsets(path: Path) -> NDArray[np.int64]:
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
