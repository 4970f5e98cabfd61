"""Checks a store against its own manifest, in flat memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import DTypeLike, NDArray

from tokenmill.core.columns import named_type
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import bulleted
from tokenmill.core.samples import ORIGIN
from tokenmill.writers.disk.appending import Checksum
from tokenmill.writers.disk.files import map_array
from tokenmill.writers.store.field import offsets_path
from tokenmill.writers.store.folder import MANIFEST, has_manifest, is_being_appended_to, is_sharded
from tokenmill.writers.store.length_pickle import length_pickle_chunks, length_pickle_path
from tokenmill.writers.store.manifest import Manifest, read_manifest, sealed
from tokenmill.writers.store.parts import open_shards

_READ_BYTES = 1 << 22
_SAMPLES_PER_STEP = 1 << 20


def require_sound(store: Path) -> None:
    """Raise an error that lists the faults of the first damaged part, if there is one."""
    for folder in [part.path for part in open_shards(store)] if is_sharded(store) else [store]:
        problems = list(_find_damage(folder))
        if problems:
            raise TokenmillError(f"{folder} is damaged:{bulleted(problems)}")


def _find_damage(folder: Path) -> Iterator[str]:
    """Yield a line for each fault, which starts with the name of the file that has it."""
    if (folder / MANIFEST).is_file():
        text = (folder / MANIFEST).read_bytes()
        if not has_manifest(folder) or b'"manifest_crc32": "' not in text or sealed(text) != text:
            yield f"{MANIFEST} does not match its own checksum"
            return
    manifest = read_manifest(folder)
    problems: list[str] = []
    for name, checksum in manifest.layout.checksums.items():
        problems += _check_file(folder / name, name, checksum, may_be_longer=is_being_appended_to(folder))
    # A checksum shows that these are the bytes that were written; what follows, that they were written right.
    yield from problems or dict.fromkeys(_check_samples(folder, manifest))


def _check_file(path: Path, name: str, checksum: Checksum, may_be_longer: bool) -> Iterator[str]:
    if not path.is_file():
        yield f"{name} is missing"
        return
    size, expected = path.stat().st_size, checksum.bytes
    if size < expected or (size > expected and not may_be_longer):
        yield f"{name} has {size:,} bytes, and should have {expected:,}"
        return
    value = 0
    with path.open("rb") as file:
        for start in range(0, expected, _READ_BYTES):
            value = crc32(file.read(min(_READ_BYTES, expected - start)), value)
    if value != int(checksum.crc32, 16):
        yield f"{name} does not match its checksum"


def _check_samples(folder: Path, manifest: Manifest) -> Iterator[str]:
    def array(name: str, dtype: DTypeLike) -> np.ndarray:
        return map_array(folder / name, dtype)[: manifest.layout.checksums[name].bytes // np.dtype(dtype).itemsize]

    count, types = manifest.statistics.samples, manifest.layout.fields
    if not (count or types):  # a shard's empty part
        return
    data = {name: array(name, named_type(kind)) for name, kind in types.items()}
    offsets = {name: array(offsets_path(Path(name)).name, np.int64) for name in types}
    lengths, origins = array("lengths", np.int32), array("origins", ORIGIN)
    faulty = [
        f"{name}.offsets" for name, ends in offsets.items() if len(ends) != count + 1 or ends[-1] != len(data[name])
    ]
    faulty += [name for name, items in [("lengths", lengths), ("origins", origins)] if len(items) != count]
    if faulty:
        yield from (f"{name} does not describe the manifest's {count:,} samples" for name in faulty)
        return

    for start in range(0, count, _SAMPLES_PER_STEP):
        step = slice(start, start + _SAMPLES_PER_STEP)
        ends = {name: offsets[name][start : step.stop + 1] for name in types}
        sizes = {name: np.diff(ends[name]) for name in types}
        backwards = [name for name in types if sizes[name].min() < 0 or ends[name][0] < 0]
        if backwards:
            yield f"{backwards[0]}.offsets runs backwards"
            return
        if not np.array_equal(lengths[step], sizes["text"] + sizes.get("prompt", 0)):
            yield "lengths does not agree with the offsets"
        if origins[step]["file"].max() >= len(manifest.files):
            yield "origins names a file that the manifest does not"
        if origins[step]["source"].max() >= len(manifest.layout.source_names):
            yield "origins names a source that the manifest does not"
        if "mask" in types:
            runs = data["mask"][ends["mask"][0] : ends["mask"][-1]]
            covered = np.diff(np.concatenate([[0], runs.cumsum()])[ends["mask"] - ends["mask"][0]])
            if runs.min(initial=0) < 0 or not np.array_equal(covered, sizes["text"]):
                yield "mask has runs that do not add up to their sample's length"

    for name in types:
        if name != "mask" and manifest.identity.tokenizer and len(data[name]):
            vocab_size = manifest.identity.tokenizer.vocab_size
            outlier = int(min(data[name].min(), 0) or data[name].max())
            if outlier not in range(vocab_size):
                yield f"{name} holds the id {outlier:,}, outside the vocabulary of {vocab_size:,}"
        if "uint16" not in types.values() and not is_being_appended_to(folder):
            yield from _check_length_pickle(length_pickle_path(folder / name), offsets[name])


def _check_length_pickle(path: Path, offsets: NDArray[np.int64]) -> Iterator[str]:
    if not path.is_file():
        yield f"{path.name} is missing"
        return
    with path.open("rb") as file:
        if any(file.read(len(chunk)) != chunk for chunk in length_pickle_chunks(offsets)) or file.read(1):
            yield f"{path.name} does not agree with the offsets"
