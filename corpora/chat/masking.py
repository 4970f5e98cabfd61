"""Turns a conversation into ids and a loss mask, through the chat template that a build has chosen."""

import json
import os
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jiter

from tokenmill.core.errors import BadRow, TokenmillError, UsageError
from tokenmill.core.options import StrPath, flag_of
from tokenmill.core.settings import Settings
from tokenmill.corpora.chat.conversation import REASONING_KEYS, Completion, Conversation
from tokenmill.corpora.chat.nemo import NemoRecord
from tokenmill.corpora.chat.shapes import require_clear_flags, unread_key
from tokenmill.workers.rule import Context
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.locating import Locator, Span
from tokenmill.workers.tokenizers.references import token_of_role
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.corpora.chat.turns import Masked, TurnFinder

_FOR_MESSAGES = ("system", "chat_template", "template_arg", "reasoning")  # the settings that bare strings cannot use
_MAX_FINDERS = 64
_OWN_ARGUMENTS = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
_ANY_TAG = re.compile(r"<(?!/?think>)[^<>\s]+>")

Record = Conversation | Completion | NemoRecord
Pair = tuple[TokenIds, TokenIds]  # a sample's ids, and the runs of its mask
Renderings = list[tuple[Conversation, "Masked"]]  # one for each sample of a row
_Render = Callable[[Any], "Masked | tuple[str, list[Span]]"]  # takes a record of its own kind


class ChatTemplates:
    """A build's chat templates. `settings` holds their texts and their date, so that a resume can repeat the build."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        from tokenmill.corpora.chat.template import Template  # Jinja takes 50 ms to import

        given = _read(settings.chat_template) if settings.chat_template else tokenizer.chat_template
        by_name = {"default": given} if isinstance(given, str) else given or {}
        sources = {name: by_name[name] for name in ("default", "tool_use") if name in by_name}
        if "default" not in sources:
            raise UsageError(
                f"{tokenizer.name} has no chat template. Give -t an instruct model's name or folder, "
                "or name a template with --chat-template."
            )
        self._all_sources = "".join(sources.values())
        if not tokenizer.roles and ("bos_token" in self._all_sources or "eos_token" in self._all_sources):
            raise UsageError(
                f"The chat template uses bos_token or eos_token, and {tokenizer.name} does not say which they are. "
                "Give -t the model's folder."
            )
        today = date.fromisoformat(settings.chat_date) if settings.chat_date else date.today()
        chat_date = today.isoformat() if "strftime_now" in self._all_sources else None
        self.settings = replace(settings, chat_template=sources, chat_date=chat_date)
        variables = {f"{role}_token": token for role, token in tokenizer.roles.items()}
        self._templates = {name: Template(source, variables, today) for name, source in sources.items()}
        self._variables = {name for template in self._templates.values() for name in template.names}
        self._tokenizer = tokenizer
        self._finder = lru_cache(maxsize=_MAX_FINDERS)(self._learn)
        self.examples = [self._finder(name, "{}").example for name in sources]  # a made-up conversation, from each

    def require_fit(self) -> None:
        if markers := _unknown_markers(self._finder("default", "{}"), self._tokenizer):
            flags = " ".join(f"--add-token {shlex.quote(marker)}" for marker in markers)
            raise UsageError(
                f"{self._tokenizer.name} has no token for the end of the chat template's turns, so the model could not "
                f"stop. Add {flags}, or use the template's own tokenizer."
            )
        if unused := [name for name in self.settings.template_arg if name not in self._variables]:
            raise UsageError(f"The chat template has no use for --template-arg {unused[0]}. Check its spelling.")

    def samples(self, record: Conversation, context: Context) -> Renderings:
        """Return each sample's conversation, in the words that the template takes, and its rendering."""
        if self.settings.system:
            record = record.with_system(self.settings.system)
        if self.settings.reasoning == "drop":
            record = record.without_reasoning()
        renderings = self._renderings(record, self.settings.train_on)
        if not record.is_plain or record.tools or record.template_args:
            renderings = self._with_nothing_lost(record, renderings, context)
        if renderings and not self._finder_for(record).has_ending:
            context.remarks["the chat template writes no end token after the last answer"] += 1
        return renderings

    def render(self, conversation: Conversation) -> "Masked":
        """Render a conversation. With `--reasoning inline`, reasoning moves into each answer where that keeps it."""
        find = self._finder_for(conversation).find
        masked = find(conversation)
        if self.settings.reasoning == "inline" and (lost := _lost_reasoning(masked)):
            with suppress(BadRow):
                inline = find(conversation.with_inline_reasoning(lost))
                helped = lost - _lost_reasoning(inline)
                return inline if helped == lost else find(conversation.with_inline_reasoning(helped))
        return masked

    def _renderings(self, conversation: Conversation, train_on: str | None) -> Renderings:
        try:
            return [(view, self.render(view)) for view in conversation.views(train_on)]
        except BadRow:
            for paraphrase in conversation.paraphrases():
                with suppress(BadRow):
                    return [(view, self.render(view)) for view in paraphrase.views(train_on)]
            raise

    def _with_nothing_lost(self, record: Conversation, renderings: Renderings, context: Context) -> Renderings:
        """Refuse renderings that lose what was to be trained, or give each answer a sample if that keeps it."""
        settings = self.settings
        for at in record.trained:
            require_clear_flags(record.messages[at], settings.ignore_key, is_turn=True)
        if settings.reasoning != "drop" and _lost_to_training(renderings):
            of_each = renderings if settings.train_on in ("each", "last") else self._renderings(record, "each")
            if lost := _lost_to_training(of_each):
                can_inline = lost[0] == "reasoning" and not settings.reasoning
                cure = "To keep it, add --reasoning inline" if can_inline else "Use another --chat-template"
                problem = f"the template does not render {lost[0]}. {cure}. To do without, use --reasoning drop."
                raise BadRow("lost_in_template", problem)
            renderings = renderings if settings.train_on else of_each
        trained = {at for view, _ in renderings if len(renderings) > 1 for at in view.trained}
        remarks = {"each answer has a sample"} if trained and not settings.train_on else set()
        for _, masked in renderings:
            for kind, what, position in masked.omissions:
                if kind == "key" and what not in settings.ignore_key:
                    raise unread_key(what, "Move its text to the turn's content")
                if kind == "description" or (kind == "reasoning" and position not in trained):
                    remarks.add(f"the chat template leaves out {what}")
        context.remarks.update(remarks)
        keys = {key for message in record.messages for key in message} - {"role", "content", *REASONING_KEYS}
        context.unread.update(f"messages.{key}" for key in keys if key not in self._all_sources)
        unused = (record.template_args or {}).keys() - self._variables
        context.unread.update(f"chat_template_kwargs.{name}" for name in unused)
        return renderings

    def _finder_for(self, conversation: Conversation) -> "TurnFinder":
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        arguments = conversation.template_args
        try:
            return self._finder(name, json.dumps(arguments, sort_keys=True, default=str) if arguments else "{}")
        except TokenmillError as error:
            raise BadRow("template_error", f"its 'chat_template_kwargs' cannot be used. {error}") from None

    def _learn(self, name: str, own_arguments: str) -> "TurnFinder":
        """Learn how a template frames an answer, given a row's own arguments as JSON."""
        from tokenmill.corpora.chat.turns import TurnFinder

        arguments = {**self.settings.template_arg, **json.loads(own_arguments)}
        if ours := arguments.keys() & _OWN_ARGUMENTS:
            raise UsageError(f"The template's argument {min(ours)!r} is not one to set. Leave it out.")
        return TurnFinder(self._templates[name].with_arguments(arguments), self._tokenizer.roles)


class Masker:
    """Renders records, tokenizes them and finds the trained tokens. Only conversations need `templates`.

    In their place may be the reason why there are none, which is raised when a conversation needs one.
    """

    def __init__(
        self, tokenizer: Tokenizer, settings: Settings, templates: ChatTemplates | TokenmillError | None
    ) -> None:
        self._locator = Locator(tokenizer, templates.examples if isinstance(templates, ChatTemplates) else ())
        self._tokenizer, self._settings, self._templates = tokenizer, settings, templates
        self._flags_for_messages = [flag_of(name) for name in _FOR_MESSAGES if getattr(settings, name)]

    def mask(self, record: Record, context: Context) -> list[Pair]:
        """Return the record's samples, which are none if there is nothing to train on."""
        if isinstance(record, Completion):
            return self._of_completion(record)
        said = record.text  # also for each of several samples, so that a split keeps them together
        if isinstance(record, NemoRecord):
            render = partial(NemoRecord.render, only_last=self._settings.train_on == "last")
            text, spans = render(record)
            return [self._pair(record, said, text, spans, render)] if spans else []
        if isinstance(self._templates, TokenmillError):
            if record.views(self._settings.train_on) or not record.is_plain or record.tools or record.template_args:
                raise self._templates
            return []
        assert self._templates
        samples = self._templates.samples(record, context)
        return [self._pair(view, said, text, spans, self._templates.render) for view, (text, spans, _) in samples]

    def _pair(self, record: Record, said: str, text: str, spans: list[Span], render: _Render) -> Pair:
        markers = None
        if typed := self._typed_marker(record.text if self._settings.system else said):
            # A rendering without the typed markers shows which are the template's own.
            pattern = self._locator.special_pattern
            blanked = _blanked_out(record, pattern)
            twin = render(blanked)[0]
            markers = [match.span() for match in pattern.finditer(twin)]
            is_alike = len(twin) == len(text) and all(text[start:end] == twin[start:end] for start, end in markers)
            if not is_alike or pattern.search(blanked.text):
                raise _special_string(f"it has the string {typed[0]!r}, which cannot be told from the template's own")
        ids, located = self._locate(text, spans, markers)
        ids.text = said
        return ids, _runs(located, len(ids))

    def _of_completion(self, record: Completion) -> list[Pair]:
        """Tokenize the two halves as one text, between the tokenizer's own start tokens and a trained end token."""
        if self._flags_for_messages:
            cure = "Leave that out, or use the template with --corpus chat --column completion=completion."
            raise BadRow("wrong_type", f"it has strings, for which {self._flags_for_messages[0]} means nothing. {cure}")
        start, end_token, end = self._ends
        trimmed = record.completion.rstrip()  # a template leaves a line end after the end token
        if not trimmed:
            return []
        said = record.prompt + (trimmed.removesuffix(end_token) if trimmed.endswith(end_token) else record.completion)
        spans = [(len(record.prompt), len(said))] if len(said) > len(record.prompt) else []
        ids, located = self._locate(said, spans, [] if self._typed_marker(said) else None)  # none is the template's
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

    def _typed_marker(self, text: str) -> re.Match[str] | None:
        """Find a special token's string that is to stay text."""
        return None if self._tokenizer.parse_special_tokens else self._locator.special_pattern.search(text)

    def _locate(self, text: str, spans: list[Span], markers: list[Span] | None) -> tuple[TokenIds, list[Span]]:
        try:
            return self._locator.locate(text, spans, markers)
        except UnicodeEncodeError:
            raise
        except ValueError as error:
            raise _special_string(str(error)) from None


def _special_string(problem: str) -> BadRow:
    return BadRow("special_token_string", f"{problem}. Remove that, or use --special-tokens parse.")


def _lost_reasoning(masked: "Masked") -> set[int]:
    return {each.position for each in masked.omissions if each.kind == "reasoning"}


def _lost_to_training(renderings: Renderings) -> list[str]:
    omitted = ((view, each) for view, masked in renderings for each in masked.omissions)
    return [each.what for view, each in omitted if each.kind == "reasoning" and view.answers.get(each.position)]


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


def _read(given: StrPath | Mapping[str, str]) -> str | Mapping[str, str]:
    """Return the templates in a Jinja file, or in JSON with a `chat_template`. Python may give their texts instead."""
    if isinstance(given, Mapping) or (isinstance(given, str) and ("{%" in given or "{{" in given)):
        return given
    if not os.path.isfile(given):
        raise UsageError(f"There is no file {given}. Give --chat-template a Jinja file.")
    try:
        text = Path(given).read_text(encoding="utf-8-sig")
        if not os.fspath(given).endswith(".json"):
            return text
        found = jiter.from_json(text.encode())["chat_template"]
        return found if isinstance(found, str) else {each["name"]: each["template"] for each in found}
    except (ValueError, LookupError, TypeError):
        raise UsageError(f"{given} is neither a Jinja template in UTF-8 nor JSON with a 'chat_template'.") from None


def _unknown_markers(finder: "TurnFinder", tokenizer: Tokenizer) -> list[str]:
    """Return the tags that are no tokens, if the one that ends a turn is among them. Others may well be plain text."""
    tags = dict.fromkeys([*_ANY_TAG.findall(finder.example), *finder.end_markers])
    unknown = [tag for tag in tags if tokenizer.reference.token_to_id(tag) is None]
    return unknown if set(finder.end_markers) & set(unknown) else []
