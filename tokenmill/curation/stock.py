"""The samples that a selection chooses from, as if their stores had been merged."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from tokenmill.core.columns import UTF8, Column, Integers, bounds_of, lengths_of, named_type, prefixed, steps
from tokenmill.core.samples import ROW_IDS
from tokenmill.writers.store.copying import extras_of, merged_layout
from tokenmill.writers.store.identity import SEVERAL_CORPORA
from tokenmill.writers.store.numbered import NumberedSamples
from tokenmill.writers.store.parts import StoreParts, joined_manifest, parts_in

TOKENS_PER_STEP = 1 << 20
_TOKENS_AS_DEAR_AS_A_SAMPLE = 64


class Stock:
    """The stores' samples, numbered through. `manifest` and `layout` are those that a merge would write."""

    def __init__(self, stores: Sequence[StoreParts]) -> None:
        self.stores = stores
        self.parts = parts_in(stores)
        self.manifest, self.placements = joined_manifest(self.parts)
        self.layout = merged_layout(self.manifest, self.parts)
        self.has_row_ids = any(store.has_row_ids for store in stores)
        self.store_bounds = bounds_of(np.array([store.head.statistics.samples for store in stores]))
        self._extra_names = extras_of(self.parts)
        self._samples = NumberedSamples(self.parts)
        number_of = {name: number for number, name in enumerate(self.layout.source_names)}
        own_names = [part.head.layout.source_names for part in self.parts]
        self._sources = np.array([number_of[name] for names in own_names for name in names], np.uint32)
        self._first_sources = bounds_of(lengths_of(own_names))
        self._first_inputs, self._rows_before = np.array(self.placements, np.uint64).T

    def __len__(self) -> int:
        return len(self._samples)

    def steps(self) -> Iterator[range]:
        """Yield all positions, in stretches of about equal work. The samples of one row stay together."""
        for part, first in zip(self.parts, self._samples.bounds.tolist(), strict=False):
            start = offset = first
            for origins in part.read_origins():
                lengths = np.fromfile(part.path / "lengths", np.int32, len(origins), offset=4 * (offset - first))
                row_starts = np.flatnonzero(starts_row(origins))[1:]
                wanted = row_starts.searchsorted(
                    steps(bounds_of(lengths + _TOKENS_AS_DEAR_AS_A_SAMPLE), TOKENS_PER_STEP)
                )
                for cut in np.unique(row_starts[wanted[wanted < len(row_starts)]]).tolist():
                    yield range(start, start := offset + cut)
                offset += len(origins)
            if start < offset:
                yield range(start, offset)

    def fields(self, positions: Integers, with_tokens: bool = True) -> dict[str, Column]:
        """Return the samples' fields. Without tokens, the prompts and the texts have only their lengths."""
        return {
            name: self._samples.column(name, positions, named_type(kind), with_data=with_tokens or name == "mask")
            for name, kind in self.layout.fields.items()
        }

    def tokens(self, positions: Integers) -> Column:
        """Return each sample's ids, prompt included."""
        fields = self.fields(positions)
        return prefixed(fields["text"], fields["prompt"]) if "prompt" in fields else fields["text"]

    def extras(self, positions: Integers) -> dict[str, Column]:
        return {name: self._samples.column(name, positions, UTF8) for name in self._extra_names}

    def row_ids(self, positions: Integers) -> Column:
        return self._samples.column(ROW_IDS, positions, UTF8)

    def count_without_id(self) -> int:
        """Count the samples that a merge took from a store without ids."""
        mixed = [part for part in self.parts if part.head.identity.settings.corpus == SEVERAL_CORPORA]
        offsets = [field.offsets for part in mixed if (field := part.open_row_ids())]
        chunks = (
            each[at : at + TOKENS_PER_STEP + 1] for each in offsets for at in range(0, len(each), TOKENS_PER_STEP)
        )
        return sum(int((np.diff(chunk) == 0).sum()) for chunk in chunks)

    def origins(self, positions: Integers) -> NDArray[np.void]:
        """Return the samples' origins, with the rows, files and sources numbered as in `manifest`."""
        origins, owners = self._samples.origins(positions), self._samples.owners(positions)
        origins["row"] += (origins["file"] == 0) * self._rows_before[owners]
        origins["file"] += self._first_inputs[owners].astype(np.uint32)
        origins["source"] = self._sources[self._first_sources[owners] + origins["source"]]
        return origins


def starts_row(origins: NDArray[np.void]) -> NDArray[np.bool_]:
    """Tell which of consecutive samples are the first of their rows."""
    files, rows = origins["file"], origins["row"]
    return np.append(True, (files[1:] != files[:-1]) | (rows[1:] != rows[:-1]))[: len(origins)]


@lru_cache(maxsize=1 << 12)
def as_json(name: str) -> Raw:
    return Raw(json.dumps(name))
