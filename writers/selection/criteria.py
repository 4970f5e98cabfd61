"""The reasons for which a sample may go on its own account, whatever the other samples are."""

from collections.abc import Sequence
from itertools import repeat
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from tokenmill.core.columns import Integers
from tokenmill.core.errors import UsageError
from tokenmill.core.settings import StrPath
from tokenmill.core.urls import local_path
from tokenmill.writers.selection.removed import as_json
from tokenmill.writers.selection.stock import Stock

NO_MATCH = -1


class Criterion(Protocol):
    """A reason to remove samples. `digest` is a hash of whatever decides which."""

    reason: str
    digest: str

    def matches(self, stock: Stock, positions: Integers) -> NDArray[np.int64]:
        """Return, for each sample, the number of what it matches, or `NO_MATCH` if it stays."""

    def describe(self, match: int) -> object:
        """Return what a match is, for `removed.jsonl`."""


class NotKept(Criterion):
    """`keep`: a caller's own choice, as an array or a `.npy` file."""

    reason = "not_kept"

    def __init__(self, keep: object, count: int) -> None:
        self._keep = np.ascontiguousarray(_loaded(local_path(keep)) if isinstance(keep, str | Path) else keep)
        if self._keep.dtype != bool or self._keep.shape != (count,):
            raise UsageError(
                f"keep must have a boolean for each of the {count:,} samples, in their order. It has the type "
                f"{self._keep.dtype} and the shape {self._keep.shape}."
            )
        self.digest = xxh3_64_hexdigest(self._keep.data)

    def matches(self, stock: Stock, positions: Integers) -> NDArray[np.int64]:
        return np.where(self._keep[positions], NO_MATCH, 0)

    def describe(self, match: int) -> None:
        return None


def _loaded(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError, FileNotFoundError):
        raise UsageError(f"{path} is not a file with an array of booleans. Write it with numpy.save.") from None


def _lines_of(path: Path) -> list[bytes]:
    try:
        return path.read_bytes().decode("utf-8-sig").encode().splitlines()
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8, so its ids would match nothing. Save it as UTF-8.") from None


class ListedIds(Criterion):
    """`--drop-ids`: the samples whose rows' ids are on a line of these files."""

    reason = "listed_id"

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self._files = [str(path) for path in paths]
        self._lines: list[bytes] = []
        self._first_lines = []
        for path in paths:
            self._first_lines.append(len(self._lines))
            self._lines += _lines_of(local_path(path))
        # The first line with an id counts for it, and an id may be written with space around it.
        numbered = list(enumerate(self._lines))[::-1]
        self._numbers = {line.strip(): number for number, line in numbered if line.strip()}
        self._numbers |= {line: self._numbers[line.strip()] for line in self._lines if line.strip()}
        self.digest = xxh3_64_hexdigest(b"\n".join(self._lines))
        self.is_matched = np.zeros(len(self._lines), bool)

    def matches(self, stock: Stock, positions: Integers) -> NDArray[np.int64]:
        row_ids = map(bytes, stock.row_ids(positions).items())
        return np.fromiter(map(self._numbers.get, row_ids, repeat(NO_MATCH)), np.int64, len(positions))

    def describe(self, match: int) -> object:
        file = int(np.searchsorted(self._first_lines, match, "right")) - 1
        return {"file": as_json(self._files[file]), "line": match - self._first_lines[file] + 1}

    def __len__(self) -> int:
        return len(set(self._numbers.values()))

    def unmatched(self) -> list[bytes]:
        """Return the ids whose lines are not marked in `is_matched`."""
        return [self._lines[number] for number in sorted(set(self._numbers.values())) if not self.is_matched[number]]
