"""Renders a chat template as transformers does, and watches which message each stretch of the text is written for.

transformers takes seconds to import, so its few additions to Jinja are made here again, and the tests compare.
"""

import copy
import json
from collections.abc import Mapping
from datetime import date
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer
from msgspec import Struct

from tokenmill.core.errors import BadRow, UsageError
from tokenmill.corpora.chat.conversation import Message, Tools

_TRACE = "_tokenmill_trace"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(["first", "last", "index", "index0"])


class Stretch(Struct, gc=False):
    """A span of the text that was written for one message."""

    start: int
    end: int
    is_interrupted: bool = False  # the template turned to another message before it was done with this one


class Rendered(Struct, gc=False):
    """A rendered conversation: its text, and the stretches of each message by the message's position."""

    text: str
    turns: dict[int, list[Stretch]]


class Template:
    """A compiled chat template."""

    def __init__(self, source: str, variables: Mapping[str, str], today: date) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        environment.filters.update(tojson=_to_json, enter=_Trace.enter, claim=_Trace.claim)
        environment.globals.update(raise_exception=_raise, strftime_now=lambda layout: today.strftime(layout))
        environment.globals.update(variables, dict=_Dict(), namespace=_Namespace)
        try:
            tree = environment.parse(source)
            self.names = {name.name for name in tree.find_all(nodes.Name)}  # of all the variables that it uses
            if _TRACE in self.names:
                raise UsageError(f"The chat template uses the name {_TRACE}, which is tokenmill's own. Rename it.")
            self._template = environment.from_string(_Tracing().visit(tree))
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"Line {error.lineno} of the chat template is not Jinja: {error.message}") from None
        self.variables = {**environment.globals, "documents": None}
        self._template.globals = {}  # every rendering would copy them, slowly from a ChainMap

    def with_arguments(self, arguments: Mapping[str, object]) -> "Template":
        """Return the template with further variables, as the keywords of `apply_chat_template` give them."""
        twin = copy.copy(self)
        twin.variables = {**self.variables, **arguments}
        return twin

    def render(self, messages: list[Message], tools: Tools, add_generation_prompt: bool = False) -> Rendered:
        trace = _Trace(messages)
        own = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt, _TRACE: trace}
        context = self._template.new_context(self.variables | own, shared=True)
        try:
            trace.chunks.extend(self._template.root_render_func(context))  # one by one, while the trace counts them
        except Exception as error:  # a template can raise anything
            raise BadRow("template_error", f"the chat template fails on it: {error}") from None
        return Rendered("".join(trace.chunks), trace.turns())


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with its checks of attributes cached by class. They took a third of a rendering."""

    _verdicts: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:  # Jinja would first raise an AttributeError
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        key = type(obj), attr
        if key not in self._verdicts or isinstance(obj, type):
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


class _Trace:
    """Records which message each chunk is written for: the one that a loop is at, or else the first that it names."""

    def __init__(self, messages: list[Message]) -> None:
        self.chunks: list[str] = []
        self._positions = dict(zip(map(id, messages), range(len(messages)), strict=True))
        self._owners: list[int | None] = [None]  # of the open loops, from the outermost
        self._changes: list[tuple[int, int | None, int | None]] = []  # at which chunk, to whom, and within whose turn

    def enter(self, depth: int, item: object) -> None:
        owners = self._owners
        owners[depth:] = [self._positions.get(id(item), owners[depth - 1])]
        self._changes.append((len(self.chunks), owners[depth], owners[1]))

    def claim(self, depth: int, value: object) -> None:
        if self._owners[depth] == self._owners[depth - 1]:
            self.enter(depth, value)

    def turns(self) -> dict[int, list[Stretch]]:
        offsets = [0, *accumulate(map(len, self.chunks))]
        turns: dict[int, list[Stretch]] = {}
        for (first, owner, outer), (last, _, _) in pairwise(self._changes):
            start, end = offsets[first], offsets[last]
            if owner is None or start == end:
                continue
            if owner in turns and turns[owner][-1].end == start:
                turns[owner][-1].end = end
            else:
                turns.setdefault(owner, []).append(Stretch(start, end))
            if outer != owner and outer in turns:
                turns[outer][-1].is_interrupted = True
        return turns


class _Tracing(NodeTransformer):
    """Adds the trace's calls, which write nothing. They are filters, since those pass the sandbox ten times faster."""

    def __init__(self) -> None:
        self._depth = 0

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        if loop.recursive:
            return [loop]
        self._depth += 1
        loop.body = self.generic_visit(nodes.Scope(loop.body)).body  # type: ignore[attr-defined]
        loop.body.insert(0, self._call("enter", loop.target))
        leave = self._call("enter")  # with no message, which hands the text back to the outer loop
        self._depth -= 1
        return [loop, leave]

    def visit_Assign(self, assignment: nodes.Assign) -> list[nodes.Node]:
        return [assignment, self._call("claim", assignment.target)] if self._depth else [assignment]

    def _unchanged(self, node: nodes.Node) -> nodes.Node:
        """Leave a block untraced, because Jinja gathers its output before any of it is written."""
        return node

    visit_Macro = visit_AssignBlock = visit_CallBlock = visit_FilterBlock = _unchanged

    def _call(self, name: str, target: nodes.Node | None = None) -> nodes.Node:
        value = nodes.Name(target.name, "load") if isinstance(target, nodes.Name) else nodes.Const(None)
        trace = nodes.Name(_TRACE, "load")
        return nodes.ExprStmt(nodes.Filter(trace, name, [nodes.Const(self._depth), value], [], None, None), lineno=1)


class _Generation(Extension):
    """Accepts `{% generation %}`, and ignores it."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Dict:
    """Jinja's `dict`, without the methods such as `dict.update` that the class itself would lend a template."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _Namespace(Namespace):
    """Jinja's `namespace`, without names that start with `_`: Python looks some special methods up on the object."""

    def __init__(self, /, *arguments: Any, **values: object) -> None:
        super().__init__()
        for name, value in dict(*arguments, **values).items():
            _Namespace.__setitem__(self, name, value)

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name!r}")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
