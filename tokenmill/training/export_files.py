"""Fills a plan with its tokens, and writes the files of an export: all of them, or a share.

Shuffling takes long reads and writes alone, through buckets: stretches of the output that fit in memory. One pass reads
the stores in order and appends each segment to its bucket in a scratch file. The next orders one bucket at a time.
"""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import (
    Column,
    Integers,
    bounds_of,
    gathered,
    reordered,
    repeated,
    stable_order,
    steps,
    suffixed,
)
from tokenmill.core.console import advance, progress
from tokenmill.core.errors import writing
from tokenmill.core.resources import default_worker_count
from tokenmill.training.plan.catalog import Catalog, have_masks
from tokenmill.training.plan.packing import Plan, Segments
from tokenmill.training.plan.planner import Planner
from tokenmill.workers.pool.supervisor import side_by_side
from tokenmill.writers.disk.files import sync_file
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.formats import ExportFormat, OutputFile, Rows, Target
from tokenmill.writers.store.integrity import checksum_of
from tokenmill.writers.store.parts import Part

MIN_BUCKET_TOKENS = 1 << 22
# The first pass holds a bucket's worth, and writes a part of it to every bucket. Buckets grow to keep those long.
MIN_WRITE_TOKENS = 1 << 16

TOKENS_PER_STEP = 1 << 20
_READING_THREADS = 2

MIN_TOKENS_PER_WORKER = 1 << 22  # fewer are written sooner than a process starts

Share = list[range]  # for each split, the numbers of some of its output files


def read_through_buckets(catalog: Catalog, plan: Plan, cuts: NDArray[np.intp], folder: Path) -> Iterator[Column]:
    """Yield the plan's segments between each two `cuts`."""
    token_cuts = bounds_of(plan.lengths)[cuts]
    bucket_tokens = max(MIN_BUCKET_TOKENS, math.isqrt(int(token_cuts[-1]) * MIN_WRITE_TOKENS))
    edges = steps(token_cuts, bucket_tokens)
    with TemporaryFile(dir=folder) as scratch:
        _fill_buckets(catalog, plan, cuts[edges], token_cuts[edges], bucket_tokens, scratch)
        scratch.seek(0)
        for first, last in pairwise(edges):
            size = (token_cuts[last] - token_cuts[first]) * catalog.dtype.itemsize
            bucket = np.frombuffer(scratch.read(size), catalog.dtype)
            samples, _, lengths = plan.segments(slice(cuts[first], cuts[last]))
            as_written = stable_order(samples)
            starts = np.empty(len(samples), np.int64)
            starts[as_written] = bounds_of(lengths[as_written])[:-1]
            for a, b in pairwise(cuts[first : last + 1] - cuts[first]):
                yield gathered(bucket, starts[a:b], lengths[a:b])


def _fill_buckets(
    catalog: Catalog, plan: Plan, segment_edges: Integers, token_edges: Integers, step_tokens: int, scratch: BinaryIO
) -> None:
    in_store_order = stable_order(plan.samples)
    filled_to = token_edges.tolist()
    for a, b in pairwise(steps(bounds_of(plan.lengths[in_store_order]), step_tokens)):
        segments = in_store_order[a:b]
        buckets = segment_edges.searchsorted(segments, "right") - 1
        tokens = reordered(catalog.read(*plan.segments(segments)), stable_order(buckets.astype(np.int32))).data
        sizes = np.bincount(buckets, plan.lengths[segments]).astype(np.int64)
        for bucket, part in enumerate(np.split(tokens, sizes.cumsum()[:-1])):
            scratch.seek(filled_to[bucket] * tokens.itemsize)
            scratch.write(part.data)
            filled_to[bucket] += len(part)
        advance(4 * len(tokens))


def _read_ahead(catalog: Catalog, plan: Plan, cuts: NDArray[np.intp]) -> Iterator[Column]:
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        reads = (pool.submit(catalog.read, *plan.segments(slice(*step))) for step in pairwise(cuts))
        under_way = deque(islice(reads, _READING_THREADS))
        while under_way:
            under_way.extend(islice(reads, 1))
            yield under_way.popleft().result()


class _Split:
    """Cuts a plan's rows into files of about as many tokens, or rows, and into batches, alike for whoever writes them.

    `edges` are the first row of each file, and the end. `cuts` are the same for the batches.
    """

    def __init__(self, plan: Plan, target: Target, by_rows: bool, pad_to: int | None) -> None:
        self.plan, self.target = plan, target  # whose path is from the output's folder
        row_tokens, count = bounds_of(plan.lengths)[plan.row_bounds], target.file_count
        numbers, rows = np.arange(count + 1), len(row_tokens) - 1
        ideal = -(-numbers * rows // count) if by_rows else row_tokens.searchsorted(numbers / count * row_tokens[-1])
        ideal[-1] = rows
        self.edges = np.maximum.accumulate(ideal - numbers).clip(max=rows - count) + numbers  # a row or more for each
        self.cuts = np.array(sorted({*steps(row_tokens, TOKENS_PER_STEP), *self.edges}))
        self.token_counts: list[int] = np.diff(self.edges * pad_to if pad_to else row_tokens[self.edges]).tolist()


def divided(share: Share, index: int, count: int) -> Share:
    """Return one of `count` shares, which together are the given one."""
    return [files[len(files) * index // count : len(files) * (index + 1) // count] for files in share]


class ExportFiles:
    """A plan on its way to `output` in one format."""

    def __init__(self, planner: Planner, format: ExportFormat, output: Path, pad: int) -> None:
        self._planner, self._format, self._output, self._pad = planner, format, output, pad
        settings, catalog = planner.settings, planner.catalog
        self._is_sequential = not settings.shuffle and settings.pack != "best-fit"  # as the stores have the segments
        self._is_stream = settings.pack == "concat" and not settings.shuffle  # each row goes on from the one before
        self._has_row_ids = format.is_table and any(store.has_row_ids for store in catalog.stores)
        self._splits: list[_Split] = []
        for plan, account in zip(planner.plans, planner.accounts, strict=True):
            target = Target(
                path=format.place(output, account.split, settings.shards is not None),
                is_sharded=settings.shards is not None,
                file_count=account.shards,
                tokenizer_name=catalog.tokenizer.name,
                dtype=format.id_type(catalog.tokenizer.vocab_size),
                have_masks=have_masks(catalog.stores),
                have_runs=any("mask" in store.head.layout.fields for store in catalog.stores),
                is_packed=bool(settings.pack),
                has_row_ids=self._has_row_ids,
                checksums={},
            )
            self._splits.append(_Split(plan, target, format.divides_by_rows, planner.pad_to))
        self.whole: Share = [range(account.shards) for account in planner.accounts]

    def names(self, share: Share) -> list[str]:
        """Return the paths of a share's files, from the output's folder."""
        files = ((split.target, number) for split, own in zip(self._splits, share, strict=True) for number in own)
        return [str(path) for target, number in files for path in self._format.files(target, number)]

    def parts_read_for(self, share: Share) -> set[Part]:
        catalog = self._planner.catalog
        return {part for samples, _, _ in self._segments_of(share) for part in catalog.parts_with(samples)}

    def write(self, share: Share, stage: Path, workers: int | None) -> dict[str, Checksum]:
        """Write and sync a share of the files, with up to `workers` processes, and return their checksums."""
        passes = 1 if self._is_sequential else 2
        tokens = passes * sum(int(lengths.sum(dtype="int64")) for _, _, lengths in self._segments_of(share))
        useful = min(default_worker_count(), tokens // MIN_TOKENS_PER_WORKER)
        count = 1 if self._format.links_files else min(useful if workers is None else workers, max(map(len, share)))
        jobs = {f"export worker {n}": partial(self._write, divided(share, n, count), stage) for n in range(count)}
        with progress(4 * tokens):
            written = side_by_side(jobs) if count > 1 else [self._write(share, stage)]
        return dict(sorted(pair for checksums in written for pair in checksums.items()))

    def _write(self, share: Share, stage: Path) -> dict[str, Checksum]:
        known: dict[Path, Checksum] = {}
        with writing(self._output, "export again"):
            for split, numbers in zip(self._splits, share, strict=True):
                target = split.target._replace(path=stage / split.target.path, checksums=known)
                if outputs := list(self._files(split, target, numbers, stage)):
                    outputs[0].paths[0].parent.mkdir(parents=True, exist_ok=True)
                    self._format.write(target, outputs)
            names = self.names(share)
            for name in names:
                sync_file(stage / name)
            return {name: known.get(stage / name) or checksum_of(stage / name) for name in names}

    def _files(self, split: _Split, target: Target, numbers: range, scratch: Path) -> Iterator[OutputFile]:
        first, last = split.edges[[numbers.start, numbers.stop]]
        cuts = split.cuts[(split.cuts >= first) & (split.cuts <= last)]
        batches = self._batches(split.plan.rows(first, last), cuts - first, scratch)
        for number in numbers:
            start, stop = split.edges[number : number + 2].tolist()
            own = islice(batches, cuts.searchsorted(stop) - cuts.searchsorted(start))
            yield OutputFile(self._format.files(target, number), stop - start, split.token_counts[number], own)

    def _batches(self, plan: Plan, cuts: NDArray[np.intp], scratch: Path) -> Iterator[Rows]:
        read = _read_ahead if self._is_sequential else partial(read_through_buckets, folder=scratch)
        segments = read(self._planner.catalog, plan, plan.row_bounds[cuts].astype(np.intp))
        for (a, b), tokens in zip(pairwise(cuts), segments, strict=True):
            yield self._rows(plan.rows(a, b), tokens)
            advance(4 * len(tokens.data))

    def _rows(self, plan: Plan, segments: Column) -> Rows:
        ids, trained = Column(segments.data, np.diff(bounds_of(segments.lengths)[plan.row_bounds])), None
        if pad_to := self._planner.pad_to:
            ids = suffixed(ids, repeated(~self._pad if self._format.keeps_masks else self._pad, pad_to - ids.lengths))
        if self._format.keeps_masks:
            trained, ids = ids.data >= 0, ids._replace(data=ids.data ^ (ids.data >> 31))
        continued = (plan.starts > 0) & self._is_stream
        continued[1:] &= (np.diff(plan.samples) == 0) & (np.diff(plan.starts) == plan.lengths[:-1])
        lengths = Column(segments.lengths.astype(np.int32), np.diff(plan.row_bounds))
        row_ids = self._planner.catalog.row_ids(plan.samples) if self._has_row_ids else None
        return Rows(ids, trained, lengths, continued, row_ids)

    def _segments_of(self, share: Share) -> Iterator[Segments]:
        for split, numbers in zip(self._splits, share, strict=True):
            yield split.plan.segments(slice(*split.plan.row_bounds[split.edges[[numbers.start, numbers.stop]]]))
