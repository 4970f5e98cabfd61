"""What a selection does with one step of its samples. Any process may do any step.

judge ─▶ keys ─▶ pair ─▶ verdicts ─▶ copy, which compares each proposed pair first
  └───────────────────────▲
"""

import json
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32
from msgspec import UNSET, UnsetType
from msgspec.json import Encoder
from numpy.typing import NDArray

from tokenmill.core.columns import tallied
from tokenmill.core.options import JsonObject
from tokenmill.core.samples import Samples, amounts_of
from tokenmill.core.settings import Removals, SelectOptions
from tokenmill.curation.accounts import Tally
from tokenmill.curation.criteria import NotKept, Unmet
from tokenmill.curation.likeness import Duplicate, Likeness, ListedCopy, NearDuplicate, Pairs
from tokenmill.curation.overlap import Overlap
from tokenmill.curation.spill import Records, joined, records_of
from tokenmill.curation.stock import SampleOrigin, Stock
from tokenmill.curation.takedown import ListedIds
from tokenmill.curation.words import Words
from tokenmill.writers.store.names import REMOVED
from tokenmill.writers.store.parts import StoreParts

CRITERIA = ListedIds, Unmet, NotKept, Overlap

# A sample that is to go or, for a likeness, that is proposed to. `reason` is a place in `Passes.reasons`.
VERDICT = np.dtype([("position", "<i8"), ("match", "<i8"), ("reason", "i1")])
# An item of a criterion's list that some step has seen, and how many samples it has removed there.
FINDING = np.dtype([("item", "<i8"), ("removed", "<i8"), ("reason", "i1")])


class _Removal(SampleOrigin, gc=False):
    reason: str
    matched: object
    similarity: float | UnsetType


class Judged(NamedTuple):
    """The verdicts on a step's samples, and for each likeness the keys of the others."""

    step: range
    verdicts: Records
    findings: Records
    keys: list[Records]


class Copied(NamedTuple):
    """A step's samples that stay, and the lines and the counts of the others. A dry run has only the counts."""

    step: range
    removed: Counter[str]
    change: Tally
    samples: Samples | None = None
    lines: NDArray[np.uint8] | None = None
    kept: Tally | None = None  # for a part's own manifest


class Passes:
    """A sample has the first reason that applies. The likenesses see the samples that the criteria leave."""

    def __init__(self, options: SelectOptions, stock: Stock) -> None:
        self.stock, self._options, self._unknown_id = stock, options, _unknown_id(stock)
        self.criteria = [kind(options, stock) for kind in CRITERIA if kind.option in options.given(Removals)]
        self.listed = next((each for each in self.criteria if isinstance(each, ListedIds)), None)
        self.likenesses: list[Likeness] = [ListedCopy(stock)] * bool(self.listed)
        if options.dedup or options.against:
            self.likenesses.append(Duplicate(stock, within=options.dedup))
        if options.near_dedup:
            self.likenesses.append(NearDuplicate(stock, Words(stock, options.tokenizer), options.near_dedup))
        self.reasons = [each.reason for each in self.criteria] + [each.reason for each in self.likenesses]

    @property
    def record(self) -> JsonObject:
        options = self._options
        given: JsonObject = {"dedup": options.dedup, "near_dedup": options.near_dedup, "drop_copies": bool(self.listed)}
        given["against"] = [store.path.name for store in self.stock.against]
        record = {name: value for name, value in given.items() if value}
        return record | {key: value for each in self.criteria for key, value in each.record.items()}

    def judge(self, step: range) -> Iterator[Judged]:
        positions, verdicts, findings = np.arange(step.start, step.stop), [np.empty(0, VERDICT)], [np.empty(0, FINDING)]
        for reason, criterion in enumerate(self.criteria if step.start >= 0 else ()):
            matches, causes, seen = criterion.matches(positions)
            verdicts.append(records_of(VERDICT, positions[matches >= 0], matches[matches >= 0], reason))
            items, counts = np.unique(np.append(np.unique(seen), causes), return_counts=True)
            findings.append(records_of(FINDING, items, counts - 1, reason))
            positions = positions[matches < 0]
        listed = verdicts[1]["position"] if self.listed and step.start >= 0 else positions[:0]
        yield Judged(
            step, joined(verdicts), joined(findings), [each.keys(positions, listed) for each in self.likenesses]
        )

    def proposals(self, likeness: Likeness, pairs: Pairs) -> Records:
        return records_of(VERDICT, pairs.positions, pairs.matches, len(self.criteria) + self.likenesses.index(likeness))

    def count(self, task: tuple[range, Records]) -> Iterator[Copied]:
        step, verdicts = task
        yield self._counted(step, self._confirmed(verdicts)[0])

    def copy(self, task: tuple[range, Records], first_file: int | None) -> Iterator[Copied]:
        """For a shard, `first_file` is the one that its part counts from."""
        stock, step, (verdicts, similarities) = self.stock, task[0], self._confirmed(task[1])
        positions = np.delete(np.arange(step.start, step.stop), verdicts["position"] - step.start)
        fields, origins, kept = stock.fields(positions), stock.origins(positions), None
        if first_file is not None:
            kept = Tally.of_kept(origins, amounts_of(fields, self._unknown_id), stock.layout.source_names)
            origins["file"] -= np.uint32(first_file)
        lengths = (fields["text"].lengths + (fields["prompt"].lengths if "prompt" in fields else 0)).astype(np.int32)
        crc32s = {name: crc32(column.data.data) for name, column in fields.items()}
        samples = Samples(fields, lengths, origins, [], stock.layout.largest_id, crc32s, stock.extras(positions))
        samples.columns = stock.columns(step, positions)
        lines = np.frombuffer(self._lines(verdicts, similarities), np.uint8)
        yield self._counted(step, verdicts)._replace(samples=samples, lines=lines, kept=kept)

    def _confirmed(self, verdicts: Records) -> tuple[Records, dict[int, float]]:
        """Return one verdict that holds for each sample that goes, in order; and by position, any similarities."""
        confirmed, similarities = verdicts[verdicts["reason"] < len(self.criteria)], dict[int, float]()
        for reason, likeness in enumerate(self.likenesses, len(self.criteria)):
            own = verdicts[(verdicts["reason"] == reason) & ~np.isin(verdicts["position"], confirmed["position"])]
            if len(own):
                positions, matches, figures = likeness.confirmed(Pairs(own["position"], own["match"]))
                confirmed = joined([confirmed, records_of(VERDICT, positions, matches, reason)])
                if figures is not None:
                    similarities.update(zip(positions.tolist(), figures.round(4).tolist(), strict=True))
        return confirmed.take(confirmed["position"].argsort()), similarities

    def _counted(self, step: range, verdicts: Records) -> Copied:
        removed = Counter({self.reasons[reason]: count for (reason,), count in tallied(verdicts["reason"])})
        if not removed:
            return Copied(step, removed, Tally())
        stock, reasons = self.stock, np.full(len(step), -1)
        reasons[verdicts["position"] - step.start] = verdicts["reason"]
        fields = stock.fields(verdicts["position"], with_tokens=self._unknown_id is not None)
        origins, amounts = stock.origins(np.arange(step.start, step.stop)), amounts_of(fields, self._unknown_id)
        return Copied(
            step, removed, Tally.of_removed(origins, reasons, self.reasons, amounts, stock.layout.source_names)
        )

    def _lines(self, verdicts: Records, similarities: dict[int, float]) -> bytes:
        positions, reasons, matches = verdicts["position"], verdicts["reason"].tolist(), verdicts["match"]
        others = map(SampleOrigin, *self.stock.described(matches[verdicts["reason"] >= len(self.criteria)]))
        describe = [cache(each.describe) for each in self.criteria] + [lambda _: next(others)] * len(self.likenesses)
        matched = [describe[reason](match) for reason, match in zip(reasons, matches.tolist(), strict=True)]
        figures = [similarities.get(position, UNSET) for position in positions.tolist()]
        columns = *self.stock.described(positions), [self.reasons[each] for each in reasons], matched, figures
        return Encoder().encode_lines(list(map(_Removal, *columns)))


def removed_rows(store: StoreParts) -> Iterator[tuple[str, int]]:
    """Yield the file and the row of each sample that a selection has removed."""
    for part in store.parts:
        if REMOVED in part.head.layout.checksums:
            with (part.path / REMOVED).open("rb") as lines:
                yield from ((removal["file"], removal["row"]) for removal in map(json.loads, lines))


def _unknown_id(stock: Stock) -> int | None:
    """Return the id of the unknown token, if the stores have counted any."""
    path = stock.stores[0].tokenizer_path
    if not (path and stock.manifest.statistics.unknown_tokens):
        return None
    from tokenmill.workers.tokenizers.loading import load_tokenizer

    return load_tokenizer(path, engine="reference").unknown_id
