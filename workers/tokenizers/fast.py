"""The fast engine for byte-level BPE."""

import os
from collections.abc import Sequence
from itertools import filterfalse
from unicodedata import category

import numpy as np
from fastokens import Tokenizer

from tokenmill.core.columns import Column
from tokenmill.workers.tokenizers.engine import Engine

# From 64 KB of text the engine may start a thread pool, which would hang the children of a later fork.
_MAX_CHARS_BEFORE_FORK = 15_000
_ASCII = bytes(range(128))


class Fastokens(Engine):
    """The fastokens library. If the model's pattern has no Unicode classes, it `knows_all_characters`."""

    name = "fastokens"
    chars_per_call = 1 << 16  # its copies of the text and the ids then stay in the core's cache

    def __init__(self, loaded: Tokenizer, knows_all_characters: bool = False) -> None:
        self._encode_flat = loaded.encode_batch_flat
        self._knows_all_characters = knows_all_characters
        self._loading_process = os.getpid()

    def encode(self, text: str, parse_special: bool) -> bytes:
        if len(text) > _MAX_CHARS_BEFORE_FORK:
            self._check_forked()
        ids = self._encode_flat([text], False, not parse_special)[0]
        if not (text.isascii() or self._knows_all_characters):
            _check_assigned(text)
        return ids

    def encode_batch(self, texts: Sequence[str], parse_special: bool) -> Column:
        self._check_forked()
        ids, offsets = self._encode_flat(texts, False, not parse_special)
        if not self._knows_all_characters:
            for text in filterfalse(str.isascii, texts):
                _check_assigned(text)  # second, since the engine leaves each text's UTF-8 with it
        bounds = np.frombuffer(offsets, np.int64)
        return Column(np.frombuffer(ids, np.int32), bounds[1:] - bounds[:-1])

    def _check_forked(self) -> None:
        if os.getpid() == self._loading_process:
            raise ValueError("threads must not start before the fork")


def _check_assigned(text: str) -> None:
    """Refuse a code point that Python's tables lack, since engines learn new characters at different times."""
    rest = text.encode().translate(None, _ASCII).decode()
    if not (rest.isprintable() or "".join(rest.split()).isprintable()) and "Cn" in map(category, set(rest)):
        raise ValueError("an unassigned code point")
