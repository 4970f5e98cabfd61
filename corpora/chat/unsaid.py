"""Finds what a row says and its sample does not, so that all of it is rendered, honoured or reported.

What is left of a row once it is read is searched for text. What was read is rendered a second time, with a word of
its own in each string: whichever word is then missing, the template has left out, whatever the row's words are.
A conversation of plain turns needs no second rendering, since the stand-in of its shape has shown the same.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from tokenmill.core.errors import BadRow
from tokenmill.core.options import JsonObject
from tokenmill.corpora.chat.conversation import (
    INSTRUCTING_ROLES,
    REASONING_KEYS,
    Conversation,
    Message,
    content_of,
    written_calls,
)
from tokenmill.corpora.chat.stand_ins import word
from tokenmill.workers.inputs.texts import MIN_UNREAD_CHARS, strings_in

_PROSE = re.compile(r"[^\W\d_]\W?\s+\S*[^\W\d_]|[^\W\d\x00-\u052f]{4}")  # two words, or a script without spaces
_SAYS_SOMETHING = re.compile(
    r"context|prompt|system|instruction|input|question|answer|response|output|reason|think|text"
    r"|passage|choices|options|function_call|^(code|table)$"
)
_PART_OF_PROMPT = re.compile(r"(.*_)?(context|passage|system|instruction|question|prompt|input)s?", re.IGNORECASE)
_METADATA = re.compile(
    r"(.*_)?(id|uuid|hash|name|source|origin|dataset|split|subset|category|topic|domain|task|type|tag|lang|language"
    r"|license|model|generator|url|date|time|timestamp|at|country|state|meta|metadata|header|quality|difficulty"
    r"|length|count|version|fingerprint|(finish|stop)_reason)s?"
)
_MAX_WORDS_IN_TASK_NAME = 3
_FLAG = re.compile(r"(is_|should_)?(label|weight|loss|train|training)|loss_(weight|scale|mask)")
FALSE_WORDS = ("false", "False", "FALSE")
_OFF = (0, -1, "0", "-1", *FALSE_WORDS)
_SCALARS = (bool, int, float, str)
_THINK_TAG = re.compile(r"(</?think>)")
_FIRST_WORD = 500_000  # after those of any stand-in


class Omission(NamedTuple):
    """Something that the template leaves out. A row cannot do without what is `essential`."""

    kind: Literal["essential", "reasoning", "other"]
    what: str
    position: int = -1  # of its message


def unread_keys(rest: JsonObject, said: str, prompt: str) -> Iterator[str]:
    """Yield the keys that hold some text which is not among what the row has `said`.

    A context or the like must be in its `prompt`, since an answer that quotes it does not make up for its loss.
    """
    for key, value in rest.items():
        name = str(key).strip()
        read = prompt if _PART_OF_PROMPT.fullmatch(name) else said
        if any(holds_text(key, text) and text.strip() not in read for text in strings_in(value)):
            yield name


def unheeded_flags(holder: JsonObject) -> Iterator[str]:
    """Yield the keys of a row or a turn, among those that were not read, that may ask not to train on it."""
    for key, value in holder.items():
        is_off = (
            0 in value if key == "loss_mask" and isinstance(value, list) else type(value) in _SCALARS and value in _OFF
        )
        if (is_off and _FLAG.fullmatch(str(key))) or (value is True and key in ("mask", "masked")):
            yield key


def holds_text(key: object, text: str) -> bool:
    """Tell words that were meant for a model from an id, a label or the like."""
    name = str(key).strip().lower()
    is_instruction = name == "task" and len(text.split()) > _MAX_WORDS_IN_TASK_NAME
    if _METADATA.fullmatch(name) and not is_instruction:
        return len(text) > MIN_UNREAD_CHARS and bool(_PROSE.search(text))
    return bool(_PROSE.search(text) or (text.strip() and _SAYS_SOMETHING.search(name)))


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
            elif key != "role" and value != message.get("content"):
                omission = Omission("other", f"the {key!r:.60} of a turn", at)
                is_payload = key.startswith("tool_calls.") and isinstance(value, dict | list)
                twin[key] = self._every_value(value, omission) if is_payload else self._prose(key, value, omission)
        return twin

    def tool(self, tool: JsonObject, instructions: str) -> JsonObject:
        """Copy a tool. One that the instructions name and describe already needs no rendering."""
        function = tool.get("function")
        if isinstance(function, dict):
            return {**tool, "function": self.tool(function, instructions)}
        if "name" in tool and all(str(tool.get(key, "")) in instructions for key in ("name", "description")):
            return tool
        twin = {
            key: self._prose(key, value, Omission("other", "text of a tool's schema")) for key, value in tool.items()
        }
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
            last = self._text(last, Omission("other", "the words beside a tool call", at))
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

    def _prose(self, key: str, value: Any, omission: Omission) -> Any:
        if key == "enum":
            return self._every_value(value, omission)
        if isinstance(value, dict):
            return {name: self._prose(name, item, omission) for name, item in value.items()}
        if isinstance(value, list):
            return [self._prose(key, item, omission) for item in value]
        return self._text(value, omission) if isinstance(value, str) and holds_text(key, value) else value

    def _text(self, text: str, omission: Omission) -> str:
        return text + self._word_for(text, omission) if text.strip() else text

    def _word_for(self, original: str, omission: Omission) -> str:
        own = word(_FIRST_WORD + len(self.words))
        self.words[own] = omission, original
        return own
