"""Makes the reader for a job from the arguments of a public function."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tokenmill.corpora.chat.readers import Chat
from tokenmill.corpora.formats.discovery import Inputs, StrPath, find_inputs, read_file_list
from tokenmill.corpora.key_reader import KeyReader
from tokenmill.corpora.options import OPTION_NAMES, Options
from tokenmill.corpora.reader import DataReader
from tokenmill.corpora.registry import corpus_name
from tokenmill.workers.processes.messages import users_traceback
from tokenmill.workers.tokenizers.loading import EngineName, SpecialTokens, as_tokenizer, vocabulary_size
from tokenmill.writers.errors import TokenmillError, UsageError
from tokenmill.writers.field import UTF8


def reader_and_inputs(
    reader_class: type[DataReader],
    inputs: StrPath | Iterable[StrPath] | None,
    files_from: StrPath | None,
    exclude: Sequence[str],
    *reader_arguments: Any,
) -> tuple[DataReader, Inputs]:
    """The inputs are the reader's `PATH` if none is named. `reader_arguments` are the last five of `make_reader`."""
    arguments = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs or ())
    listed = read_file_list(files_from) if files_from else []
    if isinstance(listed, Inputs):
        if arguments or exclude:
            raise UsageError(f"{files_from} is a submitted build's fixed list. Name no other input, and no --exclude.")
        return make_reader(reader_class, True, *reader_arguments), listed
    arguments += listed
    exclude = [exclude] if isinstance(exclude, str) else exclude
    if not (arguments or files_from or reader_class.PATH or reader_class.__init__ is not DataReader.__init__):
        raise UsageError("Name the input: a file, a folder, a glob, or - for stdin.")
    found = find_inputs(arguments, exclude) if arguments or files_from else None
    reader = make_reader(reader_class, found is not None, *reader_arguments)
    return reader, found or find_inputs([reader.PATH], exclude)


def make_reader(
    reader_class: type[DataReader],
    has_input: bool,
    tokenizer: Any,
    tokenize: bool,
    engine: EngineName,
    special_tokens: SpecialTokens,
    options: dict[str, Any],
) -> DataReader:
    name = corpus_name(reader_class)
    if unknown := options.keys() - OPTION_NAMES:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    for option, applies, owners in [
        ("text_key", reader_class._reads_text_key, "text"),
        ("source_key", reader_class._reads_source_key, "text and the corpora of conversations"),
        ("train_on", reader_class._reads_conversations, "chat, alpaca and nemo-chat"),
        *((option, issubclass(reader_class, Chat), "chat and alpaca") for option in ("chat_template", "chat_date")),
    ]:
        if options.get(option) and not applies:
            raise UsageError(f"--{option.replace('_', '-')} belongs to --corpus {owners}, and not to {name}.")
    if not tokenize and reader_class._writes_masks:
        raise UsageError(f"{name} writes loss masks, which count tokens, so it cannot go with --no-tokenize.")
    if tokenize and tokenizer is None:
        raise UsageError("Name a tokenizer with -t, or store the text itself with --no-tokenize.")
    if reader_class.parse_special_tokens:
        special_tokens = "parse"
    tokenizer = None if tokenizer is None else as_tokenizer(tokenizer, engine, special_tokens)

    # Set before `__init__`, because a subclass's own may not pass keywords on.
    reader = reader_class.__new__(reader_class)
    reader._options = Options(**{**vars(reader_class._options), **options})
    reader._has_input_from_caller = has_input
    try:
        reader_class.__init__(reader, writers={}, tokenizer=tokenizer, tokenize=tokenize)
    except TokenmillError:
        raise
    except Exception as error:
        raise TokenmillError(f"{name}.__init__ failed:\n{users_traceback(error)}") from None
    return reader


def stored_type(reader: DataReader, dtype: str) -> np.dtype[Any]:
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
