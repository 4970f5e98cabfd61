"""Puts a run's results into a store, with a checkpoint every few seconds."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from tokenmill.building.heartbeat import beat
from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import JsonObject, flag_of
from tokenmill.workers.inputs.pieces import Place
from tokenmill.workers.results import Reject, Result
from tokenmill.workers.run import Run
from tokenmill.workers.tokenizers.enlarging import files_for_transformers
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.disk.blocks import MIN_THREADS
from tokenmill.writers.disk.locking import require_locks
from tokenmill.writers.store.checkpoint import MENDABLE, Checkpoint, CheckpointWriter, snapshot
from tokenmill.writers.store.folder import ROW_IN_SHARD
from tokenmill.writers.store.manifest import REVISION, Manifest, RunRecord
from tokenmill.writers.store.writer import StoreWriter

CHECKPOINT_INTERVAL_S = 5.0
_WORKERS_PER_WRITING_THREAD = 4


class StoreSink:
    """Appends a run's results to a store, going on from the checkpoint `start`."""

    def __init__(self, folder: Path, run: Run, start: Checkpoint) -> None:
        self._folder = folder
        self.run = run
        self._identity = start.identity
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
            self._checkpoints.set_fallback(*self._fallback)
        self._writer.append(result.samples, result.lease)
        for piece in result.pieces:
            for reject in piece.rejects:
                self._writer.add_reject(self._record_of(piece.place, reject))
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
            tokenizer.IdToToken(max(largest, 0))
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
