"""A conversation's shape, and a stand-in of that shape whose every turn says a word of its own."""

import re

from msgspec import Struct

from tokenmill.corpora.chat.conversation import INSTRUCTING_ROLES, PLAIN_ROLES, Message, Tools

WORDS = re.compile(r"73013\d{6}")  # digits pass through any trimming, escaping or change of case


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

_PLAIN_TURNS = {role: Turn(role) for role in PLAIN_ROLES}


def word(position: int) -> str:
    return f"73013{position:06}"


def shape_of(messages: list[Message]) -> Shape:
    return tuple(map(_turn, messages))


def plain_shape_of(messages: list[Message]) -> Shape:
    return tuple([_PLAIN_TURNS[message["role"]] for message in messages])


def _turn(message: Message) -> Turn:
    if message["role"] != "assistant":
        return Turn(message["role"], is_empty=message["role"] in INSTRUCTING_ROLES and not message.get("content"))
    calls, name = len(message.get("tool_calls", ())), message.get("name")
    return Turn("assistant", name and str(name), calls, bool(calls and message.get("content")))


def stand_in(shape: Shape) -> tuple[list[Message], Tools]:
    """Return messages of this shape, and a tool. A call has its turn's word in its name, and a result answers one."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for position, turn in enumerate(shape):
        message: Message = {"role": turn.role, "content": word(position)}
        if turn.calls:
            unanswered = [f"{position:05}{number:04}" for number in range(turn.calls)]  # Mistral wants nine characters
            calls = [_call(call_id, f"{word(position)}_{call_id}") for call_id in unanswered]
            message = {"role": turn.role, "tool_calls": calls, **({"content": "Well."} if turn.speaks else {})}
        elif turn.role == "tool":
            message.update(name="tool", tool_call_id=unanswered.pop(0) if unanswered else "0" * 9)
        messages.append({**message, "name": turn.name} if turn.name else message)
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": []}
    function = {"name": "tool", "description": "Any.", "parameters": parameters}
    return messages, [{"type": "function", "function": function}]


def _call(call_id: str, name: str) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"key": "value"}}}
