"""Writes one field of a store, an item at a time."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.core.columns import UTF8, Column
from tokenmill.core.samples import FIELD_NAMES
from tokenmill.core.settings import StrPath
from tokenmill.writers.glm.paths import get_lazy_path
from tokenmill.writers.store.field import FieldWriter
from tokenmill.writers.store.folder import MANIFEST, has_manifest, unmark
from tokenmill.writers.store.length_pickle import length_pickle_path


class LazyWriter:
    """Appends strings, or with `is_array` sequences of ids, to the field `data_type`. Only `close` finishes it."""

    def __init__(
        self, path: StrPath, data_type: str, is_array: bool = False, array_data_type: DTypeLike = np.int32
    ) -> None:
        folder = Path(get_lazy_path(path))
        folder.mkdir(parents=True, exist_ok=True)
        if data_type in (*FIELD_NAMES, "lengths", "origins"):  # what a build said of this folder stops being true
            if has_manifest(folder):
                (folder / MANIFEST).unlink()
            unmark(folder)
        length_pickle_path(folder / data_type).unlink(missing_ok=True)
        self.datapath = str(folder / data_type)
        self.lenpath = self.get_len_path(path, data_type)
        self.is_array = is_array
        self.array_data_type = array_data_type
        self._field = FieldWriter(folder.absolute() / data_type)
        self._finishable = True

    @staticmethod
    def get_len_path(path: StrPath, data_type: str) -> str:
        return str(length_pickle_path(Path(get_lazy_path(path), data_type)))

    def write(self, s: Any) -> None:
        """Append one item. A dict stands for its `text`."""
        item = s["text"] if isinstance(s, dict) else s
        # Through a list, NumPy refuses an id that does not fit, where a cast would wrap it round.
        data = np.array(list(item), self.array_data_type) if self.is_array else np.frombuffer(item.encode(), UTF8)
        self._extend(Column(data, np.array([len(data)], np.int64)))

    def close(self) -> None:
        for file in self._field.files:
            if self._finishable:
                file.sync()
            file.close()
        if self._finishable:
            self._field.write_length_pickle()
            self._finishable = False

    def __enter__(self) -> "LazyWriter":
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        if exception_type is not None:
            self._abandon()
        self.close()

    def _extend(self, column: Column) -> None:
        self._field.extend(column)

    def _abandon(self) -> None:
        """After a failed run, a `close` in the caller's `finally` must not make the field look finished."""
        self._finishable = False
