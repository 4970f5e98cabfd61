"""The reasons for which a sample may go on its own account, whatever the other samples are."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from tokenmill.core.columns import Integers
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import JsonObject
from tokenmill.core.settings import SelectOptions
from tokenmill.core.urls import local_path
from tokenmill.curation.stock import Stock
from tokenmill.writers.store.query import Where

NO_MATCH = -1


class Matches(NamedTuple):
    """For each sample, the number of what it matches, or `NO_MATCH` if it stays.

    A criterion that has a list of items also gives those that it has `seen`, and the one that is each match's cause.
    """

    numbers: NDArray[np.int64]
    causes: Integers = np.empty(0, np.int64)
    seen: Integers = np.empty(0, np.int64)


class Criterion:
    """A reason to remove samples, which the flag `option` turns on. `digest` is a hash of whatever decides which."""

    option: str
    reason: str
    digest: str
    record: JsonObject  # for the manifest

    def __init__(self, options: SelectOptions, stock: Stock) -> None:
        raise NotImplementedError

    def matches(self, positions: Integers) -> Matches:
        raise NotImplementedError

    def describe(self, match: int) -> object:
        """Return what a match is, for `removed.jsonl`."""

    def note(self, items: Integers, removed: Integers) -> None:
        """Learn that some shard has seen these items, and how many samples each has removed."""

    def findings(self) -> JsonObject:
        """Return what the manifest and a dry run give beside `record`, once all is noted."""
        return {}


class Unmet(Criterion):
    """`--where`: a sample that fails a condition on its columns."""

    option = reason = "where"

    def __init__(self, options: SelectOptions, stock: Stock) -> None:
        self._stock, self._where = stock, Where(stock.stores, options.where)
        self.digest, self.record = "", {"where": list(options.where)}

    def matches(self, positions: Integers) -> Matches:
        if not len(positions):
            return Matches(np.empty(0, np.int64))
        first, span = int(positions[0]), int(positions[-1] - positions[0]) + 1
        store, part, samples = self._stock.within_part(range(first, first + span))
        return Matches(np.where(self._where.holds_in(store, part, samples)[positions - first], NO_MATCH, 0))


class NotKept(Criterion):
    """A caller's own choice, as an array or a `.npy` file."""

    option, reason, record = "keep", "not_kept", {"keep": True}

    def __init__(self, options: SelectOptions, stock: Stock) -> None:
        keep, count = options.keep, len(stock)
        self._file = local_path(keep) if isinstance(keep, str | Path) else None
        self._keep = np.ascontiguousarray(_loaded(self._file) if self._file else keep)
        if self._keep.dtype != bool or self._keep.shape != (count,):
            raise UsageError(
                f"keep must have a boolean for each of the {count:,} samples, in their order. It has the type "
                f"{self._keep.dtype} and the shape {self._keep.shape}."
            )
        self.digest = xxh3_64_hexdigest(self._keep.data)
        self._names, self._checksums = zip(*((each.path.name, each.checksum) for each in stock.stores), strict=True)

    def matches(self, positions: Integers) -> Matches:
        return Matches(np.where(self._keep[positions], NO_MATCH, 0))

    def findings(self) -> JsonObject:
        return {"keep_hash": self.digest, "keep_samples": self._checksums}

    def require_same_samples(self, earlier: JsonObject, output: Path) -> None:
        """Refuse a file that the `earlier` selection has applied to other samples. It goes by their places alone."""
        if "keep_hash" in earlier:
            is_stale = earlier["keep_hash"] == self.digest and tuple(earlier["keep_samples"]) != self._checksums
        else:  # the manifests of 3d5db05 have only the stores' names
            names = tuple(earlier["stores"])
            is_stale = "keep" in earlier and names != self._names and sorted(names) == sorted(self._names)
        if is_stale and self._file:
            raise TokenmillError(
                f"{self._file} chose the samples of {output} by their places, and the stores now have other samples "
                "there, or are in another order. Undo that, or write the file again. If it is right as it is, "
                "choose another output."
            )


def _loaded(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError, FileNotFoundError):
        raise UsageError(f"{path} is not a file with an array of booleans. Write it with numpy.save.") from None
