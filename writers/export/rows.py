"""Fills a plan with its tokens, and hands them to a format as the rows of its output files."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column, Integers, bounds_of, repeated, steps, suffixed
from tokenmill.writers.export.buckets import read_through_buckets
from tokenmill.writers.plan.catalog import Catalog
from tokenmill.writers.plan.packing import Plan

TOKENS_PER_STEP = 1 << 20
UNTRAINED_LABEL = -100
_READING_THREADS = 2


class Rows(NamedTuple):
    """A batch of rows of the output."""

    ids: Column
    trained: NDArray[np.bool_] | None  # None for a format that keeps no masks
    segments: Column  # the lengths of each row's segments, which its padding follows
    continued: NDArray[np.bool_]  # for each segment, whether it goes on from the row before
    row_ids: Column | None = None  # for each segment, the id of its sample's row

    @property
    def labels(self) -> Column:
        if self.trained is None:
            return self.ids
        return self.ids._replace(data=np.where(self.trained, self.ids.data, UNTRAINED_LABEL))


class OutputFile(NamedTuple):
    """The rows of one output file. The files must be read in turn, each to its end."""

    row_count: int
    token_count: int
    batches: Iterator[Rows]


class RowLayout(NamedTuple):
    """How rows are made of a plan's segments."""

    is_sequential: bool  # the segments are in the stores' own order
    is_stream: bool  # rows are cut from one stream, across documents
    with_masks: bool
    pad_to: int | None
    pad: int  # the id that fills a row up to `pad_to`
    with_row_ids: bool


def output_files(
    catalog: Catalog,
    plan: Plan,
    layout: RowLayout,
    count: int,
    by_rows: bool,
    scratch: Path,
    advance: Callable[[int], None],
) -> list[OutputFile]:
    """Divide the rows among `count` files of about as many tokens, or rows. `advance` counts the tokens read."""
    row_tokens = bounds_of(plan.lengths)[plan.row_bounds]
    edges = _file_edges(row_tokens, count, by_rows)
    cuts = np.union1d(steps(row_tokens, TOKENS_PER_STEP), edges)
    segment_cuts = plan.row_bounds[cuts].astype(np.intp)
    if layout.is_sequential:
        segments = _read_ahead(catalog, plan, segment_cuts)
    else:
        segments = read_through_buckets(catalog, plan, segment_cuts, scratch, advance)

    def batches() -> Iterator[Rows]:
        for (a, b), tokens in zip(pairwise(cuts), segments, strict=True):
            rows, samples = (
                _rows(plan, plan.row_bounds[a : b + 1], tokens, layout),
                plan.samples[plan.row_bounds[a] : plan.row_bounds[b]],
            )
            yield rows._replace(row_ids=catalog.row_ids(samples)) if layout.with_row_ids else rows
            advance(len(tokens.data))

    rows = np.diff(edges)
    tokens = rows * layout.pad_to if layout.pad_to else np.diff(row_tokens[edges])
    shared = batches()
    own_batches = (islice(shared, length) for length in np.diff(cuts.searchsorted(edges)).tolist())
    return list(map(OutputFile, rows.tolist(), tokens.tolist(), own_batches))


def _read_ahead(catalog: Catalog, plan: Plan, cuts: NDArray[np.intp]) -> Iterator[Column]:
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        reads = (pool.submit(catalog.read, *plan.segments(slice(*step))) for step in pairwise(cuts))
        under_way = deque(islice(reads, _READING_THREADS))
        while under_way:
            under_way.extend(islice(reads, 1))
            yield under_way.popleft().result()


def _file_edges(row_tokens: NDArray[np.int64], count: int, by_rows: bool) -> NDArray[np.intp]:
    numbers, rows = np.arange(count + 1), len(row_tokens) - 1
    ideal = -(-numbers * rows // count) if by_rows else row_tokens.searchsorted(numbers / count * row_tokens[-1])
    ideal[-1] = rows
    return np.maximum.accumulate(ideal - numbers).clip(max=rows - count) + numbers  # a row or more for each


def _rows(plan: Plan, row_bounds: Integers, segments: Column, layout: RowLayout) -> Rows:
    ids = Column(segments.data, np.diff(bounds_of(segments.lengths)[row_bounds - row_bounds[0]]))
    if layout.pad_to:
        ids = suffixed(ids, repeated(~layout.pad if layout.with_masks else layout.pad, layout.pad_to - ids.lengths))
    trained = None
    if layout.with_masks:
        trained, ids = ids.data >= 0, ids._replace(data=ids.data ^ (ids.data >> 31))
    continued = (plan.starts[row_bounds[0] : row_bounds[-1]] > 0) & layout.is_stream
    return Rows(ids, trained, Column(segments.lengths.astype(np.int32), np.diff(row_bounds)), continued)
