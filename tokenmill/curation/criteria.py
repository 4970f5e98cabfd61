"""The reasons for which a sample may go on its own account, whatever the other samples are."""

import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Raw, Struct
from msgspec.json import Decoder
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_digest

from tokenmill.core.columns import Integers, positions_in
from tokenmill.core.console import warn
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import JsonObject, as_tuple
from tokenmill.core.phrases import counted, printable, some
from tokenmill.core.settings import SelectOptions
from tokenmill.core.urls import local_path
from tokenmill.curation.likeness import Duplicate, NearDuplicate
from tokenmill.curation.spill import Records, Spill, joined, records_of
from tokenmill.curation.stock import Stock, as_json
from tokenmill.writers.store.names import REMOVED, UNMATCHED_IDS
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.query import Where

NO_MATCH = -1

# A row that was removed for being like the `kept` one, and the line that lists either. A row is a hash of its origin.
REPLACEMENT = np.dtype([("removed", "<u8"), ("kept", "<u8"), ("line", "<i8")])
_ELSEWHERE = 0  # in place of a kept row that only another store has

_LINES_PER_STEP = 1 << 16
_BYTES_PER_STEP = 1 << 22
_MAX_SHOWN_IDS = 10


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

    def check_against(self, output: Path) -> None:
        """Refuse to begin, if the selection that the output holds shows this one to be a slip."""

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

    def check_against(self, output: Path) -> None:
        """Refuse a file that the earlier selection has applied to other samples. It goes by their places alone."""
        try:
            earlier = StoreParts(output).head.identity.selections[-1]
        except (TokenmillError, IndexError):
            return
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


class _Row(Struct, gc=False):
    file: Raw = Raw()
    row: int = 0
    id: str | None = None


class _Removal(_Row, gc=False):
    reason: str = ""
    matched: _Row | None = None


class ListedIds(Criterion):
    """`--drop-ids`: the samples of the listed rows, and those that an earlier selection has kept in their place.

    Its items are the lines of some files. Memory holds only each id's hash of 128 bits.
    """

    option, reason = "drop_ids", "listed_id"

    def __init__(self, options: SelectOptions, stock: Stock) -> None:
        _require_ids(stock)
        self._stock, self._files = stock, list(map(os.fspath, as_tuple(options.drop_ids)))
        self._stand_ins = np.empty(0, REPLACEMENT)
        self._own_files = {bytes(as_json(each.path)) for each in stock.manifest.identity.inputs}
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115, of the lines, since a file may be a pipe
        self._first_lines, count, digest = [], 0, xxh3_64()
        hashes, numbers, spaced = bytearray(), array("q"), bytearray()
        for path in self._files:
            self._first_lines.append(count)
            for lines in _read_lines(local_path(path)):
                ids = [(number, line.strip()) for number, line in enumerate(lines, count) if line.strip()]
                hashes += b"".join([xxh3_128_digest(each) for _, each in ids])
                numbers.extend(number for number, _ in ids)
                pairs = [(line, each) for number, each in ids if (line := lines[number - count]) != each]
                spaced += b"".join(map(xxh3_128_digest, chain.from_iterable(pairs)))
                self._copy.write(text := b"\n".join([*lines, b""]))
                digest.update(text)
                count += len(lines)
        if not hashes:
            raise UsageError(f"There is no id in {some(self._files)}, so nothing would be taken down. List one a line.")
        self._hashes, firsts = np.unique(np.frombuffer(hashes, "S16"), return_index=True)
        self._lines = np.frombuffer(numbers, np.int64)[firsts]  # the first line with an id counts for it
        self.digest, self.record, self._count = digest.hexdigest(), {"drop_ids": self._files}, len(firsts)
        self._is_unmatched = np.zeros(count, bool)
        self._is_unmatched[self._lines] = True
        if spaced:  # an id may be stored with the space that stands around it
            whole, stripped = np.frombuffer(spaced, "S16").reshape(-1, 2).T
            lines_of_all = np.append(self._lines, _looked_up(self._hashes, self._lines, stripped))
            self._hashes, firsts = np.unique(np.append(self._hashes, whole), return_index=True)
            self._lines = lines_of_all[firsts]

    def matches(self, positions: Integers) -> Matches:
        lines = self._lines_of(self._stock.row_ids(positions).items())
        seen = lines[lines >= 0]
        if len(self._stand_ins):
            rows = _hashes_of(map(_Row, *self._stock.described(positions)[3:]))
            replaced = _looked_up(self._stand_ins["kept"], self._stand_ins["line"], rows)
            lines = np.where(lines >= 0, lines, replaced)
            seen = np.append(seen, self._stand_ins["line"][np.isin(self._stand_ins["kept"], rows[replaced >= 0])])
        return Matches(lines, seen=seen)

    def describe(self, match: int) -> object:
        file, line = self._place_of(match)
        return {"file": as_json(file), "line": line}

    def note(self, items: Integers, removed: Integers) -> None:
        self._is_unmatched[items] = False

    def unmatched(self) -> Iterator[bytes]:
        self._copy.seek(0)
        return (line[:-1] for line in compress(self._copy, self._is_unmatched))

    def warn_of_unmatched(self, folder: Path | None) -> None:
        if count := int(self._is_unmatched.sum()):
            shown = [printable(each.decode(errors="replace"), 80) for each in islice(self.unmatched(), _MAX_SHOWN_IDS)]
            more = ", ..." * (count > _MAX_SHOWN_IDS) + (f". All are in {folder / UNMATCHED_IDS}" if folder else "")
            warn(f"{count:,} of {counted(self._count, 'id')} matched no sample: {', '.join(shown)}{more}.")

    def earlier_removals(self) -> Iterator[tuple[Path, int]]:
        """Yield each stretch of the stores' `removed.jsonl`, by where it starts."""
        for part in self._stock.parts:
            size = checksum.bytes if (checksum := part.head.layout.checksums.get(REMOVED)) else 0
            yield from ((part.path / REMOVED, start) for start in range(0, size, _BYTES_PER_STEP))

    def replacements_in(self, stretch: tuple[Path, int]) -> Iterator[Records]:
        path, start = stretch
        with path.open("rb") as file:
            file.seek(start)
            skipped = len(file.readline()) if start else 0
            text = file.read(_BYTES_PER_STEP - skipped) + file.readline() if skipped <= _BYTES_PER_STEP else b""
        removals = Decoder(_Removal).decode_lines(text)
        copies = [each for each in removals if each.reason in (Duplicate.reason, NearDuplicate.reason)]
        kept = [each.matched or each for each in copies]
        lines, kept_lines = (self._lines_of((each.id or "").encode() for each in rows) for rows in (copies, kept))
        is_elsewhere = (kept_lines < 0) & np.array([bytes(each.file) not in self._own_files for each in kept], bool)
        yield records_of(REPLACEMENT, _hashes_of(copies), np.where(is_elsewhere, _ELSEWHERE, _hashes_of(kept)), lines)

    def require_within_reach(self, stand_ins: Records) -> None:
        """Refuse a takedown whose text would stay in a store of an earlier `--against`, under an unlisted id."""
        if len(lines := stand_ins["line"][stand_ins["kept"] == _ELSEWHERE]):
            file, line = self._place_of(int(lines.min()))
            old = {name for each in self._stock.manifest.identity.selections for name in each.get("against", ())}
            raise UsageError(
                f"The row on line {line:,} of {file} went as a copy of one that stays in "
                f"{some(sorted(old)) or 'another store'}. Select from the old stores and these together. "
                f"Or also list the id that {REMOVED} gives as matched, and select from each store."
            )

    def use(self, stand_ins: Records) -> None:
        self._stand_ins = np.sort(stand_ins, order=["kept", "line"])

    def _place_of(self, line: int) -> tuple[str, int]:
        file = int(np.searchsorted(self._first_lines, line, "right")) - 1
        return self._files[file], line - self._first_lines[file] + 1

    def _lines_of(self, ids: Iterable[bytes | memoryview]) -> NDArray[np.int64]:
        return _looked_up(self._hashes, self._lines, np.frombuffer(b"".join(map(xxh3_128_digest, ids)), "S16"))


def stand_ins(replacements: Spill) -> Iterator[Records]:
    """Yield the replacements of listed rows, and then those of the rows that were kept for them, and so on."""
    found = joined(chunk[chunk["line"] >= 0] for chunk in replacements.read(0))
    followed = np.empty(0, np.uint64)  # since the same rows may have been in several selections, in any order
    while len(found):
        yield found
        last = np.sort(found[~np.isin(found["kept"], followed)], order=["kept", "line"])
        followed, found = np.append(followed, last["kept"]), found[:0]
        for chunk in replacements.read(0):
            chunk["line"] = _looked_up(last["kept"], last["line"], chunk["removed"])
            found = joined([found, chunk[chunk["line"] >= 0]])


def _looked_up(keys: np.ndarray, lines: Integers, wanted: np.ndarray) -> NDArray[np.int64]:
    """Return the line of each wanted key, or `NO_MATCH`. The `keys` are sorted."""
    found = positions_in(keys, wanted).astype(np.int64)
    found[found >= 0] = lines[found[found >= 0]]
    return found


def _hashes_of(rows: Iterable[_Row]) -> NDArray[np.uint64]:
    origins = (b"%s %d %s" % (each.file, each.row, (each.id or "").encode()) for each in rows)
    return np.fromiter(map(xxh3_64_intdigest, origins), np.uint64)


def _require_ids(stock: Stock) -> None:
    if without := next((store for store in stock.stores if not store.has_row_ids), None):
        raise UsageError(
            f"{without.path} has no ids, so --drop-ids can match nothing in it. Build it again with --id-key."
        )
    if count := stock.count_without_id():
        raise UsageError(
            f"--drop-ids cannot match {counted(count, 'sample')}, taken from a store without ids, so a listed "
            "document could stay. Build that store again with --id-key, or select from the others alone."
        )


def _read_lines(path: Path) -> Iterator[list[bytes]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while lines := list(islice(file, _LINES_PER_STEP)):
                yield "".join(lines).encode().splitlines()
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8, so its ids would match nothing. Save it as UTF-8.") from None
