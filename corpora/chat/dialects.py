"""The forms in which different templates want the same conversation."""

import json
from itertools import product
from typing import Literal, NamedTuple

from tokenmill.corpora.chat.conversation import Message, Tools, content_of

ContentForm = Literal["text", "parts", "either"]


class Dialect(NamedTuple):
    """One way to write tools and their calls."""

    wraps_tools: bool = False  # in {"type": "function", "function": ...}
    arguments_as_text: bool = False
    empty_content: object = ...  # of a turn that only calls tools: "" or None, or else as the row has it

    def messages(self, messages: list[Message], form: ContentForm) -> list[Message]:
        return [
            message
            if form != "parts" and len(message) == 2 and type(message.get("content")) is str
            else self._message(message, form)
            for message in messages
        ]

    def tools(self, tools: Tools) -> Tools:
        if not (tools and self.wraps_tools):
            return tools
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]

    def _message(self, message: Message, form: ContentForm) -> Message:
        message, content = dict(message), content_of(message)
        if "content" in message and form != "either":
            parts = message["content"] if isinstance(message["content"], list) else [{"type": "text", "text": content}]
            message["content"] = parts if form == "parts" else content
        if calls := message.get("tool_calls"):
            if not content and self.empty_content is not ...:
                message["content"] = self.empty_content
            if self.arguments_as_text:
                message["tool_calls"] = [{**call, "function": _as_text(**call["function"])} for call in calls]
        return message


def _as_text(name: str, arguments: object) -> dict[str, str]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"name": name, "arguments": text}


# The first is transformers' own convention. A row takes the first in which the template renders all its calls.
DIALECTS = [Dialect(*choices) for choices in product([False, True], [False, True], [..., "", None])]
