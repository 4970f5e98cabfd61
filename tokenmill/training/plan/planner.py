"""Plans every split of an export or a mix, and accounts for its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import Struct
from xxhash import xxh3_64

from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.export_settings import MAX_SEQ_LEN, ExportSettings
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted
from tokenmill.training.plan.catalog import GETS_BOS, HAS_PROMPT, BoundaryTokens, Catalog, have_masks
from tokenmill.training.plan.choosing import Choice, HeldOut, Supply, choose, generator
from tokenmill.training.plan.packing import Plan, kept_lengths, pack
from tokenmill.writers.store.query import Where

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


class RowRule(Struct, kw_only=True):
    """All that decides the rows of one phase, given its samples."""

    settings: ExportSettings
    boundary_tokens: BoundaryTokens
    pad_to: int | None
    keeps_masks: bool
    shuffles_rows: bool = False


class Planner:
    """The `plans` and `accounts` of all the splits. Planning finds whatever is wrong, before anything is written."""

    def __init__(self, catalog: Catalog, weights: Sequence[float] | None, rule: RowRule, supply: Supply | None) -> None:
        self.catalog, self.settings, self.pad_to, self._rule = catalog, rule.settings, rule.pad_to, rule
        # A row with no trained label would give a loss of 0 / 0.
        self._is_useful = catalog.train_something if rule.keeps_masks and have_masks(catalog.stores) else None
        self.plans, self.accounts = list[Plan](), list[Account]()
        self.held_out = HeldOut(np.empty(0, np.uint64), {})
        supply = supply or Supply(kept_lengths(catalog.lengths, self.settings))
        self.where = Where(catalog.stores, self.settings.where)
        for choice in choose(catalog, weights, self.settings, self.where, supply):
            self._add(choice, supply.held_out is not None)
        self.training = self.plans[[each.split for each in self.accounts].index(self.settings.largest_split)]

    @cached_property
    def checksum(self) -> str:
        """A hash of the plans, by which it is known that planning again gave the same rows."""
        digest = xxh3_64()
        for array in (array for plan in self.plans for array in plan):
            for start in range(0, len(array), _HASHED_PER_STEP):
                digest.update(array[start : start + _HASHED_PER_STEP].astype("<i8").data)
        return digest.hexdigest()

    def _add(self, choice: Choice, is_later_phase: bool) -> None:
        settings, catalog, (samples, starts, sizes) = self.settings, self.catalog, choice.segments
        plan = pack(choice.segments, settings, self._is_useful)
        lengths, marks = catalog.lengths[samples], catalog.marks[samples]
        reaches_end = starts + sizes == kept_lengths(lengths, settings)
        gets_bos = marks & GETS_BOS
        parts = gets_bos * (starts == 0) + (catalog.added[samples] - gets_bos) * reaches_end, sizes, plan.lengths
        added, uncut, packed = (int(part.sum(dtype=np.int64)) for part in parts)
        total = int(np.where(reaches_end, lengths - starts, sizes).sum(dtype=np.int64))
        left_over = uncut % settings.seq_len if settings.pack == "concat" and settings.seq_len else 0
        if not packed:
            raise TokenmillError(_why_empty(choice, uncut, left_over, total, settings, is_later_phase))
        is_overlong = lengths > (settings.seq_len or MAX_SEQ_LEN)
        split_conversations = 0
        if self._is_useful:
            later_segments = np.unique(plan.samples[plan.starts > 0])
            split_conversations = int(np.count_nonzero(catalog.marks[later_segments] & HAS_PROMPT))
            _require_whole(int(np.count_nonzero(marks[is_overlong] & HAS_PROMPT)), split_conversations, settings)
        is_thinned = packed < uncut - left_over
        out = plan.row_count * self.pad_to if self.pad_to else packed
        tokens = {"in": total - added, "added": added, "padded": out - packed, "cut": total - packed - left_over}
        account = Account(
            split=choice.split,
            samples=len(samples),
            overlong_samples=int(np.count_nonzero(is_overlong)),
            rows=plan.row_count,
            shards=min(settings.shards or 1, plan.row_count),
            tokens={**tokens, "left_over": left_over, "out": out},
            mix=[{**each._asdict(), "repeats": each.taken / (each.available or 1)} for each in choice.ingredients],
            untrained_segments=len(pack(choice.segments, settings).samples) - len(plan.samples) if is_thinned else 0,
            split_conversations=split_conversations,
        )
        del lengths
        if choice.split != settings.largest_split:
            evaluated = {**self.held_out.samples, choice.split: samples[np.isin(samples, plan.samples)]}
            self.held_out = HeldOut(np.union1d(self.held_out.keys, choice.keys), evaluated)
        if self._rule.shuffles_rows:
            plan = plan.reordered(generator(settings.seed, 1).permutation(plan.row_count))
        self.plans.append(plan)
        self.accounts.append(account)


def _require_whole(overlong: int, split: int, settings: ExportSettings) -> None:
    """Refuse to train an answer without its question, unless that was asked for."""
    if split and settings.pack == "concat" and settings.overflow != "split":
        raise UsageError(
            f"--pack concat would cut {counted(split, 'conversation')} at the end of a row, and train answers without "
            "their questions. Use --pack best-fit, or accept that with --overflow split."
        )
    if overlong and not settings.overflow:
        raise UsageError(
            f"--seq-len {settings.seq_len} is too short for {counted(overlong, 'conversation')}. Raise it, or add "
            "--overflow drop or --overflow truncate. --overflow split would train answers without their questions."
        )


def _why_empty(
    choice: Choice, uncut: int, left_over: int, total: int, settings: ExportSettings, is_later_phase: bool
) -> str:
    what = f"The split {choice.split}" if choice.split else "The export"
    if uncut > left_over:
        return f"{what} would be empty: no row would have a trained token. Raise --seq-len."
    if uncut:
        return f"{what} has {uncut:,} tokens, which do not fill one row. Ask for shorter rows."
    if total:
        return f"{what} would be empty: every sample is longer than --seq-len. Raise it, or change --overflow."
    if is_later_phase and choice.split != settings.largest_split:
        return (
            f"{what} would be empty: no store has the samples that the first phase held out. Name one that does, "
            "with the weight 0 if it is not to be trained on."
        )
    if choice.split and not any(each.available for each in choice.ingredients):
        cure = "" if settings.split_by == "text" else ", or add --split-by text"
        return f"{what} would be empty: no sample falls into it by its {settings.split_by}. Raise its share{cure}."
    if any(each.capped for each in choice.ingredients):
        return (
            f"{what} would be empty: the earlier phases took every sample as often as --max-repeats allows. Raise it."
        )
    if all(each.taken_before >= each.available > 0 and not each.wanted for each in choice.ingredients):
        return f"{what} would be empty: the earlier phases used every sample. Give --tokens to repeat some."
    return f"{what} would be empty: it gets no tokens. Raise {'its share or ' if choice.split else ''}--tokens."
