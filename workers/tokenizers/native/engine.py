"""The kernel as an engine: prepares a tokenizer once, and lends the kernel the reference's normalizer."""

import unicodedata
from collections.abc import Callable
from functools import partial

import numpy as np

from tokenmill.core.columns import Column
from tokenmill.workers.kernel import Callback, Encoder
from tokenmill.workers.kernel.tables import Model, Normalizing, Splitter
from tokenmill.workers.tokenizers.cache_entry import CacheEntry
from tokenmill.workers.tokenizers.engine import Engine
from tokenmill.workers.tokenizers.native.characters import character_classes, with_spaces
from tokenmill.workers.tokenizers.native.vocabularies import drops_whitespace, prepare, spell
from tokenmill.workers.tokenizers.references import Defined, TokenizersReference

_DEFAULT_SETTINGS = {"splitter": Splitter.BY_PAIRS, "normalizing": Normalizing.NO_SEGMENT}


class Kernel(Engine):
    """Making one raises ValueError, with the reason, for a tokenizer that the kernel cannot run."""

    name = "kernel"

    def __init__(self, reference: Defined) -> None:
        entry = CacheEntry(["vocabulary", reference.hash_of_all, unicodedata.unidata_version], [reference.name])
        vocabulary = _DEFAULT_SETTINGS | entry.get(partial(prepare, reference))
        tables = {name: table for name, table in vocabulary.items() if isinstance(table, np.ndarray)}
        settings = {name: setting for name, setting in vocabulary.items() if name not in tables}
        normalize = _normalizer(reference, settings)
        if settings["splitter"] != Splitter.BY_PAIRS or settings["normalizing"] == Normalizing.THOSE_THAT_CHANGE:
            characters = character_classes()
            tables["classes"] = characters["classes"]
            if settings["splitter"] == Splitter.GPT_2_AFTER_DIGITS:
                normalize = partial(_refusing, characters["late_digits"], normalize)
        spell_word: Callback = bytes  # the whole text has been normalized
        self._parses_special = True
        if isinstance(reference, TokenizersReference) and drops_whitespace(reference):
            asks_for_ids = settings["model"] == Model.ASK_PYTHON
            spell_word = partial(_ids_of, reference) if asks_for_ids else _on_bytes(partial(spell, reference))
            added = reference.added_token_settings
            self._parses_special = not any(token["special"] and token["normalized"] for token in added)
        self._encoder = Encoder(tables, settings, _on_bytes(normalize), spell_word)
        self.count_special_strings = self._encoder.count_special_strings

    def encode(self, text: str, parse_special: bool) -> bytearray:
        self._check_mode(parse_special)
        return self._encoder.encode(text.encode(), parse_special)

    def encode_batch(self, texts: Column, parse_special: bool) -> Column:
        self._check_mode(parse_special)
        return self._encoder.encode_batch(texts, parse_special)

    def _check_mode(self, parse_special: bool) -> None:
        if parse_special and not self._parses_special:
            raise ValueError("its special tokens are found only after normalizing")


def _normalizer(reference: Defined, settings: dict[str, float]) -> Callable[[str], str]:
    if settings["normalizing"] == Normalizing.EVERY_SEGMENT:
        return lambda text: with_spaces(reference.normalize(text))
    if not (isinstance(reference, TokenizersReference) and settings["model"] == Model.BYTE_BPE):
        return with_spaces
    if not reference.steps("normalizer"):
        return str
    if reference.prepare:
        return partial(unicodedata.normalize, "NFC")
    # Python's Unicode is the newer, and what it leaves alone an older one does too.
    return lambda text: text if unicodedata.is_normalized("NFC", text) else reference.normalize(text)


def _ids_of(reference: Defined, word: bytes) -> bytes:
    return np.array(reference.encode(word.decode(), False), np.int32).tobytes()


def _refusing(characters: str, normalize: Callable[[str], str], text: str) -> str:
    if any(character in text for character in characters):
        raise ValueError("a character on which the reference's own steps differ")
    return normalize(text)


def _on_bytes(function: Callable[[str], str]) -> Callback:
    return lambda text: function(text.decode()).encode()
