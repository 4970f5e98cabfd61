"""Turns a conversation into ids and a loss mask."""

import re
from typing import Any

from tokenmill.core.errors import BadRow
from tokenmill.core.settings import Settings
from tokenmill.corpora.chat.conversation import Conversation, Message, content_of
from tokenmill.corpora.chat.nemo import NemoRecord
from tokenmill.corpora.chat.template_choice import TemplateChoice
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.locating import Locator, Span
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

Record = Conversation | NemoRecord


class Masker:
    """Renders records, tokenizes them and finds the trained tokens. Only NeMo's records need no `templates`."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, templates: TemplateChoice | None) -> None:
        self._locator = Locator(tokenizer, templates.examples if templates else ())
        self.skips_space_after_marker = self._locator.skips_space_after_marker
        self._parses_markers = tokenizer.parse_special_tokens
        self._only_last = settings.train_on == "last"
        self._templates = templates

    def mask(self, record: Record) -> tuple[TokenIds, TokenIds] | None:
        """Return the ids and the runs of their mask, or None if there is nothing to train on."""
        text, spans = self._render(record)
        if not spans:
            return None
        said = record.text
        try:
            ids, located = self._locator.locate(text, spans, self._markers(record, said, text))
        except UnicodeEncodeError:
            raise
        except ValueError as error:
            raise BadRow("special_token_string", f"{error}. Remove that, or use --special-tokens parse.") from None
        ids.text = said
        return ids, _runs(located, len(ids))

    def _render(self, record: Record) -> tuple[str, list[Span]]:
        if isinstance(record, NemoRecord):
            return record.render(self._only_last)
        assert self._templates
        answers = list(record.answers)[-1:] if self._only_last else record.answers
        trained = [at for at in answers if record.answers[at] and _says_something(record.messages[at])]
        return self._templates.finder_for(record).find(record, trained) if trained else ("", [])

    def _markers(self, record: Record, said: str, text: str) -> list[Span] | None:
        """If the row has markers typed into it, return the template's own. Rendering it without them shows which."""
        pattern = self._locator.special_pattern
        if self._parses_markers or not pattern.search(said):
            return None
        blanked = _blanked_out(record, pattern)
        twin, _ = self._render(blanked)
        markers = list(pattern.finditer(twin))
        is_alike = len(twin) == len(text) and all(text.startswith(match[0], match.start()) for match in markers)
        if not is_alike or pattern.search(blanked.text):
            raise ValueError(
                f"it has the string {pattern.findall(said)[0]!r}, which cannot be told from the template's own"
            )
        return [match.span() for match in markers]


def _says_something(message: Message) -> bool:
    return bool(content_of(message).strip() or "tool_calls" in message or message.get("reasoning_content"))


def _blanked_out(value: Any, pattern: re.Pattern[str]) -> Any:
    """Return a copy of a record in which each match is replaced by as many tildes."""
    if isinstance(value, str):
        return pattern.sub(lambda match: "~" * len(match[0]), value)
    if isinstance(value, dict):
        return {_blanked_out(key, pattern): _blanked_out(item, pattern) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_blanked_out(item, pattern) for item in value]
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
