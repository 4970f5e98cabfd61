"""Makes a message of one turn, in the spelling of OpenAI, ShareGPT or a fine-tuning tool, and reads its flags."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

from tokenmill.core.errors import BadRow
from tokenmill.core.options import JsonObject
from tokenmill.corpora.chat.conversation import REASONING_KEYS, Message, written_calls
from tokenmill.workers.outcomes import as_text, describe, lookup, required, required_text

ROLES = {
    **{role: role for role in ("system", "developer", "environment")},
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_NO_WORDS = ("reasoning", "tool_call")  # the other types of LLaMA-Factory's parts
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_LABELS = ("role", "name", "id", "type", "index", "call_id", "tool_call_id")  # which say nothing themselves

# Whether a turn is trained. OpenAI's and ms-swift's flags count only on an answer; axolotl's and verl's on any turn.
_ANSWER_FLAGS = ("weight", "loss", "loss_scale", "loss_weight")
_TURN_FLAGS = ("train", "training", "loss_mask", "step_loss_mask")
_FLAGS = (*_ANSWER_FLAGS, *_TURN_FLAGS)
_SPAN_FLAGS = ("train_detail", "training_detail")  # axolotl's, for characters within a turn
_NOT_PASSED_ON = {"from", "function_call", "tool_calls", "content", *_FLAGS, *_SPAN_FLAGS}


def is_turn(value: object) -> bool:
    """Tell whether a value is meant as a turn: it has a role that we know, and says something."""
    if not isinstance(value, dict):
        return False
    speaker = str(value.get("role") or value.get("from")).strip().lower()
    return speaker in ROLES and not value.keys().isdisjoint(("content", "value", "tool_calls"))


def message_of(turn: object) -> Message:
    """Return a turn as templates take it. Keys that mean nothing to us stay, since they may to the template."""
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

    refuse_media(turn)
    message = {key: value for key, value in turn.items() if value is not None and key not in _NOT_PASSED_ON}
    message["role"] = role
    if message.get("value") == content:
        message.pop("value", None)
    content = content or turn.get("refusal") or content
    calls: list[JsonObject] = []
    if isinstance(content, list) and role == "assistant":
        content, calls = _without_thought_and_calls(content, message)
    if kind == "function_call" and content:
        content, written = _words_and_calls(content, message)
        calls += [call for each in written for call in _calls(each, message)]
    else:
        calls += _calls(turn.get("tool_calls"), message)
        functions = [call["function"] for call in calls]  # some rows have one call in both spellings
        calls += [call for call in _calls(turn.get("function_call"), message) if call["function"] not in functions]
    if calls:
        message["tool_calls"] = calls
    if content is not None or not calls:
        message["content"] = _content(content, message)
    # Templates know the reasoning by two names, and transformers fills in both.
    given = [message[key] for key in REASONING_KEYS if key in message]
    if given:
        reasoning = as_text(next(filter(None, given), ""), "reasoning_content")
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    says_something = content or calls or any(given) or written_calls(message)
    if not says_something and _other_payloads(message, REASONING_KEYS, content is None):
        keys = ", ".join(map(repr, turn))
        raise BadRow("missing_key", f"a turn has no 'content' or 'value'. Its keys are: {keys:.200}. Rename one.")
    return message


def is_trained(turn: JsonObject, role: str) -> bool:
    """Tell whether a turn's flags let it be trained. Raise BadRow if they ask for what a mask cannot do."""
    if len(turn) == 2 and type(turn.get("content") or turn.get("value")) is str:
        return True
    content = turn.get("content") or turn.get("value")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    flags = [(name, each[name]) for each in (turn, *parts) for name in _FLAGS if each.get(name) is not None]
    for name, flag in flags:
        if flag not in (0, 1):
            raise BadRow("wrong_type", f"a turn has the {name} {flag!r:.20}. A mask can say only 0 or 1.")
        if flag and name in _TURN_FLAGS and role != "assistant":
            raise BadRow("turn_flag", f"a {role} turn has {name!r} set, and only answers are trained on. Unset it.")
    of_parts = {all(part.get(name) != 0 for name in _FLAGS) for part in parts}
    if any(map(turn.get, _SPAN_FLAGS)) or (len(of_parts) > 1 and role == "assistant"):
        raise BadRow("turn_flag", "a turn asks to be trained in part, and a turn is trained whole or not at all.")
    return all(flag for _, flag in flags)


def refuse_media(holder: JsonObject) -> None:
    key = next(filter(holder.get, _MEDIA), None)
    if key:
        raise BadRow(key.removesuffix("s"), f"it has {key!r}, and only text can be tokenized.")


def unpacked(value: Any, key: str) -> Any:
    """Parse a value if it is a string, since tables often hold a nested value as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise BadRow("invalid_json", f"its {key!r} is a string that is not JSON: {error}.") from None


def _words_and_calls(value: Any, message: Message) -> tuple[str | None, list[Any]]:
    """Take apart a ShareGPT turn that calls. LLaMA-Factory puts any reasoning first, which goes into `message`."""
    if not isinstance(value, str):
        return None, [value]
    if value.lstrip().startswith("<think>") and "</think>" in value:
        thought, _, value = value.lstrip().removeprefix("<think>").partition("</think>")
        message["reasoning_content"] = thought.strip("\n")
    words, tag, calls = value.strip().partition("<tool_call>")
    if not tag or words.startswith(("{", "[")):
        return None, [value]
    return words.strip() or None, re.split(r"</tool_call>\s*<tool_call>", calls.removesuffix("</tool_call>"))


def _without_thought_and_calls(parts: list[Any], message: Message) -> tuple[list[Any] | None, list[JsonObject]]:
    """Return an answer's other parts, and its calls. Its reasoning goes into `message`."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    thoughts, calls = ([part for part in compress(parts, kinds) if part["type"] == kind] for kind in _NO_WORDS)
    if thoughts:
        earlier = filter(None, [as_text(message.get("reasoning_content"), "reasoning_content")])
        message["reasoning_content"] = "\n".join([*earlier, *map(_words_of, thoughts)])
    others = [part for part, kind in zip(parts, kinds, strict=True) if kind not in _NO_WORDS]
    return others or None, [call for part in calls for call in _calls(required(part, "value"), message)]


def _words_of(part: JsonObject) -> str:
    return required_text(part, "value" if part.get("text") is None and "value" in part else "text")


def _content(content: object, message: Message) -> str | list[dict[str, str]]:
    role = message["role"]
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        return [_text_part(part, message) for part in content]
    if role == "tool" and not isinstance(content, str | None):
        return json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, "content")


def _is_part(part: object) -> bool:
    return isinstance(part, dict) and str(part.get("type")).startswith((*_TEXT_PARTS, *_MEDIA))


def _text_part(part: Any, message: Message) -> dict[str, str]:
    """Return a part of a turn. Any other text in it goes into `message`, to be reported if it is not rendered."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = lookup(part, "type") or next((key for key in part if part[key] is not None), "")
    if kind not in _TEXT_PARTS:
        medium = next((name for name in _MEDIA if name in str(kind)), "unknown_part")
        raise BadRow(medium, f"a turn has a part of the type {kind!r:.40}, and only text can be tokenized.")
    refuse_media({key.removesuffix("_url"): value for key, value in part.items() if value})
    for key, value in part.items():
        if key not in ("type", "text", "value") and value and isinstance(value, str):
            message[f"content.{key}"] = value
    return {"type": "text", "text": _words_of(part)}


def _calls(given: object, message: Message) -> list[JsonObject]:
    calls = (given and unpacked(given, "tool_calls")) or []
    return [_call(call, message) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any, message: Message) -> JsonObject:
    """Return a tool call. What else it holds goes into `message`, to be reported if it is not rendered."""
    call = unpacked(call, "tool_calls")
    function = unpacked(lookup(call, "function") or call, "function")
    name = lookup(function, "name")
    if not (name and isinstance(name, str)):
        raise BadRow("missing_key", "one of its tool calls has no 'name'.")
    keys = [key for key in _ARGUMENTS if function.get(key) is not None]
    keys = [key for key in keys if function[key] not in ("", "{}", {})] or keys
    others = _other_payloads({**call, **function}, ["function", *keys[:1]], not keys)
    if others and not keys:
        raise BadRow("missing_key", f"a tool call has no 'arguments'. Its keys are: {', '.join(map(repr, function))}.")
    message |= {f"tool_calls.{key}": value for key, value in others.items()}
    arguments = function[keys[0]] if keys else None
    if isinstance(arguments, str):
        with suppress(ValueError):  # some tools take bare text
            arguments = json.loads(arguments or "{}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return {**identity, "type": "function", "function": function}


def _other_payloads(holder: JsonObject, read: Sequence[str], with_numbers: bool) -> JsonObject:
    """Return what is under the keys that were not read. A number beside the real payload is taken for metadata."""
    return {
        key: value
        for key, value in holder.items()
        if key not in read and key not in _LABELS
        if (value and isinstance(value, str | list | dict)) or (with_numbers and type(value) in (int, float))
    }
