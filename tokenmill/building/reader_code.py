"""A hash of a user's reader, by which a resume knows that its code has changed.

It follows the class to the helpers and constants that it names. Hashing its file would not do: a notebook has
none, and a script's also holds the flags that one edits in order to resume.
"""

import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from xxhash import xxh3_64_hexdigest

_NO_BEARING_ON_OUTPUT = re.compile(r"PATH|assert_str|(TASK|DONE)_QUEUE_LIMIT|__(?!init__|call__)\w+__")
_PLAIN = (str, bytes, int, float, type(None), PurePath, re.Pattern)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def hash_reader_code(reader_class: type) -> str | None:
    """None for a built-in corpus."""
    classes = [base for base in reader_class.__mro__[:-1] if not base.__module__.startswith("tokenmill.")]
    seen: set[int] = set()
    parts = [part for base in classes for part in _members(base, seen)]
    return xxh3_64_hexdigest("\0".join(parts).encode(errors="replace")) if classes else None


def _members(owner: type, seen: set[int]) -> Iterator[str]:
    seen.add(id(owner))
    for name, value in sorted(vars(owner).items()):
        if not _NO_BEARING_ON_OUTPUT.fullmatch(name):
            yield name
            value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
            yield from _function(value, seen) if isinstance(value, FunctionType) else _parts(value, seen)


def _parts(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield value.pattern if isinstance(value, re.Pattern) and isinstance(value.pattern, str) else repr(value)
    elif isinstance(value, set | frozenset):
        yield from sorted("".join(_parts(item, seen)) for item in value)
    elif isinstance(value, CodeType):
        yield from [value.co_code.hex(), *value.co_names, *_parts(value.co_consts, seen)]
    elif isinstance(value, tuple):
        yield from (part for item in value for part in _parts(item, seen))
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, list | dict):
            yield from _parts(tuple(value.items() if isinstance(value, dict) else value), seen)
        elif not _is_users(value):
            return
        elif isinstance(value, ModuleType):
            yield Path(str(value.__file__)).read_text(errors="replace")
        elif isinstance(value, type):
            yield from _members(value, seen)
        elif isinstance(function := inspect.unwrap(value), FunctionType):
            yield from _function(function, seen)
        else:
            yield from _parts(type(value), seen)


def _function(function: FunctionType, seen: set[int]) -> Iterator[str]:
    """Bytecode ignores comments and layout, but differs between versions of Python."""
    yield from _parts((function.__code__, function.__defaults__), seen)
    for name in _names(function.__code__):
        yield from _parts(function.__globals__.get(name), seen)
    for cell in function.__closure__ or ():
        if cell != type(cell)():  # not empty
            yield from _parts(cell.cell_contents, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()


def _is_users(value: Any) -> bool:
    module = value if isinstance(value, ModuleType) else sys.modules.get(getattr(value, "__module__", None) or "")
    if module is None or module.__name__.partition(".")[0] == "tokenmill":
        return False
    file = getattr(module, "__file__", None)
    return not file.startswith(_LIBRARIES) if file else module.__name__ == "__main__" and module is not value
