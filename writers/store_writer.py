"""Writes a store: data first, and the files that say "finished" last."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.field import UTF8, FieldWriter
from tokenmill.writers.files import PARTIAL_SUFFIX, GrowingFile
from tokenmill.writers.manifest import MANIFEST, UNFINISHED_MARK, is_store, is_unfinished, write_manifest
from tokenmill.writers.samples import FIELD_NAMES, Samples

TOKENIZER_FOLDER = "tokenizer"
# In the order of removal: what makes a store look finished goes first.
_OWN_FILES = [
    MANIFEST,
    *(name + suffix for suffix in (".len.pkl", ".offsets", "") for name in FIELD_NAMES),
    "lengths",
    "origins",
    TOKENIZER_FOLDER,
]


class StoreWriter:
    """Use it in a `with` block. Unless `finish` is called, the folder stays marked as unfinished."""

    def __init__(self, folder: Path, *, overwrite: bool) -> None:
        self.folder = folder
        _claim(folder, overwrite)
        self._lengths = GrowingFile(folder / "lengths")
        self._origins = GrowingFile(folder / "origins")
        self._files = [self._lengths, self._origins]
        self._fields: dict[str, FieldWriter] = {}
        self._dtypes: dict[str, str] = {}
        self._source_numbers: dict[str, int] = {}
        self.largest_id = -1

    def __enter__(self) -> "StoreWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        for file in self._files:
            with suppress(OSError):  # a full disk has been reported by the write that met it
                file.close()

    def add_tokenizer(self, files: Mapping[str, bytes]) -> None:
        for name, contents in files.items():
            (self.folder / TOKENIZER_FOLDER).mkdir(exist_ok=True)
            self._files.append(GrowingFile(self.folder / TOKENIZER_FOLDER / name))
            self._files[-1].append(contents)

    def append(self, samples: Samples) -> None:
        if not len(samples):
            return
        if not self._fields:
            self._open_fields(samples)
        for name, column in samples.fields.items():
            self._fields[name].extend(column)
        numbers = [self._source_numbers.setdefault(name, len(self._source_numbers)) for name in samples.source_names]
        origins = samples.origins.copy()
        origins["source"] = np.array(numbers)[origins["source"]]
        self._origins.append(origins)
        self._lengths.append(samples.lengths)
        self.largest_id = max(self.largest_id, samples.largest_id)

    def finish(self, description: dict[str, Any]) -> None:
        for file in self._files:
            file.sync()
        # GLM always reads int32. Without these files it refuses a uint16 store rather than misreading it.
        if "uint16" not in self._dtypes.values():
            for field in self._fields.values():
                field.write_length_pickle()
        checksums = {
            file.path.relative_to(self.folder).as_posix(): {"bytes": file.size, "crc32": f"{file.crc32:08x}"}
            for file in self._files
        }
        layout = {"fields": self._dtypes, "source_names": list(self._source_numbers), "checksums": checksums}
        write_manifest(self.folder, {**layout, **description})
        (self.folder / UNFINISHED_MARK).unlink()

    def _open_fields(self, samples: Samples) -> None:
        """The first samples decide the fields, since a reader's own `write_result` declares none."""
        for name, column in samples.fields.items():
            self._fields[name] = FieldWriter(self.folder / name)
            self._dtypes[name] = "utf-8" if column.data.dtype == UTF8 else column.data.dtype.name
            self._files += self._fields[name].files


def _claim(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise TokenmillError(f"{folder} is a file, and a store is a folder. Choose another -o.")
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not is_store(folder):
        raise TokenmillError(f"{folder} holds other things than a store. Give -o a new or an empty folder.")
    if is_store(folder) and not is_unfinished(folder) and not overwrite:
        raise TokenmillError(f"{folder} is a finished store. Choose another -o, or replace it with --overwrite.")
    (folder / UNFINISHED_MARK).touch()
    for name in _OWN_FILES:
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        (folder / name).unlink(missing_ok=True)
        (folder / (name + PARTIAL_SUFFIX)).unlink(missing_ok=True)
