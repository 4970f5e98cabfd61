"""Fills a plan with its tokens, and hands them to a format as the rows of its output files."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column, bounds_of, repeated, steps, suffixed
from tokenmill.core.console import advance
from tokenmill.training.buckets import read_through_buckets
from tokenmill.training.plan.catalog import Catalog
from tokenmill.training.plan.packing import Plan
from tokenmill.writers.formats.format import OutputFile, Rows

TOKENS_PER_STEP = 1 << 20
_READING_THREADS = 2


class RowLayout(NamedTuple):
    """How rows are made of a plan's segments."""

    is_sequential: bool  # the segments are in the stores' own order
    is_stream: bool  # rows are cut from one stream, across documents
    with_masks: bool
    pad_to: int | None
    pad: int  # the id that fills a row up to `pad_to`
    with_row_ids: bool


class FileLayout(NamedTuple):
    """Where a plan's rows are cut into output files and into batches. It is the same whoever writes which files."""

    edges: NDArray[np.intp]  # the first row of each file, and the end
    cuts: NDArray[np.intp]  # the same for the batches
    token_counts: NDArray[np.int64]  # of each file, with padding


def divide(plan: Plan, count: int, by_rows: bool, pad_to: int | None) -> FileLayout:
    """Divide the rows among `count` files of about as many tokens, or rows."""
    row_tokens = bounds_of(plan.lengths)[plan.row_bounds]
    edges = _file_edges(row_tokens, count, by_rows)
    token_counts = np.diff(edges * pad_to if pad_to else row_tokens[edges])
    return FileLayout(edges, np.union1d(steps(row_tokens, TOKENS_PER_STEP), edges), token_counts)


def output_files(
    catalog: Catalog, plan: Plan, layout: RowLayout, division: FileLayout, numbers: range, scratch: Path
) -> list[OutputFile]:
    """Return the files with these `numbers`."""
    edges = division.edges[numbers.start : numbers.stop + 1]
    plan = plan.rows(edges[0], edges[-1])
    cuts = division.cuts[(division.cuts >= edges[0]) & (division.cuts <= edges[-1])] - edges[0]
    segment_cuts = plan.row_bounds[cuts].astype(np.intp)
    if layout.is_sequential:
        segments = _read_ahead(catalog, plan, segment_cuts)
    else:
        segments = read_through_buckets(catalog, plan, segment_cuts, scratch)

    def batches() -> Iterator[Rows]:
        for (a, b), tokens in zip(pairwise(cuts), segments, strict=True):
            own = plan.rows(a, b)
            rows = _rows(own, tokens, layout)
            yield rows._replace(row_ids=catalog.row_ids(own.samples)) if layout.with_row_ids else rows
            advance(4 * len(tokens.data))

    shared = batches()
    own_batches = (islice(shared, length) for length in np.diff(division.cuts.searchsorted(edges)).tolist())
    token_counts = division.token_counts[numbers.start : numbers.stop]
    return list(map(OutputFile, numbers, np.diff(edges).tolist(), token_counts.tolist(), own_batches))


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


def _rows(plan: Plan, segments: Column, layout: RowLayout) -> Rows:
    ids = Column(segments.data, np.diff(bounds_of(segments.lengths)[plan.row_bounds]))
    if layout.pad_to:
        ids = suffixed(ids, repeated(~layout.pad if layout.with_masks else layout.pad, layout.pad_to - ids.lengths))
    trained = None
    if layout.with_masks:
        trained, ids = ids.data >= 0, ids._replace(data=ids.data ^ (ids.data >> 31))
    continued = (plan.starts > 0) & layout.is_stream
    return Rows(ids, trained, Column(segments.lengths.astype(np.int32), np.diff(plan.row_bounds)), continued)
