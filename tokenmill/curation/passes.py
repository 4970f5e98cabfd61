"""The passes of a selection: what each does with one step of the samples, and one shard's share of the steps.

check ─▶ judge ─▶ keys ─▶ pair ─▶ verdicts ─▶ copy, which compares each proposed pair first
           └───────────────────────▲
"""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.json import Encoder
from numpy.typing import NDArray

from tokenmill.core.columns import Integers, bounds_of, tallied
from tokenmill.core.console import advance, progress, say
from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import ranges
from tokenmill.core.samples import Samples, amounts_of
from tokenmill.core.settings import Removals, SelectOptions
from tokenmill.curation.accounts import Tally
from tokenmill.curation.criteria import REPLACEMENT, ListedIds, NotKept, Unmet, stand_ins
from tokenmill.curation.likeness import KEY, Bucket, Duplicate, Likeness, ListedCopy, NearDuplicate, Pairs
from tokenmill.curation.overlap import Overlap
from tokenmill.curation.scratch import CHECK, COPY, JUDGE, PAIR, Division, Exchange, Scratch
from tokenmill.curation.spill import Records, Spill, joined, records_of
from tokenmill.curation.stock import SampleOrigin, Stock, on_workers
from tokenmill.curation.words import Words
from tokenmill.writers.disk.files import make_folder, write_json
from tokenmill.writers.disk.publishing import require_locks
from tokenmill.writers.store import copying
from tokenmill.writers.store.integrity import checksums_of, require_intact
from tokenmill.writers.store.names import REMOVED, UNFINISHED
from tokenmill.writers.store.parts import StoreParts, parts_in
from tokenmill.writers.store.writer import StoreWriter

CRITERIA = ListedIds, Unmet, NotKept, Overlap

# A sample that is to go or, for a likeness, that is proposed to. `reason` is a place in `Passes.reasons`.
VERDICT = np.dtype([("position", "<i8"), ("match", "<i8"), ("reason", "i1")])
# An item of a criterion's list that some step has seen, and how many samples it has removed there.
FINDING = np.dtype([("item", "<i8"), ("removed", "<i8"), ("reason", "i1")])

KEYS_PER_BUCKET = 1 << 20
_WORK_PER_CHECKPOINT = 20  # at least, as a multiple of the time that the last one took


class _Removal(SampleOrigin, gc=False):
    reason: str
    matched: object
    similarity: float | UnsetType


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
        self.stock, self.workers = stock, options.workers
        self._unknown_id, self._sources = _unknown_id(stock), stock.layout.source_names
        self.criteria = [kind(options, stock) for kind in CRITERIA if kind.option in options.given(Removals)]
        self.listed = next((each for each in self.criteria if isinstance(each, ListedIds)), None)
        self.likenesses: list[Likeness] = [ListedCopy(stock)] * bool(self.listed)
        if options.dedup or options.against:
            self.likenesses.append(Duplicate(stock, within=options.dedup))
        if options.near_dedup:
            self.likenesses.append(NearDuplicate(stock, Words(stock, options.tokenizer), options.near_dedup))
        self.reasons = [each.reason for each in self.criteria] + [each.reason for each in self.likenesses]
        given: JsonObject = {"dedup": options.dedup, "near_dedup": options.near_dedup, "drop_copies": bool(self.listed)}
        given["against"] = [store.path.name for store in stock.against]
        self.record = {name: value for name, value in given.items() if value}
        self.record |= {key: value for each in self.criteria for key, value in each.record.items()}

    def judge(self, step: range) -> Iterator[tuple[range, dict[str, Records]]]:
        """Yield the records for each exchange: the criteria's verdicts and findings, and the other samples' keys."""
        positions, verdicts, findings = np.arange(step.start, step.stop), [np.empty(0, VERDICT)], [np.empty(0, FINDING)]
        for reason, criterion in enumerate(self.criteria if step.start >= 0 else ()):
            matches, causes, seen = criterion.matches(positions)
            verdicts.append(records_of(VERDICT, positions[matches >= 0], matches[matches >= 0], reason))
            items, counts = np.unique(np.append(np.unique(seen), causes), return_counts=True)
            findings.append(records_of(FINDING, items, counts - 1, reason))
            positions = positions[matches < 0]
        listed = verdicts[1]["position"] if self.listed and step.start >= 0 else positions[:0]
        keys = {each.reason: each.keys(positions, listed) for each in self.likenesses}
        yield step, {"verdicts": joined(verdicts), "findings": joined(findings), **keys}

    def count(self, task: tuple[range, Records]) -> Iterator[Copied]:
        step, verdicts = task
        yield self._counted(step, self._confirmed(verdicts)[0])

    def copy(self, task: tuple[range, Records], first_file: int | None) -> Iterator[Copied]:
        """For a shard, `first_file` is the one that its part counts from."""
        stock, step, (verdicts, similarities) = self.stock, task[0], self._confirmed(task[1])
        positions = np.delete(np.arange(step.start, step.stop), verdicts["position"] - step.start)
        samples, kept = stock.samples(step, positions), None
        if first_file is not None:
            kept = Tally.of_kept(samples.origins, amounts_of(samples.fields, self._unknown_id), self._sources)
            samples.origins["file"] -= np.uint32(first_file)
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
        return Copied(step, removed, Tally.of_removed(origins, reasons, self.reasons, amounts, self._sources))

    def _lines(self, verdicts: Records, similarities: dict[int, float]) -> bytes:
        positions, reasons, matches = verdicts["position"], verdicts["reason"].tolist(), verdicts["match"]
        others = map(SampleOrigin, *self.stock.described(matches[verdicts["reason"] >= len(self.criteria)]))
        describe = [cache(each.describe) for each in self.criteria] + [lambda _: next(others)] * len(self.likenesses)
        matched = [describe[reason](match) for reason, match in zip(reasons, matches.tolist(), strict=True)]
        figures = [similarities.get(position, UNSET) for position in positions.tolist()]
        columns = *self.stock.described(positions), [self.reasons[each] for each in reasons], matched, figures
        return Encoder().encode_lines(list(map(_Removal, *columns)))


class Shard:
    """Runs the passes of the shard `number`, with checkpoints. It writes into `folder`, or in a dry run nowhere."""

    def __init__(self, passes: Passes, scratch: Scratch, division: Division, number: int, folder: Path | None) -> None:
        self._passes, self._stock, self._scratch, self._division = passes, passes.stock, scratch, division
        self._number, self._folder, self._workers = number, folder, passes.workers
        self.progress = scratch.progress(number)
        self._checksums = checksums_of(parts_in([*self._stock.stores, *self._stock.against]))
        self._bytes_per_pass = sum(each.bytes for each in self._checksums.values()) // division.count
        self.progress.total_bytes = self._bytes_per_pass * len(division.passes)
        self._spills: dict[str, Spill] = {}
        self._writer: StoreWriter | None = None
        self._due = 0.0

        exchange, count = partial(Exchange, scratch, division.count), division.count
        exchanges = [exchange("stand_ins", REPLACEMENT), exchange("findings", FINDING)]
        for each in passes.likenesses:
            buckets = (len(self._stock) - self._stock.first) * each.keys_per_sample // count // KEYS_PER_BUCKET + 1
            exchanges.append(exchange(each.reason, KEY, buckets, partial(_bucket_of_keys, buckets * count)))
        self._bucket_size = KEYS_PER_BUCKET // max((each.keys_per_sample for each in passes.likenesses), default=1)
        buckets = int(np.diff(division.cuts).max()) // self._bucket_size + 1
        exchanges.append(exchange("verdicts", VERDICT, buckets, partial(self._bucket_of_verdicts, buckets)))
        self._exchanges = {each.name: each for each in exchanges}

    def run(self, only_pass: str | None = None) -> bool:
        """Run the passes that are left, as far as the other shards have got, and tell whether that was all of them."""
        own, number, names, count = self.progress, self._number, self._division.passes, self._division.count
        if (own.passes_done or own.reached) and own.passes_done < len(names) and not self._division.is_sharded:
            say(f"Resuming the selection in its pass {names[own.passes_done]}.")
        with progress(own.total_bytes, own.done_bytes):
            for name in names[own.passes_done : names.index(only_pass or COPY) + 1]:
                if late := self._scratch.late_shards(count, own.passes_done, waits=not only_pass):
                    previous = names[own.passes_done - 1]
                    problem = f"Shards {ranges(late)} of {count} have not finished the pass {previous}."
                    if only_pass:
                        raise TokenmillError(f"{problem} Run them first.")
                    say(f"{problem} Run them, and then shard {number} again.")
                    break
                self._run_pass(name)
                if self._division.is_sharded:
                    say(f"Shard {number} of {count} has finished the pass {name}.")
        return own.passes_done == len(names)

    def gather_findings(self) -> None:
        with self._exchanges["findings"].received(0) as spill:
            for findings in spill.read(0):
                for reason, criterion in enumerate(self._passes.criteria):
                    own = findings[findings["reason"] == reason]
                    criterion.note(own["item"], own["removed"])

    def _run_pass(self, name: str) -> None:
        own, self._due = self.progress, time.monotonic() + copying.CHECKPOINT_INTERVAL_S
        with ExitStack() as self._open:
            {CHECK: self._check, JUDGE: self._judge, PAIR: self._pair, COPY: self._copy}[name]()
            own.passes_done, own.reached = own.passes_done + 1, None
            own.done_bytes = self._bytes_per_pass * own.passes_done
            self._save()
        self._spills, self._writer = {}, None

    def _check(self) -> None:
        """Check a share of the stores' files. The first shard also follows a takedown through earlier selections."""
        starts = bounds_of(np.array([each.bytes for each in self._checksums.values()]))[:-1]
        require_intact(dict(compress(self._checksums.items(), starts // (self._bytes_per_pass + 1) == self._number)))
        if (listed := self._passes.listed) and self._number == 0 and any(listed.earlier_removals()):
            require_intact(checksums_of(self._stock.parts, REMOVED.__eq__))
            with tempfile.TemporaryFile(dir=self._scratch.folder) as file:
                replacements = Spill(file, REPLACEMENT, 1)
                for records, _ in on_workers(listed.replacements_in, listed.earlier_removals(), self._workers):
                    replacements.add(records, np.zeros(len(records), np.uint8))
                replacements.flush()
                for records in stand_ins(replacements):
                    listed.require_within_reach(records)
                    self._send("stand_ins", records)

    def _judge(self) -> None:
        if self._passes.listed:
            with self._exchanges["stand_ins"].received(0) as spill:
                self._passes.listed.use(joined(spill.read(0)))
        share = range(*self._division.judged_cuts[self._number : self._number + 2])
        steps = self._stock.steps(self._left_of(share))
        for (step, judged), _ in on_workers(self._passes.judge, steps, self._workers):
            for name, records in judged.items():
                self._send(name, records)
            self._reach(step.stop, share)

    def _pair(self) -> None:
        likenesses, buckets = self._passes.likenesses, list[tuple[Likeness, Bucket]]()
        for each in likenesses:
            spill = self._open.enter_context(self._exchanges[each.reason].received(self._number))
            buckets += [(each, partial(spill.read, bucket)) for bucket in range(spill.buckets)]

        def propose(number: int) -> Iterator[tuple[int, Records]]:
            likeness, bucket = buckets[number]
            for positions, matches, _ in likeness.proposed(bucket):
                yield number, records_of(VERDICT, positions, matches, self._passes.reasons.index(likeness.reason))

        share, current = range(len(buckets)), None
        workers = self._workers if len(buckets) > len(likenesses) else 0  # which spares a small store the forks
        for (number, proposals), _ in on_workers(propose, self._left_of(share), workers):
            if number != current:
                self._reach(current := number, share)
            self._send("verdicts", proposals)

    def _copy(self) -> None:
        stock, own = self._stock, self.progress
        share = range(*self._division.cuts[self._number : self._number + 2])
        for each in self._passes.likenesses:
            self._scratch.path(self._number, f".{each.reason}").unlink(missing_ok=True)
        work = self._passes.count
        if self._folder:
            make_folder(self._folder / UNFINISHED)
            self._writer = self._open.enter_context(closing(StoreWriter(self._folder, own.layout or stock.layout)))
            if not own.layout:
                self._copy_records(self._writer, share)
            first_file = stock.file_before(share.start) if self._division.is_sharded else None
            work = partial(self._passes.copy, first_file=first_file)
        verdicts = self._open.enter_context(self._exchanges["verdicts"].received(self._number))
        for copied, lease in on_workers(work, self._steps_with_verdicts(share, verdicts), self._workers):
            if self._writer and copied.samples is not None and copied.lines is not None:
                self._writer.append(copied.samples, lease)
                self._writer.file(REMOVED).append(copied.lines)
            own.removed = dict(Counter(own.removed) + copied.removed)
            own.change.add(copied.change)
            if copied.kept:
                own.kept.add(copied.kept)
            self._reach(copied.step.stop, share)
        if self._writer and self._division.is_sharded:  # or the last shard would write those of all
            self._save()
            self._writer.write_pickles()

    def _copy_records(self, writer: StoreWriter, share: range) -> None:
        """Copy the tokenizer, and what earlier selections have removed from the parts that begin in this share."""
        for name in ("lengths", "origins", REMOVED):  # which a part has even if it stays empty
            writer.file(name)
        copying.copy_files(next(filter(len, self._stock.parts)), writer, copying.is_of_tokenizer)
        for start, part in self._stock.starts:
            if part in self._stock.parts and min(start, len(self._stock) - 1) in share:
                copying.copy_files(part, writer, REMOVED.__eq__)

    def _steps_with_verdicts(self, share: range, spill: Spill) -> Iterator[tuple[range, Records]]:
        left, held = self._left_of(share), np.empty(0, VERDICT)
        bucket = (left.start - share.start) // self._bucket_size
        for step in self._stock.steps(left):
            while share.start + bucket * self._bucket_size < step.stop:
                more, bucket = joined(spill.read(bucket)), bucket + 1
                held = joined([held, more.take(more["position"].argsort())])
                positions = held["position"].copy()  # which a search would copy each time
            start, stop = positions.searchsorted([step.start, step.stop])
            yield step, held[start:stop]
            held, positions = held[stop:], positions[stop:]

    def _bucket_of_verdicts(self, buckets: int, verdicts: Records) -> Integers:
        cuts, positions = np.array(self._division.cuts), verdicts["position"]
        shards = cuts.searchsorted(positions, "right") - 1
        return shards * buckets + (positions - cuts[shards]) // self._bucket_size

    def _send(self, name: str, records: Records) -> None:
        if len(records):
            if name not in self._spills:
                self._spills[name] = self._open.enter_context(closing(self._exchanges[name].open(self._number, "r+b")))
            self._exchanges[name].send(self._spills[name], records)

    def _left_of(self, share: range) -> range:
        return share if self.progress.reached is None else range(self.progress.reached, share.stop)

    def _reach(self, reached: int, share: range) -> None:
        own, started = self.progress, time.monotonic()
        done_bytes = int(self._bytes_per_pass * (own.passes_done + (reached - share.start) / len(share)))
        advance(done_bytes - own.done_bytes)
        own.reached, own.done_bytes = reached, done_bytes
        if started >= self._due:
            self._save()
            took_s = time.monotonic() - started
            self._due = started + max(copying.CHECKPOINT_INTERVAL_S, _WORK_PER_CHECKPOINT * took_s)

    def _save(self) -> None:
        self.progress.spill_bytes |= {name: spill.sync() for name, spill in self._spills.items()}
        if self._writer:
            self.progress.layout = self._writer.flush()
        require_locks()
        write_json(self._scratch.path(self._number, ".json"), self.progress)


def _bucket_of_keys(buckets: int, keys: Records) -> Integers:
    return ((keys["hash"] >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)).astype(np.intp)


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
