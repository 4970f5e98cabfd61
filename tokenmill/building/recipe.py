"""All that decides a store's bytes, and how two such recipes differ."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from tokenmill.building.reader_code import hash_reader_code
from tokenmill.corpora.formats.discovery import InputFile, Inputs
from tokenmill.corpora.language import language_model_file
from tokenmill.corpora.reader import DataReader
from tokenmill.corpora.registry import corpus_name
from tokenmill.workers.tokenizers.loading import vocabulary_size
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.errors import TokenmillError, printable
from tokenmill.writers.field import type_name

Recipe = dict[str, Any]  # a manifest is one too

_FOREIGN_PROBE = "The mill's wheel turned 1,024 times."
_MAX_NAMED_FILES = 5


def make_recipe(reader: DataReader, inputs: Inputs, dtype: np.dtype[Any]) -> Recipe:
    options = reader._options
    model = options.lang_model and os.fspath(options.lang_model)
    settings = {
        "corpus": corpus_name(type(reader)),
        **{name: value for name, value in vars(options).items() if name not in ("max_bad_rows", "skip_bad_files")},
        "sample": dict(sorted(options.sample.items())),
        "lang_model": model,
        "train_on": "last" if options.train_on == "last" else None,
        **reader._resolved_settings,
        "special_tokens": "parse" if getattr(reader.tokenizer, "parse_special_tokens", False) else "text",
        "dtype": type_name(dtype),
    }
    file = language_model_file(model) if model else None
    return {
        "tokenizer": _describe_tokenizer(reader.tokenizer) if reader.tokenize else None,
        "settings": settings,
        "reader_code": hash_reader_code(type(reader)),
        "lang_model_hash": InputFile(str(file), "", file.stat().st_size).hash_of_ends()
        if file and file.is_file()
        else model,
        "forced_resumes": [],
        "skipped": inputs.skipped,
        **({"share": inputs.share.to_json()} if inputs.share else {}),
        "inputs": list(map(describe_input, inputs.files)),
    }


def describe_input(file: InputFile) -> dict[str, Any]:
    return {**file._asdict(), "hash": file.hash_of_ends()}


def _describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    name, fingerprint, file, roles = type(tokenizer).__name__, None, None, {}
    if isinstance(tokenizer, Tokenizer):
        name, fingerprint, roles = tokenizer.name, tokenizer.reference.fingerprint, tokenizer.roles
        file = next(iter(tokenizer.reference.files), None)
    else:
        with suppress(Exception):  # of a user's own object, its answers are all that can be known
            ids = DataReader._encode(_FOREIGN_PROBE, tokenizer)
            fingerprint = xxh3_128_hexdigest(repr([name, ids]).encode())
    size = vocabulary_size(tokenizer)
    return {"name": name, "vocab_size": size, "fingerprint": fingerprint, "file": file, "roles": roles}


def changed_settings(old: Recipe, new: Recipe, statistics: dict[str, Any]) -> Iterator[str]:
    """What would make the rest of a store unlike its beginning, the reader's code aside."""
    tokenizers = [recipe["tokenizer"] or {"name": "none", "fingerprint": "none"} for recipe in (old, new)]
    if tokenizers[0]["fingerprint"] != tokenizers[1]["fingerprint"]:
        yield f"the tokenizer was {tokenizers[0]['name']}, and {tokenizers[1]['name']} now gives other ids"
    if old["lang_model_hash"] != new["lang_model_hash"]:
        yield "the language model (--lang-model) is another"
    for name, value in new["settings"].items():
        before = old["settings"].get(name)
        # A limit that no row has met yet can be raised, and that is the cure for the first row to meet it.
        is_harmless = name == "max_row_mb" and value > before and "too_large" not in statistics["rows"]["bad"]
        if value != before and name == "chat_template":
            yield "the chat template is another"
        elif value != before and name != "lang_model" and not is_harmless:
            yield f"--{name.replace('_', '-')} was {before!r}, and is now {value!r}"


def changed_inputs(old: Recipe, new: Recipe) -> Iterator[str]:
    if any(file["hash"] is None for file in [*old["inputs"], *new["inputs"]]):
        yield "stdin, a pipe or a URL of unknown size cannot resume: there is no telling what it held"
        return
    before, now = ([(file["name"], file["size"], file["hash"]) for file in recipe["inputs"]] for recipe in (old, new))
    gone, come = ({name for name, *_ in Counter(one) - Counter(other)} for one, other in [(before, now), (now, before)])
    for what, names in [("has changed", gone & come), ("is missing", gone - come), ("is new", come - gone)]:
        yield from (f"the input {printable(name)} {what}" for name in sorted(names)[:_MAX_NAMED_FILES])
        if len(names) > _MAX_NAMED_FILES:
            yield f"and so for {len(names) - _MAX_NAMED_FILES:,} more inputs"
    if before != now and not (gone or come):
        yield "the inputs are in another order"


def with_new_inputs(manifest: Recipe, recipe: Recipe) -> Recipe:
    """The recipe of an append: the store's own inputs, and then those that it does not hold yet."""

    def identity(file: dict[str, Any]) -> tuple[Any, ...]:
        return os.path.basename(file["name"]), file["size"], file["hash"]  # a folder's file may now be named alone

    held = Counter(identity(file) for file in manifest["inputs"] if file["hash"])
    held_paths = {os.path.abspath(file["path"]) for file in manifest["inputs"] if file["hash"] and file["rows"]["read"]}
    namesakes = defaultdict(list)
    for file in manifest["inputs"]:
        namesakes[os.path.basename(file["name"])].append(file)
    fresh = []
    # Those at a known path claim their match first, or a twin elsewhere would take it.
    for file in sorted(recipe["inputs"], key=lambda file: os.path.abspath(file["path"]) not in held_paths):
        if held[identity(file)]:
            held[identity(file)] -= 1
        elif file["hash"] and (
            os.path.abspath(file["path"]) in held_paths
            or any(_has_grown(old, file) for old in namesakes[os.path.basename(file["name"])] if held[identity(old)])
        ):
            raise TokenmillError(
                f"{printable(file['path'])} has changed since the store took it in, and appending it would repeat "
                "rows. Put new rows in a new file and --exclude this one, or build again with --overwrite."
            )
        else:
            fresh.append(file)
    inputs = [{key: file[key] for key in (*InputFile._fields, "hash")} for file in manifest["inputs"]] + fresh
    return {**recipe, "inputs": inputs, "skipped": {**manifest["skipped"], **recipe["skipped"]}}


def _has_grown(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether `new` begins with all of `old`, wherever it lies now."""
    if not (old["rows"]["read"] and old["size"] < new["size"]):
        return False
    return InputFile(new["path"], new["name"], old["size"]).hash_of_ends() == old["hash"]
