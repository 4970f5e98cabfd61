"""Corpora that take a row's text much as it is."""

import re
from typing import Any

from tokenmill.corpora.base import PromptReader
from tokenmill.corpora.document_reader import DocumentReader, Dropped, Selection
from tokenmill.corpora.fields import as_text, optional_text, required, required_text, source_of


class Text(DocumentReader):
    """Any text, unchanged: `--text-key` of each row, or each line of a .txt file."""

    reserve_punct = True
    _reads_text_key = _reads_source_key = True

    @property
    def _keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return self._options.text_key or "text", *filter(None, [self._options.source_key])

    @property
    def _plain_key(self) -> str | None:
        return None if self._options.source_key else self._keys[0]

    def _select(self, data: Any) -> Selection:
        if isinstance(data, str):
            return (data, None) if data else Dropped("empty")
        options = self._options
        key = options.text_key or "text"
        if type(data) is not dict or type(text := data.get(key)) is not str:  # the usual row needs neither call
            text = as_text(required(data, key, "Name the text's key with --text-key."), key)
        if not options.source_key:
            return (text, None) if text else Dropped("empty")
        source = source_of(data, options.source_key)
        if not text:
            return Dropped("empty", source)
        return Dropped("downsampled", source) if self._is_sampled_out(text, source) else (text, source)


class wikipedia(DocumentReader):
    """`text`, even if empty."""

    _keys = ("text",)
    _plain_key = "text"

    def _select(self, data: Any) -> Selection:
        text = required(data, "text")
        return Dropped("empty") if text is None else (as_text(text, "text"), None)


class WikiExtractor(DocumentReader):
    """An article of either WikiExtractor mode on one line, without its title."""

    reserve_punct = True
    _keys = ("text", "title")

    def _select(self, data: Any) -> Selection:
        lines = re.split(r"\r\n?|\n", required_text(data, "text"))
        if lines[0] == optional_text(data, "title"):
            del lines[0]
        return self._if_longer(" ".join(filter(None, map(str.rstrip, lines))), 0)


class Stories(DocumentReader):
    """`text`, if present and not empty."""

    _keys = ("text",)
    _plain_key = "text"

    def _select(self, data: Any) -> Selection:
        return self._if_longer(optional_text(data, "text"), 0)


class TestDataset(PromptReader):
    """`prompt`, untrained, and `text`."""

    _keys = ("text", "prompt")
    __test__ = False  # or pytest collects it from any test module that imports it

    def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
        prompt, text = required_text(data, "prompt"), required_text(data, "text")
        if data["text"] is None:
            return self.drop("empty")
        return [self.process_sample(prompt, tokenizer, tokenize)], [self.process_sample(text, tokenizer, tokenize)]


class BertData(DocumentReader):
    """Each line of plain text."""

    _keys = ("text",)
    is_json = False

    def _select(self, data: Any) -> Selection:
        return self._if_longer(data if isinstance(data, str) else required_text(data, "text"), 0)  # a table's row


class BertBaseData(BertData):
    """Each line of plain text."""


class BertLargeData(BertData):
    """Each line of plain text."""
