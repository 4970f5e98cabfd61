"""Fills a plan with its tokens, and writes the files of an export: all of them, or a share."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column, bounds_of, repeated, steps, suffixed
from tokenmill.core.console import advance, progress
from tokenmill.core.errors import writing
from tokenmill.core.resources import default_worker_count
from tokenmill.training.buckets import read_through_buckets
from tokenmill.training.plan.catalog import Catalog, have_masks
from tokenmill.training.plan.packing import Plan, Segments
from tokenmill.training.plan.planner import Planner
from tokenmill.workers.pool.supervisor import side_by_side
from tokenmill.writers.disk.files import sync_file
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.formats.format import ExportFormat, OutputFile, Rows, Target
from tokenmill.writers.store.integrity import checksum_of
from tokenmill.writers.store.parts import Part

TOKENS_PER_STEP = 1 << 20
_READING_THREADS = 2

MIN_TOKENS_PER_WORKER = 1 << 22  # fewer are written sooner than a process starts

Share = list[range]  # for each split, the numbers of some of its output files


class RowLayout(NamedTuple):
    """How rows are made of a plan's segments."""

    is_sequential: bool  # the segments are in the stores' own order
    is_stream: bool  # each row goes on where the one before it ends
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
    continued[1:] &= (np.diff(plan.samples) == 0) & (np.diff(plan.starts) == plan.lengths[:-1])
    return Rows(ids, trained, Column(segments.lengths.astype(np.int32), np.diff(plan.row_bounds)), continued)


def divided(share: Share, index: int, count: int) -> Share:
    """Return one of `count` shares, which together are the given one."""
    return [files[len(files) * index // count : len(files) * (index + 1) // count] for files in share]


class ExportFiles:
    """A plan on its way to `output` in one format."""

    def __init__(self, planner: Planner, format: ExportFormat, output: Path, pad: int) -> None:
        self._planner, self._format, self._output = planner, format, output
        settings = planner.settings
        self._is_sharded = settings.shards is not None
        self._layout = RowLayout(
            is_sequential=not settings.shuffle and settings.pack != "best-fit",
            is_stream=settings.pack == "concat" and not settings.shuffle,
            with_masks=format.keeps_masks,
            pad_to=planner.pad_to,
            pad=pad,
            with_row_ids=format.keeps_row_ids and any(store.has_row_ids for store in planner.catalog.stores),
        )
        self._divisions = [
            divide(plan, account.shards, format.divides_by_rows, planner.pad_to)
            for plan, account in zip(planner.plans, planner.accounts, strict=True)
        ]
        self._places = [format.place(output, account.split, self._is_sharded) for account in planner.accounts]
        self.whole: Share = [range(account.shards) for account in planner.accounts]

    def names(self, share: Share) -> list[str]:
        """Return the paths of a share's files, from the output's folder."""
        targets = zip(share, self._targets(Path(), {}), strict=True)
        return [
            str(path)
            for numbers, target in targets
            for number in numbers
            for path in self._format.files(target, number)
        ]

    def tokens_to_move(self, share: Share) -> int:
        passes = 1 if self._layout.is_sequential else 2
        return passes * sum(int(lengths.sum(dtype="int64")) for _, _, lengths in self._segments_of(share))

    def parts_read_for(self, share: Share) -> set[Part]:
        return {
            part for samples, _, _ in self._segments_of(share) for part in self._planner.catalog.parts_with(samples)
        }

    def write(self, share: Share, stage: Path, workers: int | None) -> dict[str, Checksum]:
        """Write and sync a share of the files, with up to `workers` processes, and return their checksums."""
        tokens = self.tokens_to_move(share)
        useful = min(default_worker_count(), tokens // MIN_TOKENS_PER_WORKER)
        count = 1 if self._format.links_files else min(useful if workers is None else workers, max(map(len, share)))
        jobs = {f"export worker {n}": partial(self._write, divided(share, n, count), stage) for n in range(count)}
        with progress(4 * tokens):
            written = side_by_side(jobs) if count > 1 else [self._write(share, stage)]
        return dict(sorted(pair for checksums in written for pair in checksums.items()))

    def _write(self, share: Share, stage: Path) -> dict[str, Checksum]:
        known: dict[Path, Checksum] = {}
        splits = zip(share, self._targets(stage, known), self._planner.plans, self._divisions, strict=True)
        with writing(self._output, "export again"):
            for numbers, target, plan, division in splits:
                if numbers:
                    self._format.files(target, numbers[0])[0].parent.mkdir(parents=True, exist_ok=True)
                    outputs = output_files(self._planner.catalog, plan, self._layout, division, numbers, stage)
                    self._format.write(target, outputs)
            names = self.names(share)
            for name in names:
                sync_file(stage / name)
            return {name: known.get(stage / name) or checksum_of(stage / name) for name in names}

    def _targets(self, folder: Path, checksums: dict[Path, Checksum]) -> Iterator[Target]:
        catalog = self._planner.catalog
        for place, division in zip(self._places, self._divisions, strict=True):
            yield Target(
                path=folder / place,
                is_sharded=self._is_sharded,
                file_count=len(division.token_counts),
                tokenizer_name=catalog.tokenizer.name,
                dtype=self._format.id_type(catalog.tokenizer.vocab_size),
                have_masks=have_masks(catalog.stores),
                have_runs=any("mask" in store.head.layout.fields for store in catalog.stores),
                is_packed=bool(self._planner.settings.pack),
                has_row_ids=self._layout.with_row_ids,
                checksums=checksums,
            )

    def _segments_of(self, share: Share) -> list[Segments]:
        return [
            plan.segments(slice(*plan.row_bounds[division.edges[[numbers.start, numbers.stop]]]))
            for numbers, plan, division in zip(share, self._planner.plans, self._divisions, strict=True)
        ]
