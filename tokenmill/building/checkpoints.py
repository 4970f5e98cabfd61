"""A running build's record of itself, in the store's UNFINISHED folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.building.recipe import Recipe
from tokenmill.workers.ledger import Ledger
from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.files import GrowingFile, replacing
from tokenmill.writers.manifest import CHECKPOINT_FILES, UNFINISHED

# What grows with the number of inputs is written once, so that a checkpoint costs the same for a million files.
_CHECKPOINT, _RECIPE, _FINISHED_FILES, _ = CHECKPOINT_FILES


class Checkpoint(NamedTuple):
    """A point from which a build can go on. `journal` is the checksum of the list of finished files."""

    recipe: Recipe
    layout: dict[str, Any]
    ledger: dict[str, Any]
    finished_files: list[dict[str, Any]]
    journal: dict[str, Any] | None = None

    @classmethod
    def at_end_of(cls, manifest: dict[str, Any]) -> "Checkpoint":
        input_bytes = sum(file["size"] or 0 for file in manifest["inputs"])
        return cls(
            manifest, manifest, {"statistics": manifest["statistics"], "input_bytes": input_bytes}, manifest["inputs"]
        )


def read_checkpoint(store: Path) -> Checkpoint | None:
    folder = store / UNFINISHED
    if not (folder / _CHECKPOINT).exists():
        return None
    try:
        saved, recipe = (json.loads((folder / name).read_bytes()) for name in (_CHECKPOINT, _RECIPE))
        lines = (folder / _FINISHED_FILES).read_bytes()[: saved["journal"]["bytes"]].splitlines()
        return Checkpoint(recipe, saved["layout"], saved["ledger"], list(map(json.loads, lines)), saved["journal"])
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise TokenmillError(
            f"The checkpoint in {folder} is damaged ({error}). Start again with --overwrite."
        ) from None


class CheckpointWriter:
    def __init__(self, store: Path, recipe: Recipe, start: Checkpoint | None) -> None:
        self._folder = store / UNFINISHED
        self._folder.mkdir(exist_ok=True)
        journal = start.journal if start else None
        if journal is None:
            self.discard()  # it would not match the files that are about to be written
        self._journal = GrowingFile(self._folder / _FINISHED_FILES, journal)
        self._journaled = len(start.finished_files) if start and journal else 0
        with replacing(self._folder / _RECIPE) as file:
            file.write(json.dumps(recipe).encode())

    def save(self, layout: dict[str, Any], ledger: Ledger) -> None:
        """`layout` describes data that is on the disk already: a checkpoint must never be ahead of it."""
        accounts = ledger.files[self._journaled : ledger.position.file]
        self._journal.append("".join(json.dumps(account.to_json()) + "\n" for account in accounts).encode())
        self._journaled = ledger.position.file
        self._journal.sync()
        with replacing(self._folder / _CHECKPOINT) as file:
            file.write(
                json.dumps({"layout": layout, "ledger": ledger.save(), "journal": self._journal.checksum}).encode()
            )

    def discard(self) -> None:
        (self._folder / _CHECKPOINT).unlink(missing_ok=True)

    def close(self) -> None:
        self._journal.close()
