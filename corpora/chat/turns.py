"""Finds what the assistant says in a rendered conversation.

The trace of the template tells which stretch of the text is which turn's. To learn where a turn's header ends, and
that nobody else's words are in it, the template first renders a stand-in: the same roles, with numbers for words.
Nothing is ever searched for by the row's own words, which may well occur in the question too.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product, takewhile
from typing import NamedTuple

from tokenmill.core.errors import BadRow, TokenmillError
from tokenmill.corpora.chat.conversation import DIALECTS, ContentForm, Conversation, Dialect, Message, Tools, content_of
from tokenmill.corpora.chat.stand_ins import TOOLS, WORDS, Omission, Shape, Turn, omissions, shape_of, stand_in, word
from tokenmill.corpora.chat.template import Rendered, Stretch, Template
from tokenmill.workers.tokenizers.locating import Span

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_TAG_OR_LINE_END = re.compile(rf"\s*(?:{_TAG})|\s*\n")
_OWN_WORD = word(999_999)
_ATOMS = re.compile(rf"{_TAG}|\w+|.", re.S)
_ENDING = re.compile(rf"\s*({_TAG})+")
_NEXT_TAG = re.compile(r"<[^<>\s]+>")
_FROM_THOUGHT_ON = re.compile(r"</?think>.*", re.S)
_LAST_WORD = re.compile(r"[A-Za-z0-9]+(?=[^A-Za-z0-9>]*$)")
_FORMS: list[ContentForm] = ["text", "parts"]
_EXCHANGE = (Turn("user"), Turn("assistant"))


class Masked(NamedTuple):
    """A text, the spans of its characters that are trained on, and what the template has left out of it."""

    text: str
    spans: list[Span]
    omissions: list[Omission]


class TurnFinder:
    """Finds the assistant's turns in what one template renders. It first learns how the template frames an answer."""

    _render: Callable[[list[Message], Tools], Rendered]
    _form: ContentForm

    def __init__(self, template: Template, roles: dict[str, str]) -> None:
        self._template = template
        self._eos, self._bos = roles.get("eos", ""), roles.get("bos", "")
        self._headers = lru_cache(maxsize=4096)(self._learn_headers)
        renderers = [template.render, self._render_turn_by_turn, self._render_by_substitution]
        for shape in (_EXCHANGE * 2, _EXCHANGE):  # some templates take only one exchange
            errors = []
            for render, form in product(renderers, _FORMS):
                self._render, self._form = render, form
                try:
                    self._learn_frame(shape)
                    return
                except BadRow as error:
                    errors.append(error)
        raise TokenmillError(
            f"No mask can be established with this chat template. Given a question and an answer, {errors[0]}"
        )

    def find(self, conversation: Conversation) -> Masked:
        """Render a conversation, and find the spans of its trained answers."""
        shape, trained, has_tools = shape_of(conversation), conversation.trained, bool(conversation.tools)
        is_plain = conversation.is_plain
        needs_dialect = has_tools or (not is_plain and any(turn.calls for turn in shape))
        errors: list[BadRow] = []
        for dialect in DIALECTS if needs_dialect else DIALECTS[:1]:
            try:
                messages = conversation.messages
                if not is_plain or self._form == "parts":
                    messages = dialect.messages(messages, self._form)
                rendered = self._render(messages, dialect.tools(conversation.tools))
                headers = self._headers(shape, has_tools, dialect)
                spans = [span for at in trained for span in self._spans(rendered, at, headers[at], messages[at])]
                if len(messages) - 1 in trained:
                    spans += self._closing_eos(rendered.text, spans[-1][1])
                if is_plain and not has_tools:
                    return Masked(rendered.text, sorted(spans), [])
                left_out = omissions(conversation, partial(self._text_of, dialect))
                essential = [each.what for each in left_out if each.kind == "essential"]
                if not essential:
                    return Masked(rendered.text, sorted(spans), left_out)
                errors.insert(0, _lost(essential[0]))  # which came nearest
            except BadRow as error:
                errors.append(error)
        raise next((error for error in errors if error.reason != "template_error"), errors[0])

    def _render_turn_by_turn(self, messages: list[Message], tools: Tools) -> Rendered:
        """Take an answer to be what it adds to the turns before it. That suits a template which gathers its text."""
        text, turns = self._template.render(messages, tools).text, {}
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                starts = (self._template.render(messages[:count], tools).text for count in (at, at + 1))
                before, after = (each if text.startswith(each) else each.removesuffix(self._eos) for each in starts)
                if not (text.startswith(after) and after.startswith(before)):
                    raise _no_mask("the template can be neither traced nor rendered turn by turn")
                turns[at] = [Stretch(len(before), len(after))]
        return Rendered(text, turns)

    def _render_by_substitution(self, messages: list[Message], tools: Tools) -> Rendered:
        """Take an answer to be what changes when a word stands in its place, and the tag after that.

        That suits a template which writes a question and its answer at once. It goes by their positions, so each answer
        must also follow what the answer of a lone exchange does.
        """
        exchange = self._template.render(stand_in(_EXCHANGE), None).text
        header = exchange.partition(word(1))[0].partition(word(0))[2]
        text, turns = self._template.render(messages, tools).text, {}
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                replaced = [*messages[:at], {"role": "assistant", "content": _OWN_WORD}, *messages[at + 1 :]]
                before, *rest = self._template.render(replaced, tools).text.split(_OWN_WORD)
                is_alike = len(rest) == 1 and text.startswith(before) and text.endswith(rest[0], len(before))
                ending = is_alike and before.endswith(header) and _TAG_OR_LINE_END.match(rest[0])
                if not ending:
                    raise _no_mask(f"the template does not write turn {at + 1} as an answer with an end")
                turns[at] = [Stretch(len(before), len(text) - len(rest[0]) + ending.end())]
        return Rendered(text, turns)

    def _text_of(self, dialect: Dialect, conversation: Conversation) -> str:
        messages = dialect.messages(conversation.messages, self._form)
        return self._template.render(messages, dialect.tools(conversation.tools)).text

    def _spans(self, rendered: Rendered, at: int, header: str, message: Message) -> list[Span]:
        text, stretches = rendered.text, rendered.turns.get(at)
        if not stretches or not text.startswith(header, stretches[0].start):
            raise _no_mask(f"turn {at + 1} does not begin as the template's answers do")
        start = stretches[0].start + len(header)
        if self._prefill and header.endswith(self._header) and text.startswith(self._prefill, start):
            start += len(self._prefill)
        spans, said = [], ""
        for stretch in stretches:
            first, end = max(start, stretch.start), self._end(text, stretch)
            if first < end:
                spans.append((first, end))
                said += text[first:end]
        if not spans:
            raise _no_mask(f"the template writes nothing for turn {at + 1}")
        _require_said(message, said, at)
        return spans

    def _end(self, text: str, stretch: Stretch) -> int:
        """Return the offset after the token that ends a turn. If the turn has no such token, the next tag ends it."""
        start, end = stretch.start, stretch.end
        if stretch.is_interrupted or not self.has_ending:
            tag = _NEXT_TAG.match(text, end)
            return tag.end() if tag else end
        turn = text[start:end]
        for tail in self._tails:
            turn = turn.removesuffix(tail)
        return start + len(turn.rstrip())

    def _closing_eos(self, text: str, end: int) -> list[Span]:
        """Return the span of an EOS after the last answer. Phi's templates end the turn, and then the text."""
        is_closed = self._eos and text[end:].strip() == self._eos
        return [(text.index(self._eos, end), len(text.rstrip()))] if is_closed else []

    def _learn_frame(self, shape: Shape) -> None:
        """Learn what stands around every answer. A generation prompt is the header, and perhaps a prefilled thought."""
        rendered = self._stand_in(shape, False, DIALECTS[0])
        self.example = rendered.text
        frames = [_around(rendered, at) for at in range(1, len(shape), 2)]
        prompt = self._generation_prompt()
        self._header = _FROM_THOUGHT_ON.sub("", _shared_start([prompt, *(before for before, _ in frames)]))
        self._prefill = prompt.removeprefix(self._header)
        if not self._header.strip() or self._prefill.lstrip()[:1] not in ("", "<"):
            self._header = self._prefill = ""  # they do not match, so all that precedes an answer is header
        self.end_markers = re.findall(_TAG, frames[0][1])[:1]
        self.has_ending = bool(frames[-1][1].strip() or frames[0][1].strip())
        self._tails = list(filter(str.strip, (self._tail(after) for _, after in frames)))
        self._learn_headers(shape, False, DIALECTS[0])
        with suppress(BadRow):
            as_parts = self._render(DIALECTS[0].messages(stand_in(shape), "parts"), None)
            if self._form == "text" and as_parts.text == rendered.text:
                self._form = "either"

    def _generation_prompt(self) -> str:
        question = DIALECTS[0].messages(stand_in(_EXCHANGE[:1]), self._form)
        with suppress(BadRow):
            plain, prompted = (self._template.render(question, None, flag) for flag in (False, True))
            ends = [stretch.end for stretch in prompted.turns.get(0, [])[-1:]]
            return prompted.text[min([*ends, len(_shared_start([plain.text, prompted.text]))]) :]
        return ""

    def _tail(self, after: str) -> str:
        """Return the start of the next turn, if the template writes that at the end of this one."""
        match = _ENDING.match(after)
        ending = match[0] if match else after
        if self._eos and self._eos in ending:
            return after.partition(self._eos)[2]
        return after[len(ending.partition(self._bos)[0] if self._bos else ending) :]

    def _learn_headers(self, shape: Shape, has_tools: bool, dialect: Dialect) -> dict[int, str]:
        rendered, messages = self._stand_in(shape, has_tools, dialect), stand_in(shape)
        headers = {at: self._header_of(rendered, at, shape, dialect) for at, turn in enumerate(shape) if turn.is_answer}
        spans = [span for at, header in headers.items() for span in self._spans(rendered, at, header, messages[at])]
        said = set(WORDS.findall(" ".join(rendered.text[start:end] for start, end in spans)))
        said |= set(WORDS.findall(" ".join(headers.values())))
        present = set(WORDS.findall(rendered.text))
        for at, turn in enumerate(shape):
            if word(at) in said and not turn.is_answer:
                raise _no_mask(f"the template writes the {turn.role} turn {at + 1} inside one of the assistant's")
            if word(at) not in present and not (turn.is_answer or turn.is_empty):
                raise _lost(f"its {turn.role} turn")
        return headers

    def _header_of(self, rendered: Rendered, at: int, shape: Shape, dialect: Dialect) -> str:
        before, _ = _around(rendered, at, shape[at])
        if self._header and self._header in before:
            return before[: before.index(self._header) + len(self._header)]
        # It has no header, or an unusual one, as after a tool's result: that is what would precede plain words.
        if shape[at].calls:
            plain = self._stand_in((*shape[:at], Turn("assistant", shape[at].name)), False, dialect)
            before = _shared_start([before, _around(plain, at)[0]])
        return _FROM_THOUGHT_ON.sub("", before)

    def _stand_in(self, shape: Shape, has_tools: bool, dialect: Dialect) -> Rendered:
        return self._render(dialect.messages(stand_in(shape), self._form), TOOLS if has_tools else None)


def _around(rendered: Rendered, at: int, turn: Turn = _EXCHANGE[1]) -> tuple[str, str]:
    """Return what a stand-in's turn has before and after its word."""
    text = "".join(rendered.text[each.start : each.end] for each in rendered.turns.get(at, ()))
    before, found, after = text.partition(word(at))
    if not found and turn.calls:
        raise _lost("its tool calls")
    if not found:
        raise _no_mask(f"the template does not write turn {at + 1} in its place")
    return before, after


def _require_said(message: Message, said: str, at: int) -> None:
    """Require that an answer's end and its calls were rendered. A template may trim it or drop its reasoning."""
    calls, content = message.get("tool_calls"), content_of(message).strip()
    if calls:
        if not all(call["function"]["name"] in said for call in calls):
            raise _lost("its tool calls")
    elif content not in said:
        last_word = _LAST_WORD.search(content[-40:])
        if last_word and last_word[0].lower() not in said.lower():
            raise _lost(f"the end of turn {at + 1}")


def _shared_start(texts: Sequence[str]) -> str:
    """Return the texts' common prefix, cut so that it ends neither within a tag nor within a word."""
    columns = zip(*map(_ATOMS.findall, texts), strict=False)
    return "".join(atoms[0] for atoms in takewhile(lambda atoms: len(set(atoms)) == 1, columns))


def _lost(what: str) -> BadRow:
    cure = "Give --chat-template one that does, or change the row."
    return BadRow("lost_in_template", f"the template does not render {what}. {cure}")


def _no_mask(why: str) -> BadRow:
    return BadRow("no_mask", f"{why}, so there is no telling what to train on. Try another --chat-template.")
