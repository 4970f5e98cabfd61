"""The steps of a build, from a reader and its inputs to a finished store."""

import os
import time
from dataclasses import replace
from pathlib import Path

from tokenmill.building.appending import require_new_rows
from tokenmill.building.identity import identify
from tokenmill.building.resuming import choose_start as compare
from tokenmill.building.resuming import new_start
from tokenmill.building.sharding import inputs_of_shard, prepare_part
from tokenmill.building.store_sink import StoreSink
from tokenmill.core.console import say, scaled
from tokenmill.core.errors import OtherStoreError, TokenmillError, UsageError, writing
from tokenmill.core.phrases import bulleted, counted
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.oversights import describe_oversights
from tokenmill.workers.run import Run
from tokenmill.workers.summary import describe_losses
from tokenmill.workers.watcher import Watcher
from tokenmill.writers.store.checkpoint import Checkpoint
from tokenmill.writers.store.folder import REJECTS, claimed, clear, is_sharded, is_unfinished, remove_unfinished_flag
from tokenmill.writers.store.identity import BuildIdentity
from tokenmill.writers.store.integrity import require_intact_store
from tokenmill.writers.store.manifest import read_manifest
from tokenmill.writers.store.parts import part_path


def build_store(folder: Path, rule: ReaderRule, inputs: Inputs, shard: tuple[int, int] | None) -> Path:
    """Build, resume or append to a store, or one shard's part of it, and report. Return the folder that was written."""
    started, quiet = time.monotonic(), rule.settings.quiet
    require_outside(inputs, folder)
    if shard:
        inputs = inputs_of_shard(folder, rule, inputs, *shard)
    written = write_store(folder, rule, inputs, Watcher(quiet))
    folder = part_path(folder, *shard) if shard else folder
    if isinstance(written, StoreSink):
        elapsed_s = time.monotonic() - started
        rate = scaled(written.bytes_read / elapsed_s, "B/s")
        written.run.report(f"Wrote {folder} in {elapsed_s:.1f} s ({rate}).", folder / REJECTS)
    else:
        manifest = read_manifest(folder)
        losses = describe_losses(manifest.statistics.rows, manifest.counts_by_file, folder / REJECTS)
        warnings = describe_oversights(rule.settings, inputs, manifest.statistics, manifest.counts_by_file)
        if losses or warnings or not quiet:
            say("\n".join([written, *warnings]) + losses)
    return folder


def write_store(folder: Path, rule: ReaderRule, inputs: Inputs, watcher: Watcher) -> StoreSink | str:
    """Finish the store or, if the inputs are a shard's, its part. Return the sink, or why there was nothing to do."""
    wanted, shard_range = identify(rule, inputs), inputs.shard_range
    with writing(folder, "run the same command to resume"):
        if shard_range:
            folder = prepare_part(folder, shard_range.shard, shard_range.shards, rule.settings.overwrite)
        with claimed(folder):
            start, message, is_new, begins_append = choose_start(folder, wanted, rule, inputs)
            if start is None:
                _remove_stale_checkpoint(folder)
                return message
            files = _files_of(start.identity, wanted, inputs)
            rule.input_options = rule.input_options._replace(hashes_files=True)
            if begins_append:
                require_new_rows(folder, rule, files, start.ledger.files)
            if message and not watcher.quiet:
                say(message)
            if any(file.is_pipe for file in inputs.files) and not watcher.quiet:
                say("Note: stdin, pipes and rows from Python cannot resume. If this run stops, it must start again.")
            run = Run(rule, replace(inputs, files=files), start.ledger, watcher)
            if is_new:
                clear(folder)
            sink = StoreSink(folder, run, start)
            sink.fill()
            return sink


def choose_start(
    folder: Path, wanted: BuildIdentity, rule: ReaderRule, inputs: Inputs
) -> tuple[Checkpoint | None, str, bool, bool]:
    if wanted.settings.overwrite:
        return new_start(wanted, rule.input_options).checkpoint, "", True, False
    if is_sharded(folder):
        raise TokenmillError(f"{folder} is built in shards. Give --shards or --shard, or replace it with --overwrite.")
    start, changes, is_new, begins_append = compare(folder, wanted, rule.input_options, inputs)
    if changes:
        what = f"Cannot resume {folder}" if is_unfinished(folder) else f"{folder} is of another build"
        raise OtherStoreError(f"{what}:{bulleted(list(changes))}\nUse --append, or --overwrite.", changes)
    if begins_append:
        require_intact_store(folder)
    resumed = start and f"Resuming {folder} after {counted(start.ledger.statistics.rows.read, 'row')}."
    return start, "" if is_new or begins_append else resumed or "Nothing to do.", is_new, begins_append


def _files_of(identity: BuildIdentity, wanted: BuildIdentity, inputs: Inputs) -> list[InputFile]:
    """Return the file behind each of the store's inputs. One that an append is not given is known by its record."""
    named = dict(zip(map(id, wanted.inputs), inputs.files, strict=True))
    return [named[id(each)] if id(each) in named else InputFile.recorded_as(each) for each in identity.inputs]


def _remove_stale_checkpoint(folder: Path) -> None:
    """A build that was killed just after its manifest has left its checkpoint. An append under way keeps its own."""
    checksums = read_manifest(folder, with_inputs=False).layout.checksums
    if all((folder / name).stat().st_size == checksum.bytes for name, checksum in checksums.items()):
        remove_unfinished_flag(folder)


def require_outside(inputs: Inputs, folder: Path) -> None:
    inside = os.path.join(os.path.abspath(folder), "")
    one_by_folder = {file.path.rpartition("/")[0]: file.path for file in reversed(inputs.files)}
    own = next((path for path in one_by_folder.values() if os.path.abspath(path).startswith(inside)), None)
    if own:
        raise UsageError(f"The input {own} lies in {folder}, which is to be written. Choose another -o.")
