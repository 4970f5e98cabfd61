"""Takes the removed samples out of a store's counts, so that those still add up from the raw rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from tokenmill.core.columns import Integers
from tokenmill.core.counts import RowCounts, SampleCounts
from tokenmill.curation.stock import starts_row
from tokenmill.writers.store.manifest import Manifest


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
            counter.update({names[reason]: count for (reason,), count in _tallied(reasons[which])})
        losses.by_file.update({file: count for (file,), count in _tallied(origins["file"][is_removed])})
        fates = _tallied(origins["file"][ends_row], origins["source"][ends_row], reasons[ends_row])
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


def _tallied(*columns: Integers) -> Iterator[tuple[list[int], int]]:
    """Yield each combination of the columns' values that occurs, and how often it does."""
    shape = [int(column.max(initial=0)) + 1 for column in columns]
    distinct, counts = np.unique(np.ravel_multi_index(columns, shape), return_counts=True)
    return zip(np.column_stack(np.unravel_index(distinct, shape)).tolist(), counts.tolist(), strict=True)
