"""The commands that only look: `corpora` and `stats`."""

import json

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
    from tokenmill.workers.summary import summarize

    statistics = tokenmill.load(store).statistics
    click.echo(json.dumps(statistics, indent=2) if as_json else summarize(statistics))
