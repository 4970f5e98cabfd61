"""Which chat template a build uses, and all else that decides how it renders."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import jiter

from tokenmill.core.errors import BadRow, TokenmillError, UsageError
from tokenmill.core.options import StrPath
from tokenmill.core.settings import Settings
from tokenmill.corpora.chat import notices
from tokenmill.corpora.chat.conversation import Conversation
from tokenmill.workers.outcomes import RowNotice
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.corpora.chat.turns import TurnFinder

_MAX_FINDERS = 64
_OWN_ARGUMENTS = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
_ANY_TAG = re.compile(r"<(?!/?think>)[^<>\s]+>")
_BARRED_TAG = re.compile(r"<[|\uff5c][^<>\s]+>")


class TemplateChoice:
    """A build's chat templates. `settings` holds their texts and their date, so that a resume can repeat the build."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        from tokenmill.corpora.chat.template import Template  # Jinja takes 50 ms to import

        sources = _by_name(_read(settings.chat_template) if settings.chat_template else tokenizer.chat_template)
        if "default" not in sources:
            raise UsageError(
                f"{tokenizer.name} has no chat template. Give -t an instruct model's name or folder, "
                "or name a template with --chat-template."
            )
        everything = "".join(sources.values())
        if not tokenizer.roles and ("bos_token" in everything or "eos_token" in everything):
            raise UsageError(
                f"The chat template uses bos_token or eos_token, and {tokenizer.name} does not say which they are. "
                "Give -t the model's folder."
            )
        today = date.fromisoformat(settings.chat_date) if settings.chat_date else date.today()
        chat_date = today.isoformat() if "strftime_now" in everything else None
        self.settings = replace(settings, chat_template=sources, chat_date=chat_date)
        variables = {f"{role}_token": token for role, token in tokenizer.roles.items()}
        self._templates = {name: Template(source, variables, today) for name, source in sources.items()}
        self._used_names = {name for template in self._templates.values() for name in template.names}
        self._roles = tokenizer.roles
        self._finder_with = lru_cache(maxsize=_MAX_FINDERS)(self._learn)
        self._finders = {name: self._learn(name, "{}") for name in sources}
        self.examples = [finder.example for finder in self._finders.values()]  # a made-up conversation, from each
        is_borrowed = sources["default"] != _by_name(tokenizer.chat_template).get("default")
        markers = _unknown_markers(self._finders["default"], tokenizer, is_borrowed)
        self._notices = [notices.unknown_markers(markers)] if markers else []
        self._notices += self._unused(settings.template_arg)

    def finder_for(self, conversation: Conversation) -> "TurnFinder":
        name = "tool_use" if conversation.tools and "tool_use" in self._finders else "default"
        if not conversation.template_args:
            return self._finders[name]
        try:
            return self._finder_with(name, json.dumps(conversation.template_args, sort_keys=True, default=str))
        except TokenmillError as error:
            raise BadRow("template_error", f"its 'chat_template_kwargs' cannot be used. {error}") from None

    def notices_about(self, conversation: Conversation) -> list[RowNotice]:
        return self._notices + self._unused(conversation.template_args) if conversation.template_args else self._notices

    def _learn(self, name: str, own_arguments: str) -> "TurnFinder":
        """Learn how a template frames an answer, given a row's own arguments as JSON."""
        from tokenmill.corpora.chat.turns import TurnFinder

        arguments = {**self.settings.template_arg, **json.loads(own_arguments)}
        if ours := arguments.keys() & _OWN_ARGUMENTS:
            raise UsageError(f"The template's argument {min(ours)!r} is not one to set. Leave it out.")
        return TurnFinder(self._templates[name].with_arguments(arguments), self._roles)

    def _unused(self, arguments: Mapping[str, object]) -> list[RowNotice]:
        return [notices.unused_template_arg(name) for name in arguments if name not in self._used_names]


def _by_name(templates: str | Mapping[str, str] | None) -> dict[str, str]:
    sources = {"default": templates} if isinstance(templates, str) else templates or {}
    return {name: sources[name] for name in ("default", "tool_use") if name in sources}


def _unknown_markers(finder: "TurnFinder", tokenizer: Tokenizer, is_borrowed: bool) -> list[str]:
    """Return the tags that were meant to be tokens and are not. A model's own template may have some as plain text."""

    def unknown(tags: Iterable[str]) -> list[str]:
        return [tag for tag in dict.fromkeys(tags) if tokenizer.reference.token_to_id(tag) is None]

    if unknown(finder.end_markers):
        return unknown([*_ANY_TAG.findall(finder.example), *finder.end_markers])
    return unknown(_BARRED_TAG.findall(finder.example)) if is_borrowed else []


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
