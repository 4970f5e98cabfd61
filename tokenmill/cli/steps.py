"""The commands that run steps, with the flags that their options declare: one here, a recipe, or one on a cluster."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import MISSING
from functools import partial
from pathlib import Path
from typing import Any

import click

import tokenmill
from tokenmill.core.errors import UsageError
from tokenmill.core.export_settings import ExportOptions
from tokenmill.core.options import Option, Options, declared
from tokenmill.core.settings import BuildOptions, MergeOptions, RowOptions, SelectOptions
from tokenmill.core.urls import local_path

_OF_SELECT = {"where", "workers", "corpus", "text_key", "read_as", "records_key", "encoding", "max_bad_rows"}


def flags_of(options: type[Options], without: Collection[str] = ()) -> list[click.Parameter]:
    """Return the flags. Those that Python takes by position come first."""
    by_position = options.__match_args__
    ordered = sorted(declared(options), key=lambda each: each.name not in by_position)
    return [_parameter(each) for each in ordered if each.name not in without]


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that the user set, so that only the library has defaults."""
    return {name: value for name, value in flags.items() if value is not None}


def require_flags_once(command: click.Command, arguments: Sequence[str]) -> None:
    """Refuse a flag of one value that is given twice, of which click would take the last."""
    context = click.Context(command, **command.context_settings, resilient_parsing=True)
    for flag, count in Counter(command.make_parser(context).parse_args(list(arguments))[2]).items():
        is_single = isinstance(flag, click.Option) and not flag.multiple and (flag.secondary_opts or not flag.is_flag)
        if is_single and count > 1:
            cure = "Name several languages as in --lang de,fr" if flag.name == "lang" else "Leave one out"
            raise click.UsageError(f"{flag.opts[-1]} takes one value, and is given {count} times. {cure}.")


def _parameter(option: Option) -> click.Parameter:
    shared: dict[str, Any] = {"metavar": option.metavar, "callback": option.parse and partial(_parsed, option.parse)}
    if option.is_argument:
        return click.Argument([option.name], nargs=-1, required=option.name == "stores", **shared)
    names, text = [*filter(None, [option.short]), option.flag, option.name], option.help
    if option.kind is bool:
        if option.default is None:
            return click.Option([f"{option.flag}/--no-{option.flag[2:]}"], default=None, help=text)
        return click.Option(names, is_flag=True, flag_value=not option.default, default=None, help=text)
    text += " Repeatable." * option.is_repeatable
    text += f"  [default: {option.default}]" if option.default not in (None, (), MISSING) else ""
    kind = click.Choice(option.choices) if option.choices else option.kind if option.kind in (int, float) else str
    is_required = option.default is MISSING and option.name != "output"  # which a dry run does without
    return click.Option(names, type=kind, multiple=option.is_repeatable, required=is_required, help=text, **shared)


def _parsed(parse: Callable[[Any], Any], context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    try:
        return parse(value) if value else None
    except UsageError:
        raise
    except ValueError as error:
        raise click.BadParameter(f"{error}. The form is {parameter.metavar}.") from None


def keywords_of(flags: dict[str, Any]) -> dict[str, Any]:
    """Return a step's keywords. A dry run is never quiet, since its only result is what it says."""
    return {"output": None, **given(flags), "quiet": bool(flags["quiet"] and not flags.get("dry_run"))}


@click.command(params=flags_of(BuildOptions))
def build(inputs: tuple[str, ...], **flags: Any) -> None:
    """Tokenize a corpus into a store.

    An INPUT is a file, a folder, a glob, a URL, a store, or - for stdin. With none, the corpus's own PATH is read.
    After any failure or kill, the same command resumes.

    \b
    Examples:
      tokenmill build data/ -o data.lazy -t gpt2
      tokenmill build 'pile/*.zst' -o pile.lazy -t gpt2 --corpus pile
      tokenmill build chats.jsonl -o chats.lazy -t my-model/ --corpus chat
      tokenmill build data.lazy -o other.lazy -t my-model/
      tokenmill build recipes.jsonl -o recipes.lazy -t gpt2 --corpus my.py:Recipes
    """
    tokenmill.build(inputs, **keywords_of(flags))


@click.command(params=flags_of(SelectOptions, {each.name for each in declared(RowOptions)} - _OF_SELECT))
def select(**flags: Any) -> None:
    """Write a store of some of the samples of others.

    Nothing is tokenized again, and the stores that are read never change. The new store's removed.jsonl has a line
    for each sample that went. --corpus and the flags about rows say how --drop-overlap is read, as in build.
    After any failure or kill, the same command resumes.

    \b
    Examples:
      tokenmill select web.lazy books.lazy -o clean.lazy --near-dedup 0.8
      tokenmill select june.lazy -o new.lazy --near-dedup 0.8 --against may.lazy
      tokenmill select web.lazy -o good.lazy --where 'quality.hq >= 0.5'
      tokenmill select web.lazy -o clean.lazy --drop-ids takedown.txt
      tokenmill select web.lazy -o clean.lazy --drop-overlap gsm8k.jsonl --text-key question
    """
    tokenmill.select(**keywords_of(flags))


@click.command(params=flags_of(ExportOptions))
@click.option("--json", "as_json", is_flag=True, help="Print the counts of samples and tokens as JSON.")
def export(as_json: bool, **flags: Any) -> None:
    """Write stores in a trainer's format.

    On the way, it can shuffle, pack, split and mix them. A receipt is written beside the output.

    \b
    Examples:
      tokenmill export data.lazy -o data --format megatron
      tokenmill export a.lazy=0.7 b.lazy=0.3 -o mix.bin --format flat \\
          --tokens 10B --split train=98,val=2
      tokenmill export chat.lazy -o chat.parquet --format parquet \\
          --seq-len 4096 --pack best-fit
    """
    report = tokenmill.export(output=flags.pop("output"), **given(flags))
    if as_json:
        click.echo(json.dumps(report, indent=2))


@click.command(params=flags_of(MergeOptions))
def merge(**flags: Any) -> None:
    """Copy a store's parts, or several stores, into one.

    Only GLM's loader and --append need that. After a kill, the same command resumes. With -t, it adopts a store that
    GLM or a LazyWriter wrote, which can then be selected from and exported.

    \b
    Examples:
      tokenmill merge pile.lazy -o pile-flat.lazy
      tokenmill merge glm.lazy -o adopted.lazy -t gpt2
    """
    tokenmill.merge(**keywords_of(flags))


@click.command()
@click.argument("recipe", metavar="RECIPE.toml")
@click.option(
    "--overwrite", is_flag=True, help="Replace outputs that cannot be made again, or that are not the recipe's."
)
@click.option("--dry-run", is_flag=True, help="Check the recipe, say what is to be done, and write nothing.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary.")
def run(recipe: str, overwrite: bool, dry_run: bool, quiet: bool) -> None:
    """Build, select and export as a recipe says.

    Its keys are the flags of those commands, and its paths start at its own folder. A second run resumes what was
    stopped, and replaces what has changed.

    \b
    Example:
      tokenmill run examples/pretrain.toml --dry-run
    """
    from tokenmill.recipe import run_recipe

    run_recipe(local_path(recipe), dry_run, quiet and not dry_run, overwrite)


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

    places = (at for at, word in enumerate(words) if word in _STEPS)
    starts = [at for at in places if not (at and _TAKES_A_NAME.fullmatch(words[at - 1]))]
    if not starts:
        raise click.UsageError(
            "Put build, select or export after the options, as in: submit --tasks 8 build data/ -o data.lazy -t gpt2"
        )
    sbatch_options, (name, *arguments) = words[: starts[0]], words[starts[0] :]
    if own := next(filter(_SET_BY_US.fullmatch, sbatch_options), None):
        raise click.UsageError(f"submit sets sbatch's {own} itself. Leave it out; --tasks is the number of shards.")
    command, options = _STEPS[name]
    require_flags_once(command, arguments)
    flags = given(command.make_context(f"tokenmill submit {name}", arguments).params)
    dry_run |= flags.pop("dry_run", False)
    flags.pop("as_json", None)
    submission = SUBMISSIONS[name](options(**{"output": None, **flags}), tasks, sbatch_options, max_running)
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
