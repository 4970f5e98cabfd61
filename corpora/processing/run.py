"""One run of a reader over its input. Every job goes through here, and differs only in what it does with results."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.console import Progress, say
from tokenmill.core.counts import Ledger, Position
from tokenmill.core.phrases import printable
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.glm_hooks import HookJob, uses_hooks
from tokenmill.corpora.processing.announcement import opening_lines
from tokenmill.corpora.processing.document_job import DocumentJob, tokenizes_in_batches
from tokenmill.corpora.processing.job import ReaderJob
from tokenmill.workers.consumer import Consumer
from tokenmill.workers.inputs.discovery import Inputs, OpenFile
from tokenmill.workers.inputs.files import read_pieces
from tokenmill.workers.inputs.pieces import Piece
from tokenmill.workers.inputs.shard_ranges import name_of_row
from tokenmill.workers.pool.load import Load
from tokenmill.workers.pool.pipeline import Pipeline
from tokenmill.workers.pool.resources import default_worker_count
from tokenmill.workers.producer import batched, batches_of_rows
from tokenmill.workers.results import Result
from tokenmill.workers.summary import describe_losses, summarize
from tokenmill.writers.store.identity import Cut


def make_job(reader: DataReader, dtype: np.dtype[Any], hook_writers: Mapping[str, Any] | None = None) -> ReaderJob:
    """With `hook_writers`, the reader's `write_result` writes to them."""
    if hook_writers is not None or uses_hooks(reader):
        return HookJob(reader, dtype, hook_writers)
    return (DocumentJob if tokenizes_in_batches(reader) else ReaderJob)(reader, dtype)


class Run:
    """`source` is files, or a caller's own rows."""

    def __init__(self, job: ReaderJob, source: Inputs | Iterable[Any], ledger: Ledger | None = None) -> None:
        self._job = job
        self._reader = job.reader
        self._source = source
        self._quiet = job.reader._options.quiet
        self.workers = job.reader._options.workers or default_worker_count()
        job.paths = [file.path for file in source.files] if isinstance(source, Inputs) else ["the stream"]
        self.ledger = ledger or Ledger()
        self.consumer = Consumer(job.paths, job.reader._options, self.ledger)
        if isinstance(source, Inputs) and source.shard_range:
            self._begin_at(source.shard_range.start)
        self.load: Load | None = None  # known once files have been read to the end

    @property
    def inputs(self) -> Inputs:
        assert isinstance(self._source, Inputs)
        return self._source

    def results(self, chosen: Iterable[Piece] | None = None) -> Generator[Result, None, None]:
        """Each batch's result, in input order and not yet booked. Closing the generator ends the processes.

        `chosen`, which the producer iterates, takes the place of all the files' pieces.
        """
        reader, source, reading = self._reader, self._source, self._job.input_options
        # Two batches a worker keep it busy while the consumer writes. GLM's limits can only lower that.
        limits = [limit for limit in (reader.TASK_QUEUE_LIMIT, reader.DONE_QUEUE_LIMIT) if limit and limit > 0]
        with Pipeline(self._job, self.workers, window=min([2 * self.workers + 2, *limits])) as pipeline:
            if chosen is not None:
                outcomes = pipeline.map(batched(chosen))
            elif isinstance(source, Inputs):
                pieces = read_pieces(source.files, reading, self.ledger.position, self.workers)
                if share := source.shard_range:
                    stop = Position(share.stop.file - share.start.file, share.stop.piece)
                    pieces = takewhile(lambda piece: piece.place[:2] < stop, pieces)
                outcomes = pipeline.map(batched(pieces))
            elif hasattr(source, "read"):
                outcomes = pipeline.map_local(batched(read_pieces([OpenFile(source)], reading, self.ledger.position)))
            else:
                outcomes = pipeline.map_local(batches_of_rows(source))
            yield from map(self._job.finish, outcomes)
            self.load = pipeline.load
        self._job.close()

    def into(self, sink: Callable[[Result], None]) -> None:
        """Run over files to the end, showing progress. The sink books each result in the ledger."""
        if not self._quiet:
            say(opening_lines(self._reader, self.inputs, self.workers))
        progress = Progress(self.inputs.total_bytes, self.ledger.input_bytes, self._quiet)
        with progress, closing(self.results()) as results:
            for result in results:
                sink(result)
                tokens = sum(counts.tokens for counts in result.statistics.sources.values())
                progress.advance(sum(piece.place.input_bytes for piece in result.pieces), tokens)
        self.consumer.check_totals()

    def book_and_warn(self, result: Result) -> None:
        """Book a result where there is no store to hold its bad rows, so that they are at least seen."""
        self.consumer.check(result)
        self.consumer.book(result)
        for piece in result.pieces:
            path = printable(self.consumer.paths[piece.place.file])
            for reject in piece.rejects:
                say(f"Warning: {path}, row {reject.row} is bad ({reject.reason}): {printable(reject.content, 80)}")
            if piece.place.damage:
                say(f"Warning: {path} is damaged: {printable(piece.place.damage)}.")

    def report(self, closing_line: str = "", rejects_path: Path | None = None) -> None:
        """The summary. What went wrong comes last, and is said even by a quiet run."""
        statistics, files = self.ledger.statistics, list(zip(self.consumer.paths, self.ledger.files, strict=True))
        if not self._quiet:
            lines = [summarize(statistics, files), self.load.describe() if self.load else "", closing_line]
            say("\n".join(["", *filter(None, lines)]))
        named = (
            set() if self.inputs.shard_range else self._reader._options.sample.keys()
        )  # a shard may well lack a source
        for source in named - statistics.rows_by_source.keys():
            say(f"Warning: --sample names the source {source!r}, which no row has.")
        if (key := self._reader._options.source_key) and statistics.sources.keys() == {"unknown"}:
            say(f"Warning: no row has the --source-key {key!r}.")
        if losses := describe_losses(statistics.rows, files, rejects_path):
            say(losses)

    def _begin_at(self, start: Cut) -> None:
        self._job.first_input = start.file
        self.ledger.position = max(self.ledger.position, Position(0, start.piece))
        if start.piece and self.inputs.files:
            self.consumer.name_row_of_first_file = partial(
                name_of_row, self.inputs.files[0], self._job.input_options, start.piece
            )
