"""Corpora that take a row's text much as it is."""

from typing import Any

from tokenmill.corpora.errors import BadRow
from tokenmill.corpora.fields import as_text, describe, lookup, optional_text, required, required_text
from tokenmill.corpora.reader import PromptReader
from tokenmill.corpora.sampling import is_drawn


class DocumentReader(PromptReader):
    """A corpus in which a row gives at most one sample, with no prompt."""

    def _document(self, text: str, tokenizer: Any, tokenize: bool) -> tuple[list[Any], list[Any]]:
        return [self.process_sample("", tokenizer, tokenize)], [self.process_sample(text, tokenizer, tokenize)]


class Text(DocumentReader):
    """Any text, unchanged: `--text-key` of each row, or each line of a .txt file."""

    reserve_punct = True
    _reads_keys = True

    def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
        options = self.options
        text, source = data, None
        if not isinstance(data, str):
            key = options.text_key or "text"
            text = as_text(required(data, key, "Name the text's key with --text-key."), key)
            source = _source(data, options.source_key) if options.source_key else None
        if not text:
            return self.drop("empty", source)
        # The pipeline would drop it too, but only after the work of tokenizing.
        if source and source in options.sample and not is_drawn(text.encode(), options.sample[source], options.seed):
            return self.drop("downsampled", source)
        return *self._document(text, tokenizer, tokenize), source


def _source(data: Any, key: str) -> str:
    source = lookup(data, key)
    if isinstance(source, dict | list):
        raise BadRow("wrong_type", f"its {key!r} is {describe(source)}. Point --source-key at a name, as in a.b.")
    return "unknown" if source is None or source == "" else str(source)


class wikipedia(DocumentReader):
    """`text`, even if empty."""

    def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
        text = required(data, "text")
        if text is None:
            return self.drop("empty")
        return self._document(as_text(text, "text"), tokenizer, tokenize)


class Stories(DocumentReader):
    """`text`, if present and not empty."""

    def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
        text = optional_text(data, "text")
        return self._document(text, tokenizer, tokenize) if text else self.drop("empty")


class TestDataset(PromptReader):
    """`prompt`, untrained, and `text`."""

    __test__ = False  # or pytest collects it from any test module that imports it

    def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
        prompt, text = required_text(data, "prompt"), required_text(data, "text")
        if data["text"] is None:
            return self.drop("empty")
        return [self.process_sample(prompt, tokenizer, tokenize)], [self.process_sample(text, tokenizer, tokenize)]


class BertData(DocumentReader):
    """Each line of plain text."""

    is_json = False

    def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
        if not isinstance(data, str):
            raise BadRow("wrong_type", f"it is {describe(data)}, and this corpus reads plain text. Check --corpus.")
        return self._document(data, tokenizer, tokenize) if data else self.drop("empty")


class BertBaseData(BertData):
    """Each line of plain text."""


class BertLargeData(BertData):
    """Each line of plain text."""
