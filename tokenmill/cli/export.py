"""`tokenmill export`."""

import json
import os
from typing import Any

import click

import tokenmill
from tokenmill.cli.flags import given, parse_pairs
from tokenmill.core.urls import local_path

_FORMATS = "megatron, nanotron, flat, llmc, parquet, jsonl, mindrecord, pickle or scatter"


def _parse_stores(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> object:
    for value in values:
        local_path(value)  # first, or a URL's query would be taken for a weight, and shown
    is_weighted = {"=" in os.path.basename(value) and not os.path.exists(value) for value in values}
    if len(is_weighted) > 1:
        raise click.BadParameter("give every store a weight, or none.")
    return parse_pairs(context, parameter, values) if True in is_weighted else list(values)


def _parse_split(context: click.Context, parameter: click.Parameter, value: str | None) -> dict[str, float]:
    return parse_pairs(context, parameter, map(str.strip, value.split(",")) if value else [])


def _parse_token(context: click.Context, parameter: click.Parameter, value: str | None) -> str | int | None:
    return int(value) if value and value.isascii() and value.isdigit() else value


@click.command()
@click.argument("stores", nargs=-1, required=True, metavar="STORE[=WEIGHT]...", callback=_parse_stores)
@click.option("-o", "--output", metavar="PATH", help="A file, a prefix or a folder, by the format.")
@click.option("--format", required=True, metavar="FORMAT", help=f"One of {_FORMATS}.")
@click.option("--bos", is_flag=True, help="Begin each sample with the start token.")
@click.option("--eos/--no-eos", default=None, help="End each sample with the end token, or do not.")
@click.option(
    "--bos-token",
    metavar="TEXT|ID",
    callback=_parse_token,
    help="In place of the tokenizer's start token. Implies --bos.",
)
@click.option(
    "--eos-token",
    metavar="TEXT|ID",
    callback=_parse_token,
    help="In place of the tokenizer's end token. Implies --eos.",
)
@click.option("--seq-len", type=int, metavar="N", help="The most tokens that a row may have.")
@click.option(
    "--pack",
    type=click.Choice(["concat", "best-fit"]),
    help="Cut rows from one stream, or fill them with whole samples.  [default: a sample a row]",
)
@click.option(
    "--overflow",
    type=click.Choice(["split", "truncate", "drop"]),
    help="What becomes of a sample that is over --seq-len.  [default: split]",
)
@click.option("--shuffle", is_flag=True, help="Put the samples in a random order.")
@click.option("--seed", type=int, metavar="N", help="Seeds the shuffle and the mix.  [default: 0]")
@click.option("--split", metavar="train=98,val=2", callback=_parse_split, help="Divide by the hash of the text.")
@click.option(
    "--source",
    multiple=True,
    metavar="NAME=WEIGHT",
    callback=parse_pairs,
    help="Mix these sources by tokens, and leave out the others. Repeatable.",
)
@click.option(
    "--tokens", metavar="N", help="The size of the mix, such as 10B.  [default: the largest that repeats no sample]"
)
@click.option(
    "--max-repeats",
    type=int,
    metavar="N",
    help="Take no sample more than N times, over all phases. The other stores or sources make up the tokens.",
)
@click.option("--after", metavar="RECEIPT", help="Go on with the samples that this earlier phase did not use.")
@click.option("--shards", type=int, metavar="N", help="Write this many files.")
@click.option("--shard", metavar="I/N", help="Write share I of N of the files, which are N unless --shards says.")
@click.option("--workers", type=int, metavar="N", help="Write this many files at once.  [default: as cores allow]")
@click.option("--dry-run", is_flag=True, help="Print the mix table and the counts, and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the counts of samples and tokens as JSON.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary.")
def export(output: str | None, as_json: bool, **flags: Any) -> None:
    """Write stores in a trainer's format.

    On the way, it can shuffle, pack, split and mix them. A receipt is written beside the output.

    \b
    Examples:
      tokenmill export data.lazy -o data --format megatron --eos
      tokenmill export a.lazy=0.7 b.lazy=0.3 -o mix.bin --format flat --eos \\
          --tokens 10B --shuffle --split train=98,val=2
      tokenmill export chat.lazy -o chat.parquet --format parquet \\
          --seq-len 4096 --pack best-fit
    """
    report = tokenmill.export(output=output, **given(flags))
    if as_json:
        click.echo(json.dumps(report, indent=2))
