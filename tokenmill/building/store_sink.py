"""Puts a run's results into a store, with a checkpoint every few seconds."""

import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tokenmill.building.checkpoints import Checkpoint, CheckpointWriter
from tokenmill.building.heartbeat import beat
from tokenmill.building.recipe import Recipe
from tokenmill.building.room import RoomWatch
from tokenmill.corpora.processing.run import Run
from tokenmill.version import __version__
from tokenmill.workers.results import Result
from tokenmill.workers.summary import reasons
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.store_folder import ROW_IN_SHARD, clear
from tokenmill.writers.store_writer import StoreWriter

CHECKPOINT_INTERVAL_S = 5.0


class StoreSink:
    def __init__(self, folder: Path, run: Run, recipe: Recipe, start: Checkpoint | None) -> None:
        self._folder = folder
        self._run = run
        self._share = run.inputs.share
        self._recipe = recipe
        if start:
            run.ledger.restore(start.finished_files, start.ledger)
        else:
            clear(folder)
        # The checkpoints' folder comes first: it tells readers that the files may be longer than the manifest says.
        self._checkpoints = CheckpointWriter(folder, recipe, start)
        self._writer = StoreWriter(folder, start.layout if start else None)
        self._started = self._saved_at = time.monotonic()
        self._bytes_before = run.ledger.input_bytes
        self._room = RoomWatch(folder, run.inputs.total_bytes and run.inputs.total_bytes - self._bytes_before)
        self._between_results = True
        self._has_samples = bool(run.ledger.statistics.sources)

    def fill(self, tokenizer: Any) -> None:
        """Run to the end and finish the store, or leave it so that the same call goes on."""
        with closing(self._writer), closing(self._checkpoints):
            try:
                self._checkpoint()
                self._run.into(self._take)
                self._require_samples()
            except BaseException as error:
                self._save_what_there_is(error)
                self._beat(str(error) or "Interrupted.")
                raise
            if isinstance(tokenizer, Tokenizer):
                self._writer.add_tokenizer(tokenizer.reference.files, tokenizer.roles)
            self._checkpoint()  # or a resume could cut the data back behind the length files that come next
            self._checkpoints.close()  # NFS cannot remove a folder that has an open file
            self._writer.finish(self._description(tokenizer))

    def _take(self, result: Result) -> None:
        ledger = self._run.ledger
        self._has_samples |= bool(len(result.samples))
        ledger.check(result)
        self._room.see(result)
        self._between_results = False
        ledger.enter(result)
        self._writer.append(result.samples)
        for piece in result.pieces:
            place = piece.place
            file = {"file": self._recipe["inputs"][place.file]["name"], "input": place.file}
            file |= {"member": place.member} if place.member else {}
            row_key = ROW_IN_SHARD if self._share and self._share.start.piece and not place.file else "row"
            for reject in piece.rejects:
                details = {key: value for key, value in reject._asdict().items() if key != "row"}
                self._writer.add_reject({**file, row_key: reject.row, **details})
        self._between_results = True
        if time.monotonic() - self._saved_at >= CHECKPOINT_INTERVAL_S:
            self._checkpoint()

    def _checkpoint(self) -> None:
        self._between_results = False
        self._checkpoints.save(self._writer.flush(), self._run.ledger)
        self._between_results = True
        self._saved_at = time.monotonic()
        self._beat()

    def _beat(self, error: str | None = None) -> None:
        beat(self._folder, self._run.ledger.input_bytes, self._run.inputs.total_bytes, self._bytes_per_s, error)

    @property
    def _bytes_per_s(self) -> int:
        return round((self._run.ledger.input_bytes - self._bytes_before) / (time.monotonic() - self._started))

    def _save_what_there_is(self, error: BaseException) -> None:
        with suppress(OSError):
            if isinstance(error, TokenmillError) and not self._has_samples:
                self._checkpoints.discard()  # as after a wrong --text-key: there is nothing to stay true to
            elif self._between_results:
                self._checkpoint()

    def _require_samples(self) -> None:
        rows = self._run.ledger.statistics.rows
        if not (self._run.ledger.statistics.sources or self._share):
            fates = {"dropped": rows.dropped, "bad": rows.bad}
            counts = "".join(f"; {fate}: {reasons(why)}" for fate, why in fates.items() if why)
            raise TokenmillError(
                f"No sample was kept. Rows read: {rows.read:,}{counts}. Check the corpus and the filters."
            )

    def _description(self, tokenizer: Any) -> dict[str, Any]:
        """Only what is under `run` may differ between two builds of one recipe."""
        ledger, described = self._run.ledger, self._recipe["tokenizer"]
        if described:  # GLM's command tokens lie past the vocabulary, and a model needs embeddings for those stored
            described = {**described, "vocab_size": max(described["vocab_size"], self._writer.largest_id + 1)}
        files = zip(self._recipe["inputs"], ledger.files, strict=True)
        return {
            **self._recipe,
            "tokenizer": described,
            "statistics": ledger.statistics.to_json(),
            "run": {
                "tokenmill": __version__,
                "command": sys.argv,
                "engine": tokenizer.engine.name if isinstance(tokenizer, Tokenizer) else None,
                "workers": self._run.workers,
                "seconds": round(time.monotonic() - self._started, 2),
                "bytes_per_s": self._bytes_per_s,
                "busy": self._run.load and self._run.load._asdict(),
            },
            "inputs": [{**file, **account.to_json()} for file, account in files],
        }
