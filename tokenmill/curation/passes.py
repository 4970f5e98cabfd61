"""The two passes of a selection, a step at a time: the first judges the samples, and the second copies those that stay.

Any process may do any step. Between the passes, the verdicts wait on the disk.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32
from msgspec import Raw, Struct
from msgspec.json import Encoder
from msgspec.structs import astuple
from numpy.typing import ArrayLike, NDArray

from tokenmill.core.columns import Column, Integers, bounds_of, tallied
from tokenmill.core.counts import RowCounts, SampleCounts
from tokenmill.core.samples import Samples, amounts_of
from tokenmill.curation.criteria import Criterion
from tokenmill.curation.duplicates import Records, Spill, are_equal, keys_of
from tokenmill.curation.stock import Stock, as_json, starts_row
from tokenmill.writers.store.manifest import Manifest
from tokenmill.writers.store.names import REMOVED
from tokenmill.writers.store.parts import StoreParts

DUPLICATE = "duplicate"
# A sample that is to go. `reason` is its criterion's place, or for a duplicate the place after the last.
VERDICT = np.dtype([("position", "<i8"), ("match", "<i8"), ("reason", "i1")])
POSITIONS_PER_BUCKET = 1 << 20


class SampleOrigin(Struct, gc=False):
    """A sample of a store that was read. Its names are JSON already: msgspec refuses one that is not UTF-8."""

    store: Raw
    sample: int
    source: Raw
    file: Raw
    row: int
    id: str | None


class _Removal(SampleOrigin, gc=False):
    reason: str
    matched: object


def _columns(stock: Stock, positions: Integers) -> list[Iterable[Any]]:
    origins, stores = stock.origins(positions), stock.store_bounds.searchsorted(positions, "right") - 1
    inputs, sources = stock.manifest.identity.inputs, stock.layout.source_names
    store_names = [as_json(store.path.name) for store in stock.stores]
    files = origins["file"].tolist()
    paths = {file: as_json(inputs[file].path) for file in set(files)}
    return [
        map(store_names.__getitem__, stores.tolist()),
        (positions - stock.store_bounds[stores]).tolist(),
        map(as_json, map(sources.__getitem__, origins["source"].tolist())),
        map(paths.__getitem__, files),
        origins["row"].tolist(),
        _texts(stock.row_ids(positions)) if stock.has_row_ids else [None] * len(positions),
    ]


def _texts(column: Column) -> list[str | None]:
    data, bounds = column.data.tobytes(), bounds_of(column.lengths).tolist()
    return [data[start:stop].decode() or None for start, stop in pairwise(bounds)]


def removed_rows(store: StoreParts) -> Iterator[tuple[str, int]]:
    """Yield the file and the row of each sample that a selection has removed."""
    for part in store.parts:
        if REMOVED in part.head.layout.checksums:
            with (part.path / REMOVED).open("rb") as lines:
                yield from ((removal["file"], removal["row"]) for removal in map(json.loads, lines))


@dataclass
class Losses:
    """What the removed samples amount to. Files and sources are numbers, as in the origins."""

    by_reason: Counter[str] = field(default_factory=Counter)
    from_kept_rows: Counter[str] = field(default_factory=Counter)
    by_file: Counter[int] = field(default_factory=Counter)
    by_source: dict[int, SampleCounts] = field(default_factory=dict)
    rows: Counter[tuple[int, int, str]] = field(default_factory=Counter)  # by file, source and reason

    @classmethod
    def of(
        cls, origins: NDArray[np.void], reasons: Integers, names: Sequence[str], amounts: Sequence[Integers]
    ) -> "Losses":
        """Count the losses of some whole rows. A sample that stays has the reason -1, and no `amounts`."""
        is_removed, row_of = reasons >= 0, starts_row(origins).cumsum() - 1
        in_kept_row = np.bincount(row_of, ~is_removed)[row_of] > 0
        ends_row = starts_row(origins) & ~in_kept_row  # a row has the reason of its first sample
        losses, sources = cls(), origins["source"][is_removed]
        for counter, which in [(losses.by_reason, is_removed), (losses.from_kept_rows, is_removed & in_kept_row)]:
            counter.update({names[reason]: count for (reason,), count in tallied(reasons[which])})
        losses.by_file.update({file: count for (file,), count in tallied(origins["file"][is_removed])})
        fates = tallied(origins["file"][ends_row], origins["source"][ends_row], reasons[ends_row])
        losses.rows.update({(file, source, names[reason]): count for (file, source, reason), count in fates})
        distinct, numbers = np.unique(sources, return_inverse=True)
        sums = np.array([np.bincount(numbers, amount, len(distinct)) for amount in amounts], np.int64)
        losses.by_source = dict(zip(distinct.tolist(), (SampleCounts(*each) for each in sums.T.tolist()), strict=True))
        return losses

    def add(self, other: "Losses") -> None:
        self.by_reason.update(other.by_reason)
        self.from_kept_rows.update(other.from_kept_rows)
        self.by_file.update(other.by_file)
        self.rows.update(other.rows)
        for source, counts in other.by_source.items():
            self.by_source.setdefault(source, SampleCounts()).add_samples(counts)

    def subtract_from(self, manifest: Manifest) -> None:
        statistics, names = manifest.statistics, manifest.layout.source_names
        for source, lost in self.by_source.items():
            own = statistics.sources[names[source]]
            if own.tokens:  # a store does not keep each sample's size as text, so the source's mean stands in
                lost.text_bytes = round(own.text_bytes * lost.tokens / own.tokens)
            statistics.count_samples(names[source], SampleCounts(*(-amount for amount in astuple(lost))))
            if not own.samples:
                del statistics.sources[names[source]]
        for (file, source, reason), count in self.rows.items():
            dropped = RowCounts(kept=-count, dropped={reason: count})
            statistics.count_rows(names[source], dropped)
            manifest.files[file].rows.add(dropped)
        for file, count in self.by_file.items():
            manifest.files[file].samples -= count
        from_kept_rows = Counter(statistics.samples_dropped_from_kept_rows) + self.from_kept_rows
        statistics.samples_dropped_from_kept_rows = dict(sorted(from_kept_rows.items()))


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
        self.stock, self.criteria, self.dedup, self._unknown_id = stock, criteria, dedup, unknown_id
        self.reasons = [*(criterion.reason for criterion in criteria), DUPLICATE]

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
        lengths = (fields["text"].lengths + (fields["prompt"].lengths if "prompt" in fields else 0)).astype(np.int32)
        crc32s = {name: crc32(column.data.data) for name, column in fields.items()}
        samples = Samples(fields, lengths, stock.origins(kept), [], stock.layout.largest_id, crc32s, stock.extras(kept))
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
        firsts = map(SampleOrigin, *_columns(self.stock, matches[verdicts["reason"] == len(self.criteria)]))
        describe = [*(cache(criterion.describe) for criterion in self.criteria), lambda match: next(firsts)]
        matched = [describe[reason](match) for reason, match in zip(reasons, matches.tolist(), strict=True)]
        columns = *_columns(self.stock, verdicts["position"]), [self.reasons[each] for each in reasons], matched
        return Encoder().encode_lines(list(map(_Removal, *columns)))
