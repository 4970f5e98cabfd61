"""Plans every split of an export or a mix, and accounts for its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from xxhash import xxh3_64

from tokenmill.core.columns import Integers
from tokenmill.core.errors import TokenmillError
from tokenmill.core.export_settings import ExportSettings
from tokenmill.core.options import JsonObject
from tokenmill.training.plan.catalog import Catalog, have_masks
from tokenmill.training.plan.choosing import Choice, choose
from tokenmill.training.plan.packing import Plan, kept_lengths, pack

Uses = dict[str, Integers]  # by a store's checksum, how often each of its samples has been taken

_HASHED_PER_STEP = 1 << 16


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
    untrained_segments: int = 0  # which were left out, and whose tokens count as cut
    split_conversations: int = 0


class Planner:
    """The `plans` and `accounts` of all the splits. Planning finds whatever is wrong, before anything is written."""

    def __init__(
        self,
        catalog: Catalog,
        weights: Sequence[float] | None,
        settings: ExportSettings,
        pad_to: int | None,
        keeps_masks: bool,
        uses: Uses,
    ) -> None:
        self.catalog, self.settings, self.pad_to = catalog, settings, pad_to
        # A row with no trained label would give a loss of 0 / 0.
        self._is_useful = catalog.train_something if keeps_masks and have_masks(catalog.stores) else None
        self._has_conversations = any("mask" in store.head.layout.fields for store in catalog.stores)
        splits = list(map(self._plan, choose(catalog, weights, settings, self._of_each_sample(uses))))
        self.plans, self.accounts = [plan for plan, _ in splits], [account for _, account in splits]

    @cached_property
    def checksum(self) -> str:
        """A hash of the plans, by which it is known that planning again gave the same rows."""
        digest = xxh3_64()
        for array in (array for plan in self.plans for array in plan):
            for start in range(0, len(array), _HASHED_PER_STEP):
                digest.update(array[start : start + _HASHED_PER_STEP].astype("<i8").data)
        return digest.hexdigest()

    def count_uses(self, uses: Uses) -> None:
        """Add the samples that are in some row. One that was dropped or left over has not been used."""
        samples = np.concatenate(list(map(self._beginnings, self.plans)))
        counts = np.bincount(samples, minlength=len(self.catalog.lengths)).astype(np.int32)
        for store, own in zip(self.catalog.stores, np.split(counts, self.catalog.store_bounds[1:-1]), strict=True):
            uses[store.checksum] = own + uses.get(store.checksum, 0)

    def _beginnings(self, plan: Plan) -> Integers:
        """Return a sample for each time that it is taken. Its first segment may have been left out."""
        firsts = np.full(len(self.catalog.lengths), np.iinfo(np.int32).max, np.int32)
        np.minimum.at(firsts, plan.samples, plan.starts)
        return plan.samples[plan.starts == firsts[plan.samples]]

    def _of_each_sample(self, uses: Uses) -> Integers | None:
        stores = self.catalog.stores
        if not any(store.checksum in uses for store in stores):
            return None
        return np.concatenate(
            [uses.get(store.checksum, np.zeros(store.head.statistics.samples, np.int32)) for store in stores]
        )

    def _plan(self, choice: Choice) -> tuple[Plan, Account]:
        settings = self.settings
        lengths = self.catalog.lengths[choice.samples]
        kept = kept_lengths(lengths, settings)
        plan = pack(choice.samples, kept, settings, self._is_useful)
        added, total, uncut, packed = (
            int(part.sum(dtype=np.int64)) for part in (self.catalog.added[choice.samples], lengths, kept, plan.lengths)
        )
        left_over = uncut % settings.seq_len if settings.pack == "concat" and settings.seq_len else 0
        if not packed:
            raise TokenmillError(_why_empty(choice, uncut, left_over, total))
        is_thinned = packed < uncut - left_over
        later_segments = plan.samples[plan.starts > 0] if self._has_conversations else plan.samples[:0]
        out = plan.row_count * self.pad_to if self.pad_to else packed
        tokens = {"in": total - added, "added": added, "padded": out - packed, "cut": total - packed - left_over}
        return plan, Account(
            split=choice.split,
            samples=len(choice.samples),
            overlong_samples=int(np.count_nonzero(lengths > settings.seq_len)) if settings.seq_len else 0,
            rows=plan.row_count,
            shards=min(settings.shards or 1, plan.row_count),
            tokens={**tokens, "left_over": left_over, "out": out},
            mix=[{**each._asdict(), "repeats": each.taken / (each.available or 1)} for each in choice.ingredients],
            untrained_segments=len(pack(choice.samples, kept, settings).samples) - len(plan.samples)
            if is_thinned
            else 0,
            split_conversations=int(self.catalog.are_conversations(np.unique(later_segments)).sum()),
        )


def _why_empty(choice: Choice, uncut: int, left_over: int, total: int) -> str:
    what = f"The split {choice.split}" if choice.split else "The export"
    if uncut > left_over:
        return f"{what} would be empty: no row would have a trained token. Raise --seq-len."
    if uncut:
        return f"{what} has {uncut:,} tokens, which do not fill one row. Ask for shorter rows."
    if total:
        return f"{what} would be empty: every sample is longer than --seq-len. Raise it, or change --overflow."
    if any(each.capped for each in choice.ingredients):
        return (
            f"{what} would be empty: the earlier phases took every sample as often as --max-repeats allows. Raise it."
        )
    if all(each.taken_before >= each.available > 0 and not each.wanted for each in choice.ingredients):
        return f"{what} would be empty: the earlier phases used every sample. Give --tokens to repeat some."
    return f"{what} would be empty: it gets no tokens. Raise {'its share or ' if choice.split else ''}--tokens."
