"""Brings OpenAI, ShareGPT and Alpaca rows into the one shape that chat templates take."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from tokenmill.core.errors import BadRow
from tokenmill.core.settings import JsonObject
from tokenmill.workers.inputs.formats.format import Row
from tokenmill.workers.keys import as_text, describe, lookup, optional_text, required, required_text

Message = JsonObject
Tools = list[JsonObject] | None

ROLES = {
    **{role: role for role in ("system", "developer")},
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_LISTS = ("messages", "conversations", "conversation")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_NOT_PASSED_ON = ("from", "value", "weight", "loss", "function_call", "tool_calls")


class Conversation(NamedTuple):
    """A row's messages and tools. `answers` maps the position of each assistant's turn to whether it may be trained."""

    messages: list[Message]
    tools: Tools
    answers: dict[int, bool]

    @property
    def text(self) -> str:
        """All that the row says, without any template. A sample's hash is made from this."""
        parts = [
            message["content"] if len(message) == 2 and type(message.get("content")) is str else _as_text(message)
            for message in self.messages
        ]
        return "\n".join(parts) + (json.dumps(self.tools, ensure_ascii=False, default=str) if self.tools else "")


def content_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def without_nulls(value: Any) -> Any:
    """Remove nulls at any depth. A table fills in every key of every row, and a model must not learn to write those."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def from_chat(row: Row) -> Conversation:
    turns, row = (row, {}) if isinstance(row, list) else (None, row)
    if turns is None:
        key = next((key for key in _LISTS if lookup(row, key) is not None), _LISTS[0])
        turns = _unpacked(required(row, key, "A chat has 'messages' or 'conversations'. Check --corpus."), key)
        _refuse_media(row)
    if not isinstance(turns, list):
        raise BadRow("wrong_type", f"its turns are {describe(turns)}, not an array.")
    turns = [_unpacked(turn, "turn") if type(turn) is str and turn.startswith("{") else turn for turn in turns]
    messages = list(map(_message, turns))
    flags = list(map(_is_trained, turns))
    if row.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": as_text(row["system"], "system")})
        flags.insert(0, False)
    answers = {at: flags[at] for at, message in enumerate(messages) if message["role"] == "assistant"}
    return Conversation(messages, _tools(row), answers)


def from_alpaca(row: Row) -> Conversation:
    question = "\n\n".join(filter(None, [required_text(row, "instruction"), optional_text(row, "input")]))
    history = _unpacked(row.get("history") or [], "history")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRow("wrong_type", "its 'history' is not an array of pairs of a question and an answer.")
    messages = [
        {"role": role, "content": content}
        for pair in [*history, [question, required_text(row, "output")]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return from_chat({**row, "messages": messages})


def _message(turn: object) -> Message:
    if type(turn) is not dict:
        raise BadRow("wrong_type", f"one of its turns is {describe(turn)}, not an object.")
    speaker, content = turn.get("role") or turn.get("from"), turn.get("content")
    content = turn.get("value") if content is None else content
    kind = str(speaker).strip().lower()
    role = ROLES.get(kind)
    if role is None:
        raise BadRow("unknown_role", f"a turn has the role {speaker!r:.40}. The roles are: {', '.join(ROLES)}.")
    if len(turn) == 2 and type(content) is str and kind != "function_call":  # most turns
        return {"role": role, "content": content}

    _refuse_media(turn)
    message = {key: value for key, value in turn.items() if value is not None and key not in _NOT_PASSED_ON}
    message.pop("content", None)
    message["role"] = role
    content = content or turn.get("refusal") or content
    calls = turn.get("tool_calls") or turn.get("function_call")
    if kind == "function_call":
        calls, content = content, None
    calls = calls and _unpacked(calls, "tool_calls")
    if calls:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if content is not None or not calls:
        message["content"] = _content(content, role)
    # Templates know the reasoning by two names, and transformers fills in both.
    reasoning = next((message[key] for key in _REASONING if key in message), None)
    if reasoning is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": as_text(reasoning, "reasoning_content")}
    return message


def _content(content: object, role: str) -> str | list[dict[str, str]]:
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        return list(map(_text_part, content))
    if role == "tool" and not isinstance(content, str | None):
        return json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, "content")


def _is_part(part: object) -> bool:
    return isinstance(part, dict) and str(part.get("type")).startswith((*_TEXT_PARTS, *_MEDIA))


def _text_part(part: Any) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = lookup(part, "type") or next((key for key in part if part[key] is not None), "")
    if kind not in _TEXT_PARTS:
        medium = next((name for name in _MEDIA if name in str(kind)), "unknown_part")
        raise BadRow(medium, f"a turn has a part of the type {kind!r:.40}, and only text can be tokenized.")
    return {"type": "text", "text": required_text(part, "text")}


def _refuse_media(holder: JsonObject) -> None:
    key = next(filter(holder.get, _MEDIA), None)
    if key:
        raise BadRow(key.removesuffix("s"), f"it has {key!r}, and only text can be tokenized.")


def _call(call: Any) -> JsonObject:
    call = _unpacked(call, "tool_calls")
    function = lookup(call, "function") or call
    name, arguments = lookup(function, "name"), function.get("arguments")
    if not (name and isinstance(name, str)):
        raise BadRow("missing_key", "one of its tool calls has no 'name'.")
    if isinstance(arguments, str):
        with suppress(ValueError):  # some tools take bare text
            arguments = json.loads(arguments or "{}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return {**identity, "type": "function", "function": function}


def _tools(row: JsonObject) -> Tools:
    tools = _unpacked(row.get("tools") or row.get("functions") or [], "tools") or []
    tools = [_unpacked(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("wrong_type", "its 'tools' are not all objects.")
    return tools or None


def _is_trained(turn: JsonObject) -> bool:
    weight, loss = turn.get("weight"), turn.get("loss")
    if weight is loss is None:
        return True
    for name, flag in ("weight", weight), ("loss", loss):
        if flag not in (None, 0, 1):
            raise BadRow("wrong_type", f"a turn has the {name} {flag!r:.20}. A mask can say only 0 or 1.")
    return weight != 0 and loss != 0


def _unpacked(value: Any, key: str) -> Any:
    """Parse a value if it is a string, since tables often hold a nested value as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise BadRow("invalid_json", f"its {key!r} is a string that is not JSON: {error}.") from None


def _as_text(message: Message) -> str:
    copies = ["thinking"] if message.get("thinking") == message.get("reasoning_content") else []
    rest = {key: value for key, value in message.items() if key not in ("role", "content", *copies)}
    return content_of(message) + (json.dumps(rest, ensure_ascii=False, default=str) if rest else "")
