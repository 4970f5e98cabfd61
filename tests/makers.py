"""The tokenizers of Meta, Qwen and Mistral: the files and the classes in their own wheels."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

FILES = {
    "Llama 3": ("llama_models", "llama3/tokenizer.model"),
    "Llama 4": ("llama_models", "llama4/tokenizer.model"),
    "Qwen": ("qwen_agent", "utils/qwen.tiktoken"),
    "tekken": ("mistral_common", "data/tekken_240911.json"),
}


class Maker(NamedTuple):
    encode: Callable  # of a text, and whether to parse special tokens
    special_tokens: dict
    size: int
    bos: int | None
    eos: int


def shipped(package, name):
    spec = importlib.util.find_spec(package)
    assert spec, f"scripts/test installs {package}, for the tokenizers inside it"
    return Path(spec.origin).parent / name


def mistral(module):
    if sys.version_info < (3, 11):
        pytest.skip("mistral-common needs Python 3.11")
    return importlib.import_module(f"mistral_common.{module}")


@functools.cache
def maker(name):
    path = shipped(*FILES[name])
    return {"Qwen": _qwen, "tekken": tekken}.get(name, _llama)(path)


def _llama(path):
    own = importlib.import_module(f"llama_models.{path.parent.name}.tokenizer").Tokenizer(path)

    def encode(text, parse=False):
        return own.encode(text, bos=False, eos=False, allowed_special="all" if parse else None)

    return Maker(encode, own.special_tokens, own.n_words, own.bos_id, own.eos_id)


def _qwen(path):
    # The package's own __init__ would import all of its agents.
    sys.modules.setdefault("qwen_agent", importlib.util.module_from_spec(importlib.util.find_spec("qwen_agent")))
    own = importlib.import_module("qwen_agent.utils.tokenization_qwen").tokenizer

    def encode(text, parse=False):
        return own.convert_tokens_to_ids(own.tokenize(text, allowed_special="all" if parse else set()))

    return Maker(encode, own.special_tokens, len(own), None, own.eod_id)


def tekken(path):
    own = mistral("tokens.tokenizers.tekken").Tekkenizer.from_file(path)
    special = {token["token_str"]: token["rank"] for token in own._all_special_tokens}
    special = {getattr(token, "value", token): rank for token, rank in special.items()}

    def encode(text, parse=False):
        """Mistral's class parses no special token: its callers put the ids between those of the texts."""
        found = [(text.index(token), token) for token in special if token in text] if parse else []
        if not found:
            return own.encode(text, bos=False, eos=False)
        before, token, after = text.partition(min(found)[1])
        return [*encode(before), special[token], *encode(after, parse)]

    return Maker(encode, special, own.n_words, own.bos_id, own.eos_id)
