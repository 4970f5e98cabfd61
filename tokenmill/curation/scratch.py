"""The folder in which a selection's shards keep their checkpoints, and the records that they send each other."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import Struct, field

from tokenmill.core.columns import Integers
from tokenmill.core.errors import TokenmillError
from tokenmill.curation.accounts import Tally
from tokenmill.curation.spill import Records, Spill
from tokenmill.version import __version__
from tokenmill.writers.disk import publishing
from tokenmill.writers.disk.files import make_folder, read_json, write_json
from tokenmill.writers.disk.publishing import LOCK, Publisher, is_held
from tokenmill.writers.store.manifest import Layout

CHECK, JUDGE, PAIR, COPY = "check", "judge", "pair", "copy"
_MAX_POLL_S = 10.0


class Division(Struct):
    """A selection that has begun: its passes, and the positions at which it cuts the samples into shards."""

    fingerprint: str
    passes: list[str]
    is_sharded: bool
    judged_cuts: list[int]  # with the samples of `--against`
    cuts: list[int]
    has_successor: bool = False
    release: str = __version__  # since another may make other keys

    @property
    def count(self) -> int:
        return len(self.cuts) - 1


class Progress(Struct):
    """One shard's checkpoint. `reached` is the position or the bucket up to which its current pass is done."""

    passes_done: int = 0
    reached: int | None = None
    done_bytes: int = 0
    total_bytes: int = 0
    spill_bytes: dict[str, int] = {}
    layout: Layout | None = None
    removed: dict[str, int] = {}
    change: Tally = field(default_factory=Tally)
    kept: Tally = field(default_factory=Tally)


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder, self._division = folder, folder / "division.json"

    @classmethod
    def of(cls, output: Path) -> "Scratch":
        return cls(Publisher(output).work / "passes")

    def division(self) -> Division | None:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            return read_json(self._division, Division)
        return None

    def begin(self, division: Division) -> None:
        make_folder(self.folder)
        write_json(self._division, division)

    def end(self) -> None:
        """Make what is left of the folder count for nothing."""
        self._division.unlink(missing_ok=True)

    def progress(self, shard: int) -> Progress:
        with suppress(FileNotFoundError):
            return read_json(self.path(shard, ".json"), Progress)
        return Progress()

    def progress_of_all(self, count: int) -> list[Progress]:
        return list(map(self.progress, range(count)))

    def late_shards(self, count: int, passes: int, waits: bool) -> list[int]:
        """Return those that have not done so many passes. It `waits` only while they are all running."""
        started, late = time.monotonic(), list(range(count))
        while True:
            running = set(filter(self.is_running, late if waits else ()))  # first, since one may finish meanwhile
            late = [shard for shard in late if self.progress(shard).passes_done < passes]
            waited_s = time.monotonic() - started
            if not (late and waits and (running.issuperset(late) or waited_s < publishing.PATIENCE_S)):
                return late
            time.sleep(min(0.02 + waited_s / 10, _MAX_POLL_S))

    def is_running(self, shard: int) -> bool:
        return is_held(self.path(shard, LOCK))

    def path(self, shard: int, suffix: str) -> Path:
        return self.folder / f"{shard}{suffix}"


@dataclass
class Exchange:
    """Each of `count` shards gets as many `buckets`. `bucket_of` numbers those of all through, and by default gives 0.

    A shard sends into a file of its own, sorted by the shard to receive. That one sorts what it gets into its buckets,
    or a thousand shards would each make a million small reads. A lone shard sends into its buckets at once.
    """

    scratch: Scratch
    count: int
    name: str
    dtype: np.dtype
    buckets: int = 1
    bucket_of: Callable[[Records], Integers] = lambda records: np.zeros(len(records), np.intp)

    def open(self, shard: int, mode: str = "rb") -> Spill:
        """Open a shard's file as it was at its checkpoint."""
        path = self.scratch.path(shard, f".{self.name}")
        size = self.scratch.progress(shard).spill_bytes.get(self.name, 0)
        if size and (not path.exists() or path.stat().st_size < size):
            raise TokenmillError(f"{path} has lost data that was written to it. Delete {path.parent}, and run again.")
        file = path.open(mode if size else "w+b") if size or mode != "rb" else tempfile.TemporaryFile()  # noqa: SIM115
        return Spill(file, self.dtype, self.buckets if self.count == 1 else self.count, size)

    def send(self, spill: Spill, records: Records) -> None:
        spill.add(records, self.bucket_of(records) // (1 if self.count == 1 else self.buckets))

    def received(self, shard: int) -> "closing[Spill]":
        if self.count == 1:
            return closing(self.open(0))
        own = Spill(tempfile.TemporaryFile(dir=self.scratch.folder), self.dtype, self.buckets)  # noqa: SIM115
        for sender in range(self.count):
            with closing(self.open(sender)) as spill:
                for records in spill.read(shard):
                    own.add(records, self.bucket_of(records) % self.buckets)
        own.flush()
        return closing(own)
