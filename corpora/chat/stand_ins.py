"""Stand-ins for a conversation, whose numbered words show what a chat template does with each part of it.

The stand-in of a shape has one word for each turn, which is enough for a conversation of plain turns. Any other is
rendered again with a word added to each string, and whichever word is then missing has been left out.
"""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from tokenmill.core.errors import BadRow
from tokenmill.core.options import JsonObject
from tokenmill.corpora.chat.conversation import (
    INSTRUCTING_ROLES,
    PLAIN_ROLES,
    REASONING_KEYS,
    Conversation,
    Message,
    content_of,
    written_calls,
)
from tokenmill.corpora.chat.shapes import is_meant_for_the_model

WORDS = re.compile(r"73013\d{6}")  # digits pass through any trimming, escaping or change of case
_FIRST_ADDED_WORD = 500_000  # after those of any turn
_THINK_TAG = re.compile(r"(</?think>)")


class Turn(Struct, frozen=True, gc=False, cache_hash=True):
    """A turn without its words."""

    role: str
    name: str | None = None  # of an answer only, since some templates put it in the header
    calls: int = 0
    speaks: bool = False  # it has words beside its calls
    is_empty: bool = False  # said of an instruction, which a template may then leave out

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant"


Shape = tuple[Turn, ...]

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tool", "description": "Any.", "parameters": _PARAMETERS}}]
_PLAIN_TURNS = {role: Turn(role) for role in PLAIN_ROLES}


def word(position: int) -> str:
    return f"73013{position:06}"


def shape_of(conversation: Conversation) -> Shape:
    if conversation.is_plain:
        return tuple([_PLAIN_TURNS[message["role"]] for message in conversation.messages])
    return tuple(map(_turn, conversation.messages))


def _turn(message: Message) -> Turn:
    if message["role"] != "assistant":
        return Turn(message["role"], is_empty=message["role"] in INSTRUCTING_ROLES and not message.get("content"))
    calls, name = len(message.get("tool_calls", ())), message.get("name")
    return Turn("assistant", name and str(name), calls, bool(calls and message.get("content")))


def stand_in(shape: Shape) -> list[Message]:
    """Return messages of this shape. A call has its turn's word in its name, and a result answers one."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for position, turn in enumerate(shape):
        message: Message = {"role": turn.role, "content": word(position)}
        if turn.calls:
            unanswered = [f"{position:05}{number:04}" for number in range(turn.calls)]  # Mistral wants nine characters
            functions = {key: {"name": f"{word(position)}_{key}", "arguments": {"key": "value"}} for key in unanswered}
            calls = [{"id": key, "type": "function", "function": function} for key, function in functions.items()]
            message = {"role": turn.role, "tool_calls": calls, **({"content": "Well."} if turn.speaks else {})}
        elif turn.role == "tool":
            message.update(name="tool", tool_call_id=unanswered.pop(0) if unanswered else "0" * 9)
        messages.append({**message, "name": turn.name} if turn.name else message)
    return messages


class Omission(NamedTuple):
    """Something that the template leaves out. A row cannot do without what is `essential`."""

    kind: Literal["essential", "reasoning", "key", "description"]
    what: str  # or the name of a turn's key
    position: int = -1  # of its message


def omissions(conversation: Conversation, render: Callable[[Conversation], str]) -> list[Omission]:
    """Return what `render` leaves out of the conversation."""
    twin = _Twin()
    messages = [twin.message(message, at) for at, message in enumerate(conversation.messages)]
    instructions = "".join(content_of(each) for each in conversation.messages if each["role"] in INSTRUCTING_ROLES)
    tools = conversation.tools and [twin.tool(tool, instructions) for tool in conversation.tools]
    if not twin.words:
        return []
    try:
        text = render(conversation._replace(messages=messages, tools=tools))
    except BadRow:  # it knows some name, and refuses ours
        text = render(conversation)
        return [omission for omission, original in twin.words.values() if original.strip() not in text]
    return [omission for own, (omission, _) in twin.words.items() if own not in text]


class _Twin:
    """Copies messages and tools with a word added to each thing that they say. `words` tells what each stands for."""

    def __init__(self) -> None:
        self.words: dict[str, tuple[Omission, str]] = {}

    def message(self, message: Message, at: int) -> Message:
        twin, reasoning = dict(message), message.get("reasoning_content")
        thought = self._text(reasoning, Omission("reasoning", "reasoning", at)) if reasoning else reasoning
        for key, value in message.items():
            if key in REASONING_KEYS and value == reasoning:
                twin[key] = thought
            elif key == "tool_calls":
                twin[key] = [{**call, "function": self._function(call["function"], at)} for call in value]
            elif key == "function_calls" and written_calls(message):
                twin[key] = self._text(value, Omission("essential", "its tool calls", at))
            elif key == "content":
                twin[key] = self._content(message, at)
            elif is_meant_for_the_model(key, value) and value != message.get("content"):
                twin[key] = self._every_value(value, Omission("key", key, at))
        return twin

    def tool(self, tool: JsonObject, instructions: str) -> JsonObject:
        """Copy a tool. One that the instructions name and describe already needs no rendering."""
        function = tool.get("function")
        if isinstance(function, dict):
            return {**tool, "function": self.tool(function, instructions)}
        if "name" in tool and all(str(tool.get(key, "")) in instructions for key in ("name", "description")):
            return tool
        twin = self._descriptions(tool)
        key = "name" if "name" in tool else "type"  # a built-in tool has only that
        return twin | {key: self._text(str(tool.get(key, "tool")), Omission("essential", "its tools"))}

    def _content(self, message: Message, at: int) -> object:
        content = message["content"]
        if isinstance(content, list) and len(content) > 1:
            omission = Omission("essential", f"every part of turn {at + 1}", at)
            return [{**part, "text": self._text(part["text"], omission)} for part in content]
        if message["role"] != "assistant":
            return content
        *earlier, last = _THINK_TAG.split(content_of(message))
        ended_by = {
            "</think>": Omission("reasoning", "reasoning", at),
            "<think>": Omission("essential", f"the words before a <think> in turn {at + 1}", at),
        }
        pieces = [self._text(text, ended_by[tag]) + tag for text, tag in zip(earlier[::2], earlier[1::2], strict=True)]
        if "tool_calls" in message:
            last = self._text(last, Omission("reasoning", "the words beside a tool call", at))
        return "".join(pieces) + last

    def _function(self, function: JsonObject, at: int) -> JsonObject:
        omission = Omission("essential", "the arguments of its tool calls", at)
        name = self._text(function["name"], Omission("essential", "its tool calls", at))
        return {"name": name, "arguments": self._every_value(function["arguments"], omission)}

    def _every_value(self, value: Any, omission: Omission) -> Any:
        if isinstance(value, dict):
            return {self._text(key, omission): self._every_value(item, omission) for key, item in value.items()}
        if isinstance(value, list):
            return [self._every_value(item, omission) for item in value]
        if type(value) in (int, float):
            return int(self._word_for(str(value), omission))
        return self._text(value, omission) if isinstance(value, str) else value

    def _descriptions(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return list(map(self._descriptions, schema)) if isinstance(schema, list) else schema
        omission = Omission("description", "text of a tool's schema")
        return {
            key: self._every_value(value, omission)
            if key in ("description", "enum") and not isinstance(value, dict)
            else self._descriptions(value)
            for key, value in schema.items()
        }

    def _text(self, text: str, omission: Omission) -> str:
        return text + self._word_for(text, omission) if text.strip() else text

    def _word_for(self, original: str, omission: Omission) -> str:
        own = word(_FIRST_ADDED_WORD + len(self.words))
        self.words[own] = omission, original
        return own
