"""A conversation's shape, and a stand-in of that shape whose every turn says a word of its own."""

import re
from typing import Any, NamedTuple

from tokenmill.corpora.chat.conversation import Message

WORDS = re.compile(r"73013\d{6}")  # digits pass through any trimming, escaping or change of case


class Turn(NamedTuple):
    role: str
    calls: int = 0

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant"


Shape = tuple[Turn, ...]


def word(position: int) -> str:
    return f"73013{position:06}"


def shape_of(messages: list[Message]) -> Shape:
    return tuple([Turn(message["role"], len(message.get("tool_calls", ()))) for message in messages])


def stand_in(shape: Shape) -> tuple[list[Message], list[Any]]:
    """The messages, and a tool. A turn with calls has its word in their names, and a result answers the next call."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for position, turn in enumerate(shape):
        message: Message = {"role": turn.role, "content": word(position)}
        if turn.calls:
            unanswered = [f"{position:05}{number:04}" for number in range(turn.calls)]  # Mistral wants nine characters
            function = {"name": word(position), "arguments": {"key": "value"}}
            calls = [{"id": call_id, "type": "function", "function": function} for call_id in unanswered]
            message = {"role": turn.role, "tool_calls": calls}
        elif turn.role == "tool":
            message.update(name="tool", tool_call_id=unanswered.pop(0) if unanswered else "0" * 9)
        messages.append(message)
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": []}
    return messages, [
        {"type": "function", "function": {"name": "tool", "description": "Any.", "parameters": parameters}}
    ]
