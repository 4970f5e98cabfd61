"""Prepares any corpus to give its texts alone, with no tokenizer and no chat template."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tokenmill.building.preparing import prepare
from tokenmill.core.columns import Column, prefixed
from tokenmill.core.samples import Samples
from tokenmill.core.settings import Settings
from tokenmill.corpora.base import DataReader, DocumentReader
from tokenmill.corpora.chat.masking import Record
from tokenmill.corpora.chat.readers import parser_of
from tokenmill.corpora.registry import find_corpus
from tokenmill.corpora.rules import ReaderRule
from tokenmill.corpora.state import traits_of
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.tokenizers.commands import CommandToken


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
