"""A selection's accounts: what it changes in those of its stores, and each shard's share of the result."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct, field
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from tokenmill.core.columns import Integers, tallied
from tokenmill.core.counts import FileCounts, RowCounts, SampleCounts, Statistics
from tokenmill.curation.spill import Records
from tokenmill.writers.store.identity import Cut, ShardRange
from tokenmill.writers.store.manifest import Manifest


def starts_row(origins: Records) -> NDArray[np.bool_]:
    """Tell which of consecutive samples are the first of their rows."""
    files, rows = origins["file"], origins["row"]
    return np.append(True, (files[1:] != files[:-1]) | (rows[1:] != rows[:-1]))[: len(origins)]


class Tally(Struct):
    """Counts that can be added to a manifest's. Files are numbers, as in the origins."""

    statistics: Statistics = field(default_factory=Statistics)
    files: dict[int, FileCounts] = {}

    @classmethod
    def of_kept(cls, origins: Records, amounts: Sequence[Integers], sources: Sequence[str]) -> "Tally":
        """Count some samples, and their rows as read and kept."""
        tally, firsts = cls(), origins[starts_row(origins)]
        tally._count_samples(origins, amounts, sources, 1)
        for (file, source), count in tallied(firsts["file"], firsts["source"]):
            tally._count_rows(file, sources[source], RowCounts(count, count))
        return tally

    @classmethod
    def of_removed(
        cls,
        origins: Records,
        reasons: Integers,
        names: Sequence[str],
        amounts: Sequence[Integers],
        sources: Sequence[str],
    ) -> "Tally":
        """Count what some whole rows lose. A sample that stays has the reason -1, and no `amounts`."""
        tally, is_removed, is_first = cls(), reasons >= 0, starts_row(origins)
        row_of = is_first.cumsum() - 1
        tally._count_samples(origins[is_removed], amounts, sources, -1)
        in_kept_row = np.bincount(row_of, ~is_removed)[row_of] > 0
        ends_row = is_first & ~in_kept_row  # a row has the reason of its first sample
        fates = tallied(origins["file"][ends_row], origins["source"][ends_row], reasons[ends_row])
        for (file, source, reason), count in fates:
            tally._count_rows(file, sources[source], RowCounts(kept=-count, dropped={names[reason]: count}))
        from_kept_rows = tallied(reasons[is_removed & in_kept_row])
        tally.statistics.samples_dropped_from_kept_rows = {names[each]: count for (each,), count in from_kept_rows}
        return tally

    def add(self, other: "Tally") -> None:
        self.statistics.add(other.statistics)
        for file, counts in other.files.items():
            self._file(file).add(counts)

    def add_to(self, manifest: Manifest) -> None:
        statistics = manifest.statistics
        for source, counts in self.statistics.sources.items():
            own = statistics.sources[source]
            if own.tokens:  # a store does not keep each sample's size as text, so the source's mean stands in
                bytes_of_text = round(own.text_bytes * counts.tokens / own.tokens)
                self.statistics.count_samples(source, SampleCounts(text_bytes=bytes_of_text))
        statistics.add(self.statistics)
        statistics.sources = {source: counts for source, counts in statistics.sources.items() if counts.samples}
        for file, own_counts in self.files.items():
            manifest.files[file].add(own_counts)

    def _count_samples(self, origins: Records, amounts: Sequence[Integers], sources: Sequence[str], sign: int) -> None:
        distinct, numbers = np.unique(origins["source"], return_inverse=True)
        sums = np.array([sign * np.bincount(numbers, amount, len(distinct)) for amount in amounts], np.int64)
        for source, counts in zip(distinct.tolist(), sums.T.tolist(), strict=True):
            self.statistics.count_samples(sources[source], SampleCounts(*counts))
        for (file,), count in tallied(origins["file"]):
            self._file(file).samples += sign * count

    def _count_rows(self, file: int, source: str, rows: RowCounts) -> None:
        self.statistics.count_rows(source, rows)
        self._file(file).rows.add(rows)

    def _file(self, number: int) -> FileCounts:
        return self.files.setdefault(number, FileCounts.zero())


def divided(whole: Manifest, kept: Sequence[Tally], first_files: Sequence[int], digest: str) -> Iterator[Manifest]:
    """Yield the manifests of the parts that have those samples, so that they join up to `whole`, which is used up.

    Each part's first file is the last of the part before. A file's other rows count in its last part, so that no
    row's number is shifted. The statistics of all other rows count in one part.
    """
    rest, identity, count = whole.statistics, whole.identity, len(kept)
    for tally in kept:
        for source, samples in tally.statistics.sources.items():
            rest.count_samples(source, SampleCounts(*(-amount for amount in astuple(samples))))
        for source, rows in tally.statistics.rows_by_source.items():
            rest.count_rows(source, RowCounts(-rows.read, -rows.kept))
        for file, own in tally.files.items():
            whole.files[file].add(FileCounts(0, 0, -own.samples, RowCounts(-own.rows.read, -own.rows.kept)))
    holder = next(shard for shard, tally in enumerate(kept) if rest.rows.read or tally.statistics.rows.read)
    kept[holder].statistics.add(rest)  # a reader passes over a part of no rows

    cuts = [Cut(), *(Cut(file, piece=1) for file in first_files[1:]), Cut(len(whole.files))]
    for shard, tally in enumerate(kept):
        start, stop = cuts[shard : shard + 2]
        files = [tally.files.get(file, FileCounts.zero()) for file in range(start.file, stop.file + stop.piece)]
        for own, others in zip(files, whole.files[start.file : stop.file], strict=False):
            own.add(others)
        own_identity = replace(
            identity,
            inputs=identity.inputs[start.file : stop.file + stop.piece],
            shard_range=ShardRange(shard=shard, shards=count, start=start, stop=stop, digest=digest),
            forced_resumes=identity.forced_resumes * (shard == 0),
            selections=identity.selections * (shard == holder),
            skipped=identity.skipped if shard == holder else {},
        )
        yield replace(whole, identity=own_identity, statistics=tally.statistics, files=files)
