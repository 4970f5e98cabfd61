"""The corpora of conversations."""

import re
from collections.abc import Callable
from typing import Any

from tokenmill.core.errors import BadRow, UsageError
from tokenmill.corpora.base import MaskReader
from tokenmill.corpora.chat.conversation import Conversation, Message, content_of, from_alpaca, from_chat, without_nulls
from tokenmill.corpora.chat.nemo import NemoRecord
from tokenmill.corpora.chat.template_choice import TemplateChoice
from tokenmill.corpora.fields import source_of
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.locating import Locator, Span
from tokenmill.workers.tokenizers.tokenizer import Tokenizer


class ConversationReader(MaskReader):
    """A subclass parses a row into a record that has a `text`, and renders that with its trained spans."""

    _reads_source_key = _reads_arrays = _reads_conversations = True
    _parse: Callable[[Any], Any]

    def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
        key = self._options.source_key
        self._source = source_of(data if isinstance(data, dict) else {}, key) if key else None
        if self._file_is_table and isinstance(data, dict):
            data = {key: without_nulls(value) for key, value in data.items()}
        record = self._parse(data)
        text, spans = self._render(record)
        if not spans:
            return self.drop("nothing_to_train_on", self._source)
        said = record.text
        try:
            ids, located = self._locator.locate(text, spans, self._markers(record, said, text))
        except UnicodeEncodeError:
            raise
        except ValueError as error:
            raise BadRow("special_token_string", f"{error}. Remove that, or use --special-tokens parse.") from None
        ids.text = said
        return [(ids, _runs(located, len(ids)))]

    def _render(self, record: Any) -> tuple[str, list[Span]]:
        raise NotImplementedError

    def _check_ready(self) -> None:
        if not isinstance(self.tokenizer, Tokenizer):
            raise UsageError(
                "A conversation's mask needs a tokenizer from -t or load_tokenizer, not an object of your own."
            )
        self._locator = Locator(self.tokenizer)
        self._parses_markers = self.tokenizer.parse_special_tokens or type(self).parse_special_tokens

    def _split(self, result: Any) -> tuple[Any, Any, str | None]:
        return *super()._split(result)[:2], getattr(self, "_source", None)

    def _markers(self, record: Any, said: str, text: str) -> list[Span] | None:
        """If special strings were typed into the row, those that were not. Rendering it without them shows which."""
        pattern = self._locator.special_pattern
        if self._parses_markers or not pattern.search(said):
            return None
        twin, _ = self._render(defused := _defused(record, pattern))
        markers = list(pattern.finditer(twin))
        is_alike = len(twin) == len(text) and all(text.startswith(match[0], match.start()) for match in markers)
        if not is_alike or pattern.search(defused.text):
            raise ValueError(
                f"it has the string {pattern.findall(said)[0]!r}, which cannot be told from the template's own"
            )
        return [match.span() for match in markers]


class Chat(ConversationReader):
    """OpenAI `messages` or ShareGPT through the chat template, trained on what the assistant says."""

    _parse = staticmethod(from_chat)

    def _check_ready(self) -> None:
        super()._check_ready()
        self._templates = TemplateChoice(self.tokenizer, self._options)
        self._options = self._templates.settings

    def _render(self, record: Conversation) -> tuple[str, list[Span]]:
        answers = list(record.answers)[-1:] if self._options.train_on == "last" else record.answers
        trained = [at for at in answers if record.answers[at] and _says_something(record.messages[at])]
        return self._templates.finder_for(record).find(record, trained) if trained else ("", [])


class Alpaca(Chat):
    """`instruction`, `input` and `output` as a question and its answer, through the chat template."""

    _parse = staticmethod(from_alpaca)


class NemoChat(ConversationReader):
    """NeMo's SFT records, rendered and masked as NeMo does."""

    _parse = staticmethod(NemoRecord.of)

    def _render(self, record: NemoRecord) -> tuple[str, list[Span]]:
        return record.render(only_last=self._options.train_on == "last")


def _says_something(message: Message) -> bool:
    return bool(content_of(message).strip() or "tool_calls" in message or message.get("reasoning_content"))


def _defused(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(lambda match: "~" * len(match[0]), value)
    if isinstance(value, dict):
        return {_defused(key, pattern): _defused(item, pattern) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_defused(item, pattern) for item in value]
        return value._make(items) if hasattr(value, "_make") else items
    return value


def _runs(trained: list[Span], length: int) -> TokenIds:
    runs: list[int] = []
    position = 0
    for start, end in trained:
        if runs and start <= position:
            runs[-1] += end - position
        else:
            runs += start - position, end - start
        position = end
    return TokenIds.of([*runs, length - position] if position < length else runs)
