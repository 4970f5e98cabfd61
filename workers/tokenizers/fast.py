"""fastokens: the engine for byte-level BPE with a pattern that the kernel lacks, such as DeepSeek's."""

import os
from itertools import filterfalse, pairwise
from unicodedata import category, is_normalized

import numpy as np
from fastokens import Tokenizer

from tokenmill.core.columns import Column, bounds_of, steps, texts_in
from tokenmill.workers.tokenizers.engine import Engine
from tokenmill.workers.tokenizers.references import TokenizersReference

# From 64 KB of text the engine may start a thread pool, which would hang the children of a later fork.
_MAX_CHARS_BEFORE_FORK = 15_000
_BYTES_PER_CALL = 1 << 16  # its copies of the text and the ids then stay in the core's cache
_ASCII = bytes(range(128))


class Fastokens(Engine):
    """The fastokens library."""

    name = "fastokens"

    def __init__(self, reference: TokenizersReference) -> None:
        os.environ["FASTOKENS_BPE_THREADS"] = "1"  # read once, at the first call
        self._encode_flat = Tokenizer.from_json_str(reference.definition).encode_batch_flat
        self._has_nfc = {"type": "NFC"} in reference.steps("normalizer")
        self._loading_process = os.getpid()

    def encode(self, text: str, parse_special: bool) -> bytes:
        if len(text) > _MAX_CHARS_BEFORE_FORK:
            self._check_forked()
        ids = self._encode_flat([text], False, not parse_special)[0]
        if not text.isascii():
            self._check_characters(text)
        return ids

    def encode_batch(self, texts: Column, parse_special: bool) -> Column:
        self._check_forked()
        strings, cuts = texts_in(texts), steps(bounds_of(texts.lengths), _BYTES_PER_CALL).tolist()
        parts = [strings[start:stop] for start, stop in pairwise(cuts)] or [[]]
        return Column.joined([self._encode_some(part, parse_special) for part in parts])

    def _encode_some(self, texts: list[str], parse_special: bool) -> Column:
        for text in filterfalse(str.isascii, texts):
            self._check_characters(text)
        ids, offsets = self._encode_flat(texts, False, not parse_special)
        bounds = np.frombuffer(offsets, np.int64)
        return Column(np.frombuffer(ids, np.int32), bounds[1:] - bounds[:-1])

    def _check_forked(self) -> None:
        if os.getpid() == self._loading_process:
            raise ValueError("threads must not start before the fork")

    def _check_characters(self, text: str) -> None:
        """Refuse what depends on the version of Unicode, since engines learn new characters at different times."""
        rest = text.encode().translate(None, _ASCII).decode()
        if not (rest.isprintable() or "".join(rest.split()).isprintable()) and "Cn" in map(category, set(rest)):
            raise ValueError("an unassigned code point")
        if self._has_nfc and not is_normalized("NFC", text):
            raise ValueError("a text that NFC changes")
