"""The commands that only look: `corpora`, `stats`, `show`, `search`, `report` and `verify`."""

import json
from pathlib import Path
from typing import Any

import click

import tokenmill
from tokenmill.cli.steps import flags_of, given
from tokenmill.core.settings import SearchOptions
from tokenmill.core.urls import local_path

_BY = click.option(
    "--by",
    multiple=True,
    metavar="KEY[:EDGE,...]",
    help="Count by a stored column, source or length. Edges cut numbers into ranges. Repeat it to combine keys.",
)


@click.command()
def corpora() -> None:
    """List the built-in corpora.

    \b
    Example:
      tokenmill corpora
    """
    from tokenmill.corpora.registry import NAMED_CORPORA

    width = max(map(len, NAMED_CORPORA))
    for name, reader_class in NAMED_CORPORA.items():
        click.echo(f"{name:{width}}  {str(reader_class.__doc__).splitlines()[0]}")


@click.command()
@click.argument("store")
@_BY
@click.option("--json", "as_json", is_flag=True, help="Print every count as JSON.")
def stats(store: str, by: tuple[str, ...], as_json: bool) -> None:
    """Show a store's counts and lengths, by source or by stored columns.

    \b
    Examples:
      tokenmill stats data.lazy --json
      tokenmill stats data.lazy --by lid.label --by quality.hq:0.5,0.9
    """
    from tokenmill.inspection.breakdown import breakdown, breakdown_table
    from tokenmill.inspection.figures import figure_table, statistics_with_figures
    from tokenmill.workers.summary import summarize_store
    from tokenmill.writers.store.parts import StoreParts

    opened = StoreParts(Path(store))
    if by:
        groups = breakdown(opened, by)
        return click.echo(json.dumps({"by": by, "groups": groups}) if as_json else breakdown_table(groups))
    statistics, _ = statistics_with_figures(opened)
    if as_json:
        keys = ("path", "samples", "rows", "damage")
        files = [{key: file[key] for key in keys if key in file} for file in opened.manifest.to_json()["inputs"]]
        click.echo(json.dumps({**statistics, "files": files}, indent=2))
    else:
        click.echo(summarize_store(opened, store, "\n" + figure_table(statistics)))


@click.command(context_settings={"ignore_unknown_options": True})  # for an index such as -1
@click.argument("store", metavar="STORE|RECEIPT")
@click.argument("indices", nargs=-1, type=int, metavar="[INDEX]...")
@click.option("--source", metavar="NAME", help="Only this source's samples. An INDEX then counts among those.")
@click.option(
    "--random", "count", type=click.IntRange(1), is_flag=False, flag_value=3, metavar="[N]", help="Draw N at random."
)
@click.option("--seed", type=int, default=0, metavar="N", help="Seeds the draw.  [default: 0]")
@click.option("--split", metavar="NAME", help="Of a receipt, the split whose rows to show.  [default: the largest]")
@click.option("--full", "whole", is_flag=True, help="Show the middle of a long sample too.")
@click.option("--color/--no-color", default=None, help="[default: in a terminal, unless NO_COLOR is set]")
@click.option("--json", "as_json", is_flag=True, help="Print a list with each sample's ids, mask and spans of text.")
@click.option("-t", "--tokenizer", metavar="NAME", help="A tokenizer in place of the store's copy.")
def show(store: str, color: bool | None, as_json: bool, **flags: Any) -> None:
    """Decode samples, with their masks and origins.

    By default, it shows the first three. Given the receipt of an export or a mix, it shows rows, each with the
    samples that it is made of.

    \b
    Examples:
      tokenmill show data.lazy 0 -1
      tokenmill show data.lazy --source ArXiv --random 5
      tokenmill show mix.tokenmill.json 81920
    """
    from tokenmill.inspection import showing

    excerpt = showing.Excerpt(**flags)
    excerpt.whole |= as_json
    if excerpt.indices and excerpt.count:
        raise click.UsageError("Choose one of INDEX and --random.")
    if showing.is_receipt(path := local_path(store)):
        if excerpt.source is not None:
            raise click.UsageError("--source is for a store. A receipt's rows may each have several sources.")
        described = excerpt.rows(path)
        drawn = list(map(showing.draw_row, described))
    else:
        if excerpt.split:
            raise click.UsageError("--split is for a receipt. A store has no splits.")
        described = excerpt.samples(tokenmill.load(store))
        drawn = [showing.draw(showing.heading(sample), sample["spans"]) for sample in described]
    if as_json:
        return click.echo(json.dumps(list(map(showing.as_json, described))))
    color = showing.wants_colour() if color is None else color
    click.echo("\n".join([showing.LEGEND, *drawn]), color=color)


@click.command(params=[click.Argument(["text"]), *flags_of(SearchOptions, without={"text"})])
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each sample.")
def search(as_json: bool, **flags: Any) -> None:
    """List the samples that have some words in a row.

    Letter case, punctuation and spacing do not matter. Given the receipt of an export or a mix, it also gives the
    rows that have the text.

    \b
    Examples:
      tokenmill search 'the mill wheel turns' web.lazy books.lazy
      tokenmill search 'the mill wheel turns' mix.tokenmill.json --json
    """
    from tokenmill.core.console import print_result, say
    from tokenmill.core.phrases import counted
    from tokenmill.inspection.searching import lines_of

    count = 0
    for count, hit in enumerate(tokenmill.search(**given(flags)), 1):  # noqa: B007
        print_result(json.dumps(hit) if as_json else "\n".join(lines_of(hit)))
    say(f"Found it in {counted(count, 'sample')}.")


@click.command()
@click.argument("stores", nargs=-1, required=True, metavar="STORE...")
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), metavar="FILE.html", help="The page to write."
)
@click.option("--seed", type=int, default=0, metavar="N", help="Seeds the choice of samples.  [default: 0]")
@_BY
def report(stores: tuple[str, ...], output: Path, seed: int, by: tuple[str, ...]) -> None:
    """Write one self-contained page about some stores.

    Several stand side by side.

    \b
    Example:
      tokenmill report web.lazy chat.lazy -o report.html
    """
    from tokenmill.inspection.report import write_report
    from tokenmill.writers.store.parts import StoreParts

    write_report([StoreParts(Path(store)) for store in stores], local_path(output), seed, by)
    click.echo(f"Wrote {output}.", err=True)


@click.command()
@click.argument("store")
@click.option("--deep", is_flag=True, help="Also tokenize some of the input again with the reference, and compare.")
@click.option("--corpus", metavar="NAME", help="For --deep, the reader of your own that built the store.")
@click.option("-t", "--tokenizer", metavar="NAME", help="For --deep, a tokenizer in place of the store's copy.")
def verify(store: str, deep: bool, corpus: str | None, tokenizer: str | None) -> None:
    """Check a store's checksums, lengths, masks and ids.

    \b
    Example:
      tokenmill verify data.lazy --deep
    """
    compared = tokenmill.verify(store, deep=deep, corpus=corpus, tokenizer=tokenizer)
    agreement = f" {compared:,} distinct samples were made again from the input, and agree." if deep else ""
    click.echo(f"{store} is sound.{agreement}")
