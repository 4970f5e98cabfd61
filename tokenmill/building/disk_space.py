"""Whether the disk will hold a store."""

import shutil
from pathlib import Path

from tokenmill.core.console import scaled, warn
from tokenmill.core.samples import ORIGIN, Samples
from tokenmill.workers.results import Result

MANIFEST_BYTES_PER_FILE = 250
# A sample's origin and its length, and for each of two fields an offset and a pickled length.
_BOOKKEEPING_BYTES = ORIGIN.itemsize + 4 + 2 * (8 + 5)


def stored_bytes(samples: Samples) -> int:
    return sum(column.data.nbytes for column in samples.fields.values()) + len(samples) * _BOOKKEEPING_BYTES


def free_bytes(path: Path) -> int:
    """Return the free space on the disk where the path is, or would be."""
    return shutil.disk_usage(next(each for each in [path, *path.absolute().parents] if each.exists())).free


class DiskSpaceWatch:
    """Warns once, as soon as the rest of the input seems not to fit. It looks after 1, 2, 4 ... batches."""

    def __init__(self, folder: Path, bytes_to_read: int | None) -> None:
        self._folder = folder
        self._bytes_to_read = bytes_to_read
        self._batches = self._read = self._written = 0

    def count(self, result: Result) -> None:
        """Take a result into the estimate, before it is written."""
        written_before = self._written
        self._batches += 1
        self._read += result.input_bytes
        self._written += stored_bytes(result.samples)
        if self._bytes_to_read and self._read and self._batches.bit_count() == 1:
            needed = self._written * self._bytes_to_read / self._read - written_before
            free = free_bytes(self._folder)
            if needed > free:
                self._bytes_to_read = None
                sizes = f"needs about {scaled(needed, 'B')} more, and its disk has {scaled(free, 'B')} free"
                warn(f"Warning: {self._folder} {sizes}. Make room, or start again with --dtype uint16 or another -o.")
