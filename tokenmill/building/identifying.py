"""Works out a build's identity from its reader, tokenizer and inputs.

A reader in a file of its own is known by that file and the user's modules that it imports. That would not do
for a notebook, which has no file, or for a script, which also holds the flags that one edits in order to resume.
There the class is followed to the functions and values that it names.
"""

import ast
import dataclasses
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from types import BuiltinMethodType, CodeType, FunctionType, ModuleType, SimpleNamespace

from msgspec import structs
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from tokenmill.core.settings import Settings
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.filters.classify import model_file
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.tokenizers.loading import command_ids, encode_with, vocabulary_size
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.identity import BuildIdentity, TokenizerRecord

_PROBE = "The mill's wheel turned 1,024 times."

_NO_BEARING_ON_OUTPUT = re.compile(r"PATH|assert_str|(TASK|DONE)_QUEUE_LIMIT|__(?!init__|call__)\w+__")
_PLAIN = (str, bytes, int, float, type(None), PurePath)
_LIBRARY_FILE = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}/|.*/(site|dist)-packages/")


def identify(rule: ReaderRule) -> BuildIdentity:
    """Return a build's identity without its inputs."""
    settings, parses = rule.settings, getattr(rule.reader.tokenizer, "parse_special_tokens", False)
    return BuildIdentity(
        tokenizer=None if rule.tokenizer is None else record_of(rule.tokenizer),
        settings=replace(settings, special_tokens="parse" if parses else "text"),
        reader_code=hash_reader_code(type(rule.reader)),
        lang_model_hash=_hash_of_models(settings),
        forced_resumes=[],
        skipped={},
        exclude=list(rule.input_options.skip_rule.exclude),
    )


def with_inputs(identity: BuildIdentity, inputs: Inputs) -> BuildIdentity:
    return structs.replace(
        identity,
        skipped=inputs.skipped,
        shard_range=inputs.shard_range,
        accepts_other_code=bool(inputs.shard_range and identity.settings.force_resume),
        inputs=[file.record() for file in inputs.files],
    )


def _hash_of_models(settings: Settings) -> str | None:
    hashes = []
    for name, model in settings.models.items():
        file = model_file(model)
        own = InputFile(str(file), "", file.stat().st_size).hash_of_ends() if file.is_file() else model
        hashes.append(f"{name}={own}" if name in settings.classify else str(own))
    return " ".join(hashes) or None


def record_of(tokenizer: object) -> TokenizerRecord:
    if isinstance(tokenizer, Tokenizer):
        reference = tokenizer.reference
        file = next(iter(reference.files), None)
        record = TokenizerRecord(tokenizer.name, len(tokenizer), reference.fingerprint, file, tokenizer.roles)
        if any(name in str(tokenizer.chat_template) for name in ("eos_token", tokenizer.roles.get("eos", "eos_token"))):
            record.eos_ends_turns = True
        return record
    record = TokenizerRecord(type(tokenizer).__name__, vocabulary_size(tokenizer), None)
    if role_ids := command_ids(tokenizer):
        record.role_ids, record.vocab_size = role_ids, max(record.vocab_size, max(role_ids.values()) + 1)
    with suppress(Exception):  # a user's own object can be known only by its answers
        record.fingerprint = xxh3_128_hexdigest(repr([record.name, encode_with(tokenizer, _PROBE)]).encode())
    return record


def hash_reader_code(reader_class: type) -> str | None:
    """Return a hash of a reader's code, or None for a built-in corpus."""
    classes = [base for base in reader_class.__mro__[:-1] if not _is_in_tokenmill(base.__module__)]
    seen: set[object] = set()
    parts = [part for base in classes for part in _class(base, seen)]
    return xxh3_64_hexdigest("\0".join(parts).encode(errors="replace")) if classes else None


def _class(owner: type, seen: set[object]) -> Iterator[str]:
    seen.add(id(owner))
    module = sys.modules.get(owner.__module__)
    file = getattr(module, "__file__", None) or ""
    if owner.__module__ != "__main__" and file.endswith(".py") and getattr(module, owner.__name__, None) is owner:
        yield from _source(Path(file), seen)
        return
    for name, value in sorted(vars(owner).items()):
        if not _NO_BEARING_ON_OUTPUT.fullmatch(name):
            yield name
            yield from _function(value, seen) if isinstance(value, FunctionType) else _value(value, seen)


def _source(file: Path, seen: set[object]) -> Iterator[str]:
    """Yield a file's code without comments and layout, and that of the user's modules that it imports."""
    if file in seen:
        return
    seen.add(file)
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and _NO_BEARING_ON_OUTPUT.fullmatch(ast.unparse(node.targets[0])):
            node.value = ast.Constant(None)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix, level = (f"{node.module or ''}.", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
            for alias in node.names:
                yield from _imported(prefix + alias.name, [str(file.parents[level - 1])] if level else None, seen)
    yield ast.unparse(tree)


def _imported(name: str, folders: list[str] | None, seen: set[object]) -> Iterator[str]:
    """Yield the code of each of the user's modules along a dotted name, without importing them."""
    for part in filter(None, name.split(".")):
        spec = None if folders is None and _is_in_tokenmill(part) else PathFinder.find_spec(part, folders)
        if spec is None or _LIBRARY_FILE.match(spec.origin or ""):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield from _source(Path(spec.origin), seen)
        folders = list(spec.submodule_search_locations or ())


def _value(value: object, seen: set[object]) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, set | frozenset):
        yield from sorted("".join(_value(item, seen)) for item in value)
    elif isinstance(value, tuple):
        yield from ["(", *(part for item in value for part in _value(item, seen)), ")"]
    elif isinstance(value, CodeType):  # bytecode has no comments, but differs between versions of Python
        yield from [value.co_code.hex(), *value.co_names, *_value(value.co_consts, seen)]
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, ModuleType):
            yield from _imported(value.__name__, None, seen)
        elif isinstance(value, type):
            yield from _class(value, seen) if _is_users(value) else ()
        elif isinstance(value, FunctionType) and _is_users(value):
            yield from _function(value, seen)
        else:
            yield from _value(_ingredients(value), seen)


def _ingredients(value: object) -> tuple[object, ...]:
    if isinstance(value, list | dict):
        return tuple(value.items() if isinstance(value, dict) else value)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, BuiltinMethodType) or inspect.ismethod(value):
        return value.__name__, value.__self__
    if isinstance(value, property | cached_property):
        return (value.fget if isinstance(value, property) else value.func,)
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
        return type(value), *getattr(value, "__dict__", {}).items()
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    return type(value), getattr(value, "__dict__", {}).get("__wrapped__")


def _function(function: FunctionType, seen: set[object]) -> Iterator[str]:
    yield from _value((function.__code__, function.__defaults__, function.__kwdefaults__), seen)
    for name in _names(function.__code__):
        yield from _value(function.__globals__[name], seen) if name in function.__globals__ else ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield from _value(cell.cell_contents, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()


def _is_users(value: type | FunctionType) -> bool:
    file = getattr(sys.modules.get(value.__module__), "__file__", None)
    if not file:
        return value.__module__ == "__main__"
    return not (_is_in_tokenmill(value.__module__) or _LIBRARY_FILE.match(file))


def _is_in_tokenmill(module: str) -> bool:
    return module.partition(".")[0] == "tokenmill"
