"""Writes a store: data first, and the files that say "finished" last."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.cells import Cells
from tokenmill.core.columns import type_name
from tokenmill.core.errors import TokenmillError
from tokenmill.core.lease import Lease
from tokenmill.core.samples import EXTRA_NAMES, ORIGIN, Samples
from tokenmill.writers.disk.files import sync_folder
from tokenmill.writers.disk.growing import MIN_THREADS, GrowingFile
from tokenmill.writers.disk.publishing import require_locks
from tokenmill.writers.store.field import FieldWriter
from tokenmill.writers.store.folder import remove_unfinished_flag
from tokenmill.writers.store.manifest import Layout, Manifest, write_manifest
from tokenmill.writers.store.names import REJECTS, ROLES_FILE, TOKENIZER_FOLDER
from tokenmill.writers.store.stored_columns import ColumnWriter

ROW_IN_SHARD = "row_in_shard"  # a reject's key in place of "row", where its shard began within the file


class StoreWriter:
    """Appends samples to a store's files. It goes on from `layout`, which `flush` once returned or a manifest holds."""

    def __init__(self, folder: Path, layout: Layout, threads: int = MIN_THREADS) -> None:
        self.folder, self._threads, self.largest_id = folder, threads, layout.largest_id
        self._types = dict(layout.fields)
        self._unsynced_folders = {folder}  # those with a name that is not on the disk yet
        self._source_numbers = {name: number for number, name in enumerate(layout.source_names)}
        for name, checksum in layout.checksums.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size < checksum.bytes:
                raise TokenmillError(
                    f"{folder / name} has lost data that was written to it. Start again with --overwrite."
                )
        self._files = {name: GrowingFile(folder / name, each, threads) for name, each in layout.checksums.items()}
        if REJECTS not in self._files:
            (folder / REJECTS).unlink(missing_ok=True)  # begun after the checkpoint
        names = [*self._types, *(name for name in EXTRA_NAMES if name in self._files)]
        self.fields = {name: FieldWriter(folder / name, self._file_at) for name in names}
        self._columns = {key: ColumnWriter(folder, key, kind, self._file_at) for key, kind in layout.columns.items()}

    def close(self) -> None:
        for file in self._files.values():
            with suppress(OSError):  # a full disk has been reported by the write that met it
                file.close()

    def append(self, samples: Samples, lease: Lease | None = None) -> None:
        """Append the samples. Given a lease on their arrays, threads read the tokens from there."""
        if not len(samples):
            return
        if not self._types:  # the first samples decide, since a reader's own `write_result` declares no fields
            self._types = {name: type_name(column.data.dtype) for name, column in samples.fields.items()}
            self.fields = {name: FieldWriter(self.folder / name, self._file_at) for name in self._types}
        for name, column in samples.fields.items():
            self.fields[name].extend(column, samples.crc32s.get(name), lease)
        for name in EXTRA_NAMES:
            if name in samples.extras:
                self.field(name).extend(samples.extras[name])
            elif name in self.fields:
                self.fields[name].skip(len(samples))
        numbers = [self._source_numbers.setdefault(name, len(self._source_numbers)) for name in samples.source_names]
        origins = samples.origins.view(np.uint8)
        if numbers != list(range(len(numbers))):
            origins = origins.copy()  # as bytes, ten times faster than field by field
            origins.view(ORIGIN)["source"] = np.array(numbers, np.uint32).take(samples.origins["source"])
        self.file("origins").append(origins, lease=lease)
        self.append_lengths(samples.lengths, samples.columns)
        self.largest_id = max(self.largest_id, samples.largest_id)

    def append_lengths(self, lengths: NDArray[np.int32], columns: Mapping[str, Cells]) -> None:
        """Append some samples' lengths, and their cells. A column's files begin with its first value."""
        columns = {key: cells for key, cells in columns.items() if cells.value_count}
        for key in columns.keys() - self._columns.keys():
            self._columns[key] = ColumnWriter(self.folder, key, columns[key].kind, self._file_at)
            self._columns[key].skip(self._count)
        for key, column in self._columns.items():
            column.extend(columns[key]) if key in columns else column.skip(len(lengths))
        self.file("lengths").append(lengths)

    @property
    def _count(self) -> int:
        return self.file("lengths").size // np.dtype(np.int32).itemsize

    def add_reject(self, record: Mapping[str, object]) -> None:
        # A lone surrogate comes out as its JSON escape.
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")
        self.file(REJECTS).append(line + b"\n")

    def add_tokenizer(self, files: Mapping[str, bytes], roles: Mapping[str, str]) -> None:
        for name, contents in {**files, ROLES_FILE: json.dumps(roles).encode()}.items():
            if (path := f"{TOKENIZER_FOLDER}/{name}") not in self._files:
                self.file(path).append(contents)

    def flush(self) -> Layout:
        """Put everything on the disk, and return the layout that describes it."""
        for file in self._files.values():
            file.sync()
        while self._unsynced_folders:
            sync_folder(self._unsynced_folders.pop())
        return self.layout

    @property
    def layout(self) -> Layout:
        checksums = {name: file.checksum for name, file in sorted(self._files.items())}
        kinds = {key: column.kind for key, column in sorted(self._columns.items())}
        return Layout(self._types, list(self._source_numbers), self.largest_id, checksums, kinds)

    def finish(self, manifest: Manifest, has_pickles: bool = False) -> None:
        """Write the files that make the store finished. The manifest's layout is the one that `flush` last returned."""
        require_locks()
        if not has_pickles:
            self.write_pickles()
        write_manifest(self.folder, manifest)
        remove_unfinished_flag(self.folder)

    def write_pickles(self) -> None:
        """Write GLM's lists of lengths, after the last `flush`."""
        # GLM always reads int32. Without these files it refuses a uint16 store rather than misreading it.
        if "uint16" not in self._types.values():
            for name in self._types:
                self.fields[name].write_length_pickle()

    def field(self, name: str) -> FieldWriter:
        """Return a field. One that begins late has an empty item for each sample so far."""
        if name not in self.fields:
            self.fields[name] = FieldWriter(self.folder / name, self._file_at)
            self.fields[name].skip(self._count)
        return self.fields[name]

    def file(self, name: str) -> GrowingFile:
        if name not in self._files:
            path = self.folder / name
            path.parent.mkdir(exist_ok=True)
            self._files[name] = GrowingFile(path, threads=self._threads)
            self._unsynced_folders |= {self.folder, path.parent}
        return self._files[name]

    def _file_at(self, path: Path) -> GrowingFile:
        return self.file(path.name)
