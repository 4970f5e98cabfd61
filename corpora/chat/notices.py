"""What the corpora of conversations tell the user about a row that they keep."""

import shlex
from collections.abc import Sequence

from tokenmill.core.settings import flag_of
from tokenmill.corpora.chat.unsaid import Omission
from tokenmill.workers.outcomes import RowNotice


def unread_key(key: str) -> RowNotice:
    if key.startswith("rejected"):
        return RowNotice(f"the key {key!r:.80} was not read", "tokenmill does not store preference pairs.")
    cure = f"To read it, add --column NAME={shlex.quote(key[:80])}."
    return RowNotice(f"the key {key!r:.80} holds text that was not read", cure)


def absent_column(key: str) -> RowNotice:
    return RowNotice(f"the key {key!r} of --column is missing", "Check its spelling.", only_if_always=True)


def unclear_label() -> RowNotice:
    return RowNotice("an answer whose 'label' is 0 was trained on", "If 0 means unwanted, add --where 'label != 0'.")


def omitted(omission: Omission, is_inline: bool) -> RowNotice:
    if omission.kind != "reasoning":
        return RowNotice(f"the chat template leaves out {omission.what}", "Another --chat-template may render it.")
    cure = "If it strips that of earlier answers, --train-on each trains on all of it."
    inline = "" if is_inline else "If it has no place for it, --reasoning inline keeps it in the answer. "
    return RowNotice("the chat template leaves out reasoning", inline + cure)


def unknown_markers(markers: Sequence[str]) -> RowNotice:
    flags = " ".join(f"--add-token {shlex.quote(marker)}" for marker in markers)
    problem = f"the tokenizer lacks the chat template's {', '.join(markers)}, and spells that out in ordinary tokens"
    return RowNotice(problem, f"Add {flags}, or use the template's own tokenizer.")


def unused_template_arg(name: str) -> RowNotice:
    return RowNotice(f"the chat template has no use for the argument {name!r:.80}", "Check its spelling.")


def needs_messages(setting: str) -> RowNotice:
    cure = "To put strings through the template, use --corpus chat --column completion=completion."
    return RowNotice(f"{flag_of(setting)} means nothing for a prompt and a completion that are strings", cure)
