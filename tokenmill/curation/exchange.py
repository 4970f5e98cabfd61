"""Records on their way from the shards of one pass to those of a later one."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tokenmill.core.columns import Integers
from tokenmill.core.errors import TokenmillError
from tokenmill.curation.scratch import Progress, Scratch
from tokenmill.curation.spill import Records, Spill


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

    def open(self, shard: int, progress: Progress, mode: str = "rb") -> Spill:
        """Open a shard's file as it was at its checkpoint."""
        path, size = self.scratch.path(shard, f".{self.name}"), progress.spill_bytes.get(self.name, 0)
        if size and (not path.exists() or path.stat().st_size < size):
            raise TokenmillError(f"{path} has lost data that was written to it. Delete {path.parent}, and run again.")
        file = path.open(mode if size else "w+b") if size or mode != "rb" else tempfile.TemporaryFile()  # noqa: SIM115
        return Spill(file, self.dtype, self.buckets if self.count == 1 else self.count, size)

    def send(self, spill: Spill, records: Records) -> None:
        spill.add(records, self.bucket_of(records) // (1 if self.count == 1 else self.buckets))

    def received(self, shard: int, senders: Sequence[Progress]) -> "closing[Spill]":
        if self.count == 1:
            return closing(self.open(0, senders[0]))
        own = Spill(tempfile.TemporaryFile(dir=self.scratch.folder), self.dtype, self.buckets)  # noqa: SIM115
        for sender, progress in enumerate(senders):
            with closing(self.open(sender, progress)) as spill:
                for records in spill.read(shard):
                    own.add(records, self.bucket_of(records) % self.buckets)
        own.flush()
        return closing(own)
