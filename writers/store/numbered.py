"""The samples of several parts, numbered through, so that any of them can be read at once."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.core.columns import Column, Integers, bounds_of, gathered, lengths_of, named_type, reordered
from tokenmill.core.samples import ORIGIN
from tokenmill.writers.disk.files import map_array, read_at
from tokenmill.writers.store.field import offsets_path
from tokenmill.writers.store.parts import Part

# A fault maps many pages at once. For items that lie far apart, a read of each is quicker, and takes no memory.
_MAX_MAPPED_SPAN_BYTES = 1 << 25
_MAX_READ_BYTES = 1 << 30


class NumberedSamples:
    """Reads samples by their positions. It maps the files anew for each read, to keep memory flat."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.bounds = bounds_of(lengths_of(parts))

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def owners(self, positions: Integers) -> NDArray[np.intp]:
        """Return the number of the part that has each sample."""
        return self.bounds.searchsorted(positions, "right") - 1

    def column(self, name: str, positions: Integers, dtype: DTypeLike, with_data: bool = True) -> Column:
        """Return the samples' items of a field, in that order. Those of a part that lacks the field are empty."""
        columns, places = [Column(np.empty(0, dtype), np.empty(0, np.int64))], []
        for part, own, where in self._by_part(positions):
            places.append(where)
            data, lengths = columns[0].data, np.zeros(len(own), np.int64)
            path, layout = part.path / name, part.head.layout
            if name in layout.checksums and layout.checksums[name].bytes:
                starts, stops = _runs(offsets_path(path), np.dtype(np.int64), own, 2).T
                lengths = stops - starts
                if with_data:
                    data = _slices(path, named_type(layout.fields.get(name, "utf-8")), starts, lengths)
            columns.append(Column(data.astype(dtype, copy=False), lengths))
        if len(places) <= 1:
            return columns[-1]
        joined, order = Column.joined(columns), np.concatenate(places).argsort()
        return reordered(joined, order) if with_data else joined._replace(lengths=joined.lengths[order])

    def origins(self, positions: Integers) -> NDArray[np.void]:
        """Return the samples' origins, with files and sources numbered as in their own parts."""
        origins = np.empty(len(positions), ORIGIN)
        for part, own, where in self._by_part(positions):
            origins[where] = _runs(part.path / "origins", ORIGIN, own, 1)[:, 0]
        return origins

    def _by_part(self, positions: Integers) -> Iterator[tuple[Part, Integers, NDArray[np.intp]]]:
        """Yield each part that has some of the samples, their positions in it, and their places among `positions`."""
        owners = self.owners(positions)
        order = owners.argsort(kind="stable")
        for where in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(order) else ():
            owner = owners[where[0]]
            yield self.parts[owner], positions[where] - self.bounds[owner], where


def _runs(path: Path, dtype: np.dtype, starts: Integers, width: int) -> np.ndarray:
    """Return a line of `width` consecutive items for each of the starts."""
    lengths = np.full(len(starts), width)
    if _are_scattered(dtype, starts, lengths):
        return _slices(path, dtype, starts, lengths).reshape(-1, width)
    return map_array(path, dtype).take(starts + np.arange(width)[:, None]).T


def _slices(path: Path, dtype: np.dtype, starts: Integers, lengths: Integers) -> np.ndarray:
    if not _are_scattered(dtype, starts, lengths):
        return gathered(map_array(path, dtype), starts, lengths).data
    sizes, offsets = ((each.astype(np.int64) * dtype.itemsize).tolist() for each in (lengths, starts))
    with path.open("rb") as file:
        return np.frombuffer(b"".join(map(read_at, repeat(file.fileno()), sizes, offsets)), dtype)


def _are_scattered(dtype: np.dtype, starts: Integers, lengths: Integers) -> bool:
    span, wanted = (int(each) * dtype.itemsize for each in (starts.max() - starts.min(), lengths.sum()))
    return span > _MAX_MAPPED_SPAN_BYTES and wanted < min(span // 8, _MAX_READ_BYTES)
