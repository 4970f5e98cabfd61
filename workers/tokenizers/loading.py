"""Turns what a user names into a tokenizer, and that into a bundle which loads with no network or transformers."""

import json
import operator
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import JsonObject
from tokenmill.core.settings import EngineName, SpecialTokens
from tokenmill.workers.tokenizers import makers, pretrained
from tokenmill.workers.tokenizers.cache_entry import CacheEntry
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.references import (
    Reference,
    SentencePieceReference,
    TokenizersReference,
    TransformersReference,
    require_unicode,
    serialize,
)
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.disk.files import sync_file
from tokenmill.writers.disk.publishing import Publisher
from tokenmill.writers.store.names import ROLES_FILE

_FILE_SUFFIXES = (".json", ".model", ".tiktoken", ".txt")
_ORIGIN_FILE = "tokenmill_origin.json"


def load_tokenizer(
    name: str | os.PathLike[str], *, engine: EngineName = "auto", special_tokens: SpecialTokens = "text"
) -> Tokenizer:
    """Load a tokenizer from a Hub name, a model's folder or a file.

    The file is a `tokenizer.json`, a SentencePiece model, Meta's `tokenizer.model`, `qwen.tiktoken` or `tekken.json`.
    A special token's string in a text stays text, unless `special_tokens` is "parse".
    `engine="reference"` turns the fast engine off.
    """
    if engine not in ("auto", "reference"):
        raise UsageError(f"engine is 'auto' or 'reference', not {engine!r}.")
    if special_tokens not in ("text", "parse"):
        raise UsageError(f"special_tokens is 'text' or 'parse', not {special_tokens!r}.")
    name, path = os.fspath(name), Path(name)
    reference, roles, chat_template = _load_model(name)
    origin_file = (path if path.is_dir() else path.parent) / _ORIGIN_FILE
    if path.exists() and origin_file.exists():  # a bundle, which stands for the tokenizer that it copies
        origin = json.loads(origin_file.read_bytes())
        name, chat_template = origin.get("name", name), origin.get("chat_template", chat_template)
    return Tokenizer(name, reference, roles, engine == "auto", special_tokens == "parse", chat_template)


def _load_model(name: str) -> pretrained.Model:
    path = Path(name)
    if os.path.isfile(name):
        return *load_reference(path), None
    if os.path.isdir(name):
        file = pretrained.lone_file(path)
        if loaded := load_reference(file) if file else pretrained.load_vocabulary(path):
            return *loaded, pretrained.chat_template_in(path)
    elif name.startswith((".", "/")) or name.endswith(_FILE_SUFFIXES):
        raise TokenmillError(f"The tokenizer {name} does not exist. Check the path given to -t.")
    return pretrained.load_pretrained(name)


def as_tokenizer(tokenizer: object, engine: EngineName, special_tokens: SpecialTokens) -> object:
    """Load a name, apply the settings to one of ours, and leave any other object with `EncodeAsIds` as it is."""
    if isinstance(tokenizer, str | os.PathLike):
        return load_tokenizer(tokenizer, engine=engine, special_tokens=special_tokens)
    if isinstance(tokenizer, Tokenizer):
        return tokenizer.variant(parse_special_tokens=special_tokens == "parse", reference_only=engine == "reference")
    if not hasattr(tokenizer, "EncodeAsIds"):
        raise UsageError(
            f"A {type(tokenizer).__name__} has no EncodeAsIds. Give the tokenizer's name or path instead; "
            "`save_pretrained` makes a folder of a transformers tokenizer."
        )
    return tokenizer


def encode_with(tokenizer: Any, text: str, parse_special_tokens: bool = False) -> TokenIds:
    """Return the ids of a text from a tokenizer of ours, or from any object with `EncodeAsIds`."""
    if not text:
        return TokenIds.of(())
    if type(tokenizer) is Tokenizer:
        return tokenizer.encode(text, parse_special_tokens)
    require_unicode(text)
    result = tokenizer.EncodeAsIds(text)  # sentencepiece's own method of that name gives the bare list
    return TokenIds.of(getattr(result, "tokenization", result), text)


def vocabulary_size(tokenizer: object) -> int:
    """Return the number of tokens, or 0 for an object that does not say."""
    size = getattr(tokenizer, "num_tokens", 0)
    return size if isinstance(size, int) else 0


def command_ids(tokenizer: Any) -> dict[str, int]:
    """Return the ids of the start, end and padding tokens, for those that an object names with GLM's `get_command`."""
    ids = {}
    for role, command in {"bos": "ENC", "eos": "eos", "pad": "pad"}.items():
        with suppress(Exception):  # a user's own object may lack the method or the command, and say so in any way
            ids[role] = operator.index(tokenizer.get_command(command).Id)
    return {role: token_id for role, token_id in ids.items() if token_id >= 0}


def load_reference(path: Path) -> tuple[Reference, dict[str, str]]:
    """Load a tokenizer that is one file, whatever its name. Return it with its special tokens by role."""
    contents = path.read_bytes()
    if makers.is_ranks_file(contents):
        return makers.load_ranks(path, contents)
    if makers.is_tekken_file(contents):
        return makers.load_tekken(path, contents)
    is_json = contents.lstrip().startswith(b"{")
    try:
        if is_json:
            roles = path.with_name(ROLES_FILE)
            if roles.exists():  # a store's copy: saving it again would alter it
                return TokenizersReference(contents), json.loads(roles.read_bytes())
            saved = CacheEntry([contents], ["tokenizers"]).get(lambda: _saved_again(contents))
            return TokenizersReference(saved["definition"]), {}
        reference = SentencePieceReference(contents)
        return reference, reference.roles
    except Exception as error:  # `tokenizers` raises the base class
        if contents.startswith(b"version https://git-lfs"):
            raise TokenmillError(f"{path} is only a pointer of Git LFS. Fetch the file with `git lfs pull`.") from None
        if path.name.endswith("vocab.txt"):
            raise pretrained.lone_word_list(path) from None
        what = f"not a tokenizer.json: {error}" if is_json else "neither JSON, a SentencePiece model nor a ranks file"
        raise TokenmillError(
            f"{path} is {what}.\nIf it is one of a model's several files, give -t their folder."
        ) from None


def _saved_again(contents: bytes) -> JsonObject:
    from tokenizers import Tokenizer as Backend

    return {"definition": serialize(Backend.from_buffer(contents))}


def bundle_path(tokenizer: Tokenizer, home: Path) -> Path:
    """Return the path to give `load_tokenizer`. It holds a hash, so that no bundle changes under a running task."""
    contents = json.dumps([tokenizer.reference.fingerprint, tokenizer.roles, _origin(tokenizer)])
    folder = home / f"tokenizer-{xxh3_64_hexdigest(contents.encode())}"
    return folder if isinstance(tokenizer.reference, TransformersReference) else folder / min(tokenizer.reference.files)


def save_bundle(tokenizer: Tokenizer, home: Path) -> None:
    folder = home / bundle_path(tokenizer, home).relative_to(home).parts[0]
    Publisher(folder).settle()
    if (folder / _ORIGIN_FILE).exists():
        return
    publisher = Publisher(folder)
    with publisher.claimed(), publisher.staging() as stage:
        if isinstance(tokenizer.reference, TransformersReference):
            tokenizer.reference.save(stage)
        else:
            roles = {ROLES_FILE: json.dumps(tokenizer.roles).encode()}
            for name, contents in (tokenizer.reference.files | roles).items():
                (stage / name).write_bytes(contents)
        (stage / _ORIGIN_FILE).write_text(json.dumps(_origin(tokenizer)))
        files = [path for path in stage.rglob("*") if path.is_file()]
        for path in files:
            sync_file(path)
        publisher.publish([str(path.relative_to(stage)) for path in files], old=())


def _origin(tokenizer: Tokenizer) -> JsonObject:
    return {"name": tokenizer.name, "chat_template": tokenizer.chat_template}
