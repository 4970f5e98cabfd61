"""Decides whether a build starts, resumes, appends or has nothing to do. Nothing here changes a file."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokenmill.building.appending import with_new_inputs
from tokenmill.building.changed_inputs import require_same_members
from tokenmill.core.counts import Ledger
from tokenmill.core.errors import OtherStoreError, TokenmillError
from tokenmill.core.phrases import bulleted, counted
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.writers.store.checkpoint import Checkpoint, read_checkpoint
from tokenmill.writers.store.folder import is_glm_store, is_sharded, is_store, is_unfinished
from tokenmill.writers.store.identity import Aspect, BuildIdentity, CutRule, ForcedResume, differences
from tokenmill.writers.store.integrity import require_intact_store
from tokenmill.writers.store.manifest import Layout, Manifest, read_manifest


class Start(NamedTuple):
    """Where a run begins, and what it says about that. With no checkpoint, there is nothing to do."""

    checkpoint: Checkpoint | None
    message: str = ""
    is_new: bool = False  # whatever is in the folder is to be cleared
    begins_append: bool = False


def choose_start(folder: Path, wanted: BuildIdentity, rule: ReaderRule, inputs: Inputs) -> Start:
    """Compare the build with whatever is at its output."""
    cut_rule = rule.input_options.cut_rule
    from_nothing = Start(Checkpoint(wanted, Layout(), Ledger(), cut_rule), is_new=True)
    if wanted.settings.overwrite or not is_store(folder):
        return from_nothing
    if is_sharded(folder):
        raise TokenmillError(
            f"{folder} is built in shards. Give --shards or --shard, or replace it with --overwrite. "
            "To append, merge it first."
        )
    if is_glm_store(folder):
        raise TokenmillError(f"{folder} is a store from GLM or a LazyWriter. Choose another -o, or add --overwrite.")
    if is_unfinished(folder):
        checkpoint = read_checkpoint(folder)
        if not checkpoint:
            return from_nothing
        # A shard may have been stopped before its first row, because another met the wrong --text-key first.
        if wanted.shard_range and not checkpoint.ledger.input_bytes and checkpoint.conflicts(wanted, Aspect.SETTINGS):
            return from_nothing
        checkpoint.require_rules(folder, cut_rule)
        require_same_members(folder, checkpoint, rule.input_options, inputs)
        return _resume(folder, checkpoint, wanted, Aspect.ALL)

    manifest = read_manifest(folder)
    if manifest.identity.selections:
        raise TokenmillError(
            f"{folder} is a selection, and new rows would not have been through it. Choose another -o, and select "
            "from both stores; or replace it with --overwrite."
        )
    if manifest.identity.shard_range and not manifest.files:  # an idle shard has nothing to lose
        return from_nothing
    end = Checkpoint.at_end_of(manifest)
    require_same_members(folder, end, rule.input_options, inputs)
    if wanted.settings.append:
        return _append(folder, manifest, wanted, cut_rule)
    changes = end.conflicts(wanted, Aspect.ALL & ~Aspect.CODE)
    changes += differences(manifest.identity, wanted, Aspect.CODE)  # which --force-resume cannot mend any more
    _refuse(
        f"{folder} is a finished store of another build", changes, "Add new files to it with --append, or replace it"
    )
    return Start(None, f"{folder} is finished, and its inputs and settings are unchanged. Nothing to do.")


def _append(folder: Path, manifest: Manifest, named: BuildIdentity, cut_rule: CutRule) -> Start:
    wanted, held = with_new_inputs(manifest, named), len(manifest.files)
    added = len(wanted.inputs) - held
    if added:
        require_intact_store(folder)
    # An interrupted append of other files is given up, since the store does not need it.
    interrupted = read_checkpoint(folder)
    if added and interrupted and interrupted.follows(cut_rule):
        before, now = (replace(each, inputs=each.inputs[held:]) for each in (interrupted.identity, wanted))
        if not differences(before, now, Aspect.INPUTS):
            return _resume(folder, interrupted, wanted, Aspect.ALL & ~Aspect.INPUTS)
    end = replace(Checkpoint.at_end_of(manifest), cut_rule=cut_rule)
    changes = end.conflicts(wanted, Aspect.ALL & ~Aspect.INPUTS)
    _refuse(f"Cannot append to {folder}", changes, "Use its settings, or replace it")
    if not added:
        return Start(None, f"{folder} holds all of these files already. Nothing to do.")
    message = (
        f"Appending {counted(added, 'file')} to {folder}, and skipping {len(named.inputs) - added:,} that it holds."
    )
    return Start(_continued_as(end, wanted), message, begins_append=True)


def _resume(folder: Path, checkpoint: Checkpoint, wanted: BuildIdentity, aspects: Aspect) -> Start:
    _refuse(f"Cannot resume {folder}", checkpoint.conflicts(wanted, aspects), "Undo that, or start again")
    message = f"Resuming {folder} after {counted(checkpoint.ledger.statistics.rows.read, 'row')}."
    return Start(_continued_as(checkpoint, wanted), message)


def _continued_as(checkpoint: Checkpoint, wanted: BuildIdentity) -> Checkpoint:
    """Give the checkpoint the new run's identity, with a record of the place if the reader's code has changed."""
    before, ledger = checkpoint.identity, checkpoint.ledger
    forced = list(before.forced_resumes)
    if before.reader_code != wanted.reader_code:
        lines = sum(counts.lines for counts in ledger.files[ledger.position.file :])
        forced.append(ForcedResume(ledger.statistics.samples, ledger.position.file, lines + 1, before.reader_code))
    return replace(checkpoint, identity=replace(wanted, forced_resumes=forced))


def _refuse(what: str, changes: list[str], cure: str) -> None:
    if changes:
        raise OtherStoreError(f"{what}:{bulleted(changes)}\n{cure} with --overwrite. Nothing was touched.", changes)
