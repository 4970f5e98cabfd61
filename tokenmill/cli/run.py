"""`tokenmill run`."""

import click

from tokenmill.core.urls import local_path


@click.command()
@click.argument("recipe", metavar="RECIPE.toml")
@click.option("--dry-run", is_flag=True, help="Check the recipe, say what is to be done, and write nothing.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary.")
def run(recipe: str, dry_run: bool, quiet: bool) -> None:
    """Build, select and export as a recipe says.

    Its keys are the flags of those commands, and its paths start at its own folder. A second run resumes what was
    stopped, and replaces what has changed.

    \b
    Example:
      tokenmill run examples/pretrain.toml --dry-run
    """
    from tokenmill.recipe.running import run_recipe

    run_recipe(local_path(recipe), dry_run, quiet and not dry_run)
