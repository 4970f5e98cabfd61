"""Reads a finished store, in one folder or in the parts that shards wrote."""

import os
import resource
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import UTF8
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import JsonObject, StrPath
from tokenmill.core.samples import FIELD_NAMES, ORIGIN, SampleDict, sample_from_fields
from tokenmill.core.urls import local_path
from tokenmill.writers.disk.files import map_array
from tokenmill.writers.disk.publishing import Publisher
from tokenmill.writers.store.field import Field, checked_index, length_pickle_path
from tokenmill.writers.store.folder import is_glm_store
from tokenmill.writers.store.identity import Aspect, differences
from tokenmill.writers.store.integrity import require_intact_description
from tokenmill.writers.store.manifest import read_manifest
from tokenmill.writers.store.parts import Part, StoreParts, changed_store
from tokenmill.writers.store.query import read_column

_FILES_PER_OPEN_PART = 8  # each map holds a descriptor
_IDS_TO_JUDGE_BY = 64
_MAX_UPPER_HALF = 3  # of an int32 id, in a vocabulary of up to 262,144 tokens


class Origin(NamedTuple):
    """Where a sample came from. `row` counts from 1; `hash` is of the sample's text."""

    source: str
    file: str
    row: int
    hash: int


class Store:
    """A finished store as a map-style dataset: `store[i]` is `{"tokens": [...], "loss_masks": [...]}`.

    Opening maps the files and reads none of them. A folder that GLM or a `LazyWriter` wrote opens too,
    but has no manifest, statistics or origins.
    """

    def __init__(self, path: StrPath | StoreParts) -> None:
        if isinstance(path, StoreParts):
            self._whole, path = path, path.path
        self.path = local_path(path).absolute()
        Publisher(self.path).settle()
        self._mapped = lru_cache(maxsize=max_mapped_parts())(_MappedFolder)
        self._folders: Sequence[Part | Path] = [self.path] if is_glm_store(self.path) else self._whole.parts
        counts = map(len, self._whole.parts) if len(self._folders) > 1 else [self._mapped(self._folders[0]).count]
        *self._starts, self._count = accumulate(counts, initial=0)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: SupportsIndex) -> SampleDict:
        _, folder, position = self._find(index)
        return sample_from_fields({name: field[position] for name, field in folder.fields.items()})

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (self.path, None if self._folders == [self.path] else self._whole.fingerprint)

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self):,} samples>"

    def tokens(self, index: SupportsIndex) -> NDArray[np.integer]:
        """Return a sample's ids, prompt included: a view of the file, or a copy where there is a prompt to join."""
        _, folder, position = self._find(index)
        text = folder.fields["text"][position]
        if "prompt" in folder.fields and len(prompt := folder.fields["prompt"][position]):
            return np.concatenate([prompt, text])
        return text

    def get_text_len(self, index: SupportsIndex) -> int:
        """Return the length of a sample, under the name that GLM's training datasets ask for."""
        _, folder, position = self._find(index)
        return int(folder.lengths[position])

    def origin(self, index: SupportsIndex) -> Origin:
        """Return a sample's source, file, row and hash."""
        number, folder, position = self._find(index)
        whole = self._whole
        text_hash, row, file, source = folder.origins[position].tolist()
        placement, source_names = whole.placements[number], whole.parts[number].head.layout.source_names
        path = whole.manifest.identity.inputs[placement.first_input + file].path
        return Origin(source_names[source], path, placement.row(file, row), text_hash)

    def id(self, index: SupportsIndex) -> str | None:
        """Return the id of a sample's row, as a string. It is None for a sample that was built without `--id-key`."""
        _, folder, position = self._find(index)
        return None if folder.row_ids is None else folder.row_ids[position].tobytes().decode() or None

    def column(self, key: str) -> np.ndarray:
        """Return a stored column, with a value for each sample. A null is NaN among floats, and otherwise None."""
        return read_column(self._whole, key)

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """The length of every sample, prompt included: in tokens, or in bytes for a store of text."""
        if len(self._folders) == 1:
            return self._mapped(self._folders[0]).lengths
        lengths = np.concatenate([part.read_lengths() for part in self._whole.parts if len(part)])
        for part in self._whole.parts:
            part.check_unchanged()
        return lengths

    @cached_property
    def manifest(self) -> JsonObject:
        """The whole manifest. For a sharded store, it is the one that a single run would have written."""
        return self._whole.manifest.to_json()

    @property
    def statistics(self) -> JsonObject:
        """The counts that `tokenmill stats --json` prints. Those of each file are in the manifest's `inputs`."""
        return self._whole.head.statistics.to_json()

    @property
    def tokenizer_path(self) -> Path | None:
        """The store's copy of its tokenizer, for `load_tokenizer`."""
        if (own := self._whole.head.identity.tokenizer) and own.file:
            now = read_manifest(self._whole.parts[0].path, with_inputs=False).identity.tokenizer
            if not now or now.fingerprint != own.fingerprint:
                raise changed_store(self.path)
        return self._whole.tokenizer_path

    @cached_property
    def _whole(self) -> StoreParts:
        return StoreParts(self.path)

    def _find(self, index: SupportsIndex) -> tuple[int, "_MappedFolder", int]:
        """Return the number of the part that has a sample, its files, and the sample's position there."""
        position = checked_index(index, self._count)
        number = bisect_right(self._starts, position) - 1
        return number, self._mapped(self._folders[number]), position - self._starts[number]


def parts_of(store: Store) -> StoreParts:
    return store._whole  # noqa: SLF001


def _reopen(path: Path, fingerprint: str | None) -> Store:
    store = Store(path)
    if fingerprint and parts_of(store).fingerprint != fingerprint:
        raise changed_store(path)
    return store


class _MappedFolder:
    """The files of one part, or of a folder that GLM wrote. All are mapped at once, and so are of one store."""

    def __init__(self, folder: Part | Path) -> None:
        self.row_ids, self.origins = None, np.empty(0, ORIGIN)
        if isinstance(folder, Path):
            self.fields = open_glm_fields(folder)
        else:
            try:
                self.fields, self.row_ids = folder.open_fields(), folder.open_row_ids()
                if len(folder):
                    self.origins = map_array(folder.path / "origins", ORIGIN)
                    self.lengths = map_array(folder.path / "lengths", np.int32)[: len(folder)]
            finally:
                folder.check_unchanged()
        counts = {len(field) for field in self.fields.values()}
        if len(counts) > 1:
            path = folder if isinstance(folder, Path) else folder.path
            listing = " and ".join(f"{len(field):,} in {name}" for name, field in self.fields.items())
            raise TokenmillError(f"{path} is damaged: it has {listing}. Copy or build it again.")
        self.count = max(counts, default=0)  # a shard's part may be empty

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        lengths = (np.diff(field.offsets) for name, field in self.fields.items() if name != "mask")
        return sum(lengths, np.zeros(self.count, np.int64)).astype(np.int32)


def max_mapped_parts() -> int:
    """Return how many parts may stay mapped at once, so that they take at most half of the descriptors."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(descriptors // 2 // _FILES_PER_OPEN_PART, 1)


def load(path: StrPath) -> Store:
    """Open a finished store as a dataset. The path is taken literally."""
    return Store(path)


def paths_of(stores: StrPath | Store | Iterable[StrPath | Store]) -> list[Path]:
    named = [stores] if isinstance(stores, str | os.PathLike | Store) else list(stores)
    if not named:
        raise UsageError("Name at least one store.")
    return [each.path if isinstance(each, Store) else local_path(each) for each in named]


def open_all(stores: StrPath | Store | Iterable[StrPath | Store]) -> list[StoreParts]:
    """Open one store or several as they are on the disk now, and require that they have the same tokenizer."""
    first, *others = opened = list(map(StoreParts, paths_of(stores)))
    for store in opened:
        require_intact_description(store)
    for other in others:
        if changes := differences(first.head.identity, other.head.identity, Aspect.TOKENIZER):
            raise TokenmillError(
                f"{first.path} and {other.path} have different tokenizers: {changes[0]}. "
                "Build one of them again with the other's tokenizer."
            )
    return opened


def open_glm_fields(folder: Path) -> dict[str, Field]:
    """Open GLM's fields. It does not record the type of their items, but only one fits the size of the files."""
    names = [name for name in FIELD_NAMES if length_pickle_path(folder / name).exists()]
    if len(names) != 2 or "text" not in names:
        raise TokenmillError(f"{folder} should have `text` and one of `prompt` and `mask`. Read it with LazyLoader.")
    text = _open_as_any(folder / "text")
    other = _open_as_any(folder / "mask") if "mask" in names else Field(folder / "prompt", text.data.dtype)
    fields = {name: text if name == "text" else other for name in names}
    if "prompt" not in fields or not len(fields["prompt"].data):  # or the size of the prompts has confirmed the type
        _require_whole_ids(text)
    return fields


def _require_whole_ids(text: Field) -> None:
    """Refuse a file that was cut to exactly half. Its size fits the narrower type, which splits each id in two."""
    if text.data.dtype not in (np.uint16, np.int32) or len(text.data) < _IDS_TO_JUDGE_BY:
        return
    lower, upper = text.data[:_IDS_TO_JUDGE_BY].reshape(-1, 2).T
    if upper.max() <= _MAX_UPPER_HALF < lower.max():
        raise TokenmillError(f"{text.path} is damaged: its second half is missing. Copy or build it again.")


def _open_as_any(path: Path) -> Field:
    for dtype in (np.int32, np.int64, np.uint16):
        with suppress(TokenmillError):
            return Field(path, dtype)
    return Field(path, UTF8)
