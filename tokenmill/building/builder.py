"""The steps of a build, from a reader and its inputs to a finished store."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.building.planning import plan_build
from tokenmill.building.recipe import make_recipe
from tokenmill.building.sharding import prepare_part
from tokenmill.building.store_sink import StoreSink
from tokenmill.corpora.formats.discovery import InputFile, Inputs
from tokenmill.corpora.formats.shares import Division
from tokenmill.corpora.processing.run import Run, make_job, reading_of
from tokenmill.corpora.reader import DataReader
from tokenmill.workers.progress import say, scaled
from tokenmill.workers.summary import describe_losses
from tokenmill.writers.errors import UsageError, writing
from tokenmill.writers.manifest import read_manifest
from tokenmill.writers.store_folder import REJECTS, claimed, unmark_if_idle


def build_store(
    folder: Path,
    reader: DataReader,
    inputs: Inputs,
    dtype: np.dtype[Any],
    *,
    shard: tuple[int, int] | None,
    workers: int | None,
    quiet: bool,
    **on_existing: bool,
) -> Path:
    """Returns the folder that it wrote. `on_existing` are the flags of `plan_build`."""
    started = time.monotonic()
    require_outside(inputs, folder)
    job = make_job(reader, dtype)  # which checks the options before the folder is touched
    if shard:
        division = Division(inputs, reading_of(reader), shard[1])
        inputs = division.inputs_of(shard[0])
        if why := division.why_idle(shard[0]):
            say(f"Warning: this shard is idle. {why}")
    wanted = make_recipe(reader, inputs, dtype)
    if shard and on_existing["force_resume"]:
        wanted["accepts_other_code"] = True  # than the other shards had
    with writing(folder, "run the same command to resume"):
        if shard:
            folder = prepare_part(folder, *shard, on_existing["overwrite"])
        with claimed(folder):
            recipe, start, message = plan_build(folder, wanted, **on_existing)
            if recipe is None:
                manifest = read_manifest(folder)
                unmark_if_idle(folder, manifest)
                losses = describe_losses(manifest["statistics"], manifest["inputs"], str(folder / REJECTS))
                if losses or not quiet:
                    say(message + losses)
                return folder
            if message and not quiet:
                say(message)
            if any(file.is_pipe for file in inputs.files) and not quiet:
                say("Note: stdin and pipes cannot resume. If this run stops, it must start again.")
            files = [InputFile.from_json(file) for file in recipe["inputs"]]
            run = Run(job, replace(inputs, files=files), workers=workers, quiet=quiet)
            sink = StoreSink(folder, run, recipe, start)
            bytes_before = run.ledger.input_bytes
            sink.fill(reader.tokenizer if reader.tokenize else None)

    elapsed_s = time.monotonic() - started
    rate = scaled((run.ledger.input_bytes - bytes_before) / elapsed_s, "B/s")
    run.report(f"Wrote {folder} in {elapsed_s:.1f} s ({rate}).", str(folder / REJECTS))
    return folder


def require_outside(inputs: Inputs, folder: Path) -> None:
    inside = os.path.join(os.path.abspath(folder), "")
    if own := next((file.path for file in inputs.files if os.path.abspath(file.path).startswith(inside)), None):
        raise UsageError(f"The input {own} lies in {folder}, which is to be written. Choose another -o.")
