"""Makes the rule of a run, and finds its inputs, from the options of a public function."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, starmap
from pathlib import Path

import numpy as np

from tokenmill.core.columns import UTF8, Column, prefixed
from tokenmill.core.errors import TokenmillError, UsageError, users_traceback
from tokenmill.core.options import StrPath, flag_of
from tokenmill.core.samples import SampleDict, Samples
from tokenmill.core.settings import BuildOptions, Settings, output_of
from tokenmill.corpora.base import DataReader, DocumentReader, corpus_name, make_rule
from tokenmill.corpora.chat.masking import Record
from tokenmill.corpora.chat.readers import parser_of
from tokenmill.corpora.named import KeyReader, Stored, Text
from tokenmill.corpora.registry import find_corpus
from tokenmill.corpora.rules import ReaderRule
from tokenmill.corpora.state import is_ours, new_reader, traits_of
from tokenmill.workers.consumer import require_known_sources
from tokenmill.workers.inputs.discovery import find_inputs, read_file_list
from tokenmill.workers.inputs.file_reading import import_formats
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.inputs.own_rows import paths_or_rows
from tokenmill.workers.inputs.stores import column_keys_of
from tokenmill.workers.run import Run
from tokenmill.workers.tokenizers.enlarging import with_added_tokens
from tokenmill.workers.tokenizers.loading import as_tokenizer, vocabulary_size
from tokenmill.workers.tokenizers.tokenizer import CommandToken
from tokenmill.writers.store.checkpoint import read_progress
from tokenmill.writers.store.folder import part_numbers, part_path
from tokenmill.writers.store.names import MANIFEST
from tokenmill.writers.store.successor import successor_of

_OWNERS = {
    "text_key": "text",
    "source_key": "text and the corpora of conversations",
    "train_on": "chat, alpaca, completion and nemo-chat",
    **dict.fromkeys(
        ["chat_template", "chat_date", "column", "system", "template_arg", "reasoning"], "chat, alpaca and completion"
    ),
}


def prepare(
    inputs: object, corpus: str | type[DataReader], tokenizer: object, settings: Settings, store: Path | None = None
) -> tuple[ReaderRule, Inputs]:
    """Return the rule and its inputs, which are the reader's `PATH` if none is named. `store` is to be written."""
    reader_class = find_corpus(corpus)
    found = _named_inputs(inputs, settings)
    reader_class, settings = _for_stores(found.files if found else [], reader_class, settings)
    if found:  # a submitted build's list has the patterns, for the members of its archives
        settings = replace(settings, exclude=list(found.exclude))
    if store and "chat_date" in traits_of(reader_class).flags and not (settings.chat_date or settings.overwrite):
        settings = replace(settings, chat_date=_begun_chat_date(store))
    if not (found or reader_class.PATH or reader_class.__init__ is not DataReader.__init__):
        raise UsageError("Name the input: a file, a folder, a glob, or - for stdin.")
    import_formats(found.files if found else [])  # while another thread may be loading the engine
    rule = prepare_rule(reader_class, tokenizer, settings, has_input=found is not None)
    found = found or find_inputs([rule.reader.PATH], settings)
    if store:
        _require_outside(found, store)
    return rule, found


def prepare_build(options: BuildOptions) -> tuple[Path, ReaderRule, Inputs]:
    output, settings = output_of(options), Settings.of(options)
    return output, *prepare(options.inputs, options.corpus, options.tokenizer, settings, output)


def _for_stores(
    files: list[InputFile], reader_class: type[DataReader], settings: Settings
) -> tuple[type[DataReader], Settings]:
    """Have the samples of stores keep their prompts and their columns."""
    if files and files[0].stored:
        columns = [*settings.store_column, *column_keys_of(files)]
        return Stored if reader_class is Text else reader_class, replace(settings, store_column=columns)
    if files and reader_class is Stored:
        raise UsageError("The corpus `store` reads only stores. Leave out --corpus.")
    return reader_class, settings


def _require_outside(inputs: Inputs, folder: Path) -> None:
    inside = os.path.join(os.path.realpath(folder), "")
    paths = (os.path.join(file.stored.store, MANIFEST) if file.stored else file.path for file in reversed(inputs.files))
    one_by_folder = {path.rpartition("/")[0]: path for path in paths}
    own = next((path for path in one_by_folder.values() if os.path.realpath(path).startswith(inside)), None)
    if own:
        raise UsageError(f"The input {own} lies in {folder}, which is to be written. Choose another -o.")


def _begun_chat_date(store: Path) -> str | None:
    """Return the date that a store's chat template has written so far. A run on a later day must write the same."""
    homes = (successor_of(store), store)
    for folder in (
        each for home in homes for each in chain([home], starmap(partial(part_path, home), part_numbers(home)))
    ):
        with suppress(TokenmillError, OSError):  # which the build reports, if that folder is its own
            if begun := read_progress(folder):
                return begun.identity.settings.chat_date
    return None


def _named_inputs(inputs: object, settings: Settings) -> Inputs | None:
    if isinstance(inputs, Inputs):
        return inputs
    arguments = paths_or_rows(inputs)
    if isinstance(arguments, Inputs):
        if settings.files_from or settings.exclude:
            raise UsageError("files_from and exclude choose files, so they cannot go with rows of your own.")
        return arguments
    listed = read_file_list(settings.files_from) if settings.files_from else []
    if not isinstance(listed, Inputs):
        return find_inputs(arguments + listed, settings) if arguments or settings.files_from else None
    if arguments or settings.exclude:
        raise UsageError(
            f"{settings.files_from} is a submitted build's fixed list. Name no other input, and no --exclude."
        )
    return listed


def prepare_rule(
    reader_class: type[DataReader], tokenizer: object, settings: Settings, has_input: bool = True
) -> ReaderRule:
    """Make the reader and its rule, and check that they go with the settings."""
    name, own_traits = corpus_name(reader_class), traits_of(reader_class)
    for setting, owners in _OWNERS.items():
        is_given = settings.row_source_key if setting == "source_key" else getattr(settings, setting)
        if is_given and setting not in own_traits.flags:
            raise UsageError(f"{flag_of(setting)} belongs to --corpus {owners}, and not to {name}.")
    if not settings.tokenize and own_traits.gives == "masks":
        raise UsageError(f"{name} writes loss masks, which count tokens, so it cannot go with --no-tokenize.")
    if settings.sample and (only := _only_source(reader_class, settings)):
        require_known_sources(settings, [only])
    if settings.tokenize and tokenizer is None:
        raise UsageError("Name a tokenizer with -t, or store the text itself with --no-tokenize.")
    special_tokens = "parse" if reader_class.parse_special_tokens else settings.special_tokens
    tokenizer = None if tokenizer is None else as_tokenizer(tokenizer, settings.engine, special_tokens)
    if settings.add_token:
        tokenizer = with_added_tokens(tokenizer if settings.tokenize else None, settings.add_token)
    reader = new_reader(reader_class, settings, has_input)
    try:
        reader_class.__init__(reader, writers={}, tokenizer=tokenizer, tokenize=settings.tokenize)
    except TokenmillError:
        raise
    except Exception as error:
        raise TokenmillError(f"{name}.__init__ failed:\n{users_traceback(error)}") from None
    if not (hasattr(reader, "tokenizer") and hasattr(reader, "tokenize")):
        raise UsageError(f"{name}.__init__ must call super().__init__(*args, **kwargs).")
    return make_rule(reader, name, _stored_type(reader, settings.dtype))


def _only_source(reader_class: type[DataReader], settings: Settings) -> str | None:
    """Return the source that every row will have, if that is known."""
    if settings.source_name:
        return None if "{" in settings.source_name else settings.source_name
    names_none = is_ours(reader_class) and "source_key" in traits_of(reader_class).flags and not settings.source_key
    return corpus_name(reader_class) if names_none and reader_class is not Stored else None


def _stored_type(reader: DataReader, dtype: str) -> np.dtype:
    if not reader.tokenize:
        return UTF8
    largest_id = vocabulary_size(reader.tokenizer) - 1
    if isinstance(reader, KeyReader) and hasattr(reader.tokenizer, "get_command"):
        largest_id = max(largest_id, reader.tokenizer.get_command("eop").Id)
    if largest_id > np.iinfo(dtype).max:
        raise UsageError(f"This tokenizer has ids up to {largest_id:,}, and uint16 ends at 65,535. Use --dtype int32.")
    return np.dtype(dtype)


def prepare_for_text(inputs: object, corpus: str | type[DataReader], settings: Settings) -> tuple[ReaderRule, Inputs]:
    """Return a rule whose samples `texts_of` reads, and the inputs."""
    reader_class = find_corpus(corpus)
    if parse := parser_of(reader_class):
        reader_class = _without_template(reader_class, parse)
    tokenizer = _Bytes() if traits_of(reader_class).gives == "masks" else None
    return prepare(inputs, reader_class, tokenizer, replace(settings, tokenize=bool(tokenizer)))


def texts_of(samples: Samples) -> Column:
    """Return each sample's text as UTF-8, its prompt included."""
    fields = samples.fields
    texts = prefixed(fields["text"], fields["prompt"]) if "prompt" in fields else fields["text"]
    return texts._replace(data=texts.data.astype(np.uint8, copy=False))


class _Bytes:
    """Stands in for the tokenizer that a corpus with masks needs, and gives its text back."""

    def EncodeAsIds(self, text: str) -> list[int]:
        return list(text.encode())

    def get_command(self, name: str) -> CommandToken:
        return CommandToken(name, "\n", ord("\n"))


def _without_template(corpus: type[DataReader], parse: Callable[[Row], Record]) -> type[DataReader]:
    class conversations(DocumentReader):
        PATH = corpus.PATH

        def document(self, row: Row) -> str:
            return parse(row).text

    return conversations


def stream_samples(
    rows: StrPath | Iterable[Row], corpus: str | type[DataReader], tokenizer: object, settings: Settings
) -> Generator[SampleDict, None, None]:
    """Check the arguments at once, and return a generator that starts the workers when it is first asked."""
    if isinstance(rows, Mapping):
        raise UsageError("stream takes many rows, and this is one. Put it in a list.")
    paths, source = [rows] if isinstance(rows, str | os.PathLike) else rows, Inputs.of_rows(rows)
    if isinstance(paths, list | tuple) and paths and all(isinstance(path, str | os.PathLike) for path in paths):
        try:
            source = find_inputs(paths, settings)
        except TokenmillError as error:
            raise TokenmillError(f"{error} A list of strings names paths: to stream texts, pass iter(texts).") from None
    reader_class, settings = _for_stores(source.files, find_corpus(corpus), settings)
    return _samples(Run(prepare_rule(reader_class, tokenizer, settings), source))


def _samples(run: Run) -> Generator[SampleDict, None, None]:
    with closing(run.results()) as results:
        for result in results:
            yield from result.samples  # before booking, which raises at a bad row: those ahead of it are good
            run.consumer.take(result, run.warn_of_losses)
    run.check_totals()
