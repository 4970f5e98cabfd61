"""The commands for a step on many machines: `submit` and `status`."""

import json
import re
from pathlib import Path
from typing import Any

import click

from tokenmill.cli.steps import build, export, given, require_flags_once, select
from tokenmill.core.export_settings import ExportOptions
from tokenmill.core.settings import BuildOptions, SelectOptions

_STEPS = {"build": (build, BuildOptions), "select": (select, SelectOptions), "export": (export, ExportOptions)}
# Options of sbatch whose value may well be one of those words.
_TAKES_A_NAME = re.compile(r"-[pJAqCM]|--(clusters?|partition|job-name|account|qos|constraint|reservation)")
_SET_BY_US = re.compile(r"--(array|output|error|comment|wrap)(=.*)?|-[aoe].*")


@click.command(
    options_metavar="--tasks N [OPTIONS] [SBATCH OPTIONS]",
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True, "help_option_names": ["--help"]},
)
@click.option("--tasks", type=click.IntRange(1, 100_000), required=True, metavar="N", help="How many shards to run.")
@click.option("--max-running", type=click.IntRange(min=1), metavar="N", help="Run at most this many tasks at once.")
@click.option("--wait", is_flag=True, help="Wait for the tasks, and exit with 1 if one failed.")
@click.option("--dry-run", is_flag=True, help="Print the script and the sbatch command, and submit nothing.")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="build|select|export ...")
def submit(tasks: int, max_running: int | None, wait: bool, dry_run: bool, words: tuple[str, ...]) -> None:
    """Run a step as Slurm arrays, with one task for each shard.

    Any other option before that command goes to sbatch. Each task gets as many workers as it has cores. A selection
    has an array for each pass. Submitting again runs only the shards that are neither finished nor in the queue.

    \b
    Examples:
      tokenmill submit --tasks 100 --cpus-per-task 16 --time 2:00:00 \\
          build pile/ -o pile.lazy -t gpt2 --corpus pile
      tokenmill submit --tasks 100 select pile.lazy -o clean.lazy --near-dedup 0.8
      tokenmill submit --tasks 10 export pile.lazy -o pile --format megatron --shards 100
    """
    from tokenmill.cluster.submission import SUBMISSIONS

    starts = [
        at for at, word in enumerate(words) if word in _STEPS and not (at and _TAKES_A_NAME.fullmatch(words[at - 1]))
    ]
    if not starts:
        raise click.UsageError(
            "Put build, select or export after the options, as in: submit --tasks 8 build data/ -o data.lazy -t gpt2"
        )
    sbatch_options, (name, *arguments) = words[: starts[0]], words[starts[0] :]
    if own := next(filter(_SET_BY_US.fullmatch, sbatch_options), None):
        raise click.UsageError(f"submit sets sbatch's {own} itself. Leave it out; --tasks is the number of shards.")
    command, options = _STEPS[name]
    require_flags_once(command, arguments)
    flags: dict[str, Any] = {
        "output": None,
        **given(command.make_context(f"tokenmill submit {name}", arguments).params),
    }
    dry_run |= flags.pop("dry_run", False)
    flags.pop("as_json", None)
    submission = SUBMISSIONS[name](options(**flags), tasks, sbatch_options, max_running)
    if dry_run:
        return click.echo(submission.show())
    submission.submit()
    if wait:
        submission.wait()


@click.command()
@click.argument("store", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print a list with an object for each shard.")
def status(store: Path, as_json: bool) -> None:
    """Show how far a build, a selection or a submitted export is.

    For each shard, that is its state, progress and rate, and why it failed.

    \b
    Example:
      tokenmill status pile.lazy
    """
    from tokenmill.cluster.status import describe_status, read_status

    statuses = read_status(store)
    click.echo(json.dumps([vars(each) for each in statuses], indent=2) if as_json else describe_status(statuses))
