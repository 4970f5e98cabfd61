"""The steps of a build, from a reader and its inputs to a finished store."""

import os
import time
from dataclasses import replace
from pathlib import Path

from tokenmill.building.identity import identify
from tokenmill.building.resuming import choose_start
from tokenmill.building.sharding import inputs_of_shard, prepare_part
from tokenmill.building.store_sink import StoreSink
from tokenmill.core.console import say, scaled
from tokenmill.core.errors import UsageError, writing
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.inputs.discovery import InputFile, Inputs
from tokenmill.workers.run import Run
from tokenmill.workers.summary import describe_losses
from tokenmill.writers.store.folder import REJECTS, claimed, clear, remove_unfinished_flag
from tokenmill.writers.store.manifest import read_manifest


def build_store(folder: Path, rule: ReaderRule, inputs: Inputs, shard: tuple[int, int] | None) -> Path:
    """Build, resume or append to a store, or one shard's part of it. Return the folder that was written."""
    started, settings = time.monotonic(), rule.settings
    require_outside(inputs, folder)
    if shard:
        inputs = inputs_of_shard(folder, rule, inputs, *shard)
    wanted = identify(rule, inputs)
    with writing(folder, "run the same command to resume"):
        if shard:
            folder = prepare_part(folder, *shard, settings.overwrite)
        with claimed(folder):
            start, message, is_new = choose_start(folder, wanted, rule.input_options.cut_rule)
            if start is None:
                _leave_finished(folder, message, settings.quiet)
                return folder
            if message and not settings.quiet:
                say(message)
            if any(file.is_pipe for file in inputs.files) and not settings.quiet:
                say("Note: stdin and pipes cannot resume. If this run stops, it must start again.")
            rule.input_options = rule.input_options.cut_by(start.cut_rule)
            files = list(map(InputFile.recorded_as, start.identity.inputs))
            run = Run(rule, replace(inputs, files=files), start.ledger)
            if is_new:
                clear(folder)
            sink = StoreSink(folder, run, start)
            sink.fill()

    elapsed_s = time.monotonic() - started
    run.report(f"Wrote {folder} in {elapsed_s:.1f} s ({scaled(sink.bytes_read / elapsed_s, 'B/s')}).", folder / REJECTS)
    return folder


def _leave_finished(folder: Path, message: str, quiet: bool) -> None:
    manifest = read_manifest(folder)
    # A build that was killed just after its manifest has left its checkpoint. An append under way keeps its own.
    if all((folder / name).stat().st_size == checksum.bytes for name, checksum in manifest.layout.checksums.items()):
        remove_unfinished_flag(folder)
    losses = describe_losses(manifest.statistics.rows, manifest.counts_by_file, folder / REJECTS)
    if losses or not quiet:
        say(message + losses)


def require_outside(inputs: Inputs, folder: Path) -> None:
    inside = os.path.join(os.path.abspath(folder), "")
    own = next((file.path for file in inputs.files if os.path.abspath(file.path).startswith(inside)), None)
    if own:
        raise UsageError(f"The input {own} lies in {folder}, which is to be written. Choose another -o.")
