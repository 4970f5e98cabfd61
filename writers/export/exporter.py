"""An export: plans it, writes it, and accounts for its tokens."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from tokenmill.core.errors import TokenmillError
from tokenmill.core.settings import JsonObject
from tokenmill.writers.export.formats.format import Format, Target
from tokenmill.writers.export.rows import RowLayout, output_files
from tokenmill.writers.export.staging import check_replaceable, files_of_other_splits, staged
from tokenmill.writers.plan.catalog import Catalog
from tokenmill.writers.plan.choosing import Choice, choose
from tokenmill.writers.plan.packing import Plan, kept_lengths, pack
from tokenmill.writers.plan.settings import BoundaryTokens, ExportSettings
from tokenmill.writers.store.parts import StoreParts


@dataclass
class Account:
    """The counts of one split. Its `tokens` balance: `in + added + padded - cut - left_over = out`."""

    split: str | None
    samples: int
    overlong_samples: int
    rows: int
    shards: int
    tokens: dict[str, int]
    mix: list[JsonObject]


class Export:
    """A planned export. Planning finds whatever is wrong with it, before `write` touches the disk."""

    def __init__(
        self,
        stores: Sequence[StoreParts],
        weights: Sequence[float] | None,
        format: Format,
        settings: ExportSettings,
        boundaries: BoundaryTokens,
    ) -> None:
        self._format = format
        self._settings = settings
        self.has_masks = any(store.head.statistics.trained_tokens < store.head.statistics.tokens for store in stores)
        self._catalog = Catalog(stores, boundaries, format.keeps_masks)
        self._layout = RowLayout(
            is_sequential=not settings.shuffle and settings.pack != "best-fit",
            is_stream=settings.pack == "concat",
            with_masks=format.keeps_masks,
            pad_to=settings.seq_len if settings.pack == "best-fit" and format.pads else None,
            pad=boundaries.pad,
            with_row_ids=format.keeps_row_ids and any(store.has_row_ids for store in stores),
        )
        self.other_splits: list[str] = []  # the files of an earlier export that `write` has left in place
        self._splits = list(map(self._plan, choose(self._catalog, weights, settings)))

    @property
    def tokens_to_move(self) -> int:
        passes = 1 if self._layout.is_sequential else 2
        return passes * sum(account.tokens["out"] - account.tokens["padded"] for _, account in self._splits)

    def write(self, output: Path, advance: Callable[[int], None]) -> JsonObject:
        """Write the files, and return their paths and the accounts."""
        format, is_sharded = self._format, self._settings.shards is not None
        places = [format.place(output, account.split, is_sharded) for _, account in self._splits]
        if format.is_folder(is_sharded):
            for name in {place.parts[0] for place in places}:
                check_replaceable(output.with_name(name), [output.parent / place for place in places], format.own_files)
        has_mask_field = any("mask" in store.head.layout.fields for store in self._catalog.stores)
        id_column = None if not self._layout.with_row_ids else "ids" if self._settings.pack else "id"
        with staged(output, places) as stage:
            for place, (plan, account) in zip(places, self._splits, strict=True):
                (stage / place if format.is_folder(is_sharded) else stage).mkdir(parents=True, exist_ok=True)
                count, by_rows = account.shards, format.divides_by_rows
                outputs = output_files(self._catalog, plan, self._layout, count, by_rows, stage, advance)
                name, vocab_size = self._catalog.tokenizer.name, self._catalog.tokenizer.vocab_size
                target = Target(stage / place, is_sharded, name, vocab_size, self.has_masks, has_mask_field, id_column)
                format.write(target, outputs)
            self._catalog.check_unchanged()
            if self._settings.split:
                prefix = format.split_prefix(output)
                self.other_splits = files_of_other_splits(stage, output.parent, prefix)
            paths = [str(output.with_name(entry.name)) for entry in sorted(stage.iterdir())]
        return {"paths": paths, "splits": [asdict(account) for _, account in self._splits]}

    def _plan(self, choice: Choice) -> tuple[Plan, Account]:
        settings = self._settings
        lengths = self._catalog.lengths[choice.samples]
        kept = kept_lengths(lengths, settings)
        plan = pack(choice.samples, kept, settings)
        added, total, uncut, packed = (
            int(part.sum(dtype=np.int64)) for part in (self._catalog.added[choice.samples], lengths, kept, plan.lengths)
        )
        if not packed:
            raise TokenmillError(_why_empty(choice, uncut, total))
        out = plan.row_count * self._layout.pad_to if self._layout.pad_to else packed
        tokens = {"in": total - added, "added": added, "padded": out - packed, "cut": total - uncut}
        return plan, Account(
            split=choice.split,
            samples=len(choice.samples),
            overlong_samples=int(np.count_nonzero(lengths > settings.seq_len)) if settings.seq_len else 0,
            rows=plan.row_count,
            shards=min(settings.shards or 1, plan.row_count),
            tokens={**tokens, "left_over": uncut - packed, "out": out},
            mix=[{**each._asdict(), "repeats": each.taken / (each.available or 1)} for each in choice.ingredients],
        )


def _why_empty(choice: Choice, uncut: int, total: int) -> str:
    what = f"The split {choice.split}" if choice.split else "The export"
    if uncut:
        return f"{what} has {uncut:,} tokens, which do not fill one row. Ask for shorter rows."
    if total:
        return f"{what} would be empty: every sample is longer than --seq-len. Raise it, or change --overflow."
    return f"{what} would be empty: it gets no tokens. Raise {'its share or ' if choice.split else ''}--tokens."
