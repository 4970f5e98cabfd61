"""Makes the job of a run, and finds its inputs, from the arguments of a public function."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.core.columns import UTF8, type_name
from tokenmill.core.errors import TokenmillError, UsageError, users_traceback
from tokenmill.core.settings import Settings, StrPath, flag_of
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.chat.readers import Chat
from tokenmill.corpora.named.keys import KeyReader
from tokenmill.corpora.processing.job import ReaderJob
from tokenmill.corpora.processing.run import make_job
from tokenmill.corpora.registry import corpus_name, find_corpus
from tokenmill.workers.inputs.discovery import Inputs, find_inputs, read_file_list
from tokenmill.workers.tokenizers.loading import as_tokenizer, vocabulary_size


def prepare(
    inputs: StrPath | Iterable[StrPath] | None, corpus: str | type[DataReader], tokenizer: Any, settings: Settings
) -> tuple[ReaderJob, Inputs]:
    """Return the job and its inputs, which are the reader's `PATH` if none is named."""
    reader_class = find_corpus(corpus)
    found = _named_inputs(inputs, settings)
    if not (found or reader_class.PATH or reader_class.__init__ is not DataReader.__init__):
        raise UsageError("Name the input: a file, a folder, a glob, or - for stdin.")
    job = prepare_job(reader_class, tokenizer, settings, has_input=found is not None)
    return job, found or find_inputs([job.reader.PATH], settings.exclude)


def _named_inputs(inputs: StrPath | Iterable[StrPath] | None, settings: Settings) -> Inputs | None:
    arguments = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs or ())
    listed = read_file_list(settings.files_from) if settings.files_from else []
    if not isinstance(listed, Inputs):
        return find_inputs(arguments + listed, settings.exclude) if arguments or settings.files_from else None
    if arguments or settings.exclude:
        raise UsageError(
            f"{settings.files_from} is a submitted build's fixed list. Name no other input, and no --exclude."
        )
    return listed


def prepare_job(
    reader_class: type[DataReader], tokenizer: Any, settings: Settings, has_input: bool = True
) -> ReaderJob:
    name = corpus_name(reader_class)
    for option, applies, owners in [
        ("text_key", reader_class._reads_text_key, "text"),
        ("source_key", reader_class._reads_source_key, "text and the corpora of conversations"),
        ("train_on", reader_class._reads_conversations, "chat, alpaca and nemo-chat"),
        *((option, issubclass(reader_class, Chat), "chat and alpaca") for option in ("chat_template", "chat_date")),
    ]:
        if getattr(settings, option) and not applies:
            raise UsageError(f"{flag_of(option)} belongs to --corpus {owners}, and not to {name}.")
    if not settings.tokenize and reader_class._writes_masks:
        raise UsageError(f"{name} writes loss masks, which count tokens, so it cannot go with --no-tokenize.")
    if settings.tokenize and tokenizer is None:
        raise UsageError("Name a tokenizer with -t, or store the text itself with --no-tokenize.")
    special_tokens = "parse" if reader_class.parse_special_tokens else settings.special_tokens
    tokenizer = None if tokenizer is None else as_tokenizer(tokenizer, settings.engine, special_tokens)

    # Set before `__init__`, because a subclass's own may not pass keywords on.
    reader = reader_class.__new__(reader_class)
    reader._options = settings
    reader._has_input_from_caller = has_input
    try:
        reader_class.__init__(reader, writers={}, tokenizer=tokenizer, tokenize=settings.tokenize)
    except TokenmillError:
        raise
    except Exception as error:
        raise TokenmillError(f"{name}.__init__ failed:\n{users_traceback(error)}") from None
    dtype = _stored_type(reader, settings.dtype)
    reader._options = replace(reader._options, corpus=name, dtype=type_name(dtype))
    return make_job(reader, dtype)


def _stored_type(reader: DataReader, dtype: str) -> np.dtype[Any]:
    if dtype not in ("int32", "uint16", np.int32, np.uint16):
        raise UsageError(f"dtype is 'int32' or 'uint16', not {dtype!r}.")
    if not reader.tokenize:
        return UTF8
    largest_id = vocabulary_size(reader.tokenizer) - 1
    if isinstance(reader, KeyReader) and hasattr(reader.tokenizer, "get_command"):
        largest_id = max(largest_id, reader.tokenizer.get_command("eop").Id)
    if largest_id > np.iinfo(dtype).max:
        raise UsageError(f"This tokenizer has ids up to {largest_id:,}, and uint16 ends at 65,535. Use --dtype int32.")
    return np.dtype(dtype)
