"""Runs a reader as GLM does: into the caller's own writers, and through the three hooks that it may override.

`tokenize_worker` runs in a worker, once for each piece, on stand-in queues. `write_result` runs in the consumer, in
input order, because in GLM it may keep state. That costs the consumer work for every row.
"""

import io
import os
import pickle
import queue
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from inspect import GEN_CLOSED, getgeneratorstate
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from tokenmill.core.columns import UTF8
from tokenmill.core.errors import BadRow, TokenmillError, UsageError, as_bad_row
from tokenmill.corpora.rules import ReaderRule, rule_without_hooks
from tokenmill.corpora.state import Reader, RowNotes, overrides, state_of, traits_of
from tokenmill.workers.inputs.discovery import find_inputs
from tokenmill.workers.inputs.formats.lines import JSON, TEXT, JsonLines
from tokenmill.workers.inputs.formats.row_format import BLANK, Blank, Row, RowFormat
from tokenmill.workers.outcomes import Dropped, Kept, Outcome, Sample
from tokenmill.workers.results import Result
from tokenmill.workers.rule import Context
from tokenmill.workers.run import Run
from tokenmill.workers.tokenizers.enlarging import with_added_tokens
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.loading import load_tokenizer
from tokenmill.writers.glm.lazy import LazyWriter

_HOOKS = ("tokenize_worker", "write_result", "print_info")


class Writer(Protocol):
    """What a reader writes one field to, as a `LazyWriter` is."""

    def write(self, item: Any, /) -> object: ...


def process_into_writers(reader: Reader, name: str) -> None:
    """Run the pipeline over the reader's `PATH`, with its writers as the sink."""
    writers, settings = reader.writers, state_of(reader).settings

    def write(result: Result) -> None:
        run.warn_of_losses(result)
        for data_type, column in result.samples.fields.items():
            writers[data_type].field_writer.extend(column, result.samples.crc32s.get(data_type), result.lease)

    try:
        if reader.tokenize and reader.tokenizer is None:
            raise UsageError("tokenize=True needs a tokenizer: pass tokenizer=tokenmill.load_tokenizer(name).")
        if isinstance(reader.tokenizer, str | os.PathLike):
            reader.tokenizer = load_tokenizer(reader.tokenizer)
        if settings.add_token:
            reader.tokenizer = with_added_tokens(reader.tokenizer, settings.add_token)
        if settings.id_key:
            raise UsageError("A reader's own writers have no place for ids. Use tokenmill.build with id_key.")
        dtype = None if uses_hooks(reader) else _column_type(reader, writers)
        rule = HookRule(reader, name, UTF8, writers) if dtype is None else rule_without_hooks(reader, name, dtype)
        run = Run(rule, find_inputs([reader.PATH], rule.settings))
        run.announce()
        run.into(write)
    except BaseException:
        for writer in writers.values():
            if isinstance(writer, LazyWriter):  # or a `close` in the caller's `finally` would make it look finished
                writer.field_writer.can_finish = False
        raise
    run.report()


def _column_type(reader: Reader, writers: Mapping[str, LazyWriter]) -> np.dtype | None:
    """Return the type in which the writers take whole columns, or None if they must get each item through `write`."""
    gives_masks = traits_of(type(reader)).gives == "masks"
    names = ("text", "mask") if gives_masks else ("prompt", "text")
    if missing := [name for name in names if name not in writers]:
        raise UsageError(f"{type(reader).__name__} writes {' and '.join(names)}, but has no writer for {missing[0]}.")
    if any(type(writers[name]) is not LazyWriter for name in names):
        return None
    first, second = (np.dtype(writers[name].array_data_type) if writers[name].is_array else None for name in names)
    if first is None and second is None:
        if reader.tokenize:
            raise UsageError("tokenize=True gives ids, so make each LazyWriter with is_array=True.")
        return UTF8
    if first is None or second is None or first not in (np.int32, np.int64, np.uint16):
        return None
    return first if second == (np.int32 if gives_masks else first) else None


def uses_hooks(reader: Reader) -> bool:
    return traits_of(type(reader)).gives == "anything" or overrides(reader, *_HOOKS)


@dataclass(slots=True)
class _PendingRow(RowNotes):
    """What `tokenize_worker` made of a row. `info` is what it put in that queue for the piece that ends here."""

    results: list[bytes] = field(default_factory=list)
    error: BadRow | None = None
    info: list[object] = field(default_factory=list)


class HookRule(ReaderRule):
    """Runs GLM's hooks. `write_result` gets `writers` if there are any; otherwise what it writes becomes samples."""

    is_ordered = True

    def __init__(self, reader: Reader, name: str, dtype: np.dtype, writers: Mapping[str, Writer] | None = None) -> None:
        super().__init__(reader, name, dtype)
        if self._traits.gives == "anything" and not all(overrides(reader, hook) for hook in _HOOKS[:2]):
            raise UsageError(
                f"{name} must subclass PromptReader, DocumentReader or MaskReader, "
                "or define both tokenize_worker and write_result."
            )
        if writers is not None and self.has_own_filters:
            raise UsageError("Filters cannot see what this reader gives its writers. Run it with tokenmill.build.")
        self._writers = writers
        self._wants_info = overrides(reader, "print_info")
        self._info: queue.Queue[object] = queue.Queue()
        self._fields: set[str] = set()
        self._waiting: list[tuple[tuple[Row, Row], _PendingRow]] = []
        self._current: _PendingRow | None = None

    def setup(self) -> None:
        super().setup()
        if overrides(self.reader, "tokenize_worker"):  # only that loop sees what `process_line` returns
            self.reader.process_line = partial(self._noting_the_source, self.reader.process_line)

    def begin(self, context: Context) -> Callable[[Row], Row]:
        super().begin(context)
        return partial(self._as_in_glm, context.format)

    def row_behind(self, parsed: tuple[Row, Row]) -> Row:
        return self._state.context.format.parse(parsed[1])

    def apply(self, row: tuple[Row, Row]) -> Any:
        self._waiting.append((row, _PendingRow()))
        return self._waiting[-1][1]

    def end(self) -> None:
        """Run `tokenize_worker` over the piece's rows. After a bad row, it starts again on the next."""
        waiting, self._waiting, self._current = self._waiting, [], None
        if not waiting:
            return
        rows = self._feed(waiting)
        input = SimpleNamespace(get=lambda block=True, timeout=None: next(rows, "STOP"))
        output, info = _output_queue(self._take_result), _output_queue(waiting[-1][1].info.append)
        while getgeneratorstate(rows) != GEN_CLOSED:
            try:
                self.reader.tokenize_worker(input, output, info, self._tokenizer, self.reader.tokenize)
            except Exception as error:
                if self._current is None or self._current.error:
                    raise
                self._current.error = as_bad_row(error)
                continue
            if input.get() != "STOP":
                raise TokenmillError("tokenize_worker returned before input.get() gave 'STOP', leaving rows unread.")

    def finish(self, provisional: _PendingRow | Dropped) -> Outcome:
        if isinstance(provisional, Dropped):  # before the reader saw it
            return provisional
        for item in provisional.info if self._wants_info else ():
            self._info.put(item)
        if provisional.error:
            raise provisional.error
        recorder = _Recorder(("text", "mask") if self._gives_masks else ("prompt", "text"))
        for result in provisional.results:
            data = _ResultUnpickler(result, recorder.ids_behind).load()
            self.reader.write_result(data, recorder if self._writers is None else self._writers)
        if provisional.results and self._writers is not None:
            return Kept((), str(provisional.source) if provisional.source else None)
        return provisional.outcome(self._samples_of(recorder.items_by_field))

    def close(self) -> None:
        self.reader.print_info(self._info)

    def _as_in_glm(self, format: RowFormat, unparsed: Row) -> tuple[Row, Row] | Blank:
        """Return what GLM gives `tokenize_worker`, a line of text or else a parsed record, beside the unparsed row."""
        if not self.reader.split_row:
            given = format.parse(unparsed)
        elif isinstance(format, JsonLines):
            given = TEXT.parse(unparsed.removeprefix(BOM_UTF8) if isinstance(unparsed, bytes) else unparsed)
        else:
            given = format.parse(unparsed)
            given = given if given is BLANK else format.show(given)
        if given is BLANK:
            return BLANK
        return _StopLine(given) if isinstance(given, str) and given == "STOP" else given, unparsed

    def _feed(self, waiting: list[tuple[tuple[Row, Row], _PendingRow]]) -> Generator[Row, None, None]:
        for (given, unparsed), pending in waiting:
            self._current = self._state.notes = pending
            self._state.last_given = given, unparsed
            yield given

    def _noting_the_source(self, process_line: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        result = process_line(*args, **kwargs)
        if isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], str):
            self._state.notes.source = result[2]
        return result

    def _take_result(self, result: object) -> None:
        if isinstance(result, str) and result == "COMPLETE":
            return
        if self._current is None:
            raise TokenmillError("tokenize_worker gave a result before it had taken a row.")
        buffer = io.BytesIO()
        _ResultPickler(buffer).dump(result)
        self._current.results.append(buffer.getvalue())

    def _samples_of(self, items: dict[str, list[object]]) -> list[str | Sample]:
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
            return list(map(self._samples.masked, texts, items["mask"]))
        return list(map(self._samples.prompted, items.get("prompt", [""] * len(texts)), texts))


class _StopLine(str):
    """A line that reads STOP. In GLM, its line end told it from the signal."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return False

    def __ne__(self, other: object) -> bool:
        return True


def parsed_rows(reader: Reader, input: queue.Queue[Row]) -> Iterator[Row]:
    """Yield what `process_line` takes for each item of `tokenize_worker`'s queue: the same as with no hook."""
    state = state_of(reader)
    for item in iter(input.get, "STOP"):
        given, unparsed = state.last_given
        if not reader.split_row:  # the item is parsed already, and a hook may have changed it
            yield item
        elif item is given:
            yield state.context.format.parse(unparsed)
        else:  # the queue is the caller's own
            yield JSON.parse(item.encode()) if reader.is_json else item


def _output_queue(take: Callable[[object], None]) -> SimpleNamespace:
    def put(item: object, block: bool = True, timeout: float | None = None) -> None:
        take(item)

    return SimpleNamespace(put=put, put_nowait=put)


class _ResultPickler(pickle.Pickler):
    """Pickles a result so that `_ResultUnpickler` can make real lists of its ids, however deep they lie."""

    def persistent_id(self, value: object) -> tuple[bytes, str] | None:
        return (value.tobytes(), value.text) if isinstance(value, TokenIds) else None


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, result: bytes, ids_behind: dict[int, TokenIds]) -> None:
        super().__init__(io.BytesIO(result))
        self._ids_behind = ids_behind

    def persistent_load(self, saved: tuple[bytes, str]) -> list[int]:
        ids = TokenIds.of(*saved)
        real_list = ids.tolist()
        self._ids_behind[id(real_list)] = ids
        return real_list


class _Recorder(dict[str, Writer]):
    """Stands in for the dict of writers, and keeps what one row's results write to each."""

    def __init__(self, fields: Iterable[str]) -> None:
        super().__init__({field: self.__missing__(field) for field in fields})
        self.items_by_field: dict[str, list[object]] = {}
        self.ids_behind: dict[int, TokenIds] = {}  # by the identity of the list that stands for them

    def __missing__(self, field: str) -> Writer:
        return SimpleNamespace(write=partial(self._record, field))

    def _record(self, field: str, item: object) -> None:
        # A list that is written as it came gets its text back, for the sample's hash and the filters.
        ids = self.ids_behind.get(id(item))
        self.items_by_field.setdefault(field, []).append(ids if ids is not None and ids == item else copy(item))
