"""`tokenmill build`."""

from typing import Any

import click

import tokenmill
from tokenmill.cli.flags import FORMATS_OF_TEXT, given, parse_pairs


@click.command()
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option("-o", "--output", metavar="STORE", help="The folder to write, usually NAME.lazy.")
@click.option("-t", "--tokenizer", metavar="NAME", help="A Hub name, a folder, or a tokenizer's file.")
@click.option("--corpus", metavar="NAME", help="A built-in name, FILE.py:Class or module:Class.  [default: text]")
@click.option("--files-from", metavar="LIST", help="Read more inputs from this file, one a line.")
@click.option(
    "--exclude", multiple=True, metavar="GLOB", help="Leave out matching files, folders and members. Repeatable."
)
@click.option("--encoding", metavar="NAME", help="Text files' encoding, such as gb18030.  [default: utf-8]")
@click.option(
    "--read-as",
    type=click.Choice(FORMATS_OF_TEXT),
    help="The format of text files. With files, each is one document.  [default: by contents and name]",
)
@click.option("--records-key", metavar="a.b", help="Where a JSON file has its list of rows.")
@click.option("--text-key", metavar="a.b", help="Where the text corpus finds a row's text.  [default: text]")
@click.option("--source-key", metavar="a.b", help="Where a row of text or chat names its source.")
@click.option("--source-name", metavar="NAME", help="The source of every row. It may hold {folder} and {file}.")
@click.option("--id-key", metavar="a.b", help="Where a row has its id, which is stored with its samples.")
@click.option(
    "--where",
    multiple=True,
    metavar="'KEY OP VALUE'",
    help="Keep only rows for which this holds. OP is one of == != < <= > >= in. Repeatable.",
)
@click.option(
    "--sample",
    multiple=True,
    metavar="SOURCE=RATE",
    callback=parse_pairs,
    help="Keep this fraction of a source, in place of the corpus's own rate. Repeatable.",
)
@click.option("--min-tokens", type=click.IntRange(min=0), metavar="N", help="Drop shorter samples.")
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="Cut longer samples.")
@click.option("--seed", type=int, metavar="N", help="Seeds down-sampling and a reader's own draws.  [default: 0]")
@click.option("--lang", metavar="LABEL", help="Keep only this language, such as en. Needs --lang-model.")
@click.option("--lang-model", metavar="PATH", help="A fastText model such as lid.176.bin, or hf://OWNER/REPO/FILE.")
@click.option("--lang-chars", type=click.IntRange(min=1), metavar="N", help="Judge only the first N characters.")
@click.option("--chat-template", metavar="FILE", help="A Jinja template in place of the tokenizer's own.")
@click.option("--chat-date", metavar="YYYY-MM-DD", help="For a template that writes the date.  [default: today]")
@click.option(
    "--train-on",
    type=click.Choice(["assistant", "last", "each"]),
    help="Train on all answers, on the last, or on each in a sample of its own.  [default: assistant]",
)
@click.option(
    "--column", multiple=True, metavar="NAME=KEY", help="Read KEY where the corpus would read NAME. Repeatable."
)
@click.option("--system", metavar="TEXT", help="The system turn of conversations that have none.")
@click.option(
    "--template-arg",
    multiple=True,
    metavar="NAME=VALUE",
    help="A variable of the chat template, as JSON or a word. A row's chat_template_kwargs wins. Repeatable.",
)
@click.option(
    "--reasoning",
    type=click.Choice(["inline"]),
    help="Put reasoning in the answer if the template has no place for it.",
)
@click.option("--add-token", multiple=True, metavar="TEXT", help="Add a special token to the tokenizer. Repeatable.")
@click.option(
    "--dtype",
    type=click.Choice(["int32", "uint16"]),
    help="The type of the stored ids. GLM reads only int32.  [default: int32]",
)
@click.option("--no-tokenize", is_flag=True, help="Store the text itself.")
@click.option(
    "--special-tokens",
    type=click.Choice(["text", "parse"]),
    help="Whether <|endoftext|> in a document stays text or becomes its id.  [default: text]",
)
@click.option(
    "--engine",
    type=click.Choice(["auto", "reference"]),
    help="reference encodes with the tokenizer's own library, and not on a fast engine.",
)
@click.option("--max-bad-rows", metavar="N|P%|all", help="Set this many bad rows aside in rejects.jsonl.  [default: 0]")
@click.option("--max-row-mb", type=float, metavar="N", help="A larger row is bad.  [default: 64]")
@click.option("--skip-bad-files", is_flag=True, help="Keep what can be read of a damaged file, and go on.")
@click.option("--force-resume", is_flag=True, help="Resume although the reader's code has changed.")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="[default: as cores and memory allow]")
@click.option("--shard", metavar="I/N", help="Build only shard I of N, with I from 0, as a part of STORE.")
@click.option("--shards", type=int, metavar="N", help="Build N shards side by side here, sharing the workers.")
@click.option("--append", is_flag=True, help="Add to a finished store the files that it does not hold yet.")
@click.option("--overwrite", is_flag=True, help="Replace the store that is at STORE.")
@click.option("--dry-run", is_flag=True, help="Try some of the input, estimate the whole, and write nothing.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary.")
def build(inputs: tuple[str, ...], no_tokenize: bool, **flags: Any) -> None:
    """Tokenize a corpus into a store.

    An INPUT is a file, a folder, a glob, a URL, or - for stdin. With none, the corpus's own PATH is read.
    After any failure or kill, the same command resumes.

    \b
    Examples:
      tokenmill build data/ -o data.lazy -t gpt2
      tokenmill build 'pile/*.zst' -o pile.lazy -t gpt2 --corpus pile
      tokenmill build chats.jsonl -o chats.lazy -t my-model/ --corpus chat
      tokenmill build recipes.jsonl -o recipes.lazy -t gpt2 --corpus my.py:Recipes
    """
    if flags["tokenizer"] and flags["engine"] != "reference":
        from tokenmill.workers.tokenizers import head_start

        head_start.begin_for(flags["tokenizer"])
    flags["quiet"] &= not flags["dry_run"]  # whose only result is what it says
    tokenmill.build(inputs, tokenize=not no_tokenize, **given(flags))
