"""What the engine knows about readers. It is kept here and not on them, so that a subclass may use any name."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar, cast

from tokenmill.core.settings import Settings
from tokenmill.workers.inputs.formats.row_format import BLANK, Row
from tokenmill.workers.outcomes import Dropped, Kept, Sample
from tokenmill.workers.rule import Context

Reader = Any  # a DataReader. Its class lies in the layer above, and a subclass may give any member any type
ReaderClass = TypeVar("ReaderClass", bound=type)


class Traits(NamedTuple):
    """What the engine must know about one of our reader classes, and so about its subclasses."""

    gives: Literal["anything", "prompts", "documents", "masks"] = "anything"
    flags: tuple[str, ...] = ()  # the settings that mean something for this corpus and not for all
    reads_arrays: bool = False  # a row may be a JSON array
    takes_bare_text: bool = False  # its document is the string at --text-key, as it is
    keeps_empty: bool = False  # an empty document is a sample
    optional_keys: tuple[str, ...] = ()  # of its COLUMNS, those that a whole corpus may lack
    filters_language: bool = False  # it applies --lang itself
    prepare: Callable[[Reader], None] | None = None  # runs after `__init__`, before any work


@dataclass(slots=True)
class RowNotes:
    """What a reader has said about the row at hand, apart from what it returned."""

    drop: Dropped | None = None
    source: object = None
    prompt: str | None = None  # of all its samples, which have masks

    def outcome(self, samples: Sequence[str | Sample]) -> Kept | Dropped:
        """Return the outcome of the row, given the samples that the reader made of it."""
        source = str(self.source) if self.source else None
        for sample in cast(Sequence[Sample], samples) if self.prompt else ():
            sample.prompt_text = self.prompt
        if samples:
            return Kept(samples, source)
        return Dropped(self.drop.reason, self.drop.source or source) if self.drop else Dropped("no_samples", source)


@dataclass(slots=True)
class ReaderState:
    """The engine's state for one reader."""

    settings: Settings = field(default_factory=Settings)
    has_input: bool = False  # the caller has named one, so `PATH` does not matter
    context: Context = field(default_factory=Context)
    notes: RowNotes = field(default_factory=RowNotes)
    last_given: tuple[Row, Row] = (BLANK, BLANK)  # to GLM's worker loop, and the unparsed row behind it
    prepared: Any = None  # what the corpus's `prepare` has made


_TRAITS: dict[type, Traits] = {}
_STATES: dict[int, ReaderState] = {}  # by identity, since a reader need not be hashable


def traits(**changes: object) -> Callable[[ReaderClass], ReaderClass]:
    """Declare how a reader class's traits differ from its base's."""

    def declare(reader_class: ReaderClass) -> ReaderClass:
        _TRAITS[reader_class] = traits_of(reader_class)._replace(**changes)  # type: ignore[arg-type]
        return reader_class

    return declare


def traits_of(reader_class: type) -> Traits:
    return next((_TRAITS[base] for base in reader_class.__mro__ if base in _TRAITS), Traits())


def state_of(reader: Reader) -> ReaderState:
    try:
        return _STATES[id(reader)]
    except KeyError:
        weakref.finalize(reader, _STATES.pop, id(reader))
        return _STATES.setdefault(id(reader), ReaderState())


def new_reader(reader_class: type, settings: Settings, has_input: bool) -> Reader:
    """Return a reader that has its settings before `__init__` runs, since a subclass's own may not pass them on."""
    reader: Reader = reader_class.__new__(reader_class)  # type: ignore[call-overload]
    state = state_of(reader)
    state.settings, state.has_input = settings, has_input
    return reader


def is_ours(member: object) -> bool:
    return str(getattr(member, "__module__", "")).startswith("tokenmill.")


def is_set_by_user(reader: Reader, name: str) -> bool:
    """Tell whether the reader, or a class of a user's that it comes from, has an attribute of this name."""
    return name in vars(reader) or any(name in vars(base) for base in type(reader).__mro__ if not is_ours(base))


def overrides(reader: Reader, *methods: str) -> bool:
    """Tell whether a user has replaced any of these methods, in a subclass or by assigning to a class of ours."""
    return any(is_set_by_user(reader, name) or not is_ours(getattr(reader, name, is_ours)) for name in methods)
