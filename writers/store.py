"""Reads a finished store."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.field import UTF8, Field, checked_index
from tokenmill.writers.files import map_array
from tokenmill.writers.length_pickle import length_pickle_path
from tokenmill.writers.manifest import has_manifest, is_being_appended_to, is_store, is_unfinished, read_manifest
from tokenmill.writers.samples import FIELD_NAMES, ORIGIN, sample_from_fields
from tokenmill.writers.store_folder import TOKENIZER_FOLDER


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
        self._fields = self._open_fields() if self._built else _open_glm_fields(self.path)
        if len({len(field) for field in self._fields.values()}) > 1:
            counts = " and ".join(f"{len(field):,} in {name}" for name, field in self._fields.items())
            raise TokenmillError(f"{self.path} is damaged: it has {counts}. Copy or build it again.")

    def __len__(self) -> int:
        return len(self._fields["text"])

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        return sample_from_fields({name: field[index] for name, field in self._fields.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path,)

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self):,} samples>"

    def tokens(self, index: SupportsIndex) -> NDArray[Any]:
        """A sample's ids, prompt included: a view of the file, or a copy where there is a prompt to join."""
        text = self._fields["text"][index]
        if "prompt" in self._fields and len(prompt := self._fields["prompt"][index]):
            return np.concatenate([prompt, text])
        return text

    def get_text_len(self, index: SupportsIndex) -> int:
        """The length of a sample, under the name that GLM's training datasets ask for."""
        return int(self.lengths[checked_index(index, len(self))])

    def origin(self, index: SupportsIndex) -> Origin:
        source_names, inputs = self.manifest["source_names"], self.manifest["inputs"]
        text_hash, row, file, source = self._origins[checked_index(index, len(self))].tolist()
        return Origin(source_names[source], inputs[file]["path"], row, text_hash)

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """The length of every sample, prompt included: in tokens, or in bytes for a store of text."""
        if self._built:
            return map_array(self.path / "lengths", np.int32)[: len(self)]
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
        return self.path / TOKENIZER_FOLDER / name if name else None

    @cached_property
    def _head(self) -> dict[str, Any]:
        return read_manifest(self.path, with_inputs=False)

    @cached_property
    def _origins(self) -> NDArray[Any]:
        return map_array(self.path / "origins", ORIGIN)

    def _open_fields(self) -> dict[str, Field]:
        may_be_longer = is_being_appended_to(self.path)
        for name, checksum in self._head["checksums"].items():
            file = self.path / name
            excess = (file.stat().st_size if file.exists() else -1) - checksum["bytes"]
            if excess < 0 or (excess and not may_be_longer):
                raise TokenmillError(
                    f"{file} is missing, or does not have the {checksum['bytes']:,} bytes that were written. "
                    "Copy or build the store again."
                )
        return {
            name: Field(self.path / name, UTF8 if dtype == "utf-8" else dtype, self.statistics["samples"])
            for name, dtype in self._head["fields"].items()
        }


def load(path: str | os.PathLike[str]) -> Store:
    """Open a finished store as a dataset. The path is taken literally."""
    return Store(path)


def _open_glm_fields(folder: Path) -> dict[str, Field]:
    """GLM does not record whether it wrote ids or text, but only one of them fits the size of the files."""
    names = [name for name in FIELD_NAMES if length_pickle_path(folder / name).exists()]
    if len(names) != 2:
        raise TokenmillError(f"{folder} should have `text` and one of `prompt` and `mask`. Read it with LazyLoader.")
    try:
        return {name: Field(folder / name, np.int32) for name in names}
    except TokenmillError:
        return {name: Field(folder / name, UTF8) for name in names}
