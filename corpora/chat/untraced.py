"""Two slower ways to find the answers in a rendering, for a template whose loops do not show them."""

import re

from tokenmill.core.errors import BadRow
from tokenmill.corpora.chat.conversation import Message, Tools
from tokenmill.corpora.chat.stand_ins import Turn, stand_in, word
from tokenmill.corpora.chat.template import Rendered, Stretch, Template

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_ENDING = re.compile(rf"\s*(?:{TAG})|\s*\n")
_OWN_WORD = word(999_999)


def no_mask(why: str) -> BadRow:
    return BadRow("no_mask", f"{why}, so there is no telling what to train on. Try another --chat-template.")


def render_turn_by_turn(template: Template, eos: str, messages: list[Message], tools: Tools) -> Rendered:
    """Take an answer to be what it adds to the turns before it. That suits a template which gathers its text."""
    text, turns = template.render(messages, tools).text, {}
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            before, after = (template.render(messages[:count], tools).text for count in (at, at + 1))
            before, after = (each if text.startswith(each) else each.removesuffix(eos) for each in (before, after))
            if not (text.startswith(after) and after.startswith(before)):
                raise no_mask("the template can be neither traced nor rendered turn by turn")
            turns[at] = [Stretch(len(before), len(after))]
    return Rendered(text, turns)


def render_by_substitution(template: Template, messages: list[Message], tools: Tools) -> Rendered:
    """Take an answer to be what changes when a word stands in its place, and the tag after that.

    That suits a template which writes a question and its answer at once. It goes by their positions, so each answer
    must also follow what the answer of a lone exchange does.
    """
    exchange = template.render(stand_in((Turn("user"), Turn("assistant")))[0], None).text
    header = exchange.partition(word(1))[0].partition(word(0))[2]
    text, turns = template.render(messages, tools).text, {}
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            replaced = [*messages[:at], {"role": "assistant", "content": _OWN_WORD}, *messages[at + 1 :]]
            before, *rest = template.render(replaced, tools).text.split(_OWN_WORD)
            is_alike = len(rest) == 1 and text.startswith(before) and text.endswith(rest[0], len(before))
            ending = is_alike and before.endswith(header) and _ENDING.match(rest[0])
            if not ending:
                raise no_mask(f"the template does not write turn {at + 1} as an answer with an end")
            turns[at] = [Stretch(len(before), len(text) - len(rest[0]) + ending.end())]
    return Rendered(text, turns)
