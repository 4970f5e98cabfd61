"""`--shards`: all the shards of a build at once on this machine, with one progress bar and one summary.

Each shard is a forked process with its own producer, workers and consumer. They share the loaded tokenizer.
"""

import math
import mmap
import os
import pickle
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

import numpy as np

from tokenmill.building.builder import choose_start, require_outside, write_store
from tokenmill.building.identity import identify
from tokenmill.building.sharding import check_layout, require_same_rules
from tokenmill.core.console import say, scaled
from tokenmill.core.counts import RowCounts
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import counted
from tokenmill.core.settings import Settings
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.consumer import require_few_bad_rows
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.shard_ranges import Division
from tokenmill.workers.oversights import describe_oversights
from tokenmill.workers.pool.child import FORK, Child, Notice, kill_all
from tokenmill.workers.pool.load import Load
from tokenmill.workers.pool.messages import Failure
from tokenmill.workers.pool.resources import default_worker_count
from tokenmill.workers.run import opening_lines
from tokenmill.workers.summary import describe_losses, summarize
from tokenmill.workers.tokenizers.loading import vocabulary_size
from tokenmill.workers.watcher import Watcher
from tokenmill.writers.store.checkpoint import read_progress
from tokenmill.writers.store.folder import has_manifest
from tokenmill.writers.store.parts import StoreParts, part_path

_POLL_INTERVAL_S = 0.2
_MAX_STOPPING_S = 60.0


class _Board:
    """Each shard's counts, in memory that all of them share. Bytes and tokens are those of this run alone."""

    def __init__(self, count: int, settings: Settings) -> None:
        columns = np.frombuffer(mmap.mmap(-1, 5 * count * 8), np.int64).reshape(5, count)
        self.input_bytes, self.tokens, self._rows, self._bad_rows, self.has_ended = columns
        self._settings = settings
        self._lock = FORK.Lock()

    def note_end(self, shard: int, rows: RowCounts) -> None:
        with self._lock:
            self._rows[shard], self._bad_rows[shard], self.has_ended[shard] = rows.read, rows.bad_count, True

    def check_totals(self) -> None:
        """Hold all shards together to --max-bad-rows. The last to end does, so that the store stays unfinished."""
        if self.has_ended.all():
            require_few_bad_rows(int(self._bad_rows.sum()), int(self._rows.sum()), self._settings)


class _ShardWatcher(Watcher):
    """Shows nothing itself: a shard's progress goes on the board, and its notes go to the parent."""

    def __init__(self, shard: int, board: _Board, outbox: Connection, unread_bytes: int | None) -> None:
        super().__init__(quiet=True)
        self._shard, self._board, self._outbox, self._unread_bytes = shard, board, outbox, unread_bytes

    def bytes_to_come(self, own_bytes: int | None) -> int | None:
        return self._unread_bytes

    def show_note(self, text: str) -> None:
        _send(self._outbox, text)

    def advance(self, input_bytes: int, tokens: int) -> None:
        self._board.input_bytes[self._shard] += input_bytes
        self._board.tokens[self._shard] += tokens

    def end(self, rows: RowCounts) -> None:
        self._board.note_end(self._shard, rows)
        self._board.check_totals()


def build_side_by_side(store: Path, rule: ReaderRule, inputs: Inputs, count: int) -> None:
    """Build or resume all `count` shards. If one fails, the others stop at a checkpoint."""
    started, settings = time.monotonic(), rule.settings
    require_outside(inputs, store)
    check_layout(store, count, settings.overwrite)
    division = Division(inputs, rule.input_options, count)
    shards, board = list(map(division.inputs_of, range(count))), _Board(count, settings)
    done_bytes = 0 if settings.overwrite else _take_stock(store, rule, shards, board)
    busy = [shard for shard in range(count) if shards[shard].files and not board.has_ended[shard]]
    workers = _shared_out(settings.workers or default_worker_count(vocab_size=vocabulary_size(rule.tokenizer)), busy)

    if busy and not settings.overwrite:
        require_same_rules(store, count, rule.input_options.cut_rule)
    if busy and not settings.quiet:
        say(opening_lines(rule, inputs, sum(workers.values()), count))
        if done_bytes:
            say(f"Resuming {store} after {scaled(done_bytes, 'B')}.")
    if reasons := list(filter(None, map(division.why_idle, range(count)))):
        say(f"Warning: {len(reasons):,} of the shards will be idle. {reasons[0]}")

    children: list[Child] = []
    try:
        for shard, own in enumerate(shards):
            # One shard warns of a full disk for all of them.
            unread_bytes = (inputs.total_bytes or 0) - done_bytes if busy[:1] == [shard] else None
            watcher = partial(_ShardWatcher, shard, board, unread_bytes=unread_bytes)
            main = partial(_build_shard, store, rule, own, workers.get(shard, 1), watcher)
            children.append(Child(f"process of shard {shard}", main, has_children=True))
        console = Watcher(settings.quiet)
        with console.showing(inputs.total_bytes, done_bytes):
            _wait_for(children, board, console)
    finally:
        _stop(children)
    _report(store, rule, inputs, busy, int(board.input_bytes.sum()), time.monotonic() - started)


def _take_stock(store: Path, rule: ReaderRule, shards: Sequence[Inputs], board: _Board) -> int:
    """Put the finished parts on the board, and return how many bytes of input are done."""
    done_bytes, is_checked = 0, False
    for shard, inputs in enumerate(shards):
        part = part_path(store, shard, len(shards))
        begun = read_progress(part)
        if not begun:
            continue
        rows = begun.ledger.statistics.rows
        if rows.read and not is_checked:  # before a shard that has nothing to compare could begin with other settings
            choose_start(part, identify(rule, inputs), rule, inputs)
            is_checked = True
        if has_manifest(part):
            board.note_end(shard, rows)
        done_bytes += (inputs.total_bytes or 0) if has_manifest(part) else begun.ledger.input_bytes
    return done_bytes


def _shared_out(workers: int, shards: Sequence[int]) -> dict[int, int]:
    """Divide the workers among these shards, with at least one for each."""
    return {shard: max((workers + turn) // len(shards), 1) for turn, shard in enumerate(reversed(shards))}


def _build_shard(
    store: Path,
    rule: ReaderRule,
    inputs: Inputs,
    workers: int,
    new_watcher: Callable[[Connection], Watcher],
    outbox: Connection,
    notice: Notice,
) -> NoReturn:
    """Build one part, in its own process. The last message is the error, or None."""
    try:
        sys.unraisablehook = _await_next_interrupt
        signal.signal(signal.SIGTERM, _interrupt_once)
        rule.settings = replace(rule.settings, workers=workers)
        if rule.settings.max_bad_count == math.inf:  # a share is of the whole input, and the board judges that
            rule.settings = replace(rule.settings, max_bad_rows="all")
        try:
            write_store(store, rule, inputs, new_watcher(outbox))
            _send(outbox, None)
        except KeyboardInterrupt:
            _send(outbox, TokenmillError("A shard was interrupted. The same command resumes."))
        except Exception as error:
            _send(outbox, Failure.of(0, error, "A shard").error)
        sys.stdout.flush()
    finally:
        os._exit(0)


def _interrupt_once(number: int, frame: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the parent repeats its signal, and a checkpoint must go on
    raise KeyboardInterrupt


def _await_next_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that is raised in a finalizer, and then the interrupt has to come again."""
    if unraisable.exc_type is KeyboardInterrupt:
        signal.signal(signal.SIGTERM, _interrupt_once)
    else:
        sys.__unraisablehook__(unraisable)


def _send(outbox: Connection, message: str | TokenmillError | None) -> None:
    outbox.send_bytes(pickle.dumps(message))


def _wait_for(children: Sequence[Child], board: _Board, watcher: Watcher) -> None:
    """Show the shards' progress and notes until all have finished, and raise the first error."""
    running = {child.inbox: child for child in children}
    shown_bytes = shown_tokens = 0
    while running:
        ready = wait(list(running), _POLL_INTERVAL_S)
        for inbox in [each for each in running if each in ready]:
            try:
                message = pickle.loads(inbox.recv_bytes())
            except (EOFError, OSError):
                raise TokenmillError(f"{running[inbox].cause_of_death()}. The same command resumes.") from None
            if isinstance(message, TokenmillError):
                raise message
            if message is None:
                del running[inbox]
            else:
                watcher.note(message)
        input_bytes, tokens = int(board.input_bytes.sum()), int(board.tokens.sum())
        watcher.advance(input_bytes - shown_bytes, tokens - shown_tokens)
        shown_bytes, shown_tokens = input_bytes, tokens


def _stop(children: Sequence[Child]) -> None:
    """End the shards, giving them time for a checkpoint unless the user interrupts again."""
    deadline = time.monotonic() + _MAX_STOPPING_S
    try:
        while time.monotonic() < deadline and (alive := [child for child in children if child.process.is_alive()]):
            for child in alive:
                child.process.terminate()
            alive[0].process.join(_POLL_INTERVAL_S)
    finally:
        kill_all(children)


def _report(
    store: Path, rule: ReaderRule, inputs: Inputs, busy: Sequence[int], bytes_read: int, elapsed_s: float
) -> None:
    whole, settings = StoreParts(store), rule.settings
    counts, files = whole.manifest.statistics, whole.manifest.counts_by_file
    if busy and not settings.quiet:
        runs = [whole.parts[shard].head.run for shard in busy]
        loads = [Load(**run.busy) for run in runs if run.busy]
        load = Load(*map(statistics.fmean, zip(*loads, strict=True))) if loads else Load(0, 0, 0)
        verdict = load.describe(sum(run.workers or 0 for run in runs), len(whole.parts))
        rate = scaled(bytes_read / elapsed_s, "B/s")
        closing = f"Wrote {store} as {counted(len(whole.parts), 'part')} in {elapsed_s:.1f} s ({rate})."
        say("\n".join(["", *filter(None, [summarize(counts, files, inputs.skipped), rule.remark, verdict, closing])]))
    elif not settings.quiet:
        say(f"{store} is finished, and its inputs and settings are unchanged. Nothing to do.")
    losses = describe_losses(counts.rows, files, store / whole.rejects_name)
    for warning in filter(None, [*describe_oversights(settings, inputs, counts, files), losses]):
        say(warning)
