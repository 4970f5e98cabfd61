"""Runs the fast engine only where it gives the reference's ids.

A probe at the start decides whether it runs at all. A document that it has not been shown to get right goes
to the reference. Spot checks stop the run on any other difference.
"""

import os
import sys
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from tokenmill.workers.tokenizers.engine import Engine
from tokenmill.workers.tokenizers.fast import Fastokens
from tokenmill.workers.tokenizers.probes import first_disagreement, probe_texts
from tokenmill.workers.tokenizers.references import Reference, TokenizersReference
from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.field import Column

# The reference is some 70 times slower, so checking one character in 4,000 costs under 2% of the engine's time.
SPOT_CHECK_CHARS = 1_000
CHARS_BETWEEN_SPOT_CHECKS = 4_000_000
# From 64 KB of text the engine may start a thread pool, which would hang the children of a later fork.
_MAX_CHARS_BEFORE_FORK = 15_000
_SEEN_ASSIGNED = np.zeros(sys.maxunicode + 1, bool)


class EngineChoice(NamedTuple):
    engine: Engine
    why_not_fast: str | None


def choose_engine(reference: Reference) -> EngineChoice:
    if not (isinstance(reference, TokenizersReference) and reference.is_byte_level_bpe):
        return EngineChoice(reference, "the fast engine runs byte-level BPE only")
    try:
        with ThreadPoolExecutor(max_workers=1) as pool:
            loading = pool.submit(Fastokens, reference.definition)
            reference.encode("", False)  # loads the reference meanwhile
            fast = loading.result()
        differing = first_disagreement(fast, reference, probe_texts(reference.added_tokens), modes=(False, True))
    except ValueError as error:
        return EngineChoice(reference, f"the fast engine cannot run this tokenizer: {error}")
    if differing is not None:
        return EngineChoice(reference, f"the fast engine gives other ids for {differing[:40]!r}")
    return EngineChoice(Guard(fast, reference), None)


class Guard(Engine):
    def __init__(self, fast: Engine, reference: Engine) -> None:
        self.name = fast.name
        self._fast = fast
        self._reference = reference
        self._loading_process = os.getpid()
        self._chars_until_check = 0

    def encode(self, text: str, parse_special: bool) -> bytes | list[int]:
        length = len(text)
        if (text.isascii() or _is_assigned(text.encode())) and (length < _MAX_CHARS_BEFORE_FORK or self._is_forked()):
            self._chars_until_check -= length
            try:
                if self._chars_until_check < 0:
                    self._spot_check(text, parse_special)
                return self._fast.encode(text, parse_special)
            except ValueError:  # as for a byte that the vocabulary lacks, which the reference passes over
                pass
        return self._reference.encode(text, parse_special)

    def encode_batch(self, texts: Sequence[str], parse_special: bool) -> Column:
        if self._is_forked() and _is_assigned(b"".join(map(str.encode, filterfalse(str.isascii, texts)))):
            self._chars_until_check -= sum(map(len, texts))
            with suppress(ValueError):
                if self._chars_until_check < 0:
                    self._spot_check(texts[len(texts) // 2], parse_special)
                return self._fast.encode_batch(texts, parse_special)
        return super().encode_batch(texts, parse_special)

    def _is_forked(self) -> bool:
        return os.getpid() != self._loading_process

    def _spot_check(self, text: str, parse_special: bool) -> None:
        self._chars_until_check = CHARS_BETWEEN_SPOT_CHECKS
        sample = text[:SPOT_CHECK_CHARS]
        if first_disagreement(self._fast, self._reference, [sample], modes=[parse_special]) is not None:
            raise TokenmillError(
                f"The fast engine, {self.name}, and the reference tokenizer disagree on {sample!r}. "
                "Build again with --engine reference --overwrite, and please report this text."
            )


def _is_assigned(utf8: bytes) -> bool:
    """Engines learn new characters at different times. What Python's tables know, they all do."""
    data = np.frombuffer(utf8, np.uint8)
    code_points = np.frombuffer(data[data >= 0x80].tobytes().decode().encode("utf-32-le"), np.uint32)
    unseen = code_points[~_SEEN_ASSIGNED.take(code_points)]
    if any(unicodedata.category(chr(code_point)) == "Cn" for code_point in set(unseen.tolist())):
        return False
    _SEEN_ASSIGNED[unseen] = True
    return True
