"""`tokenmill select`."""

from typing import Any

import click

import tokenmill
from tokenmill.cli.flags import FORMATS_OF_TEXT, given


@click.command()
@click.argument("stores", nargs=-1, required=True, metavar="STORE...")
@click.option("-o", "--output", metavar="STORE", help="The folder to write.")
@click.option("--dedup", is_flag=True, help="Keep the first of the samples whose ids and mask are equal.")
@click.option(
    "--drop-ids", multiple=True, metavar="FILE", help="Remove the rows with these ids, one a line. Repeatable."
)
@click.option(
    "--drop-overlap",
    multiple=True,
    metavar="INPUT",
    help="Remove the samples that share --ngram tokens in a row with a text of this input. Repeatable.",
)
@click.option("--ngram", type=int, metavar="N", help="[default: 13]")
@click.option("--corpus", metavar="NAME", help="For --drop-overlap, as in build.  [default: text]")
@click.option("--text-key", metavar="a.b", help="For --drop-overlap, as in build.  [default: text]")
@click.option("--read-as", type=click.Choice(FORMATS_OF_TEXT), help="For --drop-overlap, as in build.")
@click.option("--records-key", metavar="a.b", help="For --drop-overlap, as in build.")
@click.option("--encoding", metavar="NAME", help="For --drop-overlap, as in build.")
@click.option("--max-bad-rows", metavar="N|P%|all", help="For --drop-overlap, as in build.  [default: 0]")
@click.option("-t", "--tokenizer", metavar="NAME", help="For --drop-overlap, if the store has no copy of its own.")
@click.option("--keep", metavar="FILE.npy", help="A boolean for each sample, which says whether it may stay.")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="[default: as cores and memory allow]")
@click.option("--overwrite", is_flag=True, help="Replace the store that is at -o.")
@click.option("--dry-run", is_flag=True, help="Count what would be removed, and write nothing.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary.")
def select(**flags: Any) -> None:
    """Write a store of some of the samples of others.

    Nothing is tokenized again, and the stores that are read never change. The new store's removed.jsonl has a line
    for each sample that went.

    \b
    Examples:
      tokenmill select web.lazy books.lazy -o clean.lazy --dedup
      tokenmill select web.lazy -o clean.lazy --drop-ids takedown.txt
      tokenmill select web.lazy -o clean.lazy --drop-overlap gsm8k.jsonl --text-key question
    """
    flags["quiet"] &= not flags["dry_run"]  # whose only result is what it says
    tokenmill.select(**given(flags))
