"""Turns a conversation into ids and a loss mask."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from tokenmill.core.errors import BadRow, TokenmillError, UsageError
from tokenmill.core.options import flag_of
from tokenmill.core.settings import Settings
from tokenmill.corpora.chat.conversation import (
    REASONING_KEYS,
    Completion,
    Conversation,
    Message,
    content_of,
    written_calls,
)
from tokenmill.corpora.chat.nemo import NemoRecord
from tokenmill.corpora.chat.omissions import Omission
from tokenmill.corpora.chat.template_choice import TemplateChoice
from tokenmill.corpora.chat.unread import require_clear_flags, unread_key
from tokenmill.workers.rule import Context
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.locating import Locator, Span
from tokenmill.workers.tokenizers.references import token_of_role
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.corpora.chat.turns import Masked

_FOR_MESSAGES = ("system", "chat_template", "template_arg", "reasoning")

Record = Conversation | Completion | NemoRecord
Pair = tuple[TokenIds, TokenIds]  # a sample's ids, and the runs of its mask
Renderings = list[tuple[Conversation, "Masked"]]  # one for each sample of a row


class Masker:
    """Renders records, tokenizes them and finds the trained tokens. Only conversations need `templates`.

    In their place may be the reason why there are none, which is raised when a conversation comes.
    """

    def __init__(
        self, tokenizer: Tokenizer, settings: Settings, templates: TemplateChoice | TokenmillError | None
    ) -> None:
        self._locator = Locator(tokenizer, templates.examples if isinstance(templates, TemplateChoice) else ())
        self._tokenizer, self._settings, self._templates = tokenizer, settings, templates
        self._parses_markers = tokenizer.parse_special_tokens
        self._flags_for_messages = [flag_of(name) for name in _FOR_MESSAGES if getattr(settings, name)]

    def mask(self, record: Record, context: Context) -> list[Pair]:
        """Return the record's samples, which are none if there is nothing to train on."""
        if isinstance(record, Completion):
            if self._flags_for_messages:
                raise BadRow(
                    "wrong_type",
                    f"it has strings, for which {self._flags_for_messages[0]} means nothing. Leave that out, or use "
                    "the template with --corpus chat --column completion=completion.",
                )
            return self._of_completion(record)
        said = record.text  # also for each of several samples, so that a split keeps them together
        if isinstance(record, NemoRecord):
            text, spans = record.render(self._settings.train_on == "last")
            return [self._pair(record, said, text, spans)] if spans else []
        if self._settings.system:
            record = record.with_system(self._settings.system)
        if self._settings.reasoning == "drop":
            record = record.without_reasoning()
        renderings = self._renderings(record, self._settings.train_on)
        if not record.is_plain or record.tools or record.template_args:
            renderings = self._with_nothing_lost(record, renderings, context)
        if renderings and not self._chosen_templates.finder_for(record).has_ending:
            context.remarks["the chat template writes no end token after the last answer"] += 1
        return [self._pair(view, said, masked.text, masked.spans) for view, masked in renderings]

    def _with_nothing_lost(self, record: Conversation, renderings: Renderings, context: Context) -> Renderings:
        """Refuse renderings that lose what was to be trained, or give each answer a sample if that keeps it."""
        settings, templates = self._settings, self._chosen_templates
        for at in _trained(record):
            require_clear_flags(record.messages[at], settings.ignore_key, is_turn=True)
        if settings.reasoning != "drop" and _lost_to_training(renderings):
            of_each = renderings if settings.train_on in ("each", "last") else self._renderings(record, "each")
            if lost := _lost_to_training(of_each):
                cure = "Use another --chat-template" if settings.reasoning else "To keep it, add --reasoning inline"
                cure = cure if lost[0].what == "reasoning" else "Use another --chat-template"
                problem = f"the template does not render {lost[0].what}. {cure}. To do without, use --reasoning drop."
                raise BadRow("lost_in_template", problem)
            renderings = renderings if settings.train_on else of_each
        trained = {at for view, _ in renderings if len(renderings) > 1 for at in _trained(view)}
        omitted = [each for _, masked in renderings for each in masked.omissions]
        for each in omitted:
            if each.kind == "key" and each.what not in settings.ignore_key:
                raise unread_key(each.what, "Move its text to the turn's content")
        remarks = {
            f"the chat template leaves out {each.what}"
            for each in omitted
            if each.kind == "description" or (each.kind == "reasoning" and each.position not in trained)
        }
        context.remarks.update(remarks | ({"each answer has a sample"} if trained and not settings.train_on else set()))
        keys = {key for message in record.messages for key in message} - {"role", "content", *REASONING_KEYS}
        context.unread.update(f"messages.{key}" for key in keys if not templates.mentions(key))
        context.unread.update(f"chat_template_kwargs.{name}" for name in templates.unused(record.template_args or ()))
        return renderings

    @cached_property
    def _chosen_templates(self) -> TemplateChoice:
        if isinstance(self._templates, TokenmillError):
            raise self._templates
        assert self._templates
        return self._templates

    def _views(self, conversation: Conversation, train_on: str | None) -> list[Conversation]:
        """Return a conversation for each sample, as `--train-on` has it."""
        trained = _trained(conversation)
        if train_on == "each":
            return [conversation.up_to(at).training_only(at) for at in trained]
        if train_on == "last":
            return [conversation.training_only(at) for at in trained[-1:] if at == max(conversation.answers)]
        return [conversation] if trained else []

    def _renderings(self, conversation: Conversation, train_on: str | None) -> Renderings:
        """Return each sample's conversation in the words that the template takes, and its rendering."""
        try:
            return [(view, self._rendered(view)) for view in self._views(conversation, train_on)]
        except BadRow:
            for paraphrase in conversation.paraphrases():
                with suppress(BadRow):
                    return [(view, self._rendered(view)) for view in self._views(paraphrase, train_on)]
            raise

    def _rendered(self, conversation: Conversation) -> "Masked":
        """Render a conversation. With `--reasoning inline`, reasoning moves into each answer where that keeps it."""
        masked = self._find(conversation)
        if masked.omissions and self._settings.reasoning == "inline" and (lost := _lost_reasoning(masked)):
            with suppress(BadRow):
                inline = self._find(conversation.with_inline_reasoning(lost))
                helped = lost - _lost_reasoning(inline)
                return inline if helped == lost else self._find(conversation.with_inline_reasoning(helped))
        return masked

    def _find(self, conversation: Conversation) -> "Masked":
        return self._chosen_templates.finder_for(conversation).find(conversation, _trained(conversation))

    def _pair(self, record: Conversation | NemoRecord, said: str, text: str, spans: list[Span]) -> Pair:
        typed = record.text if self._settings.system else said
        has_typed_markers = not self._parses_markers and self._locator.special_pattern.search(typed)
        find_markers = partial(self._markers, record, typed, text) if has_typed_markers else None
        ids, located = self._locate(text, spans, find_markers)
        ids.text = said
        return ids, _runs(located, len(ids))

    def _of_completion(self, record: Completion) -> list[Pair]:
        """Tokenize the two halves as one text, between the tokenizer's own start tokens and a trained end token."""
        start, end_token, end = self._ends
        trimmed = record.completion.rstrip()  # a template leaves a line end after the end token
        said = record.prompt + (trimmed.removesuffix(end_token) if trimmed.endswith(end_token) else record.completion)
        if not trimmed:
            return []
        has_typed_markers = not self._parses_markers and self._locator.special_pattern.search(said)
        spans = [(len(record.prompt), len(said))] if len(said) > len(record.prompt) else []
        ids, located = self._locate(said, spans, list if has_typed_markers else None)  # none is the template's
        first = located[0][0] if located else len(ids)
        whole = TokenIds.of(b"".join([start, ids, end]), said)
        return [(whole, TokenIds.of([len(start) + first, len(ids) - first + 1]))]

    @cached_property
    def _ends(self) -> tuple[TokenIds, str, TokenIds]:
        tokenizer = self._tokenizer
        end_token = token_of_role("eos", tokenizer.roles, tokenizer.reference.special_tokens)
        if end_token is None:
            raise UsageError(f"{tokenizer.name} names no end token for the completions. Give -t the model's folder.")
        return TokenIds.of(tokenizer.start_ids), end_token, TokenIds.of([tokenizer.TokenToId(end_token)])

    def _locate(
        self, text: str, spans: list[Span], markers: Callable[[], list[Span]] | None
    ) -> tuple[TokenIds, list[Span]]:
        try:
            return self._locator.locate(text, spans, markers() if markers else None)
        except UnicodeEncodeError:
            raise
        except ValueError as error:
            raise BadRow("special_token_string", f"{error}. Remove that, or use --special-tokens parse.") from None

    def _markers(self, record: Conversation | NemoRecord, said: str, text: str) -> list[Span]:
        """Return the template's own markers, for a row that has some typed into it. A rendering without shows which."""
        pattern = self._locator.special_pattern
        blanked = _blanked_out(record, pattern)
        is_nemo = isinstance(record, NemoRecord)
        twin = blanked.render(self._settings.train_on == "last")[0] if is_nemo else self._rendered(blanked).text
        markers = list(pattern.finditer(twin))
        is_alike = len(twin) == len(text) and all(text.startswith(match[0], match.start()) for match in markers)
        if not is_alike or pattern.search(blanked.text):
            raise ValueError(
                f"it has the string {pattern.findall(said)[0]!r}, which cannot be told from the template's own"
            )
        return [match.span() for match in markers]


def _trained(conversation: Conversation) -> list[int]:
    messages, is_plain = conversation.messages, conversation.is_plain
    return [at for at, flag in conversation.answers.items() if flag and (is_plain or _says_something(messages[at]))]


def _lost_reasoning(masked: "Masked") -> set[int]:
    return {each.position for each in masked.omissions if each.kind == "reasoning"}


def _lost_to_training(renderings: Renderings) -> list[Omission]:
    omitted = ((view, each) for view, masked in renderings for each in masked.omissions)
    return [each for view, each in omitted if each.kind == "reasoning" and view.answers.get(each.position)]


def _says_something(message: Message) -> bool:
    has_calls = "tool_calls" in message or written_calls(message)
    return bool(has_calls or content_of(message).strip() or message.get("reasoning_content"))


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
