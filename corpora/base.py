"""The base classes of every corpus, with the members that GLM's readers have."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from typing import Any

import jiter

from tokenmill.core.errors import BadRow, TokenmillError
from tokenmill.core.settings import ROW_SETTINGS, Settings
from tokenmill.workers.inputs.remote import is_url
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

_LISTS = (tuple, list)
_PLAIN_PUNCTUATION = {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2013": "-"}


def punctuation_standardization(string: str) -> str:
    """Replace curly quotes and the en dash with their ASCII forms."""
    if not string.isascii():
        for mark, plain in _PLAIN_PUNCTUATION.items():  # many times faster than `translate`
            string = string.replace(mark, plain)
    return string


class DataReader:
    """A corpus. Subclass `PromptReader` unless you override both `tokenize_worker` and `write_result`.

    `__init__` runs once, and the workers inherit what it loads. Its keywords are `path` (in place of `PATH`),
    `workers`, `quiet` and the settings about rows. Others are ignored, as in GLM.
    """

    PATH: Any = None
    assert_str: str | None = None
    split_row = True
    is_json = True
    reserve_punct = False
    parse_special_tokens = False
    TASK_QUEUE_LIMIT = 4096
    DONE_QUEUE_LIMIT = 4096

    _options = Settings()
    _writes_masks = False
    _keys: tuple[str, ...] = ()  # all that a built-in corpus reads of a row, its text first
    _reads_text_key = _reads_source_key = _reads_conversations = False  # which flags mean anything
    _reads_arrays = False  # whether a row of a built-in corpus can be one
    _file_name, _file_is_table = "", False  # of the row at hand
    _filters_language = False
    _has_input_from_caller = False
    _last_drop: tuple[str, str | None] | None = None

    def __init__(
        self, writers: Mapping[str, Any], tokenizer: Any = None, tokenize: bool = False, **kwargs: Any
    ) -> None:
        self.writers = writers
        self.tokenizer = tokenizer
        self.tokenize = tokenize
        keywords = kwargs.keys() & {*ROW_SETTINGS, "workers", "quiet"}
        self._options = replace(self._options, **{name: kwargs[name] for name in keywords})
        if "path" in kwargs:
            self.PATH = kwargs["path"]
        if not self._has_input_from_caller:
            self._check_path()

    def process(self) -> None:
        """Run the pipeline over `PATH` into the writers, which the caller then closes."""
        from tokenmill.corpora.processing.into_writers import process_into_writers

        process_into_writers(self)

    def setup(self) -> None:
        """Runs once in each worker. Open here what cannot cross a fork, such as a connection."""

    def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
        raise NotImplementedError

    def drop(self, reason: str, source: str | None = None) -> Any:
        """Name why this row yields nothing: `return self.drop("too_short")`."""
        self._last_drop = reason, source
        return [], []

    @classmethod
    def process_sample(cls, text: Any, tokenizer: Any, tokenize: bool) -> Any:
        """The ids of `text` if `tokenize` is set and it is a string, and otherwise `text` itself."""
        if not (tokenize and isinstance(text, str)):
            return text
        if not text:  # most prompts
            ids = TokenIds("i")
        else:
            ids = cls._encode(text if cls.reserve_punct else punctuation_standardization(text), tokenizer)
        ids.text = text
        return ids

    @staticmethod
    def trim_field(content: str, max_length: int) -> str:
        return content[:max_length] + "......" if len(content) > max_length else content

    @staticmethod
    def get_token_count(contents: Iterable[Sized]) -> int:
        return sum(map(len, contents))

    def tokenize_worker(self, input: Any, output: Any, info: Any, tokenizer: Any, tokenize: bool) -> None:
        """GLM's worker loop. The pipeline calls it only where a subclass overrides one of the three hooks."""
        raise NotImplementedError

    @staticmethod
    def write_result(data: Any, writers: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def print_info(self, info: Any) -> None:
        """Called at the end with a queue of all that `tokenize_worker` put in `info`."""

    @classmethod
    def _encode(cls, text: str, tokenizer: Any) -> TokenIds:
        if not text:
            return TokenIds.of(())
        if type(tokenizer) is Tokenizer:
            return tokenizer.encode(text, cls.parse_special_tokens)
        result = tokenizer.EncodeAsIds(text)  # sentencepiece's own method of that name gives the bare list
        return TokenIds.of(getattr(result, "tokenization", result), text)

    @property
    def _field_names(self) -> tuple[str, str]:
        return ("text", "mask") if self._writes_masks else ("prompt", "text")

    @property
    def _deferred_language_model(self) -> Any:
        """The model of a corpus that filters by language, if it leaves that until after the cheaper filters."""
        return None

    def _check_path(self) -> None:
        if self.PATH is None or not (os.path.exists(self.PATH) or is_url(os.fspath(self.PATH))):
            problem = "is not set" if self.PATH is None else f"is {os.fspath(self.PATH)}, which does not exist"
            hint = self.assert_str or "Set it to a file or a folder, or name the input when you run the corpus."
            raise TokenmillError(f"{type(self).__name__}.PATH {problem}. {hint}")

    def _check_ready(self) -> None:
        """Runs after `__init__` and before any work."""

    def _split(self, result: Any) -> tuple[Any, Any, str | None]:
        """What `process_line` returned, as the items of the two fields and the row's source."""
        raise NotImplementedError

    def _parsed_rows(self, input: Any) -> Iterable[Any]:
        for row in iter(input.get, "STOP"):
            yield jiter.from_json(row.encode()) if self.split_row and self.is_json else row


class PromptReader(DataReader):
    """A corpus whose `process_line` returns `(prompts, texts)` or `(prompts, texts, source)`.

    Each prompt and its text make a sample, in which only the text is trained on.
    """

    def tokenize_worker(self, input: Any, output: Any, info: Any, tokenizer: Any, tokenize: bool) -> None:
        lengths_by_source: Counter[str] = Counter()
        for row in self._parsed_rows(input):
            prompts, texts, source = self._split(self.process_line(row, tokenizer, tokenize))
            for sample in zip(prompts, texts, strict=True):
                output.put(sample)
            if source:
                lengths_by_source[source] += self.get_token_count(texts)
        output.put("COMPLETE")
        if lengths_by_source:
            info.put(dict(lengths_by_source))

    @staticmethod
    def write_result(data: Any, writers: Mapping[str, Any]) -> None:
        prompt, text = data
        writers["prompt"].write(prompt)
        writers["text"].write(text)

    def _split(self, result: Any) -> tuple[Any, Any, str | None]:
        if isinstance(result, _LISTS) and 2 <= len(result) <= 3:
            prompts, texts = result[0], result[1]
            if isinstance(prompts, _LISTS) and isinstance(texts, _LISTS):
                if len(prompts) == len(texts):
                    return prompts, texts, result[2] if len(result) == 3 else None
                raise BadRow(
                    "invalid_result",
                    f"{type(self).__name__}.process_line returned {len(prompts)} prompts and {len(texts)} texts. "
                    "The lists must be of equal length.",
                )
        raise BadRow(
            "invalid_result",
            f"{type(self).__name__}.process_line returned {result!r:.80}. It must return two lists, "
            "(prompts, texts), or those and a source. To leave a row out, return self.drop(reason).",
        )


class MaskReader(DataReader):
    """`process_line` returns pairs of ids and a mask: run lengths, which alternate untrained and trained."""

    _writes_masks = True

    def tokenize_worker(self, input: Any, output: Any, info: Any, tokenizer: Any, tokenize: bool) -> None:
        for row in self._parsed_rows(input):
            result = self.process_line(row, tokenizer, tokenize)
            if any(result):
                output.put(result)
        output.put("COMPLETE")

    @staticmethod
    def write_result(data: Any, writers: Mapping[str, Any]) -> None:
        for text, mask in data:
            writers["text"].write(text)
            writers["mask"].write(mask)

    def _split(self, result: Any) -> tuple[Any, Any, str | None]:
        try:
            samples = [(text, mask) for text, mask in filter(None, result)]
        except (TypeError, ValueError):
            problem = f"{type(self).__name__}.process_line returned {result!r:.80}, not pairs of ids and a mask."
            raise BadRow("invalid_result", problem) from None
        return [text for text, _ in samples], [mask for _, mask in samples], None
