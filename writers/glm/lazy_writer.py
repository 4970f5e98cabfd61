"""Writes one field of a store, an item at a time."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.core.columns import UTF8, Column
from tokenmill.core.options import StrPath
from tokenmill.core.samples import FIELD_NAMES
from tokenmill.writers.disk.files import make_folder
from tokenmill.writers.glm.paths import get_lazy_path
from tokenmill.writers.store.field import FieldWriter
from tokenmill.writers.store.folder import MANIFEST, has_manifest, remove_unfinished_flag
from tokenmill.writers.store.length_pickle import length_pickle_path


class LazyWriter:
    """Appends strings, or with `is_array` sequences of ids, to the field `data_type`. Only `close` finishes it."""

    def __init__(
        self, path: StrPath, data_type: str, is_array: bool = False, array_data_type: DTypeLike = np.int32
    ) -> None:
        folder = Path(get_lazy_path(path))
        make_folder(folder)
        if data_type in (*FIELD_NAMES, "lengths", "origins"):  # what a build said of this folder stops being true
            if has_manifest(folder):
                (folder / MANIFEST).unlink()
            remove_unfinished_flag(folder)
        length_pickle_path(folder / data_type).unlink(missing_ok=True)
        self.datapath = str(folder / data_type)
        self.lenpath = self.get_len_path(path, data_type)
        self.is_array = is_array
        self.array_data_type = array_data_type
        self.field_writer = FieldWriter(folder.absolute() / data_type)

    @staticmethod
    def get_len_path(path: StrPath, data_type: str) -> str:
        return str(length_pickle_path(Path(get_lazy_path(path), data_type)))

    def write(self, s: Any) -> None:
        """Append one item. A dict stands for its `text`."""
        item = s["text"] if isinstance(s, dict) else s
        # Through a list, NumPy refuses an id that does not fit, where a cast would wrap it round.
        data = np.array(list(item), self.array_data_type) if self.is_array else np.frombuffer(item.encode(), UTF8)
        self.field_writer.extend(Column(data, np.array([len(data)], np.int64)))

    def close(self) -> None:
        """Finish the field, unless a run into it has failed."""
        field = self.field_writer
        for file in field.files:
            if field.can_finish:
                file.sync()
            file.close()
        if field.can_finish:
            field.write_length_pickle()
            field.can_finish = False  # which makes a second `close` harmless

    def __enter__(self) -> "LazyWriter":
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        self.field_writer.can_finish &= exception_type is None
        self.close()
