"""The commands that only look: `corpora`, `stats` and `verify`."""

import json
import os

import click

import tokenmill


@click.command()
def corpora() -> None:
    """List the built-in corpora.

    \b
    Example:
      tokenmill corpora
    """
    from tokenmill.corpora import NAMED_CORPORA

    width = max(map(len, NAMED_CORPORA))
    for name, reader_class in NAMED_CORPORA.items():
        click.echo(f"{name:{width}}  {str(reader_class.__doc__).splitlines()[0]}")


@click.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print every count as JSON.")
def stats(store: str, as_json: bool) -> None:
    """Show a store's samples, tokens and dropped rows, by source.

    \b
    Example:
      tokenmill stats data.lazy --json
    """
    from tokenmill.workers.summary import describe_losses, summarize

    opened = tokenmill.load(store)
    manifest = opened.manifest
    statistics, inputs = manifest["statistics"], manifest["inputs"]
    if as_json:
        keys = ("path", "samples", "rows", "damage")
        files = [{key: file[key] for key in keys if key in file} for file in inputs]
        click.echo(json.dumps({**statistics, "files": files}, indent=2))
    else:
        click.echo(
            summarize(statistics, inputs)
            + describe_losses(statistics, inputs, os.path.join(store, opened._rejects_path.relative_to(opened.path)))
        )


@click.command()
@click.argument("store")
@click.option("--deep", is_flag=True, help="Also tokenize a sample of the input again with the reference, and compare.")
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
