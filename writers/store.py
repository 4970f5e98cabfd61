"""Reads a finished store, in one folder or in the parts that shards wrote."""

import os
import resource
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from tokenmill.writers.errors import TokenmillError, UsageError
from tokenmill.writers.field import UTF8, Field, checked_index
from tokenmill.writers.files import map_array
from tokenmill.writers.length_pickle import length_pickle_path
from tokenmill.writers.manifest import has_manifest, is_sharded, is_store, is_unfinished, read_manifest
from tokenmill.writers.part import Part
from tokenmill.writers.samples import FIELD_NAMES, ORIGIN, sample_from_fields
from tokenmill.writers.sharded.joining import Placement, joined_head, joined_manifest
from tokenmill.writers.sharded.shards import open_parts
from tokenmill.writers.store_folder import REJECTS, TOKENIZER_FOLDER

_FILES_PER_OPEN_PART = 6  # each map holds a descriptor


class Origin(NamedTuple):
    """Where a sample came from. `row` counts from 1; `hash` is of the sample's text."""

    source: str
    file: str
    row: int
    hash: int


class Store:
    """A map-style dataset: `store[i]` is `{"tokens": [...], "loss_masks": [...]}`.

    Opening maps the files and reads none of them. A folder that GLM or a `LazyWriter` wrote opens too,
    but has no manifest, statistics or origins.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._built = has_manifest(self.path) or is_unfinished(self.path) or not is_store(self.path)
        self._fields = self._parts[0].open_fields() if self._built else _open_glm_fields(self.path)
        if len(counts := {len(field) for field in self._fields.values()}) > 1:
            listing = " and ".join(f"{len(field):,} in {name}" for name, field in self._fields.items())
            raise TokenmillError(f"{self.path} is damaged: it has {listing}. Copy or build it again.")
        self._count = max(counts, default=0)  # a shard's part may be empty

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        folder, position = self._find(index)
        return sample_from_fields({name: field[position] for name, field in folder._fields.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.path,)

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self):,} samples>"

    def tokens(self, index: SupportsIndex) -> NDArray[Any]:
        """A sample's ids, prompt included: a view of the file, or a copy where there is a prompt to join."""
        folder, position = self._find(index)
        text = folder._fields["text"][position]
        if "prompt" in folder._fields and len(prompt := folder._fields["prompt"][position]):
            return np.concatenate([prompt, text])
        return text

    def get_text_len(self, index: SupportsIndex) -> int:
        """The length of a sample, under the name that GLM's training datasets ask for."""
        folder, position = self._find(index)
        return int(folder.lengths[position])

    def origin(self, index: SupportsIndex) -> Origin:
        folder, position = self._find(index)
        inputs, placement = self.manifest["inputs"], self._placement_of(folder)
        text_hash, row, file, source = folder._origins[position].tolist()
        path = inputs[placement.first_input + file]["path"]
        return Origin(
            folder._head["source_names"][source], path, row + (0 if file else placement.rows_before), text_hash
        )

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """The length of every sample, prompt included: in tokens, or in bytes for a store of text."""
        if self._built:
            return map_array(self.path / "lengths", np.int32)[: len(self)] if len(self) else np.empty(0, np.int32)
        lengths = [np.diff(field.offsets) for name, field in self._fields.items() if name != "mask"]
        return np.asarray(sum(lengths), np.int32)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.path)

    @property
    def statistics(self) -> dict[str, Any]:
        """The counts that `tokenmill stats --json` prints. Those of each file are in the manifest's `inputs`."""
        return dict(self._head["statistics"])

    @property
    def tokenizer_path(self) -> Path | None:
        """The store's copy of its tokenizer, for `load_tokenizer`."""
        name = (self._head["tokenizer"] or {}).get("file")
        return next(filter(len, self._parts), self._parts[0]).path / TOKENIZER_FOLDER / name if name else None

    @property
    def _rejects_path(self) -> Path:
        return self.path / REJECTS

    @cached_property
    def _parts(self) -> list[Part]:
        return [Part(self.path)]

    @cached_property
    def _head(self) -> dict[str, Any]:
        return self._parts[0].head

    @cached_property
    def _origins(self) -> NDArray[Any]:
        return map_array(self.path / "origins", ORIGIN)

    def _find(self, index: SupportsIndex) -> tuple["Store", int]:
        """The store of one folder that has the sample, and its position there."""
        return self, checked_index(index, self._count)

    def _placement_of(self, folder: "Store") -> Placement:
        return Placement(0, 0)


class ShardedStore(Store):
    """Parts are opened when they are read, and take at most half of the descriptors that the process may have."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._built = True
        self._parts = open_parts(self.path)
        self._head = joined_head(self._parts)
        self._starts = [0, *accumulate(map(len, self._parts))]
        self._count = self._starts.pop()
        if not self._count:
            rows = self._head["statistics"]["rows"]
            raise TokenmillError(
                f"No shard of {self.path} kept a sample. Its rows: {rows}. Check the corpus and the filters."
            )
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._open = lru_cache(maxsize=max(descriptors // 2 // _FILES_PER_OPEN_PART, 1))(Store)

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        return np.concatenate([part.read_lengths() for part in self._parts if len(part)])

    @cached_property
    def manifest(self) -> dict[str, Any]:
        manifest, placements = joined_manifest(self._parts)
        self._placements = dict(zip((part.path for part in self._parts), placements, strict=True))
        return manifest

    @property
    def _rejects_path(self) -> Path:
        return self._parts[0].path.with_name("*") / REJECTS

    def _find(self, index: SupportsIndex) -> tuple[Store, int]:
        position = checked_index(index, self._count)
        number = bisect_right(self._starts, position) - 1
        return self._open(self._parts[number].path), position - self._starts[number]

    def _placement_of(self, folder: Store) -> Placement:
        return self._placements[folder.path]


def load(path: str | os.PathLike[str]) -> Store:
    """Open a finished store as a dataset. The path is taken literally."""
    return ShardedStore(path) if is_sharded(Path(path)) else Store(path)


StoreLike = str | os.PathLike[str] | Store


def load_all(stores: StoreLike | Iterable[StoreLike]) -> list[Store]:
    """One store or several of one tokenizer, each as it is on the disk now."""
    named = [stores] if isinstance(stores, str | os.PathLike | Store) else list(stores)
    if not named:
        raise UsageError("Name at least one store.")
    first, *others = (load(each.path if isinstance(each, Store) else each) for each in named)
    for other in others:
        one, another = (store._head["tokenizer"] or {"name": "none", "fingerprint": ""} for store in (first, other))
        if one["fingerprint"] != another["fingerprint"]:
            raise TokenmillError(
                f"The stores have different tokenizers: {one['name']} in {first.path}, and {another['name']} in "
                f"{other.path}. Their ids mean different things, so build one of them again with the other's."
            )
    return [first, *others]


def _open_glm_fields(folder: Path) -> dict[str, Field]:
    """GLM does not record whether it wrote ids or text, but only one of them fits the size of the files."""
    names = [name for name in FIELD_NAMES if length_pickle_path(folder / name).exists()]
    if len(names) != 2:
        raise TokenmillError(f"{folder} should have `text` and one of `prompt` and `mask`. Read it with LazyLoader.")
    try:
        return {name: Field(folder / name, np.int32) for name in names}
    except TokenmillError:
        return {name: Field(folder / name, UTF8) for name in names}
