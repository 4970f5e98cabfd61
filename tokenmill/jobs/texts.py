"""Runs any corpus on the pipeline for its texts alone."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tokenmill.api import build
from tokenmill.building.preparing import prepare
from tokenmill.core.columns import Column, prefixed
from tokenmill.core.errors import UsageError
from tokenmill.core.samples import Samples
from tokenmill.core.settings import Settings, StrPath
from tokenmill.corpora.base import DataReader, DocumentReader
from tokenmill.corpora.chat.masking import Record
from tokenmill.corpora.chat.readers import parser_of
from tokenmill.corpora.registry import find_corpus
from tokenmill.corpora.state import traits_of
from tokenmill.workers.inputs.formats.format import Row
from tokenmill.workers.results import Result
from tokenmill.workers.run import Run
from tokenmill.workers.tokenizers.commands import CommandToken
from tokenmill.writers.store.store import Store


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


def read_texts(
    inputs: Iterable[StrPath],
    corpus: str | type[DataReader],
    take: Callable[[Column, Samples], object],
    outputs: Sequence[Path] = (),
    *,
    warn: Callable[[Run, Result], None] = Run.warn_of_losses,
    **settings: Any,
) -> Run:
    """Give `take` each batch's texts as UTF-8, prompts included, and its samples. No input may be in `outputs`."""
    reader_class = find_corpus(corpus)
    parse = parser_of(reader_class)
    if parse:
        reader_class = _without_template(reader_class, parse)
    tokenizer = _Bytes() if traits_of(reader_class).gives == "masks" else None
    rule, found = prepare(inputs, reader_class, tokenizer, Settings(tokenize=bool(tokenizer), **settings))
    written = set(map(os.path.realpath, outputs))
    own = next((file.path for file in found.files if os.path.realpath(file.path) in written), None)
    if own:
        raise UsageError(f"The input {own} would be overwritten. Choose another output.")
    run = Run(rule, found)

    def sink(result: Result) -> None:
        warn(run, result)
        if fields := result.samples.fields:
            texts = prefixed(fields["text"], fields["prompt"]) if "prompt" in fields else fields["text"]
            take(texts._replace(data=texts.data.astype(np.uint8, copy=False)), result.samples)

    run.into(sink)
    return run


@contextmanager
def temporary_store(
    folder: Path, source: Path, tokenizer: StrPath, corpus: str | type[DataReader], **settings: Any
) -> Iterator[Store]:
    """Build a store that lasts for the `with` block. It lies in the output's folder, where there is space."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".tokenmill-", dir=folder, ignore_cleanup_errors=True) as scratch:
        yield build(source, Path(scratch, "temporary.lazy"), tokenizer, corpus, **settings)
