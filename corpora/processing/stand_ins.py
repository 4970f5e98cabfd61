"""What GLM's hooks get in place of real queues and writers."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

from tokenmill.workers.tokenizers.ids import TokenIds


class _NotStop(str):
    """A line that reads STOP. In GLM its line end told it from the signal."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return False

    def __ne__(self, other: object) -> bool:
        return True


class InputQueue:
    def __init__(self, rows: Iterator[Any]) -> None:
        self._rows = rows
        self.exhausted = False

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        for row in self._rows:
            return _NotStop(row) if isinstance(row, str) and row == "STOP" else row
        self.exhausted = True
        return "STOP"


class OutputQueue:
    def __init__(self, take: Callable[[Any], None]) -> None:
        self._take = take

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        self._take(item)

    put_nowait = put


def pickle_result(result: Any) -> bytes:
    """Pickle a result so that `Recorder.unpickle` can make real lists of its ids, however deep they lie."""
    buffer = io.BytesIO()
    _ResultPickler(buffer).dump(result)
    return buffer.getvalue()


class _ResultPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[bytes, str] | None:
        return (value.tobytes(), value.text) if isinstance(value, TokenIds) else None


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, result: bytes, as_list: Callable[[TokenIds], list[int]]) -> None:
        super().__init__(io.BytesIO(result))
        self._as_list = as_list

    def persistent_load(self, saved: tuple[bytes, str]) -> list[int]:
        return self._as_list(TokenIds.of(*saved))


class Recorder(dict[str, Any]):
    """Stands in for the dict of writers, and keeps what one row's results write to each."""

    def __init__(self, fields: Iterable[str]) -> None:
        super().__init__({field: self.__missing__(field) for field in fields})
        self.items_by_field: dict[str, list[Any]] = {}
        self._ids_behind: dict[int, TokenIds] = {}

    def __missing__(self, field: str) -> Any:
        return SimpleNamespace(write=partial(self._record, field))

    def unpickle(self, result: bytes) -> Any:
        return _ResultUnpickler(result, self._as_list).load()

    def _as_list(self, ids: TokenIds) -> list[int]:
        real_list = ids.tolist()
        self._ids_behind[id(real_list)] = ids
        return real_list

    def _record(self, field: str, item: Any) -> None:
        # A list that is written as it came gets its text back, for the sample's hash and the filters.
        ids = self._ids_behind.get(id(item))
        self.items_by_field.setdefault(field, []).append(ids if ids is not None and ids == item else copy(item))
