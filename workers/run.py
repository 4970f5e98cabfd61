"""A run: one pass of a rule over its input. Every command that reads rows is a run, and differs only in its sink.

producer ──bounded queue──▶ N workers ──bounded queues──▶ one consumer ──▶ sink
"""

from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path

from tokenmill.core.console import advance, is_verbose, progress, say, scaled, warn
from tokenmill.core.counts import Ledger, Statistics
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import counted, listed, printable
from tokenmill.core.resources import default_worker_count
from tokenmill.workers import kernel
from tokenmill.workers.consumer import Consumer, Files, Sink, require_few_bad_rows, require_used_flags
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.own_rows import tasks_of_own_rows
from tokenmill.workers.inputs.pieces import Piece, batched
from tokenmill.workers.pool.pool import new_pool
from tokenmill.workers.pool.supervisor import Load
from tokenmill.workers.producer import tasks_of_files
from tokenmill.workers.results import Result
from tokenmill.workers.rule import Rule
from tokenmill.workers.summary import describe_losses, describe_spare_patterns, summarize
from tokenmill.workers.tokenizers.loading import vocabulary_size
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.workers.worker import Worker
from tokenmill.writers.store.manifest import Layout


class Run:
    """Joins the producer, the workers and the consumer. It goes on from any `ledger` and `layout` of an earlier run."""

    def __init__(self, rule: Rule, inputs: Inputs, ledger: Ledger | None = None, layout: Layout | None = None) -> None:
        self.rule, self.inputs, self.ledger = rule, inputs, ledger or Ledger()
        self._column_kinds = layout.columns if layout else {}
        self.paths = [file.path for file in inputs.files]
        self.consumer = Consumer(inputs, rule.input_options, rule.settings, self.ledger)
        self.workers = worker_count(rule)
        self.load: Load | None = None  # known once files have been read to the end
        self.has_ended = False

    def results(self, chosen: Iterable[Piece] | None = None) -> Generator[Result, None, None]:
        """Yield each batch's result, in input order and not yet booked. Closing the generator ends the processes.

        `chosen`, which the producer iterates, takes the place of all the files' pieces.
        """
        rule, inputs, worker = self.rule, self.inputs, Worker(self.rule, self.inputs, self._column_kinds)
        window = min(2 * self.workers + 1, rule.max_batches_in_flight)
        with new_pool(worker, self.workers, window) as pool:
            if worker.guard:  # so that one process loads the reference, and none waits for that
                worker.verify_spot_check = pool.checking_aside(worker.guard.verify)
            if chosen is not None:
                processed = pool.map(batched(chosen))
            elif inputs.rows is None:
                processed = pool.map(tasks_of_files(inputs, rule.input_options, self.ledger, self.workers or 1))
            else:
                processed = pool.map_local(tasks_of_own_rows(inputs, rule.input_options))
            for each, lease in processed:
                result = worker.finish(each)
                result.lease = lease
                yield result
            self.load, self.has_ended = pool.load, True
        rule.close()

    def announce(self) -> None:
        say(opening_lines(self.rule, self.inputs, self.workers))

    def into(self, sink: Sink, preview: Sink = lambda result: None) -> None:
        """Run to the end, showing progress. `preview` sees each result before it is booked."""
        with progress(self.inputs.total_bytes, self.ledger.input_bytes), closing(self.results()) as results:
            for result in results:
                preview(result)
                self.consumer.take(result, sink)
                advance(result.input_bytes, result.statistics.tokens)
        self.check_totals()

    def check_totals(self) -> None:
        """Check the whole run at its end. A resumed run is held to its own flags, not to those of the run before."""
        statistics, settings, files = self.ledger.statistics, self.rule.settings, self.counts_by_file
        require_few_bad_rows(statistics.rows.bad_count, statistics.rows.read, settings)
        damaged = [printable(path) for path, counts in files if counts.damage]
        if damaged and not settings.skip_bad_files:
            raise TokenmillError(f"{damaged[0]} is damaged, and was skipped. Add --skip-bad-files to accept that.")
        if not self.inputs.shard_range:  # one shard may well lack a source
            require_used_flags(settings, statistics, files)

    def warn_of_losses(self, result: Result) -> None:
        """Print each bad row and damaged file of a booked result, for a run that has no store to record them in."""
        for piece in result.pieces:
            path = printable(self.paths[piece.place.file])
            for reject in piece.rejects:
                warn(f"{path}, row {reject.row} is bad ({reject.reason}): {printable(reject.content, 80)}")
            if piece.place.damage:
                warn(f"{path} is damaged: {printable(piece.place.damage)}.")

    @property
    def counts_by_file(self) -> Files:
        return list(zip(self.paths, self.ledger.files, strict=True))

    def report(self, closing_line: str = "", rejects: Path | None = None) -> None:
        verdict = self.load.describe(self.workers, 1) if self.load else ""
        report(self.rule, self.inputs, self.ledger.statistics, self.counts_by_file, [verdict, closing_line], rejects)


def worker_count(rule: Rule) -> int:
    if rule.settings.workers is not None:
        return rule.settings.workers
    return default_worker_count(vocab_size=vocabulary_size(rule.tokenizer), classifiers=len(rule.settings.models))


def report(
    rule: Rule, inputs: Inputs, statistics: Statistics, files: Files, closing: list[str], rejects: Path | None = None
) -> None:
    """Print the summary. What was lost comes last, and even a quiet run prints that."""
    if is_verbose():
        summary = [summarize(statistics, files, inputs.skipped), describe_spare_patterns(inputs, files), rule.remark]
        say("\n".join(["", *filter(None, [*summary, *closing])]))
    warn(describe_losses(statistics.rows, files, rejects))


def opening_lines(rule: Rule, inputs: Inputs, workers: int, shards: int | None = None) -> str:
    """Return what a run says before it starts: what it reads, on which engine, and which files it skips."""
    size = "" if inputs.total_bytes is None else f" ({scaled(inputs.total_bytes, 'B')})"
    shard = f"shard {inputs.shard_range.shard} of {inputs.shard_range.shards}, from " if inputs.shard_range else ""
    division = f" in {counted(shards, 'shard')}" if shards else ""
    first = (
        f"Reading {shard}{counted(len(inputs.files), 'file')}{size} as {rule.settings.corpus} "
        f"with {counted(workers, 'worker')}{division}; {_describe_engine(rule.tokenizer)}."
    )
    if not kernel.IS_BUILT:
        first += f" {kernel.HOW_TO_GET_IT}"
    return "\n".join([first, *listed([f"Skipping {path} ({reason})." for path, reason in inputs.skipped.items()])])


def _describe_engine(tokenizer: object) -> str:
    if tokenizer is None:
        return "not tokenizing"
    if not isinstance(tokenizer, Tokenizer):
        return f"tokenizing with a {type(tokenizer).__name__}"
    name, engine = tokenizer.name, tokenizer.engine.name
    if tokenizer.why_not_fast is None:
        return f"{name} runs on {'the kernel' if engine == 'kernel' else engine}"
    return f"{name} runs on the reference, {engine} ({tokenizer.why_not_fast})"
