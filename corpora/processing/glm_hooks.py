"""Serves readers that override GLM's `tokenize_worker`, `write_result` or `print_info`.

`tokenize_worker` runs in a worker, once a piece, on stand-in queues. `write_result` runs in the consumer, in
input order, because in GLM it may keep state. That costs the consumer work for every row.
"""

import queue
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenmill.corpora.errors import BadRow
from tokenmill.corpora.formats.parsing import BLANK, PARSERS, parse_text, row_as_text
from tokenmill.corpora.formats.pieces import Piece, Syntax
from tokenmill.corpora.mask_reader import MaskReader
from tokenmill.corpora.processing.collector import Collector, reject_of
from tokenmill.corpora.processing.encoding import Sample
from tokenmill.corpora.processing.job import UNEXPLAINED, ReaderJob
from tokenmill.corpora.processing.stand_ins import InputQueue, OutputQueue, Recorder, pickle_result
from tokenmill.corpora.reader import DataReader, PromptReader
from tokenmill.workers.results import Place, Reject, Result
from tokenmill.writers.errors import TokenmillError, UsageError

_HOOKS = ("tokenize_worker", "write_result", "print_info")


def uses_hooks(reader: DataReader) -> bool:
    base = next((base for base in (PromptReader, MaskReader) if isinstance(reader, base)), None)
    return base is None or any(getattr(type(reader), hook) is not getattr(base, hook) for hook in _HOOKS)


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
