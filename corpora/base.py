"""The classes that users subclass. They have the members that GLM's readers have, and none that is private."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from queue import Queue
from typing import Any, SupportsIndex, cast

import numpy as np

from tokenmill.core.console import reporting
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import declared
from tokenmill.core.settings import RowOptions
from tokenmill.core.urls import is_url
from tokenmill.corpora.glm import HookRule, Writer, parsed_rows, process_into_writers, uses_hooks
from tokenmill.corpora.punctuation import punctuation_standardization
from tokenmill.corpora.rules import ReaderRule, rule_without_hooks, split_document, split_prompts, split_source
from tokenmill.corpora.state import new_reader, state_of, traits
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import Dropped
from tokenmill.workers.tokenizers.deferred_ids import DeferredIds
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.loading import encode_with
from tokenmill.workers.tokenizers.references import require_unicode
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

Document = str | tuple[str, str | None]  # a text, or a text and its source
Prompted = tuple[list[object], list[object]] | tuple[list[object], list[object], object]

CORPORA_BY_NAME: dict[str, type["DataReader"]] = {}  # which the registry fills


class DataReader:
    """A corpus. Subclass one of the classes below, unless you override both `tokenize_worker` and `write_result`.

    `__init__` runs once, and the workers inherit what it loads. Its keywords are `path` (in place of `PATH`),
    `workers`, `quiet` and the settings about rows that `stream` takes. Others are ignored, as in GLM.
    """

    PATH: Any = None
    COLUMNS: Sequence[str] | None = None  # of a table, only these are read
    assert_str: str | None = None
    split_row = True
    is_json = True
    reserve_punct = False
    parse_special_tokens = False
    TASK_QUEUE_LIMIT = 4096
    DONE_QUEUE_LIMIT = 4096

    def __init__(
        self, writers: Mapping[str, Writer], tokenizer: Any = None, tokenize: bool = False, **kwargs: Any
    ) -> None:
        self.writers = writers
        self.tokenizer = tokenizer
        self.tokenize = tokenize
        state, given = state_of(self), kwargs.keys() & {"quiet", *(each.name for each in declared(RowOptions))}
        state.settings = replace(state.settings, **{name: kwargs[name] for name in given})
        if "path" in kwargs:
            self.PATH = kwargs["path"]
        if not state.has_input:
            _check_path(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """Have a copy keep the settings, which are not among the reader's attributes."""
        state = state_of(self)
        return new_reader, (type(self), state.settings, state.has_input), *super().__reduce_ex__(2)[2:]

    def process(self) -> None:
        """Run the pipeline over `PATH` into the writers, which the caller then closes."""
        with reporting(state_of(self).settings.quiet):
            process_into_writers(self, corpus_name(type(self)))

    def setup(self) -> None:
        """Get ready in a new worker. Open here what cannot cross a fork, such as a connection."""

    def process_line(self, data: Row, tokenizer: Any, tokenize: bool) -> Any:
        """Return the samples of one row, in the form that the subclass describes."""
        raise UsageError(f"{type(self).__name__} must define process_line(self, data, tokenizer, tokenize).")

    def drop(self, reason: str, source: str | None = None) -> Any:
        """Name why this row gives nothing, and return the empty result: `return self.drop("too_short")`."""
        state_of(self).notes.drop = Dropped(str(reason), str(source) if source else None)
        return [], []

    @classmethod
    def process_sample(cls, text: object, tokenizer: object, tokenize: bool) -> Any:
        """Return the ids of `text` if `tokenize` is set and it is a string, and otherwise `text` itself."""
        if not (tokenize and isinstance(text, str)):
            return text
        if not text:  # most prompts
            return TokenIds.of(())
        prepare = None if cls.reserve_punct else punctuation_standardization
        if (
            type(tokenizer) is Tokenizer
            and type(text) is str
            and tokenizer.parse_special_tokens >= cls.parse_special_tokens
        ):
            require_unicode(text)
            return DeferredIds(text, tokenizer, prepare)
        ids = encode_with(tokenizer, prepare(text) if prepare else text, cls.parse_special_tokens)
        ids.text = text
        return ids

    @staticmethod
    def trim_field(content: str, max_length: int) -> str:
        """Return the text or, if it is longer, its first `max_length` characters and six full stops."""
        return content[:max_length] + "......" if len(content) > max_length else content

    @staticmethod
    def get_token_count(contents: Iterable[Sized]) -> int:
        """Return the sum of the lengths."""
        return sum(map(len, contents))

    def tokenize_worker(
        self, input: Queue[Row], output: Queue[object], info: Queue[object], tokenizer: object, tokenize: bool
    ) -> None:
        """Run GLM's worker loop. The pipeline calls it only for a subclass that overrides one of the three hooks."""
        raise NotImplementedError

    @staticmethod
    def write_result(data: Any, writers: Mapping[str, Writer]) -> None:
        """Write one result that `tokenize_worker` put in `output`."""
        raise NotImplementedError

    def print_info(self, info: Queue[object]) -> None:
        """Take, at the end of a run, a queue of all that `tokenize_worker` put in `info`."""


@traits(gives="prompts")
class PromptReader(DataReader):
    """A corpus whose `process_line` returns `(prompts, texts)` or `(prompts, texts, source)`.

    Each prompt and its text make a sample, in which only the text is trained on.
    """

    def tokenize_worker(
        self, input: Queue[Row], output: Queue[object], info: Queue[object], tokenizer: object, tokenize: bool
    ) -> None:
        lengths_by_source: Counter[object] = Counter()
        for row in parsed_rows(self, input):
            prompts, texts, source = split_prompts(self, self.process_line(row, tokenizer, tokenize))
            for sample in zip(prompts, texts, strict=True):
                output.put(sample)
            if source:
                state_of(self).notes.source = source
                lengths_by_source[source] += self.get_token_count(texts)
        output.put("COMPLETE")
        if lengths_by_source:
            info.put(dict(lengths_by_source))

    @staticmethod
    def write_result(data: tuple[object, object], writers: Mapping[str, Writer]) -> None:
        prompt, text = data
        writers["prompt"].write(prompt)
        writers["text"].write(text)


@traits(gives="documents")
class DocumentReader(PromptReader):
    """A corpus in which a row is one text with no prompt. The text is kept as it is, and encoded a batch at a time."""

    reserve_punct = True

    def document(self, row: Row) -> Document:
        """Return the row's text, or the text and its source, or `self.drop(reason)`. An empty text is dropped."""
        raise UsageError(f"{type(self).__name__} must define document(self, row).")

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Prompted:
        text, source = split_document(self, self.document(data))
        if text is None:
            return cast(Prompted, source)  # which is what `drop` returned
        sample = [self.process_sample("", tokenizer, tokenize)], [self.process_sample(text, tokenizer, tokenize)]
        return sample if source is None else (*sample, source)


@traits(gives="masks")
class MaskReader(DataReader):
    """A corpus whose `process_line` returns a list of `(ids, mask)` pairs, or that list and a source.

    A mask is a list of run lengths that alternate untrained and trained, and add up to the number of ids.
    """

    reserve_punct = True

    def tokenize_worker(
        self, input: Queue[Row], output: Queue[object], info: Queue[object], tokenizer: object, tokenize: bool
    ) -> None:
        for row in parsed_rows(self, input):
            pairs, source = split_source(self.process_line(row, tokenizer, tokenize))
            if source:
                state_of(self).notes.source = source
            if any(pairs):
                output.put(pairs)
        output.put("COMPLETE")

    @staticmethod
    def write_result(data: Iterable[tuple[object, object]], writers: Mapping[str, Writer]) -> None:
        for text, mask in data:
            writers["text"].write(text)
            writers["mask"].write(mask)


def corpus_name(reader_class: type) -> str:
    """Return the name of a corpus, which is also the source of its rows that name none."""
    return next((name for name, known in CORPORA_BY_NAME.items() if known is reader_class), reader_class.__name__)


def make_rule(reader: DataReader, name: str, dtype: np.dtype) -> ReaderRule:
    """Return the rule for a reader that goes by `name`, and whose samples are stored as `dtype`."""
    return HookRule(reader, name, dtype) if uses_hooks(reader) else rule_without_hooks(reader, name, dtype)


def _check_path(reader: DataReader) -> None:
    path = None if reader.PATH is None else os.fspath(reader.PATH)
    if path is None or not (os.path.exists(path) or is_url(path)):
        problem = "is not set" if path is None else f"is {path}, which does not exist"
        hint = reader.assert_str or "Set it to a file or a folder, or name the input when you run the corpus."
        raise TokenmillError(f"{type(reader).__name__}.PATH {problem}. {hint}")
