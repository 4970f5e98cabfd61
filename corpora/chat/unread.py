"""The keys that a row of a conversation may not leave unread. Any other is taken for metadata, and only listed."""

import json
import shlex
from collections.abc import Collection, Iterator

from tokenmill.core.errors import BadRow
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import printable
from tokenmill.corpora.chat.conversation import REASONING_KEYS, Completion, Conversation

FALSE_WORDS = ("false", "False", "FALSE")

_OF_SYSTEM = ("system", "system_prompt", "system_message")
_OF_PROMPT = {
    *_OF_SYSTEM,
    *("prompt", "instruction", "question", "input", "context", "contexts", "passage", "passages"),
    *("document", "documents", "choices", "options", "history", "tools"),
}
_OF_ANSWER = ("completion", "output", "response")
# These say whether to train in some datasets, and something else in others: a label of 0 may be a class.
_LABELS = ("label", "train", "training", "is_train", "should_train", "loss")
_WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight", "loss_mask")
_OFF = (0, -1, "0", "-1", *FALSE_WORDS)


def is_meant_for_the_model(key: str, value: object) -> bool:
    """Tell whether a key of a turn, of one of its parts or of a call is a part of what is said."""
    holder, _, name = key.lower().rpartition(".")
    return name in _OF_PROMPT or name in _OF_ANSWER or (holder == "tool_calls" and isinstance(value, dict | list))


def require_read(rest: JsonObject, record: Conversation | Completion, columns: Collection[str]) -> None:
    """Require that what is left of a row holds no part of a conversation that its sample lacks.

    A context must be among the questions, since an answer that quotes it does not make up for its loss.
    """
    is_answered = isinstance(record, Completion) or len(record.messages) - 1 in record.answers
    for key, value in rest.items():
        name = str(key).lower()  # which ends in a space if --column has put another key in its place
        if name.strip() in _OF_PROMPT:
            read, column = record.questions, "system" if name in _OF_SYSTEM or "input" not in columns else "input"
        elif name in (*_OF_ANSWER, *REASONING_KEYS) or (name == "answer" and not is_answered):
            read, column = "\n".join(_texts_in(list(record))) if is_answered else "", "completion"
        else:
            continue
        if any(text not in read for text in _texts_in(value)):
            can_read = (
                not isinstance(record, Completion) and name not in (*REASONING_KEYS, "system") and name[-1] != " "
            )
            cure = f"Read it with --column {column}={key}" if can_read else "Move its text to a key that is read"
            raise unread_key(str(key).strip(), cure)


def unread_key(key: str, cure: str) -> BadRow:
    return BadRow(
        "unread_key", f"its {key!r} would not be in the sample. {cure}, or add --ignore-key {shlex.quote(key)}."
    )


def require_clear_flags(holder: JsonObject, honoured: Collection[str], is_turn: bool = False) -> None:
    """Refuse a row or a turn with a key that may ask not to train on it, or to weigh it."""
    for key, value in holder.items():
        values = value if isinstance(value, list) and key in _WEIGHTS else [value]
        is_off = key in (*_LABELS, *_WEIGHTS) and any(
            isinstance(each, int | float | str) and each in _OFF for each in values
        )
        is_weighed = key in _WEIGHTS and isinstance(value, int | float) and value != 1
        if (is_off or is_weighed or (value is True and key in ("mask", "masked"))) and key not in honoured:
            shown = printable(json.dumps(value, default=str), 40)
            cure = f"add --where {shlex.quote(f'{key} != {shown}')}"
            raise BadRow(
                "unclear_flag",
                f"its {key!r} is {shown}, which may mean that an answer is unwanted. If so, "
                f"{'give that answer a weight of 0' if is_turn or isinstance(value, list) else cure}. "
                f"If not, add --ignore-key {key}.",
            )


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif value is not None and value == value and str(value).strip() not in ("", "[]", "{}"):  # NaN is pandas' null
        yield str(value).strip()
