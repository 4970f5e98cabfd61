"""Fills a plan with its tokens, and hands them to a format as shards of rows."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column, bounds_of, repeated, steps, suffixed
from tokenmill.writers.export.buckets import read_through_buckets
from tokenmill.writers.plan.catalog import Catalog
from tokenmill.writers.plan.packing import Plan

TOKENS_PER_STEP = 1 << 20
UNTRAINED_LABEL = -100
_READING_THREADS = 2


class Rows(NamedTuple):
    """Some rows of the output. `pieces` has the lengths of the documents in each, and a row's padding follows those.

    `trained` is None for a format that keeps no masks. A piece is `continued` if it goes on from the row before.
    """

    ids: Column
    trained: NDArray[np.bool_] | None
    pieces: Column
    continued: NDArray[np.bool_]

    @property
    def labels(self) -> Column:
        if self.trained is None:
            return self.ids
        return self.ids._replace(data=np.where(self.trained, self.ids.data, UNTRAINED_LABEL))


class Shard(NamedTuple):
    """Shards must be read in turn, each to its end."""

    row_count: int
    token_count: int
    batches: Iterator[Rows]


class Filling(NamedTuple):
    """Rows are filled up to `pad_to` with `pad`. `is_stream`: they are cut from one, with no regard to documents."""

    is_sequential: bool
    is_stream: bool
    with_masks: bool
    pad_to: int | None
    pad: int


def shards_of(
    catalog: Catalog,
    plan: Plan,
    filling: Filling,
    count: int,
    by_rows: bool,
    scratch: Path,
    advance: Callable[[int], None],
) -> list[Shard]:
    """`count` shards, at most one a row, of about as many tokens or rows each. `advance` hears of each pass."""
    row_tokens = bounds_of(plan.lengths)[plan.row_bounds]
    edges = _shard_edges(row_tokens, count, by_rows)
    cuts = np.union1d(steps(row_tokens, TOKENS_PER_STEP), edges)
    piece_cuts = plan.row_bounds[cuts].astype(np.intp)
    if filling.is_sequential:
        pieces = _read_ahead(catalog, plan, piece_cuts)
    else:
        pieces = read_through_buckets(catalog, plan, piece_cuts, scratch, advance)

    def batches() -> Iterator[Rows]:
        for (a, b), tokens in zip(pairwise(cuts), pieces, strict=True):
            yield _rows(plan, plan.row_bounds[a : b + 1], tokens, filling)
            advance(len(tokens.data))

    rows = np.diff(edges)
    tokens = rows * filling.pad_to if filling.pad_to else np.diff(row_tokens[edges])
    shared = batches()
    own_batches = (islice(shared, length) for length in np.diff(cuts.searchsorted(edges)).tolist())
    return list(map(Shard, rows.tolist(), tokens.tolist(), own_batches))


def _read_ahead(catalog: Catalog, plan: Plan, cuts: NDArray[np.intp]) -> Iterator[Column]:
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        reads = (pool.submit(catalog.read, *plan.pieces(slice(*step))) for step in pairwise(cuts))
        under_way = deque(islice(reads, _READING_THREADS))
        while under_way:
            under_way.extend(islice(reads, 1))
            yield under_way.popleft().result()


def _shard_edges(row_tokens: NDArray[np.int64], count: int, by_rows: bool) -> NDArray[np.intp]:
    numbers, rows = np.arange(count + 1), len(row_tokens) - 1
    ideal = -(-numbers * rows // count) if by_rows else row_tokens.searchsorted(numbers / count * row_tokens[-1])
    ideal[-1] = rows
    return np.maximum.accumulate(ideal - numbers).clip(max=rows - count) + numbers  # a row or more for each


def _rows(plan: Plan, row_bounds: NDArray[np.int64], pieces: Column, filling: Filling) -> Rows:
    ids = Column(pieces.data, np.diff(bounds_of(pieces.lengths)[row_bounds - row_bounds[0]]))
    if filling.pad_to:
        ids = suffixed(ids, repeated(~filling.pad if filling.with_masks else filling.pad, filling.pad_to - ids.lengths))
    trained = None
    if filling.with_masks:
        trained, ids = ids.data >= 0, ids._replace(data=ids.data ^ (ids.data >> 31))
    continued = (plan.starts[row_bounds[0] : row_bounds[-1]] > 0) & filling.is_stream
    return Rows(ids, trained, Column(pieces.lengths.astype(np.int32), np.diff(row_bounds)), continued)
