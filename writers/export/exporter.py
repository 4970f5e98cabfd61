"""Writes the output files of a planned export: all of them, or a share."""

from collections.abc import Callable
from pathlib import Path

from tokenmill.writers.disk.appending import Checksum
from tokenmill.writers.export.formats.format import Format, Target
from tokenmill.writers.export.rows import RowLayout, divide, output_files
from tokenmill.writers.export.staging import check_replaceable
from tokenmill.writers.plan.catalog import have_masks
from tokenmill.writers.plan.packing import Segments
from tokenmill.writers.plan.planner import Planner
from tokenmill.writers.store.parts import Part

Share = list[range]  # for each split, the numbers of some of its output files


def divided(share: Share, index: int, count: int) -> Share:
    """Return one of `count` shares, which together are the given one."""
    return [files[len(files) * index // count : len(files) * (index + 1) // count] for files in share]


class Export:
    """A plan on its way to `output` in one format. `places` are where its splits go, from the folder of that."""

    def __init__(self, planner: Planner, format: Format, output: Path, pad: int) -> None:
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
        self.places = [format.place(output, account.split, self._is_sharded) for account in planner.accounts]
        self.whole: Share = [range(account.shards) for account in planner.accounts]

    def check_replaceable(self) -> None:
        if self._format.is_folder(self._is_sharded):
            home = self._output.parent
            for name in {place.parts[0] for place in self.places}:
                check_replaceable(home / name, [home / place for place in self.places], self._format.own_files)

    def tokens_to_move(self, share: Share) -> int:
        passes = 1 if self._layout.is_sequential else 2
        return passes * sum(int(lengths.sum(dtype="int64")) for _, _, lengths in self._segments_of(share))

    def parts_read_for(self, share: Share) -> set[Part]:
        return {
            part for samples, _, _ in self._segments_of(share) for part in self._planner.catalog.parts_with(samples)
        }

    def write(self, share: Share, stage: Path, advance: Callable[[int], None]) -> dict[Path, Checksum]:
        """Write a share of the files in `stage`. Return the checksums of those that were taken on the way."""
        catalog, format = self._planner.catalog, self._format
        id_column = "ids" if self._planner.settings.pack else "id"
        checksums: dict[Path, Checksum] = {}
        for numbers, place, plan, division in zip(
            share, self.places, self._planner.plans, self._divisions, strict=True
        ):
            if not numbers:
                continue
            (stage / place if format.is_folder(self._is_sharded) else stage).mkdir(parents=True, exist_ok=True)
            target = Target(
                path=stage / place,
                is_sharded=self._is_sharded,
                file_count=len(division.token_counts),
                tokenizer_name=catalog.tokenizer.name,
                dtype=format.id_type(catalog.tokenizer.vocab_size),
                have_masks=have_masks(catalog.stores),
                have_runs=any("mask" in store.head.layout.fields for store in catalog.stores),
                id_column=id_column if self._layout.with_row_ids else None,
                checksums=checksums,
            )
            format.write(target, output_files(catalog, plan, self._layout, division, numbers, stage, advance))
        return checksums

    def _segments_of(self, share: Share) -> list[Segments]:
        return [
            plan.segments(slice(*plan.row_bounds[division.edges[[numbers.start, numbers.stop]]]))
            for numbers, plan, division in zip(share, self._planner.plans, self._divisions, strict=True)
        ]
