"""Brings segments into any order with long reads and writes alone, for stores that are larger than memory.

A bucket is a stretch of the output that fits in memory. The first pass reads the stores from end to end, and
appends each segment to its bucket in a scratch file. The second reads one bucket at a time, and orders that.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column, bounds_of, gathered, index_type, reordered, steps
from tokenmill.core.console import advance
from tokenmill.training.plan.catalog import Catalog
from tokenmill.training.plan.packing import Plan

MIN_BUCKET_TOKENS = 1 << 22
# The first pass holds a bucket's worth, and writes a part of it to every bucket. Buckets grow to keep those long.
MIN_WRITE_TOKENS = 1 << 16


def read_through_buckets(catalog: Catalog, plan: Plan, cuts: NDArray[np.intp], folder: Path) -> Iterator[Column]:
    """Yield the plan's segments between each two `cuts`."""
    token_cuts = bounds_of(plan.lengths)[cuts]
    bucket_tokens = max(MIN_BUCKET_TOKENS, math.isqrt(int(token_cuts[-1]) * MIN_WRITE_TOKENS))
    edges = steps(token_cuts, bucket_tokens)
    with TemporaryFile(dir=folder) as scratch:
        _fill_buckets(catalog, plan, cuts[edges], token_cuts[edges], bucket_tokens, scratch)
        scratch.seek(0)
        for first, last in pairwise(edges):
            bucket = np.frombuffer(
                scratch.read((token_cuts[last] - token_cuts[first]) * catalog.dtype.itemsize), catalog.dtype
            )
            samples, _, lengths = plan.segments(slice(cuts[first], cuts[last]))
            as_written = samples.argsort(kind="stable")
            starts = np.empty(len(samples), np.int64)
            starts[as_written] = bounds_of(lengths[as_written])[:-1]
            for a, b in pairwise(cuts[first : last + 1] - cuts[first]):
                yield gathered(bucket, starts[a:b], lengths[a:b])


def _fill_buckets(
    catalog: Catalog,
    plan: Plan,
    segment_edges: NDArray[np.intp],
    token_edges: NDArray[np.int64],
    step_tokens: int,
    scratch: BinaryIO,
) -> None:
    in_store_order = plan.samples.argsort(kind="stable").astype(index_type(len(plan.samples)))
    filled_to = token_edges.tolist()
    for a, b in pairwise(steps(bounds_of(plan.lengths[in_store_order]), step_tokens)):
        segments = in_store_order[a:b]
        buckets = segment_edges.searchsorted(segments, "right") - 1
        tokens = reordered(catalog.read(*plan.segments(segments)), buckets.argsort(kind="stable")).data
        sizes = np.bincount(buckets, plan.lengths[segments]).astype(np.int64)
        for bucket, part in enumerate(np.split(tokens, sizes.cumsum()[:-1])):
            scratch.seek(filled_to[bucket] * tokens.itemsize)
            scratch.write(part.data)
            filled_to[bucket] += len(part)
        advance(4 * len(tokens))
