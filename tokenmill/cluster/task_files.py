"""What a build's tasks find in the store's `slurm` folder, so that a node needs nothing from elsewhere."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from tokenmill.cluster.checking import CheckedBuild, Flags
from tokenmill.cluster.script import batch_script
from tokenmill.workers.filters.language import language_model_file
from tokenmill.workers.tokenizers.bundle import bundle_path, save_bundle
from tokenmill.writers.disk.files import PARTIAL_SUFFIX, read_json, replacing
from tokenmill.writers.store.folder import IDENTITY
from tokenmill.writers.store.identity import BuildIdentity

_INPUTS, _SCRIPT = "inputs.json", "build.sbatch"


class TaskFiles:
    """The batch script, and the copies of the tokenizer, the language model and the list of inputs that it names."""

    def __init__(self, build: CheckedBuild, folder: Path, as_arguments: Callable[[Flags], list[str]]) -> None:
        self._build = build
        self._folder = folder
        model_name = build.flags.get("lang_model")
        self._language_model = language_model_file(model_name) if model_name else None
        self._flags = {
            **build.flags,
            "inputs": (),
            "exclude": (),
            "files_from": folder / _INPUTS,
            "tokenizer": build.tokenizer and bundle_path(build.tokenizer, folder),
            "lang_model": self._language_model and folder / f"language-{self._language_model.name}",
            "chat_date": build.identity.settings.chat_date,
            "overwrite": False,  # or a requeued task would overwrite its own work
        }
        command = [sys.executable, "-m", "tokenmill", "build"]
        self.script = batch_script(command, as_arguments(self._flags), os.getcwd(), build.count)
        self.script_path = folder / _SCRIPT

    def write(self) -> None:
        if self._build.tokenizer:
            save_bundle(self._build.tokenizer, self._folder)
        if self._language_model:
            with self._language_model.open("rb") as model, replacing(self._flags["lang_model"]) as copy:
                shutil.copyfileobj(model, copy)
        inputs, identity = json.dumps(self._build.inputs.to_json()), json.dumps(self._build.identity.to_json())
        for name, contents in {_INPUTS: inputs, IDENTITY: identity, _SCRIPT: self.script}.items():
            _write_for_owner(self._folder / name, contents)

    def last_identity(self) -> BuildIdentity:
        return BuildIdentity.from_json(read_json(self._folder / IDENTITY, dict))


def _write_for_owner(path: Path, contents: str) -> None:
    """Write a file that nobody else can open at any moment, since the tasks need URLs with their secrets."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    partial.unlink(missing_ok=True)
    partial.touch(mode=0o600)
    with replacing(path) as file:
        file.write(os.fsencode(contents))
