"""The step that builds one folder: a store, or one shard's part of a store."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tokenmill.building.appending import require_new_rows
from tokenmill.building.identifying import identify, with_inputs
from tokenmill.building.resuming import choose_start, new_start
from tokenmill.building.store_sink import StoreSink
from tokenmill.core.console import say, scaled, warn
from tokenmill.core.phrases import counted
from tokenmill.corpora.rules import ReaderRule
from tokenmill.step import Found, StoreStep
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.oversights import require_used_flags
from tokenmill.workers.run import Run
from tokenmill.workers.summary import describe_losses
from tokenmill.writers.store.checkpoint import Checkpoint
from tokenmill.writers.store.folder import REJECTS, is_flat_store, is_sharded
from tokenmill.writers.store.identity import BuildIdentity
from tokenmill.writers.store.integrity import require_intact_store
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store, parts_of
from tokenmill.writers.store.successor import make_way, publish_successor, successor_of


class FolderBuild(StoreStep):
    """Builds, resumes or appends to the folder `output`. `check_totals` may refuse to finish it."""

    other_cure = "Add new files to it with --append"

    def __init__(self, output: Path, rule: ReaderRule, inputs: Inputs, common: BuildIdentity | None = None) -> None:
        """`common` is the build's identity without its inputs, if that is known."""
        self.output, self.overwrite = output, rule.settings.overwrite
        self.rule, self.inputs, self._started = rule, inputs, time.monotonic()
        self.identity = with_inputs(common or identify(rule), inputs)
        self.start = new_start(self.identity, rule.input_options)
        self.check_totals: Callable[[], None] = lambda: None

        self.sink: StoreSink | None = None
        self._folder = output

    def find(self) -> Found | None:
        successor, options = successor_of(self.output), self.rule.input_options
        if is_flat_store(successor) and not self.rule.settings.append:
            start = choose_start(successor, self.identity, options, self.inputs)
            if not (start.changes or start.is_new):
                self._folder, self.start = successor, start
                return Found(is_finished=False)
        if is_sharded(self.output):
            return Found(True, ["it is built in shards: give --shards or --shard. To append, merge it first"])
        self._folder, self.start = self.output, choose_start(self.output, self.identity, options, self.inputs)
        return None if self.start.is_new else Found(not self.start.checkpoint, self.start.changes)

    def make(self) -> None:
        start = new_start(self.identity, self.rule.input_options) if self.overwrite else self.start
        if start.checkpoint:
            self._fill(start.checkpoint, start.is_new, start.begins_append)
        if self._folder != self.output:
            publish_successor(self.output)

    def _fill(self, checkpoint: Checkpoint, is_new: bool, begins_append: bool) -> None:
        rule, inputs, ledger = self.rule, self.inputs, checkpoint.ledger
        files = _files_of(checkpoint.identity, self.identity, inputs)
        if begins_append:
            require_intact_store(self.output)
            require_new_rows(self.output, rule, files, ledger.files)
            added = len(files) - len(ledger.files)
            skipped = len(inputs.files) - added
            say(f"Appending {counted(added, 'file')} to {self.output}, and skipping {skipped:,} that it holds.")
        elif not is_new:
            say(f"Resuming {self.output} after {counted(ledger.statistics.rows.read, 'row')}.")
        if any(file.is_pipe for file in inputs.files):
            say("Note: stdin, pipes and rows from Python cannot resume. If this run stops, it must start again.")
        rule.input_options = rule.input_options._replace(hashes_files=True)
        run = Run(rule, replace(inputs, files=files), ledger)
        if is_new:
            self._folder = make_way(self.output)
        if not inputs.shard_range:
            run.announce()
        self.sink = StoreSink(self._folder, run, checkpoint)
        self.sink.fill(self.check_totals)

    def report(self) -> Store:
        """Run the step, say what came of it, and open the store."""
        self.run()
        store, elapsed_s = Store(self.output), time.monotonic() - self._started
        if self.sink:
            closing = f"Wrote {self.output} in {elapsed_s:.1f} s ({scaled(self.sink.bytes_read / elapsed_s, 'B/s')})."
            self.sink.run.report(closing, self.output / REJECTS)
        else:
            report_current(parts_of(store), self.output, self.rule, self.inputs)
        return store


def report_current(store: StoreParts, name: Path, rule: ReaderRule, inputs: Inputs) -> None:
    state = "holds all of these files already" if rule.settings.append else "is up to date"
    statistics, files = store.manifest.statistics, store.manifest.counts_by_file
    if not inputs.shard_range:
        require_used_flags(rule.settings, statistics, files)
    say(f"{name} {state}. Nothing to do.")
    warn(describe_losses(statistics.rows, files, name / store.rejects_name))


def _files_of(identity: BuildIdentity, wanted: BuildIdentity, inputs: Inputs) -> list[InputFile]:
    """Return the file behind each of the store's inputs. One that an append is not given is known by its record."""
    named = dict(zip(map(id, wanted.inputs), inputs.files, strict=True))
    return [named[id(each)] if id(each) in named else InputFile.recorded_as(each) for each in identity.inputs]
