"""The samples of several parts, numbered through, so that any of them can be read at once."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.core.columns import Column, Integers, bounds_of, gathered, lengths_of, reordered
from tokenmill.core.samples import ORIGIN
from tokenmill.writers.disk.files import map_array
from tokenmill.writers.store.parts import Part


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
            field = part.open_field(name)
            places.append(where)
            lengths = np.zeros(len(own), np.int64) if field is None else field.offsets[own + 1] - field.offsets[own]
            data = gathered(field.data, field.offsets[own], lengths).data if field and with_data else columns[0].data
            columns.append(Column(data.astype(dtype, copy=False), lengths))
        if len(places) <= 1:
            return columns[-1]
        joined, order = Column.joined(columns), np.concatenate(places).argsort()
        return reordered(joined, order) if with_data else joined._replace(lengths=joined.lengths[order])

    def origins(self, positions: Integers) -> NDArray[np.void]:
        """Return the samples' origins, with files and sources numbered as in their own parts."""
        origins = np.empty(len(positions), ORIGIN)
        for part, own, where in self._by_part(positions):
            origins[where] = map_array(part.path / "origins", ORIGIN).take(own)
        return origins

    def _by_part(self, positions: Integers) -> Iterator[tuple[Part, Integers, NDArray[np.intp]]]:
        """Yield each part that has some of the samples, their positions in it, and their places among `positions`."""
        owners = self.owners(positions)
        order = owners.argsort(kind="stable")
        for where in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(order) else ():
            owner = owners[where[0]]
            yield self.parts[owner], positions[where] - self.bounds[owner], where
