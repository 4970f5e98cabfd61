"""Runs the fast engine only where it gives the reference's ids.

A probe at the start decides whether it runs at all. A document that it has not been shown to get right goes
to the reference. Spot checks stop the run on any other difference.
"""

import os
import unicodedata
from typing import NamedTuple

from tokenmill.workers.tokenizers.probes import first_disagreement, probe_texts
from tokenmill.workers.tokenizers.references import Engine, Reference, TokenizersReference
from tokenmill.writers.errors import TokenmillError

# The reference is some 70 times slower, so checking one character in 4,000 costs under 2% of the engine's time.
SPOT_CHECK_CHARS = 1_000
CHARS_BETWEEN_SPOT_CHECKS = 4_000_000
# From 64 KB of text the engine may start a thread pool, which would hang the children of a later fork.
_MAX_CHARS_BEFORE_FORK = 15_000
_ASCII = bytes(range(128))


class EngineChoice(NamedTuple):
    engine: Engine
    why_not_fast: str | None


def choose_engine(reference: Reference) -> EngineChoice:
    if not (isinstance(reference, TokenizersReference) and reference.is_byte_level_bpe):
        return EngineChoice(reference, "the fast engine runs byte-level BPE only")
    try:
        fast = Fastokens(reference.definition)
        differing = first_disagreement(fast, reference, probe_texts(reference.added_tokens), modes=(False, True))
    except ValueError as error:
        return EngineChoice(reference, f"the fast engine cannot run this tokenizer: {error}")
    if differing is not None:
        return EngineChoice(reference, f"the fast engine gives other ids for {differing[:40]!r}")
    return EngineChoice(Guard(fast, reference), None)


class Fastokens:
    name = "fastokens"

    def __init__(self, definition: str) -> None:
        os.environ["FASTOKENS_BPE_THREADS"] = "1"  # read once, at the first call
        from fastokens import Tokenizer

        self._encode_flat = Tokenizer.from_json_str(definition).encode_batch_flat

    def encode(self, text: str, parse_special: bool) -> bytes:
        return self._encode_flat([text], False, not parse_special)[0]


class Guard:
    def __init__(self, fast: Engine, reference: Engine) -> None:
        self.name = fast.name
        self._fast = fast
        self._reference = reference
        self._loading_process = os.getpid()
        self._chars_until_check = 0

    def encode(self, text: str, parse_special: bool) -> bytes | list[int]:
        length = len(text)
        if (not text.isascii() and _has_unassigned(text)) or (
            length > _MAX_CHARS_BEFORE_FORK and os.getpid() == self._loading_process
        ):
            return self._reference.encode(text, parse_special)
        self._chars_until_check -= length
        try:
            if self._chars_until_check < 0:
                self._spot_check(text[:SPOT_CHECK_CHARS], parse_special)
            return self._fast.encode(text, parse_special)
        except ValueError:  # its regex engine has limits that the reference's has not
            return self._reference.encode(text, parse_special)

    def _spot_check(self, text: str, parse_special: bool) -> None:
        self._chars_until_check = CHARS_BETWEEN_SPOT_CHECKS
        if first_disagreement(self._fast, self._reference, [text], modes=[parse_special]) is not None:
            raise TokenmillError(
                f"The fast engine, {self.name}, and the reference tokenizer disagree on {text!r}. "
                "Build again with --engine reference --overwrite, and please report this text."
            )


def _has_unassigned(text: str) -> bool:
    """Engines learn new characters at different times. What Python's tables know, they all do."""
    beyond_ascii = text.encode().translate(None, _ASCII).decode()
    return not beyond_ascii.isprintable() and "Cn" in map(unicodedata.category, set(beyond_ascii))
