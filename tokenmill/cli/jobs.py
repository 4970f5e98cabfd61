"""The ready-made jobs. One that replaces a script takes that script's flags, under the same names."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from tokenmill.cli.steps import flags_of, given
from tokenmill.core.console import say
from tokenmill.core.settings import BuildOptions
from tokenmill.core.urls import local_path

_PATH = click.Path(path_type=Path)
_COUNT = click.IntRange(min=1)
_output = partial(click.option, type=_PATH, callback=lambda context, option, path: local_path(path))


def _job(*build_flags: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command that also has --workers, and these flags of `build`."""

    def decorate(function: Callable[..., None]) -> click.Command:
        command = click.command(context_settings={"show_default": True})(function)
        command.params += [flag for flag in flags_of(BuildOptions) if flag.name in (*build_flags, "workers")]
        return command

    return decorate


@_job("max_bad_rows")
@click.option("--input_file_path", type=_PATH, default="AdvertiseGenTrain.jsonl", help="Rows of content and summary.")
@_output("--output_file", default="AdvertiseGenTrain_text.mindrecord")
@click.option("--model_file", type=_PATH, default="./tokenizer.model", help="A SentencePiece model.")
@click.option("--tokenizer", type=click.Choice(["llama"], case_sensitive=False), default="llama", expose_value=False)
@click.option("--dataset_type", default="text", help="The schema's description.")
@click.option("--file_partition", type=click.IntRange(1, 1000), default=1, help="How many files to write.")
@click.option("--seq_length", type=_COUNT, default=4096, help="A record has this many tokens, and one of padding.")
@click.option("--batch_size", type=int, help="Accepted, and changes nothing.")
@click.option("--repeat", type=int, help="Accepted, and changes nothing.")
def text_to_mindrecord(batch_size: int | None, repeat: int | None, **flags: Any) -> None:
    """Turn AdvertiseGen into MindRecord blocks.

    It stands in for MindFormers' Skywork script.

    \b
    Example:
      tokenmill text-to-mindrecord --input_file_path train.json \\
          --model_file tokenizer.model --output_file out/train.mindrecord
    """
    from tokenmill.jobs.conversions import text_to_mindrecord

    if batch_size is not None or repeat is not None:
        say("Note: --batch_size and --repeat change nothing.")
    text_to_mindrecord(**given(flags))


@_job("max_bad_rows")
@click.option("--input-file-path", type=_PATH, help="A WikiExtractor folder, or text with one article a line.")
@_output("--output-file-path", required=True, help="The folder to write in.")
@click.option("--use-bpe", is_flag=True, help="Train a tokenizer on the articles, in place of GPT-2's.")
@click.option("--min-length", type=click.IntRange(min=0), default=10, help="In tokens, with the end token.")
@click.option("--seed", type=int, default=0, help="Seeds the shuffle.")
def wiki_to_pickle(input_file_path: Path | None, **flags: Any) -> None:
    """Turn Wikipedia into a pickle of shuffled articles.

    It stands in for Graphcore's GPT-2 script.

    \b
    Example:
      tokenmill wiki-to-pickle --input-file-path extracted/ --output-file-path out/
    """
    from tokenmill.jobs.conversions import wiki_to_pickle

    wiki_to_pickle(input_file_path, **given(flags))


@_job("corpus", "text_key", "exclude", "encoding", "lang_model", "max_bad_rows")
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option("-o", "--output", required=True, metavar="FILE", help="NAME.json, or NAME.model for SentencePiece.")
@click.option("--type", "kind", type=click.Choice(["bpe", "sentencepiece"]), help="[default: by the name of -o]")
@click.option("--vocab-size", type=click.IntRange(300, 10**7), default=32_000, help="With the special tokens.")
@click.option("--sample-mb", type=float, default=100, help="How much text to train on.")
@click.option("--special-token", "special_tokens", multiple=True, metavar="TEXT", help="Add one. Repeatable.")
@click.option("--seed", type=int, default=0, help="Seeds the choice of the text.")
def train_tokenizer(**flags: Any) -> None:
    """Train a tokenizer on a sample of a corpus.

    The result is a byte-level BPE or a SentencePiece model.

    \b
    Example:
      tokenmill train-tokenizer data/ -o tokenizer.json --vocab-size 50000
      tokenmill build data/ -o data.lazy -t tokenizer.json
    """
    from tokenmill.jobs.train_tokenizer import train_tokenizer

    train_tokenizer(**given(flags))


@_job()
@click.option("--dataset_file", type=_PATH, required=True, help="NeMo, OpenAI, ShareGPT or Alpaca records.")
@_output("--output_file", required=True, help="The JSONL to write.")
@click.option("--library", type=click.Choice(["huggingface", "sentencepiece"]), default="huggingface")
@click.option("--model_name", default="EleutherAI/gpt-neox-20b", help="For huggingface: a Hub name or a folder.")
@click.option("--model_file", type=_PATH, help="For sentencepiece: the model.")
@click.option("--seq_len", type=_COUNT, default=4096, help="A record must train on one of its first N + 1 tokens.")
@click.option("--chat-template", type=_PATH, help="For records that are not NeMo's, in place of the tokenizer's own.")
def clean_chat(**flags: Any) -> None:
    """Remove conversations that would train on nothing.

    It stands in for NeMo's data_clean.py.

    \b
    Example:
      tokenmill clean-chat --dataset_file sft.jsonl --output_file clean.jsonl --seq_len 4096
    """
    from tokenmill.jobs.nemo_scripts import clean_chat

    clean_chat(**given(flags))


@_job("max_bad_rows")
@click.option("--p3_processed_train_dataset_path", "source", type=_PATH, required=True, help="A file for each prompt.")
@_output("--p3_processed_merged_train_dataset_path", "output", required=True, help="The folder to write.")
def merge_p3(**flags: Any) -> None:
    """Gather P3's prompts into a file for each task.

    It stands in for NeMo's merge_train_tasks.py.

    \b
    Example:
      tokenmill merge-p3 --p3_processed_train_dataset_path p3/train \\
          --p3_processed_merged_train_dataset_path p3/merged
    """
    from tokenmill.jobs.nemo_scripts import merge_p3

    merge_p3(**given(flags))
