"""A conversation in the one shape that chat templates take, and the dialects in which some of them want it."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from tokenmill.core.options import JsonObject

Message = JsonObject
Tools = list[JsonObject] | None

INSTRUCTING_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PLAIN_ROLES = ("system", "user", "assistant")

_COMMONER_ROLES = {"developer": "system", "environment": "tool"}
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.S)
_CONTENT = itemgetter("content")

ContentForm = Literal["text", "parts", "either"]


class Completion(NamedTuple):
    """A prompt and its completion as bare strings, which take no template."""

    prompt: str
    completion: str

    @property
    def text(self) -> str:
        return self.prompt + self.completion


class Conversation(NamedTuple):
    """A row's messages and tools. `answers` maps the position of each assistant's turn to whether it may be trained."""

    messages: list[Message]
    tools: Tools
    answers: dict[int, bool]
    template_args: JsonObject | None = None
    is_plain: bool = False  # its messages are known to pass `are_plain`, which saves most of the work

    @property
    def text(self) -> str:
        """All that the row says, without any template. A sample's hash is made from this."""
        if self.is_plain and not (self.tools or self.template_args):
            return "\n".join(map(_CONTENT, self.messages))
        rest = [json.dumps(each, ensure_ascii=False, default=str) for each in (self.tools, self.template_args) if each]
        return "\n".join(map(_as_text, self.messages)) + "".join(rest)

    @property
    def prompt(self) -> str:
        """The words before the first trained answer to a user."""
        asked = next((at for at, message in enumerate(self.messages) if message["role"] == "user"), 0)
        end = next((at for at, is_trained in self.answers.items() if is_trained and at > asked), None)
        return "\n".join(map(content_of, self.messages[:end]))

    @property
    def questions(self) -> str:
        """The words of the turns that are not trained on."""
        return "\n".join([content_of(each) for at, each in enumerate(self.messages) if not self.answers.get(at)])

    @property
    def trained(self) -> list[int]:
        """The positions of the answers that may be trained and are not empty."""
        messages, is_plain = self.messages, self.is_plain
        return [at for at, flag in self.answers.items() if flag and (is_plain or _says_something(messages[at]))]

    def views(self, train_on: str | None) -> list["Conversation"]:
        """Return a conversation for each sample, as `--train-on` has it."""
        trained = self.trained
        if train_on == "each":
            return [self._training_only(at, at + 1) for at in trained]
        if train_on == "last":
            return [self._training_only(at, len(self.messages)) for at in trained[-1:] if at == max(self.answers)]
        return [self] if trained else []

    def _training_only(self, position: int, end: int) -> "Conversation":
        answers = {at: at == position for at in self.answers if at < end}
        return self._replace(messages=self.messages[:end], answers=answers)

    def with_system(self, text: str) -> "Conversation":
        """Return the conversation with a system turn before it, unless it has one."""
        if any(message["role"] in INSTRUCTING_ROLES for message in self.messages):
            return self
        answers = {at + 1: is_trained for at, is_trained in self.answers.items()}
        return self._replace(messages=[{"role": "system", "content": text}, *self.messages], answers=answers)

    def without_reasoning(self) -> "Conversation":
        messages = list(self.messages)
        for at in () if self.is_plain else self.answers:
            messages[at] = {key: value for key, value in messages[at].items() if key not in REASONING_KEYS}
            if thought := _THOUGHT.match(content := content_of(messages[at])):
                messages[at]["content"] = content[thought.end() :]
        return self._replace(messages=messages)

    def with_inline_reasoning(self, positions: Iterable[int]) -> "Conversation":
        """Return the conversation with the reasoning of these answers before their words, in `<think>` tags."""
        messages = list(self.messages)
        for at in positions:
            if reasoning := messages[at].get("reasoning_content"):
                rest = {key: value for key, value in messages[at].items() if key not in REASONING_KEYS}
                messages[at] = {**rest, "content": f"<think>\n{reasoning.strip()}\n</think>\n\n{content_of(rest)}"}
        return self._replace(messages=messages, is_plain=False)

    def paraphrases(self) -> Iterator["Conversation"]:
        """Yield what to try if a template cannot take the conversation as it is."""
        messages = [{**each, "role": _COMMONER_ROLES.get(each["role"], each["role"])} for each in self.messages]
        renamed = self._replace(messages=messages)
        candidates = [renamed, _joined(self), _joined(renamed)]
        yield from (each for at, each in enumerate(candidates) if each != self and each not in candidates[:at])


def are_plain(turns: Sequence[Any]) -> bool:
    """Tell whether each turn is a usual role and some words with no reasoning, and nothing else. Most are."""
    for turn in turns:
        if type(turn) is not dict or len(turn) != 2 or turn.get("role") not in PLAIN_ROLES:
            return False
        content = turn.get("content")
        if type(content) is not str or not content or content.isspace() or "</think>" in content:
            return False
    return True


def content_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def written_calls(message: Message) -> str:
    """Return the tool calls that a turn has as one string, as OLMo's do."""
    calls = message.get("function_calls")
    return calls.strip() if isinstance(calls, str) and calls not in ("[]", "null") else ""


def _says_something(message: Message) -> bool:
    has_calls = "tool_calls" in message or written_calls(message)
    return bool(has_calls or content_of(message).strip() or message.get("reasoning_content"))


def _joined(conversation: Conversation) -> Conversation:
    """Join answers in a row with a blank line, as Mistral's own formatter does, and likewise instructions."""
    messages: list[Message] = []
    answers: dict[int, bool] = {}
    for at, message in enumerate(conversation.messages):
        last, is_trained = len(messages) - 1, conversation.answers.get(at)
        if messages and _can_join(messages[last], message) and answers.get(last) == is_trained:
            content = "\n\n".join(filter(None, map(content_of, (messages[last], message))))
            calls = [*messages[last].get("tool_calls", ()), *message.get("tool_calls", ())]
            messages[last] = messages[last] | message | {"content": content} | ({"tool_calls": calls} if calls else {})
        else:
            answers |= {} if is_trained is None else {len(messages): is_trained}
            messages.append(message)
    return conversation._replace(messages=messages, answers=answers)


def _can_join(first: Message, second: Message) -> bool:
    """Tell whether one turn can say what both do, in the same order."""
    if first["role"] != second["role"] or first["role"] not in ("assistant", "system") or written_calls(first):
        return False
    others = second.keys() - {"role", "content", "tool_calls"}
    return all(first.get(key) == second[key] for key in others) and not ("tool_calls" in first and content_of(second))


def _is_only_text(message: Message) -> bool:
    return len(message) == 2 and type(message.get("content")) is str


def _as_text(message: Message) -> str:
    if _is_only_text(message):  # most are
        return message["content"]
    copies = ["thinking"] if message.get("thinking") == message.get("reasoning_content") else []
    rest = {key: value for key, value in message.items() if key not in ("role", "content", *copies)}
    return content_of(message) + (json.dumps(rest, ensure_ascii=False, default=str) if rest else "")


class Dialect(NamedTuple):
    """One way to write tools and their calls."""

    wraps_tools: bool = False  # in {"type": "function", "function": ...}
    arguments_as_text: bool = False
    empty_content: object = ...  # of a turn that only calls tools: "" or None, or else as the row has it

    def messages(self, messages: list[Message], form: ContentForm) -> list[Message]:
        return [each if form != "parts" and _is_only_text(each) else self._message(each, form) for each in messages]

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
                message["tool_calls"] = list(map(_with_text_arguments, calls))
        return message


def _with_text_arguments(call: JsonObject) -> JsonObject:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}


# The first is transformers' own convention. A row takes the first in which the template renders all its calls.
DIALECTS = [Dialect(*choices) for choices in product([False, True], [False, True], [..., "", None])]
