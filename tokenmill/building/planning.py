"""Decides what a build does about whatever is at its output already. Nothing here changes a file."""

from pathlib import Path
from typing import NamedTuple

from tokenmill.building.checkpoints import Checkpoint, read_checkpoint
from tokenmill.building.recipe import Recipe, changed_inputs, changed_settings, with_new_inputs
from tokenmill.workers.summary import counted
from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.manifest import has_manifest, is_sharded, is_store, is_unfinished, read_manifest


class Plan(NamedTuple):
    """Build `recipe` from `start`, or from nothing. With no recipe there is nothing to do."""

    recipe: Recipe | None
    start: Checkpoint | None = None
    message: str = ""


def plan_build(folder: Path, recipe: Recipe, *, overwrite: bool, append: bool, force_resume: bool) -> Plan:
    if overwrite or not is_store(folder):
        return Plan(recipe)
    if is_sharded(folder):
        raise TokenmillError(
            f"{folder} is built in shards. Give --shard, or replace it with --overwrite. To append, merge it first."
        )
    if is_unfinished(folder):
        checkpoint = read_checkpoint(folder)
        return _resume(folder, recipe, checkpoint, force_resume) if checkpoint else Plan(recipe)
    if not has_manifest(folder):
        raise TokenmillError(f"{folder} is a store from GLM or a LazyWriter. Choose another -o, or add --overwrite.")

    manifest = read_manifest(folder)
    if "share" in manifest and not manifest["inputs"]:  # an idle shard has nothing to lose
        return Plan(recipe)
    finished = Checkpoint.at_end_of(manifest)
    if not append:
        changes = [*_changes(finished, recipe, accept_code=False), *changed_inputs(manifest, recipe)]
        _refuse(
            f"{folder} is a finished store of another build",
            changes,
            "Add new files to it with --append, or replace it",
        )
        return Plan(None, message=f"{folder} is finished, and its inputs and settings are unchanged. Nothing to do.")

    named, recipe = len(recipe["inputs"]), with_new_inputs(manifest, recipe)
    added = len(recipe["inputs"]) - len(manifest["inputs"])
    interrupted = read_checkpoint(folder)
    if added and interrupted and _continues(interrupted, recipe, manifest):
        return _resume(folder, recipe, interrupted, force_resume, compare_inputs=False)
    _refuse(f"Cannot append to {folder}", _changes(finished, recipe, force_resume), "Use its settings, or replace it")
    if not added:
        return Plan(None, message=f"{folder} holds all of these files already. Nothing to do.")
    message = f"Appending {counted(added, 'file')} to {folder}, and skipping {named - added:,} that it holds."
    return Plan(_carried_over(finished, recipe), finished, message)


def _resume(folder: Path, recipe: Recipe, start: Checkpoint, accept_code: bool, compare_inputs: bool = True) -> Plan:
    changes = [
        *_changes(start, recipe, accept_code),
        *(changed_inputs(_with_replacement(start, recipe), recipe) if compare_inputs else ()),
    ]
    _refuse(f"Cannot resume {folder}", changes, "Undo that, or start again")
    rows = counted(start.ledger["statistics"]["rows"]["read"], "row")
    return Plan(_carried_over(start, recipe), start, f"Resuming {folder} after {rows}.")


def _with_replacement(start: Checkpoint, recipe: Recipe) -> Recipe:
    """The damaged file that stopped the run may have been fetched again, if nothing of it is in the store."""
    index, inputs = start.ledger["stopped_by_file"], list(start.recipe["inputs"])
    if index is not None and start.ledger["position"] <= [index, 0] and len(inputs) == len(recipe["inputs"]):
        inputs[index] = {**recipe["inputs"][index], "name": inputs[index]["name"]}
    return {"inputs": inputs}


def _continues(interrupted: Checkpoint, recipe: Recipe, manifest: Recipe) -> bool:
    """Whether the interrupted append had these same files. If not, it is given up: the store does not need it."""
    held = len(manifest["inputs"])
    before, now = ({"inputs": each["inputs"][held:]} for each in (interrupted.recipe, recipe))
    return not any(changed_inputs(before, now))


def _changes(start: Checkpoint, recipe: Recipe, accept_code: bool) -> list[str]:
    changes = list(changed_settings(start.recipe, recipe, start.ledger["statistics"]))
    if start.recipe.get("share") != recipe.get("share"):
        changes.append("the shard's share is another, since the inputs or their sizes are")
    if start.recipe["reader_code"] != recipe["reader_code"] and not accept_code:
        changes.append("the reader's code has changed (--force-resume accepts that)")
    return changes


def _carried_over(start: Checkpoint, recipe: Recipe) -> Recipe:
    """The recipe with the record of where the reader's code changed."""
    forced = list(start.recipe["forced_resumes"])
    if start.recipe["reader_code"] != recipe["reader_code"]:
        current = start.ledger.get("unfinished_files")
        forced.append(
            {
                "sample": start.ledger["statistics"]["samples"],
                "input": len(start.finished_files),
                "row": (current[0]["lines"] if current else 0) + 1,
                "reader_code_before": start.recipe["reader_code"],
            }
        )
    return {**recipe, "forced_resumes": forced}


def _refuse(what: str, changes: list[str], cure: str) -> None:
    if changes:
        listing = "".join(f"\n  - {change}" for change in changes)
        raise TokenmillError(f"{what}:{listing}\n{cure} with --overwrite. Nothing was touched.")
