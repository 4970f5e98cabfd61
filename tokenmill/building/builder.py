"""The step that builds one folder, a store or one shard's part of a store, with a checkpoint every few seconds."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from tokenmill.building.identifying import identify, with_inputs
from tokenmill.building.resuming import Start, choose_start, new_start, require_new_rows
from tokenmill.core.console import say, scaled, warn
from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import JsonObject, flag_of
from tokenmill.core.phrases import counted
from tokenmill.corpora.rules import ReaderRule
from tokenmill.step import Found, StoreStep
from tokenmill.workers.consumer import require_used_flags
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.inputs.pieces import Place
from tokenmill.workers.inputs.stores import parts_led_by, require_intact_parts
from tokenmill.workers.results import Reject, Result
from tokenmill.workers.run import Run
from tokenmill.workers.summary import describe_losses
from tokenmill.workers.tokenizers.enlarging import files_for_transformers
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.disk.growing import MIN_THREADS
from tokenmill.writers.disk.publishing import require_locks
from tokenmill.writers.store.checkpoint import MENDABLE, Checkpoint, CheckpointWriter, beat, snapshot
from tokenmill.writers.store.copying import copy_files
from tokenmill.writers.store.folder import is_flat_store, is_sharded
from tokenmill.writers.store.identity import BuildIdentity
from tokenmill.writers.store.integrity import require_intact_store
from tokenmill.writers.store.manifest import REVISION, Manifest, RunRecord
from tokenmill.writers.store.names import REJECTS, REMOVED
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store, parts_of
from tokenmill.writers.store.successor import make_way, publish_successor, successor_of
from tokenmill.writers.store.writer import ROW_IN_SHARD, StoreWriter

CHECKPOINT_INTERVAL_S = 5.0
_WORKERS_PER_WRITING_THREAD = 4


class StoreSink:
    """Appends a run's results to a store, going on from the checkpoint `start`."""

    def __init__(self, folder: Path, run: Run, start: Checkpoint) -> None:
        self._folder, self.run, self._identity = folder, run, start.identity
        # The checkpoints' folder comes first: it tells readers that the files may be longer than the manifest says.
        self._checkpoints = CheckpointWriter(folder, start)
        self._writer = StoreWriter(folder, start.layout, max(run.workers // _WORKERS_PER_WRITING_THREAD, MIN_THREADS))
        self._fallback: tuple[JsonObject, int] | None = None
        self._started = self._saved_at = time.monotonic()
        self._bytes_before = run.ledger.input_bytes

    @property
    def bytes_read(self) -> int:
        """How much input this run has read, without what earlier runs did."""
        return self.run.ledger.input_bytes - self._bytes_before

    def fill(self, check_totals: Callable[[], None]) -> None:
        """Run to the end and finish the store, or leave it so that the same call goes on."""
        tokenizer = self.run.rule.tokenizer
        with closing(self._writer), closing(self._checkpoints):
            self._checkpoint()
            try:
                self.run.into(self._take, self._preview)
                self._require_samples()
                if self._identity.shard_range:  # so that of two shards which end together, one sees the other's counts
                    self._checkpoint()
                    check_totals()
            except BaseException as error:
                self._save_what_there_is(error)
                self._beat(str(error) or "Interrupted.")
                raise
            if isinstance(tokenizer, Tokenizer):
                settings = self.run.rule.settings
                more = files_for_transformers(tokenizer, settings.chat_template) if settings.add_token else {}
                self._writer.add_tokenizer(tokenizer.reference.files | more, tokenizer.roles)
                self._tell_of_unknown_id(tokenizer)
            self._checkpoint()  # or a resume could cut the data back behind the length files that come next
            self._checkpoints.close()  # NFS cannot remove a folder that has an open file
            self._writer.finish(self._manifest(tokenizer))

    def _preview(self, result: Result) -> None:
        """Keep the state from before a file's first rows, if its checksum or its keys may yet have it refused."""
        place = result.pieces[-1].place if result.pieces else Place(0, 0)
        is_in_doubt = (place.is_unverified or place.notices) and not place.is_last
        is_first = is_in_doubt and place.file != self._checkpoints.unverified_file
        self._fallback = (snapshot(self._writer.layout, self.run.ledger), place.file) if is_first else None

    def _take(self, result: Result) -> None:
        if self._fallback:
            self._checkpoints.fallback, self._checkpoints.unverified_file = self._fallback
        self._writer.append(result.samples, result.lease)
        for piece in result.pieces:
            for reject in piece.rejects:
                self._writer.add_reject(self._record_of(piece.place, reject))
            for part in parts_led_by(self.run.inputs.files[piece.place.file]) if piece.place.is_first else ():
                copy_files(part, self._writer, REMOVED.__eq__)  # by which a takedown finds the copies that were kept
        if time.monotonic() - self._saved_at >= CHECKPOINT_INTERVAL_S:
            self._checkpoint()

    def _record_of(self, place: Place, reject: Reject) -> dict[str, object]:
        shard_range = self._identity.shard_range
        return {
            "file": self._identity.inputs[place.file].name,
            "input": place.file,
            **({"member": place.member} if place.member else {}),
            ROW_IN_SHARD if shard_range and shard_range.start.piece and not place.file else "row": reject.row,
            "reason": reject.reason,
            "problem": reject.problem,
            "content": reject.content,
        }

    def _checkpoint(self) -> None:
        self._checkpoints.save(self._writer.flush(), self.run.ledger, self.run.has_ended)
        self._saved_at = time.monotonic()
        self._beat()

    def _beat(self, error: str | None = None) -> None:
        beat(self._folder, self.run.ledger.input_bytes, self.run.inputs.total_bytes, self._bytes_per_s, error)

    @property
    def _bytes_per_s(self) -> int:
        return round(self.bytes_read / (time.monotonic() - self._started))

    def _save_what_there_is(self, error: BaseException) -> None:
        with suppress(OSError):
            require_locks()
            if isinstance(error, TokenmillError) and not self.run.consumer.has_seen_samples:
                self._checkpoints.discard()  # as after a wrong --text-key: the next run may then use other settings
            elif self.run.consumer.is_between_results:
                self._checkpoints.named_flags = [name for name in MENDABLE if flag_of(name) in str(error)]
                self._checkpoint()

    def _require_samples(self) -> None:
        statistics = self.run.ledger.statistics
        if not (statistics.samples or self._identity.shard_range):
            lacking = (name.partition(":")[2] for name in self.run.ledger.files[0].notices if name.startswith("where:"))
            hint = "".join(f" No row of the first file has the key {key!r}." for key in lacking)
            raise TokenmillError(f"No sample was kept. {statistics.rows}.{hint} Check the corpus and the filters.")

    def _tell_of_unknown_id(self, tokenizer: Tokenizer) -> None:
        largest = self._writer.largest_id
        try:
            if largest >= len(tokenizer):  # it may be one of GLM's commands
                tokenizer.IdToToken(largest)
        except LookupError:
            say(
                f"The reader gave the id {largest:,}, and {tokenizer.name} has only {len(tokenizer):,} "
                "tokens. The model needs an embedding for each id."
            )

    def _manifest(self, tokenizer: object) -> Manifest:
        layout, ledger, record = self._writer.flush(), self.run.ledger, self._identity.tokenizer
        if record:  # GLM's command tokens lie past the vocabulary, and a model needs embeddings for those stored
            record.vocab_size = max(record.vocab_size, layout.largest_id + 1)
        run = RunRecord.of_this_run(
            self._started,
            engine=tokenizer.engine.name if isinstance(tokenizer, Tokenizer) else None,
            workers=self.run.workers,
            bytes_per_s=self._bytes_per_s,
            busy=self.run.load._asdict() if self.run.load else None,
            revision=REVISION,
        )
        return Manifest(layout, self._identity, ledger.statistics, ledger.files, run)


class FolderBuild(StoreStep):
    """Builds, resumes or appends to the folder `output`. `check_totals` may refuse to finish it."""

    def __init__(self, output: Path, rule: ReaderRule, inputs: Inputs, common: BuildIdentity | None = None) -> None:
        """`common` is the build's identity without its inputs, if that is known."""
        self.output, self.overwrite = output, rule.settings.overwrite
        self.other_cure = "Give the flags that made it" if rule.settings.append else "Add new files to it with --append"
        self.rule, self.inputs, self._started = rule, inputs, time.monotonic()
        self.identity = with_inputs(common or identify(rule), inputs)
        self.start = new_start(self.identity, rule.input_options, inputs)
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
        start = new_start(self.identity, self.rule.input_options, self.inputs) if self.overwrite else self.start
        if start.checkpoint:
            self._fill(start, start.checkpoint)
        if self._folder != self.output:
            publish_successor(self.output)

    def _fill(self, start: Start, checkpoint: Checkpoint) -> None:
        rule, inputs, ledger, records = self.rule, self.inputs, checkpoint.ledger, checkpoint.identity.inputs
        files = [*map(InputFile.recorded_as, records[: len(records) - len(start.files)]), *start.files]
        if start.begins_append:
            require_intact_store(self.output)
            require_new_rows(self.output, rule, files, ledger.files)
            added, skipped = counted(len(start.files), "file"), len(inputs.files) - len(start.files)
            say(f"Appending {added} to {self.output}, and skipping {skipped:,} that it holds.")
        elif not start.is_new:
            say(f"Resuming {self.output} after {counted(ledger.statistics.rows.read, 'row')}.")
        if any(file.is_pipe for file in inputs.files):
            say("Note: stdin, pipes and rows from Python cannot resume. If this run stops, it must start again.")
        rule.input_options = rule.input_options._replace(hashes_files=True)
        run = Run(rule, replace(inputs, files=files), ledger, checkpoint.layout)
        require_intact_parts(files, run.ledger.position)
        if start.is_new:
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
