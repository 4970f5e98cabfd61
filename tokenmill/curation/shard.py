"""One shard's share of each pass of a selection, with its checkpoints. A selection without shards has one."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from tokenmill.core.columns import Integers, bounds_of
from tokenmill.core.console import advance, progress, say
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import ranges
from tokenmill.curation.exchange import Exchange
from tokenmill.curation.likeness import KEY
from tokenmill.curation.mapping import on_workers
from tokenmill.curation.passes import FINDING, VERDICT, Passes
from tokenmill.curation.scratch import CHECK, COPY, JUDGE, PAIR, Division, Progress, Scratch
from tokenmill.curation.spill import Records, Spill, joined
from tokenmill.curation.stock import Stock
from tokenmill.curation.takedown import REPLACEMENT, stand_ins
from tokenmill.writers.disk.files import make_folder, write_json
from tokenmill.writers.disk.publishing import require_locks
from tokenmill.writers.store import copying
from tokenmill.writers.store.integrity import checksums_of, require_intact
from tokenmill.writers.store.names import REMOVED, UNFINISHED
from tokenmill.writers.store.parts import parts_in
from tokenmill.writers.store.writer import StoreWriter

KEYS_PER_BUCKET = 1 << 20
_WORK_PER_CHECKPOINT = 20  # at least, as a multiple of the time that the last one took


class Shard:
    """Runs the passes of the shard `number`. It writes its samples into `folder`, or in a dry run nowhere."""

    def __init__(
        self,
        passes: Passes,
        scratch: Scratch,
        division: Division,
        number: int,
        folder: Path | None,
        workers: int | None,
    ) -> None:
        self._passes, self._stock, self._scratch, self._division = passes, passes.stock, scratch, division
        self._number, self._folder, self._workers = number, folder, workers
        self.progress = scratch.progress(number)
        self._checksums = checksums_of(parts_in([*self._stock.stores, *self._stock.against]))
        self._bytes_per_pass = sum(each.bytes for each in self._checksums.values()) // division.count
        self.progress.total_bytes = self._bytes_per_pass * len(division.passes)
        self._spills: dict[str, Spill] = {}
        self._writer: StoreWriter | None = None
        self._due = 0.0

        exchange, count = partial(Exchange, scratch, division.count), division.count
        self._stand_ins, self._findings = exchange("stand_ins", REPLACEMENT), exchange("findings", FINDING)
        self._keys = []
        for each in passes.likenesses:
            buckets = (len(self._stock) - self._stock.first) * each.keys_per_sample // count // KEYS_PER_BUCKET + 1
            self._keys.append(exchange(each.reason, KEY, buckets, partial(_bucket_of_keys, buckets * count)))
        self._bucket_size = KEYS_PER_BUCKET // max((each.keys_per_sample for each in passes.likenesses), default=1)
        buckets = int(np.diff(division.cuts).max()) // self._bucket_size + 1
        self._verdicts = exchange("verdicts", VERDICT, buckets, self._bucket_of_verdicts)

    def run(self, only_pass: str | None = None) -> bool:
        """Run the passes that are left, as far as the other shards have got, and tell whether that was all of them."""
        own, number, names, count = self.progress, self._number, self._division.passes, self._division.count
        if (own.passes_done or own.reached) and own.passes_done < len(names) and not self._division.is_sharded:
            say(f"Resuming the selection in its pass {names[own.passes_done]}.")
        with progress(own.total_bytes, own.done_bytes):
            for name in names[own.passes_done : names.index(only_pass or COPY) + 1]:
                if late := self._scratch.late_shards(count, own.passes_done, waits=not only_pass):
                    problem = (
                        f"Shards {ranges(late)} of {count} have not finished the pass {names[own.passes_done - 1]}."
                    )
                    if only_pass:
                        raise TokenmillError(f"{problem} Run them first.")
                    say(f"{problem} Run them, and then shard {number} again.")
                    break
                self._run_pass(name)
                if self._division.is_sharded:
                    say(f"Shard {number} of {count} has finished the pass {name}.")
        return own.passes_done == len(names)

    def gather_findings(self, shards: Sequence[Progress]) -> None:
        with self._findings.received(0, shards) as spill:
            for findings in spill.read(0):
                for reason, criterion in enumerate(self._passes.criteria):
                    own = findings[findings["reason"] == reason]
                    criterion.note(own["item"], own["removed"])

    def _run_pass(self, name: str) -> None:
        own, self._due = self.progress, time.monotonic() + copying.CHECKPOINT_INTERVAL_S
        with ExitStack() as self._open:
            shards = self._scratch.progress_of_all(self._division.count)
            {CHECK: self._check, JUDGE: self._judge, PAIR: self._pair, COPY: self._copy}[name](shards)
            own.passes_done, own.reached = own.passes_done + 1, None
            own.done_bytes = self._bytes_per_pass * own.passes_done
            self._save()
        self._spills, self._writer = {}, None

    def _check(self, shards: Sequence[Progress]) -> None:
        """Check a share of the stores' files. The first shard also follows a takedown through earlier selections."""
        starts = bounds_of(np.array([each.bytes for each in self._checksums.values()]))[:-1]
        owners = (starts // (self._bytes_per_pass + 1)).tolist()
        require_intact(
            dict(each for each, by in zip(self._checksums.items(), owners, strict=True) if by == self._number)
        )
        if (listed := self._passes.listed) and self._number == 0 and any(listed.earlier_removals()):
            require_intact(checksums_of(self._stock.parts, REMOVED.__eq__))
            with tempfile.TemporaryFile(dir=self._scratch.folder) as file:
                replacements = Spill(file, REPLACEMENT, 1)
                for records, _ in on_workers(listed.replacements_in, listed.earlier_removals(), self._workers):
                    replacements.add(records, np.zeros(len(records), np.uint8))
                replacements.flush()
                for records in stand_ins(replacements):
                    listed.require_within_reach(records)
                    self._send(self._stand_ins, records)

    def _judge(self, shards: Sequence[Progress]) -> None:
        if self._passes.listed:
            with self._stand_ins.received(0, shards) as spill:
                self._passes.listed.use(joined(spill.read(0)))
        share = range(*self._division.judged_cuts[self._number : self._number + 2])
        for judged, _ in on_workers(self._passes.judge, self._stock.steps(self._left_of(share)), self._workers):
            exchanges = [self._verdicts, self._findings, *self._keys]
            for exchange, records in zip(exchanges, [judged.verdicts, judged.findings, *judged.keys], strict=True):
                self._send(exchange, records)
            self._reach(judged.step.stop, share)

    def _pair(self, shards: Sequence[Progress]) -> None:
        spills = [self._open.enter_context(each.received(self._number, shards)) for each in self._keys]
        buckets = [(kind, bucket) for kind, each in enumerate(self._keys) for bucket in range(each.buckets)]

        def propose(number: int) -> Iterator[tuple[int, Records]]:
            kind, bucket = buckets[number]
            likeness = self._passes.likenesses[kind]
            for pairs in likeness.proposed(partial(spills[kind].read, bucket)):
                yield number, self._passes.proposals(likeness, pairs)

        share, current = range(len(buckets)), None
        workers = self._workers if len(buckets) > len(spills) else 0  # which spares a small store the forks
        for (number, proposals), _ in on_workers(propose, self._left_of(share), workers):
            if number != current:
                self._reach(current := number, share)
            self._send(self._verdicts, proposals)

    def _copy(self, shards: Sequence[Progress]) -> None:
        stock, own = self._stock, self.progress
        share = range(*self._division.cuts[self._number : self._number + 2])
        for each in self._keys:
            self._scratch.path(self._number, f".{each.name}").unlink(missing_ok=True)
        work = self._passes.count
        if self._folder:
            make_folder(self._folder / UNFINISHED)
            self._writer = self._open.enter_context(closing(StoreWriter(self._folder, own.layout or stock.layout)))
            if not own.layout:
                self._copy_records(self._writer, share)
            first_file = file_before(stock, share.start) if self._division.is_sharded else None
            work = partial(self._passes.copy, first_file=first_file)
        verdicts = self._open.enter_context(self._verdicts.received(self._number, shards))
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

    def _bucket_of_verdicts(self, verdicts: Records) -> Integers:
        cuts, positions = np.array(self._division.cuts), verdicts["position"]
        shards = cuts.searchsorted(positions, "right") - 1
        return shards * self._verdicts.buckets + (positions - cuts[shards]) // self._bucket_size

    def _send(self, exchange: Exchange, records: Records) -> None:
        if not len(records):
            return
        if exchange.name not in self._spills:
            spill = exchange.open(self._number, self.progress, "r+b")
            self._spills[exchange.name] = self._open.enter_context(closing(spill))
        exchange.send(self._spills[exchange.name], records)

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


def file_before(stock: Stock, position: int) -> int:
    """Return the file from which the part that begins at this position counts."""
    return int(stock.origins(np.array([position - 1]))["file"][0]) if position else 0


def _bucket_of_keys(buckets: int, keys: Records) -> Integers:
    return ((keys["hash"] >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)).astype(np.intp)
