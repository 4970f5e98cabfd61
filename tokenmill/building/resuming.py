"""Decides whether a build starts, resumes, appends or has nothing to do. Nothing here changes a store."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokenmill.building.appending import changed_members, edited_files, with_new_inputs
from tokenmill.core.counts import UNKNOWN_SOURCE, Ledger
from tokenmill.core.options import flag_of
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.input_options import InputOptions
from tokenmill.writers.store.checkpoint import Checkpoint, read_checkpoint
from tokenmill.writers.store.folder import is_flat_store, is_glm_store, is_unfinished
from tokenmill.writers.store.identity import Aspect, BuildIdentity, ForcedResume, differences, name_inputs
from tokenmill.writers.store.manifest import Layout, Manifest, read_manifest

OTHER_RULES = "it was begun under other rules for its rows: by another release of tokenmill, or with other COLUMNS"


class Start(NamedTuple):
    """Where a run begins. There is no checkpoint if it has nothing to do, or if `changes` forbid it."""

    checkpoint: Checkpoint | None = None
    changes: Sequence[str] = ()
    is_new: bool = False  # whatever is in the folder is to be cleared
    begins_append: bool = False


def new_start(wanted: BuildIdentity, options: InputOptions) -> Start:
    return Start(Checkpoint(wanted, Layout(), Ledger(), options.cut_rule), is_new=True)


def choose_start(folder: Path, wanted: BuildIdentity, options: InputOptions, inputs: Inputs) -> Start:
    """Compare a build, or a shard of one, with what is in its folder."""
    if is_glm_store(folder):
        return Start(changes=["GLM or a LazyWriter wrote it"])
    if not is_flat_store(folder):
        return new_start(wanted, options)
    if is_unfinished(folder):
        begun = read_checkpoint(folder)
        # A shard may have been stopped before its first row, because another met the wrong --text-key first.
        if not begun or (
            wanted.shard_range and not begun.ledger.input_bytes and begun.conflicts(wanted, Aspect.SETTINGS)
        ):
            return new_start(wanted, options)
        return _resume(folder, begun, wanted, options, inputs, held=0)

    manifest = read_manifest(folder)
    if manifest.identity.selections:
        return Start(changes=["it is a selection, which new rows would not have been through. Select from both stores"])
    if wanted.settings.append:
        return _append(folder, manifest, wanted, options, inputs)
    end = Checkpoint.at_end_of(manifest)
    changes = end.conflicts(wanted, Aspect.ALL & ~Aspect.CODE)
    changes += differences(manifest.identity, wanted, Aspect.CODE)  # which --force-resume cannot mend any more
    if changes and wanted.shard_range and not manifest.files:  # an idle shard has nothing to lose
        return new_start(wanted, options)
    return Start(changes=changes or [*_edits(folder, end, inputs, 0), *changed_members(end, options, inputs)])


def _append(folder: Path, manifest: Manifest, named: BuildIdentity, options: InputOptions, inputs: Inputs) -> Start:
    end, held = replace(Checkpoint.at_end_of(manifest), cut_rule=options.cut_rule), len(manifest.files)
    if changes := [
        *end.conflicts(named, Aspect.ALL & ~Aspect.INPUTS & ~Aspect.CODE),
        *changed_members(end, options, inputs),
    ]:
        return Start(changes=changes)
    wanted, new_inputs = with_new_inputs(folder, manifest, named, inputs)
    # An interrupted append of other files is given up, since the store does not need it.
    if new_inputs.files and (interrupted := read_checkpoint(folder)) and interrupted.follows(options.cut_rule):
        before, now = (replace(each, inputs=each.inputs[held:]) for each in (interrupted.identity, wanted))
        if not differences(before, now, Aspect.INPUTS):
            return _resume(folder, interrupted, wanted, options, new_inputs, held)
    if (changes := end.conflicts(wanted, Aspect.CODE)) or not new_inputs.files:
        return Start(changes=changes)
    return Start(_continued_as(end, wanted), begins_append=True)


def _resume(
    folder: Path, begun: Checkpoint, wanted: BuildIdentity, options: InputOptions, inputs: Inputs, held: int
) -> Start:
    """Go on from a checkpoint. The `inputs` follow the `held` files of the store that is appended to."""
    if not begun.follows(options.cut_rule):
        return Start(changes=[OTHER_RULES])
    # The last file's rows are read again if it may have been corrupt, or if it was refused.
    is_in_doubt = options.skip_bad_files or "exclude" in begun.named_flags
    if begun.fallback and (is_in_doubt or _is_last_file_replaced(folder, begun, inputs, held)):
        begun = begun.fallback
    if "source_key" in begun.named_flags and not (wanted.settings.source_key or wanted.settings.sample or held):
        begun = _without_source_key(begun)
    changes = begun.conflicts(wanted, Aspect.ALL & ~Aspect.INPUTS if held else Aspect.ALL)
    changes = changes or [*_edits(folder, begun, inputs, held), *changed_members(begun, options, inputs)]
    if changes and not held and all(change.startswith(tuple(map(flag_of, begun.named_flags))) for change in changes):
        return new_start(wanted, options)  # the cure was taken, and it makes the stored rows wrong
    return Start(changes=changes) if changes else Start(_continued_as(begun, wanted))


def _without_source_key(begun: Checkpoint) -> Checkpoint:
    """Return what the build would have done without a `--source-key`, if no row had it."""
    settings, before = begun.identity.settings, begun.ledger.statistics
    if before.rows_by_source.keys() != {UNKNOWN_SOURCE}:
        return begun
    name = settings.corpus
    sources = dict.fromkeys([name], before.sources[UNKNOWN_SOURCE]) if before.sources else {}
    statistics = replace(before, sources=sources, rows_by_source={name: before.rows_by_source[UNKNOWN_SOURCE]})
    return replace(
        begun,
        identity=replace(begun.identity, settings=dataclasses.replace(settings, source_key=None)),
        layout=replace(begun.layout, source_names=list(sources)),
        ledger=replace(begun.ledger, statistics=statistics),
    )


def _is_last_file_replaced(folder: Path, begun: Checkpoint, inputs: Inputs, held: int) -> bool:
    index = begun.ledger.position.file
    record, counts, files = begun.identity.inputs[index], begun.ledger.files[index], inputs.files[index - held :][:1]
    return any(
        (file.size, file.hash_of_ends()) != (record.size, record.hash) or edited_files(folder, [(file, record, counts)])
        for file in files
    )


def _edits(folder: Path, stored: Checkpoint, inputs: Inputs, held: int) -> list[str]:
    files = zip(inputs.files, stored.identity.inputs[held:], stored.ledger.files[held:], strict=False)
    return list(
        name_inputs([file.name for file in edited_files(folder, files)], "has changed in the part that is stored")
    )


def _continued_as(checkpoint: Checkpoint, wanted: BuildIdentity) -> Checkpoint:
    """Give the checkpoint the new run's identity, with a record of the place if the reader's code has changed."""
    before, ledger = checkpoint.identity, checkpoint.ledger
    forced = list(before.forced_resumes)
    if before.reader_code != wanted.reader_code:
        lines = sum(counts.lines for counts in ledger.files[ledger.position.file :])
        forced.append(ForcedResume(ledger.statistics.samples, ledger.position.file, lines + 1, before.reader_code))
    return replace(checkpoint, identity=replace(wanted, forced_resumes=forced))
