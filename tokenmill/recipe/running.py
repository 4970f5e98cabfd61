"""Checks all the steps of a recipe, and then runs those that are not done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.phrases import bulleted
from tokenmill.recipe.reading import Recipe, read_recipe
from tokenmill.recipe.steps import BuildStep, ExportStep, SelectStep, State

Step = BuildStep | SelectStep | ExportStep


def run_recipe(path: Path, dry_run: bool, quiet: bool) -> None:
    """Run a recipe. This process moves to the recipe's folder, so that every kind of path starts there."""
    recipe = read_recipe(path)
    os.chdir(path.absolute().parent)
    is_waiting = False  # in a dry run, for an earlier step
    for table, step in _checked_steps(recipe).items():
        with _about(table):
            if is_waiting and not isinstance(step, BuildStep):
                say(f"{table} {step.output} would follow, unless its stores come out as they are.")
                continue
            state = step.state()
            if state.changes or not quiet:
                say(f"{table} {step.output} {_describe(state)}")
            if dry_run and isinstance(step, ExportStep):
                step.dry_run()
            elif dry_run:
                is_waiting |= not state.is_done
            elif not state.is_done:
                step.run(quiet)


def _checked_steps(recipe: Recipe) -> dict[str, Step]:
    builds = {}
    for name, keywords in recipe.stores.items():
        with _about(table := f"[stores.{name}]"):
            builds[table] = BuildStep(name, keywords, recipe.folder)
    steps: dict[str, Step] = {**builds}
    exported = [build.output for build in builds.values()]
    if recipe.select is not None:
        with _about("[select]"):
            steps["[select]"] = SelectStep(recipe.select, list(builds.values()), recipe.folder)
        exported = [steps["[select]"].output]
    if recipe.export is not None:
        with _about("[export]"):
            steps["[export]"] = export = ExportStep(recipe.export, list(builds.values()), exported)
        _require_kept(export.earlier_stores, steps)
    return steps


def _require_kept(stores: set[Path], steps: dict[str, Step]) -> None:
    """Require that no step replaces one of the stores from which `after` learns what earlier phases took."""
    are_built = all(step.state().is_done for step in steps.values() if isinstance(step, BuildStep))
    for table, step in steps.items():
        is_needed = step.output.resolve() in stores and step.output.exists()
        if is_needed and ((isinstance(step, SelectStep) and not are_built) or step.state().changes):
            raise UsageError(
                f"{table} would replace {step.output}, which `after` needs as it is. Give the new one another name."
            )


def _describe(state: State) -> str:
    if state.changes:
        return f"is to be made again:{bulleted(list(state.changes))}"
    return "is up to date." if state.is_done else "is to be resumed." if state.is_begun else "is to be made."


@contextmanager
def _about(table: str) -> Iterator[None]:
    """Say in an error which table it is about."""
    try:
        yield
    except TokenmillError as error:
        raise (UsageError if isinstance(error, UsageError) else TokenmillError)(f"{table} {error}") from None
