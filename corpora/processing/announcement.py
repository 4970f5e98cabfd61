"""What a run says before it starts."""

from tokenmill.core.console import scaled
from tokenmill.core.phrases import counted, listed
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.registry import corpus_name
from tokenmill.workers.inputs.discovery import Inputs
from tokenmill.workers.tokenizers.tokenizer import Tokenizer


def opening_lines(reader: DataReader, inputs: Inputs, workers: int) -> str:
    size = "" if inputs.total_bytes is None else f" ({scaled(inputs.total_bytes, 'B')})"
    share = f"shard {inputs.shard_range.shard} of {inputs.shard_range.shards}, from " if inputs.shard_range else ""
    first = (
        f"Reading {share}{counted(len(inputs.files), 'file')}{size} as {corpus_name(type(reader))} "
        f"with {counted(workers, 'worker')}; {_describe_engine(reader)}."
    )
    return "\n".join([first, *listed([f"Skipping {path} ({reason})." for path, reason in inputs.skipped.items()])])


def _describe_engine(reader: DataReader) -> str:
    tokenizer = reader.tokenizer
    if not reader.tokenize:
        return "not tokenizing"
    if not isinstance(tokenizer, Tokenizer):
        return f"tokenizing with a {type(tokenizer).__name__}"
    if tokenizer.why_not_fast is None:
        return f"{tokenizer.name} runs on the fast engine, {tokenizer.engine.name}"
    return f"{tokenizer.name} runs on the reference, {tokenizer.engine.name} ({tokenizer.why_not_fast})"
