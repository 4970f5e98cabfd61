"""How a step's options are declared. Its flags, its keys in a recipe, its record and its signature come from that."""

import inspect
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import wraps
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, Union, get_args, get_origin

from tokenmill.core.errors import UsageError

StrPath = str | os.PathLike[str]
JsonObject = dict[str, Any]
Signature = ParamSpec("Signature")
Declared = TypeVar("Declared", bound="Options")
Returned = TypeVar("Returned")
_DECLARED: dict[type, list["Option"]] = {}


class Option(NamedTuple):
    """One option. `kind` is its type as a flag or in a recipe, where Python may take more."""

    help: str = ""
    metavar: str | None = None
    kind: Any = None
    short: str | None = None
    least: int | None = None
    parse: Callable[[Any], Any] | None = None  # turns a flag's words into the keyword's value
    is_path: bool = False
    is_argument: bool = False
    is_recorded: bool = True  # it shapes the output
    is_in_recipe: bool = True  # and is not about one run alone
    name: str = ""
    default: Any = None

    @property
    def flag(self) -> str:
        return flag_of(f"no_{self.name}" if self.default is True else self.name)

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def is_repeatable(self) -> bool:
        return get_origin(self.kind) in (Sequence, Mapping)


def option(default: Any, metavar: str | None, help: str, **more: Any) -> Any:
    """Declare a field of `Options`. `more` are the further fields of an `Option`."""
    return field(default=default, metadata={"option": Option(help, metavar, **more)})


def run_option(default: Any, metavar: str | None, help: str, **more: Any) -> Any:
    """Declare an option that does not shape the output, and so may change from one run to the next."""
    return option(default, metavar, help, is_recorded=False, **more)


def argument(metavar: str, **more: Any) -> Any:
    """Declare the option that has no flag, and that Python requires."""
    return run_option(MISSING, metavar, "", is_argument=True, **more)


@dataclass(frozen=True)
class Options:
    """The base of each set of options. It checks what their declarations say."""

    def __post_init__(self) -> None:
        for each in declared(type(self)):
            value = getattr(self, each.name)
            if each.choices and value not in (*each.choices, each.default):
                raise UsageError(f"{each.name} is one of {', '.join(each.choices)}; not {value!r}.")
            if each.least is not None and value is not None and value < each.least:
                raise UsageError(f"{each.flag} must be at least {each.least}.")

    @classmethod
    def of(cls: type[Declared], other: object, **changes: Any) -> Declared:
        """Take these options from a larger set."""
        shared = {each.name: getattr(other, each.name) for each in fields(cls) if hasattr(other, each.name)}
        return cls(**shared | changes)

    def given(self, among: "type[Options] | None" = None) -> JsonObject:
        """Return the options that do not have their defaults."""
        values = ((each, getattr(self, each.name)) for each in declared(among or type(self)))
        return {each.name: value for each, value in values if not _is_default(value, each.default)}

    def record(self) -> JsonObject:
        return {each.name: getattr(self, each.name) for each in declared(type(self)) if each.is_recorded}

    def _set(self, name: str, value: object) -> None:
        """Give an option the one spelling in which it is compared and recorded."""
        object.__setattr__(self, name, value)

    def _set_whole(self, *names: str) -> None:
        for name in names:
            self._set(name, None if getattr(self, name) is None else operator.index(getattr(self, name)))


def declared(options: type[Options]) -> list[Option]:
    if options not in _DECLARED:
        _DECLARED[options] = [
            (own := each.metadata["option"])._replace(
                name=each.name, default=each.default, kind=own.kind or _without_none(each.type)
            )
            for each in fields(options)
        ]
    return _DECLARED[options]


def _without_none(kind: Any) -> Any:
    others = [each for each in get_args(kind) if each is not NoneType]
    return others[0] if get_origin(kind) in (Union, UnionType) and len(others) == 1 else kind


def _is_default(value: object, default: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return not value
    return value is default or (isinstance(value, str | int | float) and value == default)


def taking(
    options: Callable[Signature, Declared],
) -> Callable[[Callable[[Declared], Returned]], Callable[Signature, Returned]]:
    """Give a function of some options their signature, for editors, type checkers and `help`."""

    def decorate(function: Callable[[Declared], Returned]) -> Callable[Signature, Returned]:
        @wraps(function)
        def call(*arguments: Signature.args, **keywords: Signature.kwargs) -> Returned:
            return function(options(*arguments, **keywords))

        returned = inspect.signature(function).return_annotation
        call.__signature__ = inspect.signature(options).replace(return_annotation=returned)  # type: ignore[attr-defined]
        return call

    return decorate


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return the values of a repeatable option, of which one may be given bare."""
    return (value,) if isinstance(value, str | os.PathLike) else tuple(value or ())


def parse_weights(words: Iterable[str]) -> dict[str, float]:
    """Parse words of the form `NAME=NUMBER`, in which the name may have an `=` of its own."""
    weights = {}
    for word in words:
        name, _, number = word.rpartition("=")
        if not name or name in weights:
            raise ValueError(f"{name!r} is named twice" if name else f"{word!r} has no name and number")
        weights[name] = float(number)
    return weights
