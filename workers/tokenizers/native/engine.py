"""The kernel as an engine: prepares a tokenizer once, and lends the kernel the reference's normalizer."""

import unicodedata
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column
from tokenmill.workers.kernel import Callback, Encoder
from tokenmill.workers.kernel.tables import Model, Normalizing, Splitter
from tokenmill.workers.tokenizers.engine import Engine
from tokenmill.workers.tokenizers.makers import PreparingReference
from tokenmill.workers.tokenizers.native.byte_level import prepare_byte_level
from tokenmill.workers.tokenizers.native.characters import character_classes, with_spaces
from tokenmill.workers.tokenizers.native.llama_style import prepare_llama_style, prepare_sentencepiece
from tokenmill.workers.tokenizers.native.prepared import Prepared, prepared_once
from tokenmill.workers.tokenizers.native.within_words import (
    drops_whitespace,
    prepare_unigram,
    prepare_within_words,
    spell,
)
from tokenmill.workers.tokenizers.references import SentencePieceReference, TokenizersReference

Known = SentencePieceReference | TokenizersReference


class Kernel(Engine):
    """Making one raises ValueError, with the reason, for a tokenizer that the kernel cannot run."""

    name = "kernel"

    def __init__(self, reference: Known) -> None:
        made_from = [type(reference).__name__, reference.hash_of_all]
        tables, settings, notes = prepared_once(made_from, reference.name, partial(_prepare, reference))
        normalize = _normalizer(reference, notes.get("normalizer"))
        if settings["splitter"] != Splitter.BY_PAIRS or settings.get("normalizing") == Normalizing.THOSE_THAT_CHANGE:
            classes = character_classes()
            tables = tables | classes.tables
            if settings["splitter"] == Splitter.GPT_2_AFTER_DIGITS:
                normalize = partial(_refusing, classes.notes["late_digits"], normalize)
        self._parses_special = notes.get("parses_special", True)
        self._encoder = Encoder(tables, settings, _on_bytes(normalize), _speller(reference, settings))

    def encode(self, text: str, parse_special: bool) -> bytearray:
        self._check_mode(parse_special)
        return self._encoder.encode(text.encode(), parse_special)

    def encode_batch(self, texts: Column, parse_special: bool) -> Column:
        self._check_mode(parse_special)
        return self._encoder.encode_batch(texts, parse_special)

    def count_special_strings(self, texts: Column) -> NDArray[np.int64]:
        return self._encoder.count_special_strings(texts)

    def _check_mode(self, parse_special: bool) -> None:
        if parse_special and not self._parses_special:
            raise ValueError("its special tokens are found only after normalizing")


def _prepare(reference: Known) -> Prepared:
    if isinstance(reference, SentencePieceReference):
        return prepare_sentencepiece(reference)
    if drops_whitespace(reference):
        return prepare_within_words(reference)
    model = reference.model_settings
    if model["type"] != "BPE":
        return prepare_unigram(reference)
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ValueError("it marks the starts or the ends of words")
    is_byte_level = any(step["type"] == "ByteLevel" for step in reference.steps("pre_tokenizer"))
    if not (is_byte_level or model.get("byte_fallback")):
        raise ValueError("it is BPE with no tokens for bytes")
    return prepare_byte_level(reference) if is_byte_level else prepare_llama_style(reference)


def _normalizer(reference: Known, kind: str | None) -> Callable[[str], str]:
    match kind:
        case "nfc" if isinstance(reference, PreparingReference):
            return partial(unicodedata.normalize, "NFC")
        case "nfc":  # Python's Unicode is the newer, and what it leaves alone an older one does too
            return lambda text: text if unicodedata.is_normalized("NFC", text) else reference.normalize(text)
        case "reference":
            return lambda text: with_spaces(reference.normalize(text))
    return with_spaces if kind == "spaces" else str


def _speller(reference: Known, settings: dict[str, float]) -> Callback:
    if settings["model"] == Model.ASK_PYTHON:
        return lambda word: np.array(reference.encode(word.decode(), False), np.int32).tobytes()
    if isinstance(reference, TokenizersReference) and drops_whitespace(reference):
        return _on_bytes(partial(spell, reference))
    return bytes  # the whole text has been normalized


def _refusing(characters: str, normalize: Callable[[str], str], text: str) -> str:
    if any(character in text for character in characters):
        raise ValueError("a character on which the reference's own steps differ")
    return normalize(text)


def _on_bytes(function: Callable[[str], str]) -> Callback:
    return lambda text: function(text.decode()).encode()
