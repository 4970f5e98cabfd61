"""Writes the output files of a planned export: all of them, or a share."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tokenmill.core.console import progress
from tokenmill.core.errors import writing
from tokenmill.core.resources import default_worker_count
from tokenmill.training.filling import RowLayout, divide, output_files
from tokenmill.training.plan.catalog import have_masks
from tokenmill.training.plan.packing import Segments
from tokenmill.training.plan.planner import Planner
from tokenmill.workers.pool.supervisor import side_by_side
from tokenmill.writers.disk.files import sync_file
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.formats.format import ExportFormat, Target
from tokenmill.writers.store.integrity import checksum_of
from tokenmill.writers.store.parts import Part

MIN_TOKENS_PER_WORKER = 1 << 22  # fewer are written sooner than a process starts

Share = list[range]  # for each split, the numbers of some of its output files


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
            is_stream=settings.pack == "concat",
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
        useful = min(default_worker_count(), self.tokens_to_move(share) // MIN_TOKENS_PER_WORKER)
        count = 1 if self._format.links_files else min(useful if workers is None else workers, max(map(len, share)))
        jobs = {f"export worker {n}": partial(self._write, divided(share, n, count), stage) for n in range(count)}
        with progress(4 * self.tokens_to_move(share)):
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
            for name in self.names(share):
                sync_file(stage / name)
            return {name: known.get(stage / name) or checksum_of(stage / name) for name in self.names(share)}

    def _targets(self, folder: Path, checksums: dict[Path, Checksum]) -> Iterator[Target]:
        catalog, id_column = self._planner.catalog, "ids" if self._planner.settings.pack else "id"
        for place, division in zip(self._places, self._divisions, strict=True):
            yield Target(
                path=folder / place,
                is_sharded=self._is_sharded,
                file_count=len(division.token_counts),
                tokenizer_name=catalog.tokenizer.name,
                dtype=self._format.id_type(catalog.tokenizer.vocab_size),
                have_masks=have_masks(catalog.stores),
                have_runs=any("mask" in store.head.layout.fields for store in catalog.stores),
                id_column=id_column if self._layout.with_row_ids else None,
                checksums=checksums,
            )

    def _segments_of(self, share: Share) -> list[Segments]:
        return [
            plan.segments(slice(*plan.row_bounds[division.edges[[numbers.start, numbers.stop]]]))
            for numbers, plan, division in zip(share, self._planner.plans, self._divisions, strict=True)
        ]
