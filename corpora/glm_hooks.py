"""Serves readers that override GLM's `tokenize_worker`, `write_result` or `print_info`.

`tokenize_worker` runs in a worker, once a piece, on stand-in queues. `write_result` runs in the consumer, in
input order, because in GLM it may keep state. That costs the consumer work for every row.
"""

import io
import pickle
import queue
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.errors import BadRow, TokenmillError, UsageError
from tokenmill.corpora.base import DataReader, MaskReader, PromptReader
from tokenmill.corpora.processing.collector import Collector, reject_of
from tokenmill.corpora.processing.encoding import Sample
from tokenmill.corpora.processing.job import UNEXPLAINED, ReaderJob
from tokenmill.workers.inputs.formats.parsing import BLANK, PARSERS, Syntax, parse_text, row_as_text
from tokenmill.workers.inputs.pieces import Piece, Place
from tokenmill.workers.results import Reject, Result
from tokenmill.workers.tokenizers.ids import TokenIds

_HOOKS = ("tokenize_worker", "write_result", "print_info")


def uses_hooks(reader: DataReader) -> bool:
    base = next((base for base in (PromptReader, MaskReader) if isinstance(reader, base)), None)
    return base is None or any(getattr(type(reader), hook) is not getattr(base, hook) for hook in _HOOKS)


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


@dataclass
class _Row:
    number: int
    content: Any
    results: list[bytes] = field(default_factory=list)
    source: str | None = None
    reason: str = UNEXPLAINED
    reject: Reject | None = None


class _Outcome(NamedTuple):
    place: Place
    lines: int
    rows: list[_Row]
    info: list[Any]


class HookJob(ReaderJob):
    """With `writers`, results go straight to them. Without, they become samples like any other reader's."""

    def __init__(self, reader: DataReader, dtype: np.dtype[Any], writers: Mapping[str, Any] | None = None) -> None:
        super().__init__(reader, dtype)
        if any(getattr(type(reader), hook) is getattr(DataReader, hook) for hook in _HOOKS[:2]):
            name = type(reader).__name__
            raise UsageError(f"{name} must subclass PromptReader, or define both tokenize_worker and write_result.")
        if writers is not None and self._filters:
            raise UsageError("Filters cannot see what this reader gives its writers. Run it with tokenmill.build.")
        self._writers = writers
        self._info: queue.Queue[Any] = queue.Queue()
        self._fields: set[str] = set()
        self._row: _Row | None = None

    def setup(self) -> None:
        super().setup()
        process_line, drop = self.reader.process_line, self.reader.drop

        def noting_the_source(*args: Any, **kwargs: Any) -> Any:
            result = process_line(*args, **kwargs)
            if self._row and isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], str):
                self._row.source = result[2]
            return result

        def noting_the_reason(reason: str, source: str | None = None) -> Any:
            if self._row:
                self._row.reason, self._row.source = str(reason), source
            return drop(reason, source)

        vars(self.reader).update(process_line=noting_the_source, drop=noting_the_reason)

    def process(self, batch: list[Piece]) -> list[_Outcome]:
        return [self._run_worker(piece) for piece in batch]

    def _run_worker(self, piece: Piece) -> _Outcome:
        self._seed(piece)
        lines = piece.rows(self.reader._options.max_row_bytes)
        outcome = _Outcome(piece.place, len(lines), [], [])
        rows = self._feed(lines, piece.syntax, outcome.rows)
        self._row = None
        input, output, info = InputQueue(rows), OutputQueue(self._take_result), OutputQueue(outcome.info.append)
        while lines and not input.exhausted:  # after a bad row, the worker starts again on the next
            try:
                self.reader.tokenize_worker(input, output, info, self._tokenizer, self.reader.tokenize)
            except Exception as error:
                if self._row is None or self._row.reject:
                    raise
                self._row.reject = reject_of(self._row.number, self._row.content, error)
            else:
                if next(rows, BLANK) is not BLANK:
                    raise TokenmillError(
                        "tokenize_worker returned before input.get() gave 'STOP', leaving rows unread."
                    )
                break
        return outcome

    def _feed(self, lines: list[Any], syntax: Syntax, rows: list[_Row]) -> Iterator[Any]:
        for number, line in enumerate(lines, 1):
            try:
                value = self._as_in_glm(line, syntax)
            except BadRow as error:
                rows.append(_Row(number, line, reject=reject_of(number, line, error)))
                continue
            if value is not BLANK:
                self._row = _Row(number, line)
                rows.append(self._row)
                yield value

    def _as_in_glm(self, line: Any, syntax: Syntax) -> Any:
        """An unparsed line, or a parsed record where `split_row` is off."""
        if self.reader.split_row and syntax in (Syntax.JSON, Syntax.TEXT):
            return parse_text(line)
        row = PARSERS[syntax](line)
        return row_as_text(row) if self.reader.split_row and row is not BLANK else row

    def _take_result(self, result: Any) -> None:
        if isinstance(result, str) and result == "COMPLETE":
            return
        if self._row is None:
            raise TokenmillError("tokenize_worker gave a result before it had taken a row.")
        self._row.results.append(pickle_result(result))

    def finish(self, outcome: list[_Outcome]) -> Result:
        collector = self._collector()
        for piece in outcome:
            collector.begin(piece.place)
            for count, row in enumerate(piece.rows, 1):
                if not self._write(row, collector) and self._stops_at_bad_row:
                    collector.end(row.number, row.number - count)
                    return collector.result(self._encode)
            collector.end(piece.lines, piece.lines - len(piece.rows))
            if type(self.reader).print_info is not DataReader.print_info:
                for item in piece.info:
                    self._info.put(item)
        return collector.result(self._encode)

    def close(self) -> None:
        self.reader.print_info(self._info)

    def _write(self, row: _Row, collector: Collector) -> bool:
        try:
            if row.reject is None:
                recorder = Recorder(self.reader._field_names)
                writers = recorder if self._writers is None else self._writers
                for result in row.results:
                    self.reader.write_result(recorder.unpickle(result), writers)
                samples = self._samples(recorder)
                if samples or (row.results and self._writers is not None):
                    collector.keep(row.number, samples, row.source)
                else:
                    collector.drop(row.reason, row.source)
        except Exception as error:
            row.reject = reject_of(row.number, row.content, error)
        if row.reject is not None:
            collector.reject(row.reject)
        return row.reject is None

    def _samples(self, recorder: Recorder) -> list[Sample]:
        items = recorder.items_by_field
        self._fields |= items.keys()
        if not (self._fields <= {"prompt", "text"} or self._fields == {"text", "mask"}):
            raise TokenmillError(
                f"write_result wrote to {', '.join(sorted(self._fields))}, but a store holds prompt and text, or text "
                "and mask. For other fields, call the reader's process() with writers of your own."
            )
        texts = items.get("text", [])
        if any(len(others) != len(texts) for others in items.values()) or (texts and "mask" in self._fields - {*items}):
            raise BadRow("invalid_result", "write_result wrote more items to one field than to the other.")
        if "mask" in items:
            return list(map(self._encoding.masked_sample, texts, items["mask"]))
        return list(map(self._encoding.prompt_sample, items.get("prompt", [""] * len(texts)), texts))
