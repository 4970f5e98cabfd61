"""The two passes of a selection, a step at a time: the first judges the samples, and the second copies those that stay.

Any process may do any step. Between the passes, the verdicts wait on the disk.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import ArrayLike, NDArray

from tokenmill.core.columns import Integers
from tokenmill.core.samples import Samples, amounts_of
from tokenmill.curation.criteria import Criterion
from tokenmill.curation.duplicates import Records, Spill, are_equal, keys_of
from tokenmill.curation.removed import Losses, described, removal_lines
from tokenmill.curation.stock import Stock

DUPLICATE = "duplicate"
# A sample that is to go. `reason` is its criterion's place, or for a duplicate the place after the last.
VERDICT = np.dtype([("position", "<i8"), ("match", "<i8"), ("reason", "i1")])
POSITIONS_PER_BUCKET = 1 << 20


class Judged(NamedTuple):
    """The verdicts on a step's samples and, for `--dedup`, the keys of the others."""

    step: range
    verdicts: Records
    keys: Records | None


class Copied(NamedTuple):
    """A step's samples that stay, and the lines and the counts of the others. A dry run has only the counts."""

    step: range
    losses: Losses
    samples: Samples | None = None
    lines: NDArray[np.uint8] | None = None


def verdicts_on(positions: Integers, matches: ArrayLike, reason: int) -> Records:
    verdicts = np.empty(len(positions), VERDICT)
    verdicts["position"], verdicts["match"], verdicts["reason"] = positions, matches, reason
    return verdicts


def verdict_spill(folder: Path) -> Spill:
    return Spill(VERDICT, lambda verdicts: verdicts["position"] // POSITIONS_PER_BUCKET, folder)


def steps_with_verdicts(stock: Stock, spill: Spill) -> Iterator[tuple[range, Records]]:
    held, bucket = np.empty(0, VERDICT), 0
    for step in stock.steps():
        while bucket * POSITIONS_PER_BUCKET < step.stop:
            more, bucket = np.concatenate(list(spill.read(bucket))), bucket + 1
            held = np.concatenate([held, more.take(more["position"].argsort())])
            positions = held["position"].copy()  # which a search would copy each time
        count = positions.searchsorted(step.stop)
        yield step, held[:count]
        held, positions = held[count:], positions[count:]


class Passes:
    """A sample has the first reason that applies, and `--dedup` sees the others."""

    def __init__(self, stock: Stock, criteria: Sequence[Criterion], dedup: bool, unknown_id: int | None) -> None:
        self.stock = stock
        self.criteria = criteria
        self.dedup = dedup
        self.reasons = [*(criterion.reason for criterion in criteria), DUPLICATE]
        self._unknown_id = unknown_id

    def judge(self, step: range) -> Judged:
        positions, verdicts = np.arange(step.start, step.stop), [np.empty(0, VERDICT)]
        for reason, criterion in enumerate(self.criteria):
            matches = criterion.matches(self.stock, positions)
            verdicts.append(verdicts_on(positions[matches >= 0], matches[matches >= 0], reason))
            positions = positions[matches < 0]
        return Judged(step, np.concatenate(verdicts), keys_of(self.stock, positions) if self.dedup else None)

    def count(self, task: tuple[range, Records]) -> Copied:
        step, verdicts = task
        return Copied(step, self._losses(step, self._confirmed(verdicts)))

    def copy(self, task: tuple[range, Records]) -> Copied:
        stock, step, verdicts = self.stock, task[0], self._confirmed(task[1])
        kept = np.delete(np.arange(step.start, step.stop), verdicts["position"] - step.start)
        fields = stock.fields(kept)
        samples = Samples(
            fields,
            np.sum([column.lengths for name, column in fields.items() if name != "mask"], axis=0, dtype=np.int32),
            stock.origins(kept),
            [],
            stock.layout.largest_id,
            {name: crc32(column.data.data) for name, column in fields.items()},
            stock.extras(kept),
        )
        return Copied(step, self._losses(step, verdicts), samples, np.frombuffer(self._lines(verdicts), np.uint8))

    def _confirmed(self, verdicts: Records) -> Records:
        """Return the verdicts without any on a sample that only has the hash of an earlier one."""
        proposed = np.flatnonzero(verdicts["reason"] == len(self.criteria))
        is_equal = are_equal(self.stock, verdicts["position"][proposed], verdicts["match"][proposed])
        return np.delete(verdicts, proposed[~is_equal])

    def _losses(self, step: range, verdicts: Records) -> Losses:
        if not len(verdicts):
            return Losses()
        reasons = np.full(len(step), -1)
        reasons[verdicts["position"] - step.start] = verdicts["reason"]
        fields = self.stock.fields(verdicts["position"], with_tokens=self._unknown_id is not None)
        origins = self.stock.origins(np.arange(step.start, step.stop))
        return Losses.of(origins, reasons, self.reasons, amounts_of(fields, self._unknown_id))

    def _lines(self, verdicts: Records) -> bytes:
        reasons, matches = verdicts["reason"].tolist(), verdicts["match"]
        firsts = iter(described(self.stock, matches[verdicts["reason"] == len(self.criteria)]))
        describe = [*(cache(criterion.describe) for criterion in self.criteria), lambda match: next(firsts)]
        matched = [describe[reason](match) for reason, match in zip(reasons, matches.tolist(), strict=True)]
        return removal_lines(self.stock, verdicts["position"], [self.reasons[each] for each in reasons], matched)
