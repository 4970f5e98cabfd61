"""Checks a store against its own manifest, in flat memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from isal.isal_zlib import crc32, crc32_combine
from numpy.typing import DTypeLike
from xxhash import xxh3_64_hexdigest

from tokenmill.core.cache import cache_path
from tokenmill.core.cells import CELL_TYPES
from tokenmill.core.columns import Column, named_type
from tokenmill.core.console import advance
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import bulleted
from tokenmill.core.samples import EXTRA_NAMES, ORIGIN, ROW_IDS
from tokenmill.writers.disk.files import map_array
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.disk.publishing import Publisher
from tokenmill.writers.store.field import length_pickle_chunks, length_pickle_path, offsets_path
from tokenmill.writers.store.folder import is_being_appended_to, is_sharded
from tokenmill.writers.store.manifest import Manifest, is_sealed, read_manifest
from tokenmill.writers.store.names import COLUMN_FILE, MANIFEST, TOKENIZER_FOLDER, column_files, holds_samples
from tokenmill.writers.store.parts import Part, StoreParts, open_shards, parts_in

_READ_BYTES = 1 << 19  # stays in a core's cache
_SPAN_BYTES = 1 << 26  # what one thread reads in a row
_THREADS = 4
DATA_FILES = {"prompt", "text", ROW_IDS}
_SAMPLES_PER_STEP = 1 << 20

Checksums = dict[Path, Checksum]
Key = TypeVar("Key")


class Memo:
    """A cache of which files, by their stamps, have been found to match their checksums."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @classmethod
    def for_output(cls, output: Path) -> "Memo":
        return cls(cache_path("hashed", [os.fsencode(output.resolve())]))

    def failing(self, facts: Mapping[Key, object], check: Callable[[list[Key]], list[Key]]) -> list[Key]:
        """Return the keys that fail `check`. It is not asked about one that has passed with the same facts."""
        known = set[bytes]()
        with suppress(OSError):
            known.update(self._path.read_bytes().split() if facts else ())
        marks = {key: xxh3_64_hexdigest(repr(each).encode()).encode() for key, each in facts.items()}
        unknown = [key for key, mark in marks.items() if mark not in known]
        failed = check(unknown) if unknown else []
        if passed := set(unknown).difference(failed):
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("ab") as file:
                    file.write(b"".join(marks[key] + b"\n" for key in passed))
        return failed


def require_sound(store: Path) -> None:
    """Raise an error that lists the faults of the first damaged part, if there is one."""
    Publisher(store).settle()
    for folder in [part.path for part in open_shards(store)] if is_sharded(store) else [store]:
        if problems := find_damage(folder):
            raise TokenmillError(f"{folder} is damaged:{bulleted(problems)}")


def find_damage(folder: Path, memo: Memo | None = None) -> list[str]:
    """List a store's faults. With a `memo`, only the files that were touched after the manifest are read."""
    if (folder / MANIFEST).is_file() and not is_sealed((folder / MANIFEST).read_bytes()):
        return [f"{MANIFEST} does not match its own checksum"]
    layout, is_growing = read_manifest(folder, with_inputs=False).layout, is_being_appended_to(folder)
    problems = damaged_files(folder, layout.checksums, memo, folder / MANIFEST, may_be_longer=is_growing)
    if not (problems or memo):
        problems += dict.fromkeys(_check_samples(folder, read_manifest(folder)))
    for name in () if problems or is_growing or "uint16" in layout.fields.values() else layout.fields:
        path = length_pickle_path(folder / name)
        if not path.is_file():
            problems.append(f"{path.name} is missing")
        elif not memo or path.stat().st_ctime_ns > (folder / MANIFEST).stat().st_ctime_ns:
            chunks = length_pickle_chunks(map_array(offsets_path(folder / name), np.int64))
            with path.open("rb") as file:
                if any(file.read(len(chunk)) != chunk for chunk in chunks) or file.read(1):
                    problems.append(f"{path.name} does not agree with the offsets")
    return problems


def damaged_files(
    folder: Path,
    checksums: Mapping[str, Checksum],
    memo: Memo | None = None,
    record: Path | None = None,
    may_be_longer: bool = False,
) -> list[str]:
    """List the files that are not as they were written. With a `memo`, none that is older than its `record` is read."""
    problems, facts = [], {}
    written_at = record.stat().st_ctime_ns if memo and record else -1
    for name, checksum in checksums.items():
        status = (folder / name).stat() if (folder / name).is_file() else None
        if status is None:
            problems.append(f"{name} is missing")
        elif status.st_size < checksum.bytes or (status.st_size > checksum.bytes and not may_be_longer):
            problems.append(f"{name} has {status.st_size:,} bytes, and should have {checksum.bytes:,}")
        elif status.st_ctime_ns > written_at:
            facts[name] = name, status.st_mtime_ns, status.st_ctime_ns, checksum

    def check(names: list[str]) -> list[str]:
        failed = set(_mismatches({folder / name: checksums[name] for name in names}))
        return [name for name in names if folder / name in failed]

    failing = memo.failing(facts, check) if memo else check(list(facts))
    return problems + [f"{name} does not match its checksum" for name in failing]


def require_intact_description(store: StoreParts) -> None:
    """Require that the manifests and the tokenizer's copy, which say what the ids mean, are as they were written."""
    tokenizer_path = store.tokenizer_path
    for part in store.parts:
        if not part.is_sealed:
            raise damaged(part.path / MANIFEST)
        if tokenizer_path and tokenizer_path.is_relative_to(part.path):  # the other parts' copies are never read
            require_intact(checksums_of([part], lambda name: name.startswith(TOKENIZER_FOLDER)))


def checksums_of(parts: Iterable[Part], is_wanted: Callable[[str], object] = holds_samples) -> Checksums:
    files = ((part.path, name, each) for part in parts for name, each in part.head.layout.checksums.items())
    return {folder / name: checksum for folder, name, checksum in files if is_wanted(name)}


def require_intact_indexes(stores: Sequence[StoreParts]) -> None:
    """Check the small files that a plan trusts: offsets, lengths, origins and masks."""
    require_intact(checksums_of(parts_in(stores), _is_index))


def _is_index(name: str) -> bool:
    return holds_samples(name) and name not in DATA_FILES and not COLUMN_FILE.fullmatch(name)


def require_intact(checksums: Checksums) -> None:
    if mismatches := _mismatches(checksums):
        raise damaged(mismatches[0])


def require_intact_store(folder: Path) -> None:
    """Require that a store's samples, manifests and tokenizer are as they were written."""
    store = StoreParts(folder)
    require_intact_description(store)
    require_intact(checksums_of(store.parts))


def damaged(path: Path) -> TokenmillError:
    return TokenmillError(f"{path} is damaged: it does not match its checksum. Copy or build the store again.")


def _mismatches(checksums: Checksums) -> list[Path]:
    """Return the files that do not match their checksums. What an unfinished append has added is not read."""
    found, spans, threads = dict.fromkeys(checksums, 0), [], ThreadPoolExecutor(_THREADS)
    try:
        for path, checksum in checksums.items():
            for start in range(0, checksum.bytes, _SPAN_BYTES):
                size = min(_SPAN_BYTES, checksum.bytes - start)
                spans.append((path, size, threads.submit(_crc32_of, path, start, size)))
        for path, size, value in spans:
            found[path] = crc32_combine(found[path], value.result(), size)
            advance(size)
    finally:
        threads.shutdown(cancel_futures=True)  # or Ctrl-C would wait for the whole store
    return [path for path, checksum in checksums.items() if f"{found[path]:08x}" != checksum.crc32]


def checksum_of(path: Path) -> Checksum:
    size = path.stat().st_size
    return Checksum(size, f"{_crc32_of(path, 0, size):08x}")


def _crc32_of(path: Path, start: int, size: int) -> int:
    buffer, value = memoryview(bytearray(_READ_BYTES)), 0
    with path.open("rb") as file:
        file.seek(start)
        for left in range(size, 0, -_READ_BYTES):
            value = crc32(buffer[: file.readinto(buffer[:left])], value)
    return value


def _check_samples(folder: Path, manifest: Manifest) -> Iterator[str]:
    """A checksum shows that these are the bytes that were written; this, that they were written right."""
    layout, count, types = manifest.layout, manifest.statistics.samples, manifest.layout.fields

    def array(name: str, dtype: DTypeLike) -> np.ndarray:
        return map_array(folder / name, dtype)[: layout.checksums[name].bytes // np.dtype(dtype).itemsize]

    if not (count or types):  # a shard's empty part
        return
    names = [*types, *(name for name in EXTRA_NAMES if name in layout.checksums)]
    data = {name: array(name, named_type(types.get(name, "utf-8"))) for name in names}
    offsets = {name: array(f"{name}.offsets", np.int64) for name in names}
    lengths, origins = array("lengths", np.int32), array("origins", ORIGIN)
    uneven = [name for name, ends in offsets.items() if len(ends) != count + 1 or ends[-1] != len(data[name])]
    faulty = [f"{name}.offsets" if name in types else name for name in uneven]
    faulty += [name for name, items in [("lengths", lengths), ("origins", origins)] if len(items) != count]
    for key, kind in layout.columns.items():
        cells_name, _, offsets_name = column_files(key)
        cells = array(cells_name, CELL_TYPES[kind])
        if len(cells) != count or (kind == "string" and cells.max(initial=0) >= len(array(offsets_name, np.int64))):
            faulty.append(cells_name)
    if faulty:
        yield from (f"{name} does not describe the manifest's {count:,} samples" for name in faulty)
        return

    for start in range(0, count, _SAMPLES_PER_STEP):
        step = slice(start, start + _SAMPLES_PER_STEP)
        ends = {name: offsets[name][start : step.stop + 1] for name in types}
        sizes = {name: np.diff(ends[name]) for name in types}
        if backwards := [name for name in types if sizes[name].min() < 0 or ends[name][0] < 0]:
            yield f"{backwards[0]}.offsets runs backwards"
            return
        if not np.array_equal(lengths[step], sizes["text"] + sizes.get("prompt", 0)):
            yield "lengths does not agree with the offsets"
        if origins[step]["file"].max() >= len(manifest.files):
            yield "origins names a file that the manifest does not"
        if origins[step]["source"].max() >= len(layout.source_names):
            yield "origins names a source that the manifest does not"
        if "mask" in types:
            runs = data["mask"][ends["mask"][0] : ends["mask"][-1]]
            covered = Column(runs, sizes["mask"]).sums()
            if runs.min(initial=0) < 0 or not np.array_equal(covered, sizes["text"]):
                yield "mask has runs that do not add up to their sample's length"

    for name in types:
        if name != "mask" and manifest.identity.tokenizer and len(data[name]):
            vocab_size = manifest.identity.tokenizer.vocab_size
            outlier = int(min(data[name].min(), 0) or data[name].max())
            if outlier not in range(vocab_size):
                yield f"{name} holds the id {outlier:,}, outside the vocabulary of {vocab_size:,}"
