"""The reasons for which a sample may go on its own account, whatever the other samples are."""

import os
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_128_digest

from tokenmill.core.columns import Integers, positions_in
from tokenmill.core.errors import UsageError
from tokenmill.core.options import JsonObject, as_tuple
from tokenmill.core.phrases import counted, some
from tokenmill.core.settings import SelectOptions
from tokenmill.core.urls import local_path
from tokenmill.curation.overlap import NO_MATCH, RunIndex
from tokenmill.curation.stock import Stock, as_json

_LINES_PER_STEP = 1 << 16


class Criterion:
    """A reason to remove samples, which the flag `option` turns on. `digest` is a hash of whatever decides which."""

    option: str
    reason: str
    digest: str
    record: JsonObject  # for the manifest

    def __init__(self, options: SelectOptions, stock: Stock) -> None:
        raise NotImplementedError

    def matches(self, stock: Stock, positions: Integers) -> NDArray[np.int64]:
        """Return, for each sample, the number of what it matches, or `NO_MATCH` if it stays."""
        raise NotImplementedError

    def describe(self, match: int) -> object:
        """Return what a match is, for `removed.jsonl`."""


class NotKept(Criterion):
    """A caller's own choice, as an array or a `.npy` file."""

    option, reason, record = "keep", "not_kept", {"keep": True}

    def __init__(self, options: SelectOptions, stock: Stock) -> None:
        keep, count = options.keep, len(stock)
        self._keep = np.ascontiguousarray(_loaded(local_path(keep)) if isinstance(keep, str | Path) else keep)
        if self._keep.dtype != bool or self._keep.shape != (count,):
            raise UsageError(
                f"keep must have a boolean for each of the {count:,} samples, in their order. It has the type "
                f"{self._keep.dtype} and the shape {self._keep.shape}."
            )
        self.digest = xxh3_64_hexdigest(self._keep.data)

    def matches(self, stock: Stock, positions: Integers) -> NDArray[np.int64]:
        return np.where(self._keep[positions], NO_MATCH, 0)


def _loaded(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError, FileNotFoundError):
        raise UsageError(f"{path} is not a file with an array of booleans. Write it with numpy.save.") from None


class ListedIds(Criterion):
    """The samples whose rows' ids are on a line of some files. Memory holds only each id's hash of 128 bits."""

    option, reason = "drop_ids", "listed_id"

    def __init__(self, options: SelectOptions, stock: Stock) -> None:
        if without := next((store for store in stock.stores if not store.has_row_ids), None):
            raise UsageError(
                f"{without.path} has no ids, so --drop-ids can match nothing in it. Build it again with --id-key."
            )
        if count := stock.count_without_id():
            raise UsageError(
                f"--drop-ids cannot match {counted(count, 'sample')}, merged from a store without ids, so a listed "
                "document could stay. Build that store again with --id-key, or select from the others before merging."
            )
        self._files = list(map(os.fspath, as_tuple(options.drop_ids)))
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115, of the lines, since a file may be a pipe
        self._first_lines, count, digest = [], 0, xxh3_64()
        hashes, numbers, spaced = bytearray(), array("q"), bytearray()
        for path in self._files:
            self._first_lines.append(count)
            for lines in _read_lines(local_path(path)):
                ids = [(number, line.strip()) for number, line in enumerate(lines, count) if line.strip()]
                hashes += b"".join([xxh3_128_digest(each) for _, each in ids])
                numbers.extend(number for number, _ in ids)
                pairs = ((lines[number - count], each) for number, each in ids)
                spaced += b"".join(
                    [xxh3_128_digest(line) + xxh3_128_digest(each) for line, each in pairs if line != each]
                )
                self._copy.write(text := b"\n".join([*lines, b""]))
                digest.update(text)
                count += len(lines)
        if not hashes:
            raise UsageError(f"There is no id in {some(self._files)}, so nothing would be taken down. List one a line.")
        self._hashes, firsts = np.unique(np.frombuffer(hashes, "S16"), return_index=True)
        self._lines = np.frombuffer(numbers, np.int64)[firsts]  # the first line with an id counts for it
        self.digest, self.record, self._count = digest.hexdigest(), {"drop_ids": self._files}, len(firsts)
        self.is_unmatched = np.zeros(count, bool)
        self.is_unmatched[self._lines] = True
        if spaced:  # an id may be stored with the space that stands around it
            whole, stripped = np.frombuffer(spaced, "S16").reshape(-1, 2).T
            lines_of_all = np.append(self._lines, self._lines_of(stripped))
            self._hashes, firsts = np.unique(np.append(self._hashes, whole), return_index=True)
            self._lines = lines_of_all[firsts]

    def __len__(self) -> int:
        return self._count

    def matches(self, stock: Stock, positions: Integers) -> NDArray[np.int64]:
        return self._lines_of(np.frombuffer(b"".join(map(xxh3_128_digest, stock.row_ids(positions).items())), "S16"))

    def _lines_of(self, hashes: np.ndarray) -> NDArray[np.int64]:
        places = positions_in(self._hashes, hashes)
        return np.where(places >= 0, self._lines[places], NO_MATCH)

    def describe(self, match: int) -> object:
        file = int(np.searchsorted(self._first_lines, match, "right")) - 1
        return {"file": as_json(self._files[file]), "line": match - self._first_lines[file] + 1}

    def unmatched(self) -> Iterator[bytes]:
        self._copy.seek(0)
        return (line[:-1] for line in compress(self._copy, self.is_unmatched))


def _read_lines(path: Path) -> Iterator[list[bytes]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while lines := list(islice(file, _LINES_PER_STEP)):
                yield "".join(lines).encode().splitlines()
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8, so its ids would match nothing. Save it as UTF-8.") from None


class Overlap(Criterion):
    """The samples that share `ngram` tokens in a row with a held-out text."""

    option, reason = "drop_overlap", "overlap"

    def __init__(self, options: SelectOptions, stock: Stock) -> None:
        from tokenmill.curation.held_out import held_out_texts

        texts, self._name_of, paths = held_out_texts(options, stock.stores[0])
        self._index = RunIndex(texts, options.ngram)
        self.digest, self.record = self._index.digest, {"drop_overlap": paths, "ngram": options.ngram}

    def matches(self, stock: Stock, positions: Integers) -> NDArray[np.int64]:
        return self._index.matches(stock.tokens(positions))

    def describe(self, match: int) -> object:
        return self._name_of(match)


CRITERIA: Sequence[type[Criterion]] = (ListedIds, NotKept, Overlap)  # a sample has the reason of the first
