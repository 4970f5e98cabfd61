"""Which chat template a build uses, and all else that decides how it renders."""

import os
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import jiter

from tokenmill.core.errors import UsageError
from tokenmill.core.settings import Settings, StrPath
from tokenmill.corpora.chat.conversation import Conversation
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.corpora.chat.turns import TurnFinder


class TemplateChoice:
    """A build's chat templates. `settings` holds their texts and their date, so that a resume can repeat the build."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        from tokenmill.corpora.chat.template import Template  # Jinja takes 50 ms to import
        from tokenmill.corpora.chat.turns import TurnFinder

        chosen = _read(settings.chat_template) if settings.chat_template else tokenizer.chat_template
        sources = {"default": chosen} if isinstance(chosen, str) else dict(chosen or {})
        sources = {name: sources[name] for name in ("default", "tool_use") if name in sources}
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
        self._finders = {
            name: TurnFinder(Template(source, variables, today), tokenizer.roles) for name, source in sources.items()
        }
        self.examples = [finder.example for finder in self._finders.values()]  # a made-up conversation, from each

    def finder_for(self, conversation: Conversation) -> "TurnFinder":
        return self._finders["tool_use" if conversation.tools and "tool_use" in self._finders else "default"]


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
