"""One run of a reader over its input. Every job goes through here, and differs only in what it does with results."""

import io
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from tokenmill.corpora.formats.discovery import Inputs
from tokenmill.corpora.formats.files import Expectation, read_pieces
from tokenmill.corpora.formats.iterables import batches_of_rows
from tokenmill.corpora.formats.pieces import Syntax, batched
from tokenmill.corpora.processing.document_job import DocumentJob, tokenizes_in_batches
from tokenmill.corpora.processing.glm_hooks import HookJob, uses_hooks
from tokenmill.corpora.processing.job import ReaderJob
from tokenmill.corpora.reader import DataReader
from tokenmill.corpora.registry import corpus_name
from tokenmill.workers.ledger import Ledger
from tokenmill.workers.processes.pipeline import Pipeline
from tokenmill.workers.processes.resources import default_worker_count
from tokenmill.workers.progress import Progress, say, scaled
from tokenmill.workers.results import Result
from tokenmill.workers.summary import summarize
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.errors import UsageError, printable
from tokenmill.writers.samples import Samples

_MAX_LISTED_FILES = 10


class Run:
    """`source` is files, or a caller's own rows. With `hook_writers`, the reader's `write_result` writes to them."""

    def __init__(
        self,
        reader: DataReader,
        source: Inputs | Iterable[Any],
        dtype: np.dtype[Any],
        *,
        workers: int | None = None,
        quiet: bool = False,
        hook_writers: Mapping[str, Any] | None = None,
    ) -> None:
        if workers is not None and workers < 1:
            raise UsageError("--workers must be at least 1.")
        self.workers = workers or default_worker_count()
        self._reader = reader
        self._source = source
        self._quiet = quiet
        paths = [file.path for file in source.files] if isinstance(source, Inputs) else ["the stream"]
        self.ledger = Ledger(paths)
        if hook_writers is not None or uses_hooks(reader):
            self._job: ReaderJob = HookJob(reader, paths, dtype, hook_writers)
        else:
            self._job = (DocumentJob if tokenizes_in_batches(reader) else ReaderJob)(reader, paths, dtype)

    def results(self) -> Generator[Result, None, None]:
        """Each batch's result, in input order and not yet booked. Closing the generator ends the processes."""
        reader, source = self._reader, self._source
        # Two batches a worker keep it busy while the consumer writes. GLM's limits can only lower that.
        limits = [limit for limit in (reader.TASK_QUEUE_LIMIT, reader.DONE_QUEUE_LIMIT) if limit and limit > 0]
        takes_json = reader.is_json or not reader.split_row
        with Pipeline(self._job, self.workers, window=min([2 * self.workers + 2, *limits])) as pipeline:
            if isinstance(source, Inputs):
                takes_text = reader._reads_keys and not (reader.options.text_key or reader.options.source_key)
                outcomes = pipeline.map(batched(read_pieces(source.files, Expectation(takes_json, takes_text))))
            elif isinstance(source, io.IOBase):
                lines = (line.encode() if isinstance(line, str) else line for line in source)
                outcomes = pipeline.map_local(batches_of_rows(lines, Syntax.JSON if takes_json else Syntax.TEXT))
            else:
                outcomes = pipeline.map_local(batches_of_rows(source, Syntax.PARSED))
            yield from map(self._job.finish, outcomes)
        self._job.close()

    def into(self, sink: Callable[[Samples], None]) -> None:
        """Run over files to the end, showing progress."""
        assert isinstance(self._source, Inputs)
        self._announce(self._source)
        with Progress(self._source.total_bytes, self._quiet) as progress, closing(self.results()) as results:
            for result in results:
                self.ledger.enter(result)
                sink(result.samples)
                tokens = sum(counts.tokens for counts in result.statistics.sources.values())
                progress.advance(sum(piece.input_bytes for piece in result.pieces), tokens)

    def report(self, closing_lines: Sequence[str] = ()) -> None:
        statistics = self.ledger.statistics
        if not self._quiet:
            say("\n".join(["", summarize(statistics.to_json()), *closing_lines]))
        for source in self._reader.options.sample.keys() - statistics.rows_by_source.keys():
            say(f"Warning: --sample names the source {source!r}, which no row has.")

    def _announce(self, inputs: Inputs) -> None:
        if self._quiet:
            return
        size = "" if inputs.total_bytes is None else f" ({scaled(inputs.total_bytes, 'B')})"
        say(
            f"Reading {_count(len(inputs.files), 'file')}{size} as {corpus_name(type(self._reader))} "
            f"with {_count(self.workers, 'worker')}; {self._describe_engine()}."
        )
        for path, reason in list(inputs.skipped.items())[:_MAX_LISTED_FILES]:
            say(f"Skipping {printable(path)} ({reason}).")
        if len(inputs.skipped) > _MAX_LISTED_FILES:
            say(f"Skipping {len(inputs.skipped) - _MAX_LISTED_FILES:,} more, which a store's manifest lists.")

    def _describe_engine(self) -> str:
        tokenizer = self._reader.tokenizer
        if not self._reader.tokenize:
            return "not tokenizing"
        if not isinstance(tokenizer, Tokenizer):
            return f"tokenizing with a {type(tokenizer).__name__}"
        if tokenizer.why_not_fast is None:
            return f"{tokenizer.name} runs on the fast engine, {tokenizer.engine.name}"
        return f"{tokenizer.name} runs on the reference, {tokenizer.engine.name} ({tokenizer.why_not_fast})"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
