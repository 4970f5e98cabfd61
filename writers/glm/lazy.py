"""GLM's lazy loader and writer, each for one field of a store, its datasets, and its rule for where a store lives."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.core.columns import UTF8, Column, type_name
from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import StrPath
from tokenmill.core.samples import FIELD_NAMES, SampleDict, masked_sample, prompt_sample
from tokenmill.core.urls import local_path
from tokenmill.writers.disk.files import make_folder
from tokenmill.writers.store.field import Field, FieldWriter, checked_index, length_pickle_path
from tokenmill.writers.store.folder import (
    has_manifest,
    is_being_appended_to,
    is_sharded,
    is_unfinished,
    remove_unfinished_flag,
)
from tokenmill.writers.store.manifest import read_manifest
from tokenmill.writers.store.names import MANIFEST

_ITEMS_PER_STEP = 1 << 16


def get_lazy_path(path: StrPath) -> str:
    return _stem(path) + ".lazy"


def exists_lazy(path: StrPath, data_type: str = "data") -> bool:
    field = os.path.join(get_lazy_path(path), data_type)
    return os.path.exists(field) and os.path.exists(field + ".len.pkl")


def get_scatter_path(path: StrPath, scatter_rank: int) -> str:
    return os.path.join(_stem(path) + ".scatter", str(scatter_rank))


def exists_scatter(path: StrPath, scatter_num: int = 64, data_type: str = "data") -> bool:
    return all(exists_lazy(get_scatter_path(path, rank), data_type) for rank in range(scatter_num))


def _stem(path: StrPath) -> str:
    local_path(path)  # which refuses a URL
    return os.path.splitext(path)[0]


class Differences(Sequence[int]):
    """A view of `ends - starts` that acts as the list of ints that GLM keeps, at no cost in memory."""

    def __init__(self, ends: NDArray[np.int64], starts: NDArray[np.int64] | None = None) -> None:
        self._ends = ends
        self._starts = np.broadcast_to(0, ends.shape) if starts is None else starts

    def __len__(self) -> int:
        return len(self._ends)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        return (self._ends[index] - self._starts[index]).tolist()

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), _ITEMS_PER_STEP):
            yield from self[start : start + _ITEMS_PER_STEP]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._ends - self._starts, dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))

    def __add__(self, other: Sequence[int]) -> list[int]:
        return [*self, *other]

    def __radd__(self, other: Sequence[int]) -> list[int]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(self[:]) if len(self) <= 100 else f"<{len(self):,} ints>"


class LazyLoader:
    """The items of the field `data_type`: strings, or with `is_array` arrays, each passed through `map_fn`.

    The file is always mapped, unless `load_memory` reads it in. `half_load` keeps the first two thirds.
    """

    is_lazy = True

    def __init__(
        self,
        path: StrPath,
        data_type: str = "data",
        mem_map: bool = False,
        map_fn: Callable[[Any], Any] | None = None,
        is_array: bool = False,
        array_data_type: DTypeLike = np.int32,
        load_memory: bool = False,
        half_load: bool = False,
    ) -> None:
        folder = Path(get_lazy_path(path))
        if is_sharded(folder):
            raise TokenmillError(
                f"{folder} is in parts. Read it with tokenmill.load, or flatten it with `tokenmill merge`."
            )
        if not (folder / data_type).is_file():
            raise FileNotFoundError(f"{folder} has no field {data_type!r}. Check the path and data_type.")
        if is_unfinished(folder) or not (length_pickle_path(folder / data_type).exists() or has_manifest(folder)):
            raise TokenmillError(f"{folder / data_type} is not finished: it is being written, or its writer failed.")
        self.mem_map = mem_map
        self.map_fn = self.process_fn = map_fn
        self.is_array = is_array
        self.array_data_type = array_data_type
        self.load_memory = load_memory
        self._tokenizer: Any = None
        dtype = np.dtype(array_data_type if is_array else UTF8)
        count = None
        if is_being_appended_to(folder):  # the file's size then tells neither its type nor where it ends
            manifest = read_manifest(folder)
            count = manifest.statistics.samples if manifest.layout.fields[data_type] == type_name(dtype) else None
        self._field = Field(folder / data_type, dtype, count)
        self._count = 2 * len(self._field) // 3 if half_load else len(self._field)
        if load_memory:
            self._field.data = self._field.data[: self._field.offsets[self._count]].copy()

    @property
    def lens(self) -> Differences:
        offsets = self._field.offsets[: self._count + 1]
        return Differences(offsets[1:], offsets[:-1])

    @property
    def ends(self) -> Differences:
        return Differences(self._field.offsets[1 : self._count + 1])

    def SetTokenizer(self, tokenizer: Any) -> None:
        """Have items come back as `tokenizer(item, process_fn=map_fn)`. `None` undoes it."""
        self._tokenizer = tokenizer

    def GetTokenizer(self) -> Any:
        return self._tokenizer

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(self._count)[index]]
        item: Any = self._field[checked_index(index, self._count)]
        writable_and_strict = self.mem_map or self.load_memory
        if not self.is_array:
            item = item.tobytes().decode("utf-8", "strict" if writable_and_strict else "ignore")
        elif writable_and_strict:
            item = item.copy()
        if self._tokenizer is not None:
            return self._tokenizer(item, process_fn=self.map_fn)
        return item if self.map_fn is None else self.map_fn(item)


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


class PromptDataset:
    """Samples of an untrained prompt and a trained text. `to_tokenize` encodes stored text as it is read."""

    def __init__(
        self, prompt_loader: Any, text_loader: Any, tokenizer: Any = None, to_tokenize: bool = False, **kwargs: object
    ) -> None:
        self.prompts = prompt_loader
        self.texts = text_loader
        self.tokenizer = tokenizer
        self.to_tokenize = to_tokenize
        self.is_lazy = isinstance(prompt_loader, LazyLoader) and isinstance(text_loader, LazyLoader)

    @property
    def prompt_lens(self) -> Sequence[int]:
        return _lengths(self.prompts)

    @property
    def text_lens(self) -> Sequence[int]:
        return _lengths(self.texts)

    def get_text_len(self, idx: int) -> int:
        return _length(self.prompts, idx) + _length(self.texts, idx)

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: int) -> SampleDict:
        prompt, text = _plain(self.prompts[index]), _plain(self.texts[index])
        if self.to_tokenize:
            prompt, text = (self.tokenizer.EncodeAsIds(part).tokenization for part in (prompt, text))
        return prompt_sample(prompt, text)


class KeyDataset:
    """Samples whose loss mask is stored as run lengths."""

    def __init__(self, text_loader: Any, mask_loader: Any, **kwargs: object) -> None:
        self.texts = text_loader
        self.masks = mask_loader
        self.is_lazy = isinstance(text_loader, LazyLoader) and isinstance(mask_loader, LazyLoader)

    @property
    def text_lens(self) -> Sequence[int]:
        return _lengths(self.texts)

    def get_text_len(self, idx: int) -> int:
        return _length(self.texts, idx)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> SampleDict:
        return masked_sample(_plain(self.texts[index]), _plain(self.masks[index]))


def _plain(item: Any) -> Any:
    return item.tolist() if isinstance(item, np.ndarray) else item


def _lengths(items: Any) -> Sequence[int]:
    return items.lens if isinstance(items, LazyLoader) else [len(item) for item in items]


def _length(items: Any, index: int) -> int:
    return items.lens[index] if isinstance(items, LazyLoader) else len(items[index])
