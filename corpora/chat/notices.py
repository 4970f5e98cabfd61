"""What the corpora of conversations tell the user about a row that they keep."""

import json
import shlex
from collections.abc import Sequence

from tokenmill.core.options import flag_of
from tokenmill.core.settings import Settings
from tokenmill.corpora.chat.unsaid import Omission
from tokenmill.workers.outcomes import RowNotice


def unread_key(key: str) -> RowNotice:
    if key.startswith("rejected"):
        return RowNotice(f"the key {key!r:.80} was not read", "tokenmill does not store preference pairs.")
    cure = f"Read it with --column NAME={shlex.quote(key[:80])}, or move its text to a key that is read."
    return RowNotice(f"the key {key!r:.80} holds text that was not read", cure)


def absent_column(key: str) -> RowNotice:
    return RowNotice(f"the key {key!r} of --column is missing", "Check its spelling.", only_if_always=True)


def unclear_flag(key: str, value: object) -> RowNotice:
    if isinstance(value, list):
        return unheeded_flag(key)
    shown = json.dumps(value)
    cure = f"If that means unwanted, add --where '{key} != {shown}', which also drops the rows without that key."
    return RowNotice(f"an answer whose {key!r} is {shown} was trained on", cure)


def unheeded_flag(key: str) -> RowNotice:
    return RowNotice(f"the flag {key!r} was not honoured", "Give each answer that is unwanted a 'weight' of 0.")


def omitted(omission: Omission, settings: Settings) -> RowNotice:
    cures = []
    if omission.kind == "reasoning" and not settings.reasoning:
        cures.append("If it has no place for it, --reasoning inline keeps it in the answer.")
    if omission.kind == "reasoning" and settings.train_on != "each":
        cures.append("If it strips that of earlier answers, --train-on each trains on all of it.")
    cure = " ".join(cures) or "Another --chat-template may render it."
    return RowNotice(f"the chat template leaves out {omission.what}", cure)


def unknown_markers(markers: Sequence[str]) -> RowNotice:
    flags = " ".join(f"--add-token {shlex.quote(marker)}" for marker in markers)
    problem = f"the tokenizer lacks the chat template's {', '.join(markers)}, and spells that out in ordinary tokens"
    return RowNotice(problem, f"Add {flags}, or use the template's own tokenizer.")


def unused_template_arg(name: str) -> RowNotice:
    return RowNotice(f"the chat template has no use for the argument {name!r:.80}", "Check its spelling.")


def needs_messages(setting: str) -> RowNotice:
    cure = "To put strings through the template, use --corpus chat --column completion=completion."
    return RowNotice(f"{flag_of(setting)} means nothing for a prompt and a completion that are strings", cure)
