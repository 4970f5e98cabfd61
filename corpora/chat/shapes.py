"""Reads the shapes that fine-tuning rows come in. Each function takes what it reads out of the row's `rest`.

Some keys of a conversation may not be left there. Any other is taken for metadata, and only listed.
"""

import json
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenmill.core.errors import BadRow
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import printable
from tokenmill.corpora.chat.conversation import REASONING_KEYS, Completion, Conversation, Message, are_plain, content_of
from tokenmill.corpora.chat.messages import is_trained, is_turn, message_of, refuse_media, unpacked
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import as_text, describe, lookup, required

_LISTS = ("messages", "conversations", "conversation")
_NEEDED = ("messages", "prompt", "completion", "instruction", "output")
_OPTIONAL = ("system", "tools", "label", "chat_template_kwargs")
_FALSE_WORDS = ("false", "False", "FALSE")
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
_OFF = (0, -1, "0", "-1", *_FALSE_WORDS)


@dataclass(frozen=True)
class RowShape:
    """A kind of row: its reader, and the names that `--column` may give a key."""

    read: Callable[[JsonObject, Mapping[str, str]], Conversation | Completion]
    names: tuple[str, ...]

    def __call__(self, row: Row) -> Conversation | Completion:
        return self.read(renamed(row, {}), {})


def renamed(row: Row, columns: Mapping[str, str]) -> JsonObject:
    """Return a copy of a row with its keys under the names of `--column`. A bare array counts as `messages`."""
    if not isinstance(row, dict):
        return {"messages": row} if isinstance(row, list) else lookup(row, "messages")
    if not columns:
        return row.copy()
    named = {
        name: required(row, key, "Check --column.") if name in _NEEDED else lookup(row, key)
        for name, key in columns.items()
    }
    # A key whose name is given to another is still there to be reported.
    others = {f"{key} " if key in named else key: value for key, value in row.items() if key not in columns.values()}
    return others | named


def is_unwanted(rest: JsonObject) -> bool:
    """Tell whether the row's answer is marked as a wrong one, as data for KTO has it."""
    label, tag = rest.get("label"), rest.get("kto_tag")
    return label is False or label in _FALSE_WORDS or tag in (False, "0", *_FALSE_WORDS)


def _chat(rest: JsonObject, columns: Mapping[str, str]) -> Conversation:
    if "completion" in columns or "prompt" in columns:
        return _prompted_conversation(rest)
    key = "messages" if rest.get("messages") else next((key for key in _LISTS if rest.get(key) is not None), "messages")
    if "chosen" in rest:
        _refuse_preference(rest, "completion", rest.get(key))
    if key not in rest:
        cure = "A chat has 'messages' or 'conversations'. Name the key of its turns with --column messages=KEY, or "
        cure += "those of a question and its answer with --column prompt=KEY --column completion=KEY."
        if {"prompt", "completion"} <= rest.keys():
            raise BadRow("missing_key", "it has a 'prompt' and a 'completion'. Use --corpus completion.")
        required(rest, key, cure)
    return _conversation(unpacked(rest.pop(key), key), rest)


def _alpaca(rest: JsonObject, columns: Mapping[str, str]) -> Conversation:
    if "completion" in columns:
        rest |= {"output ": rest["output"]} if "output" in rest else {}
        rest["output"] = rest.pop("completion")
    _refuse_preference(rest, "output", rest.get("output"))
    _require(rest, "instruction", "output")
    instruction, context, output = (as_text(rest.pop(name, None), name) for name in ("instruction", "input", "output"))
    history = unpacked(rest.pop("history", None) or [], "history")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRow("wrong_type", "its 'history' is not an array of pairs of a question and an answer.")
    turns = [
        {"role": role, "content": content}
        for pair in [*history, ["\n\n".join(filter(None, [instruction, context])), output]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _conversation(turns, rest)


def _completion(rest: JsonObject, columns: Mapping[str, str]) -> Conversation | Completion:
    if "chosen" in rest:
        _refuse_preference(rest, "completion", rest.get("completion"))
    prompt, completion = rest.get("prompt"), rest.get("completion")
    if "prompt" not in rest or isinstance(_parsed(prompt), list) or isinstance(_parsed(completion), list | dict):
        return _prompted_conversation(rest)
    if len(rest) > 2:
        refuse_media(rest)
    _require(rest, "completion")
    return Completion(as_text(rest.pop("prompt"), "prompt"), as_text(rest.pop("completion"), "completion"))


from_chat = RowShape(_chat, ("messages", "prompt", "completion", *_OPTIONAL))
from_alpaca = RowShape(_alpaca, ("instruction", "input", "output", "completion", "history", *_OPTIONAL))
from_completion = RowShape(_completion, ("prompt", "completion", *_OPTIONAL))


def _prompted_conversation(rest: JsonObject) -> Conversation:
    """Return a prompt and its completion as turns, of which only the completion's are trained."""
    key = next((key for key in ("prompt", *_LISTS) if rest.get(key) is not None), "prompt")
    given = _parsed(rest.get("completion"))
    said = list(map(message_of, given)) if isinstance(given, list) else []
    # Preference sets often repeat the prompt, or have it only there, and then their last answer is the completion.
    has_own_prompt = len(said) > 1 and said[0]["role"] in ("system", "developer", "user")
    _require(rest, *([] if has_own_prompt else [key]), "completion")
    completion = _turns(rest.pop("completion"), "assistant", "completion")
    prompt = [] if rest.get(key) is None else _turns(rest.pop(key), "user", key)
    if has_own_prompt and all(_trimmed(message_of(turn)) in map(_trimmed, said) for turn in prompt):
        last_question = max(at for at, message in enumerate(said) if message["role"] in ("user", said[0]["role"]))
        prompt, completion = completion[: last_question + 1], completion[last_question + 1 :]
    whole = _conversation(prompt + completion, rest)
    start = len(whole.messages) - len(completion)
    return whole._replace(answers={at: flag and at >= start for at, flag in whole.answers.items()})


def _trimmed(message: Message) -> Message:
    return {**message, "content": content_of(message).strip()}


def _parsed(value: object) -> object:
    """Return the turns that a string of JSON holds, as a cell of CSV may. Any other JSON is text to train on."""
    if type(value) is str and value[:1] == "[":
        with suppress(ValueError, RecursionError):
            turns = json.loads(value)
            if any(map(is_turn, turns)):
                return turns
    return value


def _turns(value: object, role: str, key: str) -> list[Any]:
    value = unpacked(value, key) if key in _LISTS else _parsed(value)
    if isinstance(value, list | dict):
        return value if isinstance(value, list) else [value]
    return [{"role": role, "content": as_text(value, key)}]


def _conversation(turns: object, rest: JsonObject) -> Conversation:
    if not isinstance(turns, list):
        raise BadRow("wrong_type", f"its turns are {describe(turns)}, not an array.")
    if is_plain := are_plain(turns):
        messages, flags = list(map(dict.copy, turns)), [True] * len(turns)  # the trace tells them apart by identity
    else:
        turns = [unpacked(turn, "turn") if type(turn) is str and turn.startswith("{") else turn for turn in turns]
        messages = list(map(message_of, turns))
        flags = [is_trained(turn, message["role"]) for turn, message in zip(turns, messages, strict=True)]
        is_plain = are_plain(messages)
    tools = template_args = None
    if rest:
        refuse_media(rest)
        if rest.get("system") and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": as_text(rest.pop("system"), "system")})
            flags.insert(0, False)
        template_args = _template_args(rest)
        tools = _tools(rest)
    answers = {at: flags[at] for at, message in enumerate(messages) if message["role"] == "assistant"}
    return Conversation(messages, tools, answers, template_args, is_plain)


def _template_args(rest: JsonObject) -> JsonObject | None:
    given = unpacked(rest.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs")
    if not isinstance(given, dict):
        raise BadRow("wrong_type", f"its 'chat_template_kwargs' is {describe(given)}, not an object.")
    columns = {key: rest.pop(key) for key in ("enable_thinking",) if rest.get(key) is not None}  # as verl has it
    arguments = columns | {name: value for name, value in given.items() if value is not None}
    if "tools" in arguments:
        rest |= {"tools ": rest["tools"]} if rest.get("tools") else {}
        rest["tools"] = arguments.pop("tools")
    return arguments or None


def _tools(rest: JsonObject) -> list[JsonObject] | None:
    tools = unpacked(rest.pop("tools", None) or rest.pop("functions", None) or [], "tools") or []
    tools = [unpacked(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("wrong_type", "its 'tools' are not all objects.")
    return tools or None


def _require(rest: JsonObject, *names: str) -> None:
    for name in names:
        if name not in rest:
            required(rest, name, f"Name the key to read in its place with --column {name}=KEY.")


def _refuse_preference(rest: JsonObject, name: str, trained: object) -> None:
    """Refuse a preference pair, unless its chosen answer is the very one that would be trained."""
    chosen = rest.get("chosen")
    if isinstance(chosen, str | list | dict) and (trained is None or _last_answer(chosen) != _last_answer(trained)):
        raise BadRow(
            "preference_pair",
            "it is a preference pair, and tokenmill does not store those. To train on its 'chosen' side alone, add "
            f"--column {name}=chosen.",
        )


def _last_answer(value: Any) -> str | None:
    last = value[-1] if isinstance(value, list) and value else value
    if not isinstance(last, dict):
        return str(last)
    message = message_of(last)
    return content_of(message) if message["role"] == "assistant" else None


def is_meant_for_the_model(key: str, value: object) -> bool:
    """Tell whether a key of a turn, of one of its parts or of a call is a part of what is said."""
    holder, _, name = key.lower().rpartition(".")
    return name in _OF_PROMPT or name in _OF_ANSWER or (holder == "tool_calls" and isinstance(value, dict | list))


def require_read(rest: JsonObject, record: Conversation | Completion, columns: Collection[str]) -> None:
    """Require that what is left of a row holds no part of a conversation that its sample lacks.

    A context must be among the questions, since an answer that quotes it does not make up for its loss.
    """
    is_bare = isinstance(record, Completion)
    is_answered = isinstance(record, Completion) or len(record.messages) - 1 in record.answers
    for key, value in rest.items():
        name = str(key).lower()  # which ends in a space if --column has put another key in its place
        if name.strip() in _OF_PROMPT:
            read = record.prompt if isinstance(record, Completion) else record.questions
            column = "system" if name in _OF_SYSTEM or "input" not in columns else "input"
        elif name in (*_OF_ANSWER, *REASONING_KEYS) or (name == "answer" and not is_answered):
            read, column = "\n".join(_texts_in(list(record))) if is_answered else "", "completion"
        else:
            continue
        if any(text not in read for text in _texts_in(value)):
            can_read = not is_bare and name not in (*REASONING_KEYS, "system") and name[-1] != " "
            cure = f"Read it with --column {column}={key}" if can_read else "Move its text to a key that is read"
            raise unread_key(str(key).strip(), cure)


def unread_key(key: str, cure: str) -> BadRow:
    problem = f"its {key!r} would not be in the sample. {cure}, or add --ignore-key {shlex.quote(key)}."
    return BadRow("unread_key", problem)


def require_clear_flags(holder: JsonObject, honoured: Collection[str], is_turn: bool = False) -> None:
    """Refuse a row or a turn with a key that may ask not to train on it, or to weigh it."""
    for key, value in holder.items():
        if key not in honoured and _may_mean_unwanted(key, value):
            shown = printable(json.dumps(value, default=str), 40)
            where = f"add --where {shlex.quote(f'{key} != {shown}')}"
            cure = "give that answer a weight of 0" if is_turn or isinstance(value, list) else where
            problem = f"its {key!r} is {shown}, which may mean that an answer is unwanted."
            raise BadRow("unclear_flag", f"{problem} If so, {cure}. If not, add --ignore-key {key}.")


def _may_mean_unwanted(key: str, value: object) -> bool:
    if key not in (*_LABELS, *_WEIGHTS):
        return key in ("mask", "masked") and value is True
    if key in _WEIGHTS and isinstance(value, int | float):
        return value != 1
    values = value if key in _WEIGHTS and isinstance(value, list) else [value]
    return any(isinstance(each, int | float | str) and each in _OFF for each in values)


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif value is not None and value == value and str(value).strip() not in ("", "[]", "{}"):  # NaN is pandas' null
        yield str(value).strip()
