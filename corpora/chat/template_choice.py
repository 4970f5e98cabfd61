"""Which chat template a build uses, and all else that decides how it renders."""

import json
import os
import re
import shlex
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
from tokenmill.corpora.chat.conversation import Conversation
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.corpora.chat.turns import TurnFinder

_MAX_FINDERS = 64
_OWN_ARGUMENTS = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
_ANY_TAG = re.compile(r"<(?!/?think>)[^<>\s]+>")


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

    def require_fit(self, tokenizer: Tokenizer) -> None:
        if markers := _unknown_markers(self._finders["default"], tokenizer):
            flags = " ".join(f"--add-token {shlex.quote(marker)}" for marker in markers)
            raise UsageError(
                f"{tokenizer.name} has no token for the end of the chat template's turns, so the model could not stop. "
                f"Add {flags}, or use the template's own tokenizer."
            )
        if unused := self.unused(self.settings.template_arg):
            raise UsageError(f"The chat template has no use for --template-arg {unused[0]}. Check its spelling.")

    def finder_for(self, conversation: Conversation) -> "TurnFinder":
        name = "tool_use" if conversation.tools and "tool_use" in self._finders else "default"
        if not conversation.template_args:
            return self._finders[name]
        try:
            return self._finder_with(name, json.dumps(conversation.template_args, sort_keys=True, default=str))
        except TokenmillError as error:
            raise BadRow("template_error", f"its 'chat_template_kwargs' cannot be used. {error}") from None

    def unused(self, arguments: Iterable[str]) -> list[str]:
        return [name for name in arguments if name not in self._used_names]

    def mentions(self, key: str) -> bool:
        return any(key in source for source in self.settings.chat_template.values())

    def _learn(self, name: str, own_arguments: str) -> "TurnFinder":
        """Learn how a template frames an answer, given a row's own arguments as JSON."""
        from tokenmill.corpora.chat.turns import TurnFinder

        arguments = {**self.settings.template_arg, **json.loads(own_arguments)}
        if ours := arguments.keys() & _OWN_ARGUMENTS:
            raise UsageError(f"The template's argument {min(ours)!r} is not one to set. Leave it out.")
        return TurnFinder(self._templates[name].with_arguments(arguments), self._roles)


def _by_name(templates: str | Mapping[str, str] | None) -> dict[str, str]:
    sources = {"default": templates} if isinstance(templates, str) else templates or {}
    return {name: sources[name] for name in ("default", "tool_use") if name in sources}


def _unknown_markers(finder: "TurnFinder", tokenizer: Tokenizer) -> list[str]:
    """Return the tags that are no tokens, if the one that ends a turn is among them. Others may well be plain text."""
    tags = dict.fromkeys([*_ANY_TAG.findall(finder.example), *finder.end_markers])
    unknown = [tag for tag in tags if tokenizer.reference.token_to_id(tag) is None]
    return unknown if set(finder.end_markers) & set(unknown) else []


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
