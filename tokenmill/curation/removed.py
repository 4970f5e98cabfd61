"""The lines of `removed.jsonl`: for each sample that went, its origin, its id, the reason, and what it matched."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Encoder

from tokenmill.core.columns import Column, Integers, bounds_of
from tokenmill.curation.stock import Stock
from tokenmill.writers.store.folder import REMOVED
from tokenmill.writers.store.parts import StoreParts


class SampleOrigin(Struct, gc=False):
    """A sample of a store that was read. Its names are JSON already: msgspec refuses one that is not UTF-8."""

    store: Raw
    sample: int
    source: Raw
    file: Raw
    row: int
    id: str | None


class _Removal(SampleOrigin, gc=False):
    reason: str
    matched: object


def described(stock: Stock, positions: Integers) -> list[SampleOrigin]:
    return list(map(SampleOrigin, *_columns(stock, positions)))


def removal_lines(stock: Stock, positions: Integers, reasons: Sequence[str], matched: Sequence[object]) -> bytes:
    return Encoder().encode_lines(list(map(_Removal, *_columns(stock, positions), reasons, matched)))


@lru_cache(maxsize=1 << 12)
def as_json(name: str) -> Raw:
    return Raw(json.dumps(name))


def _columns(stock: Stock, positions: Integers) -> list[Iterable[Any]]:
    origins, stores = stock.origins(positions), stock.store_bounds.searchsorted(positions, "right") - 1
    inputs, sources = stock.manifest.identity.inputs, stock.layout.source_names
    store_names = [as_json(store.path.name) for store in stock.stores]
    files = origins["file"].tolist()
    paths = {file: as_json(inputs[file].path) for file in set(files)}
    return [
        map(store_names.__getitem__, stores.tolist()),
        (positions - stock.store_bounds[stores]).tolist(),
        map(as_json, map(sources.__getitem__, origins["source"].tolist())),
        map(paths.__getitem__, files),
        origins["row"].tolist(),
        _texts(stock.row_ids(positions)) if stock.has_row_ids else [None] * len(positions),
    ]


def _texts(column: Column) -> list[str | None]:
    data, bounds = column.data.tobytes(), bounds_of(column.lengths).tolist()
    return [data[start:stop].decode() or None for start, stop in pairwise(bounds)]


def removed_rows(store: StoreParts) -> Iterator[tuple[str, int]]:
    """Yield the file and the row of each sample that a selection has removed."""
    for part in store.parts:
        if REMOVED in part.head.layout.checksums:
            with (part.path / REMOVED).open("rb") as lines:
                yield from ((removal["file"], removal["row"]) for removal in map(json.loads, lines))
