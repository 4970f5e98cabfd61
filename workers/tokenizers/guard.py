"""Runs a fast engine, the kernel or fastokens, only where it gives the reference's ids.

A probe at the start decides whether it runs at all. A document that it refuses goes to the reference.
Spot checks stop the run on any other difference.
"""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import filterfalse, pairwise
from typing import NamedTuple
from unicodedata import category, is_normalized

import numpy as np

from tokenmill.core.columns import Column, bounds_of, steps, texts_in
from tokenmill.core.errors import TokenmillError
from tokenmill.workers import kernel
from tokenmill.workers.tokenizers.cache_entry import CacheEntry
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.makers import PreparingEngine, cut_as_meta_does
from tokenmill.workers.tokenizers.native.engine import kernel_engine
from tokenmill.workers.tokenizers.references import Defined, Engine, Reference, TokenizersReference

# The reference is about 100 times slower, and one process checks for all workers.
SPOT_CHECK_CHARS = 1_000
BYTES_BETWEEN_SPOT_CHECKS = 16_000_000
# Loading the reference takes far longer than encoding less than this.
BYTES_BEFORE_FIRST_SPOT_CHECK = 1_000_000

# From 64 KB of text fastokens may start a thread pool, which would hang the children of a later fork.
_MAX_CHARS_BEFORE_FORK = 15_000
_BYTES_PER_CALL = 1 << 16  # its copies of the text and the ids then stay in the core's cache
_ASCII = bytes(range(128))

_MAX_ADDED_TOKENS = 64
_PROBES = [
    "",
    " ",
    "Hello, world! It's 9:41; they'VE said I'd pay $1,234,567.89 (or 100%)...",
    "  two leading,  two inner and three trailing   ",
    "line\nbreaks\r\nand\r\rreturns\n\n\n  indented\n\t\ttabs \n \n",
    "def f(x):\n        return x_1**2 / snake_case.CamelCase['k']  # https://a.b/c?d=e&f\n",
    "1 12 123 1234 12345678901234567890 3.14 \u0663\u0664\u0665 \u00b2\u00bd \u2167",
    " ".join(symbol * length for symbol in "-=._*" for length in (3, 7, 11, 33)),
    "1".join(" " * length for length in range(70)),
    "a" * 300 + " " * 70 + "\n" * 40,
    "caf\u00e9 cafe\u0301 \u1e69 s\u0323\u0307 \u212b \ufb01 \u0130\u0131 \u00df\u1e9e \u017f'S \u03a3\u03c2",
    "a\U00010efd\u0301 a\u0897\u0323 a\u1acf\u0323",  # marks of Unicode 15, 16 and 17, whose order NFC may not know
    "汉字，かなカナ。한글 \u1112\u1161\u11ab Кириллица العربية עברית हिन्दी ไทย",
    "\U0001f600 \U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1e9\U0001f1ea \u2764\ufe0f \U00020000",
    "\x00a\x1c\x1f\x7f\x85b\u00a0c\u00ad\u180e\u2003\u200b\u2028\u3000\ufeff\ufffd\ue000 \u2581d",
]


class SpotCheck(NamedTuple):
    """A text, and the ids that the fast engine gave it."""

    text: str
    parse_special: bool
    ids: list[int]


class Guard(Engine):
    """A fast engine with the reference behind it, for the texts that it refuses and for spot checks."""

    def __init__(self, fast: Engine, reference: Defined) -> None:
        self.name, self._fast, self._reference = fast.name, fast, reference
        self.kernel = fast if isinstance(fast, kernel.Encoder) else None
        prepare = reference.prepare if isinstance(reference, TokenizersReference) else None
        if prepare and (prepare is cut_as_meta_does or not self.kernel):  # the kernel normalizes for Qwen by itself
            self._fast = PreparingEngine(fast, prepare)
        self._bytes_until_check = BYTES_BEFORE_FIRST_SPOT_CHECK
        self.take_spot_check: Callable[[SpotCheck], None] = self.verify  # a worker hands them to another process

    def encode(self, text: str, parse_special: bool) -> bytes | bytearray | list[int]:
        self._bytes_until_check -= len(text)
        if self._bytes_until_check < 0:
            self._spot_check(text, parse_special)
        try:
            return self._fast.encode(text, parse_special)
        except ValueError:
            return self._reference.encode(text, parse_special)

    def encode_batch(self, texts: Column, parse_special: bool) -> Column:
        ids = self._encode_some(texts, parse_special)
        self._bytes_until_check -= len(texts.data)
        if self._bytes_until_check < 0 and len(texts.lengths):
            middle = texts.cut_at(len(texts.lengths) // 2)[1]
            start = middle.data[: min(middle.lengths[0], 4 * SPOT_CHECK_CHARS)]
            self._spot_check(start.tobytes().decode(errors="ignore"), parse_special)
        return ids

    def verify(self, check: SpotCheck) -> None:
        if check.ids != self._reference.encode(check.text, check.parse_special):
            raise TokenmillError(
                f"The fast engine, {self.name}, and the reference tokenizer disagree on {check.text!r}. "
                "Build again with --engine reference --overwrite, and please report this text."
            )

    def _encode_some(self, texts: Column, parse_special: bool) -> Column:
        try:
            return self._fast.encode_batch(texts, parse_special)
        except ValueError:
            if len(texts.lengths) < 2:
                return super().encode_batch(texts, parse_special)
        # Halving finds the few texts at fault.
        halves = texts.cut_at(len(texts.lengths) // 2)
        return Column.joined([self._encode_some(half, parse_special) for half in halves])

    def _spot_check(self, text: str, parse_special: bool) -> None:
        self._bytes_until_check = BYTES_BETWEEN_SPOT_CHECKS
        if check := _answer(self._fast, text[:SPOT_CHECK_CHARS], parse_special):
            self.take_spot_check(check)


class Fastokens(Engine):
    """The engine for byte-level BPE with a pattern that the kernel lacks, such as DeepSeek's."""

    name = "fastokens"

    def __init__(self, reference: TokenizersReference) -> None:
        from fastokens import Tokenizer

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


def guarded_engine(reference: Reference) -> Guard:
    """Return the fastest engine that passes the probe. Raise ValueError, with the reason, if there is none."""
    if not isinstance(reference, Defined):
        raise ValueError("it is a slow (Python) tokenizer")
    try:
        if not kernel.IS_BUILT:
            raise ValueError("it needs the kernel")
        fast = _probed(kernel_engine(reference), reference)
    except ValueError:
        if not isinstance(reference, TokenizersReference) or reference.model_settings["type"] != "BPE":
            raise
        if not any(step["type"] in ("ByteLevel", "Split") for step in reference.steps("pre_tokenizer")):
            raise  # fastokens runs only BPE over the matches of a pattern, as byte-level tokenizers and Gemma's are
        fast = _probed(Fastokens(reference), reference)
        reference.encode("", False)  # loads it for all workers, each of which will soon meet a text that is refused
    return Guard(fast, reference)


def probe_texts(added_tokens: Sequence[str]) -> list[str]:
    """Return the fixed probes, and a tokenizer's added tokens beside words, spaces and each other."""
    step = len(added_tokens) // _MAX_ADDED_TOKENS + 1
    return _PROBES + [f"{token}a{token} b  {token}\n{token}{token[:-1]} {token}" for token in added_tokens[::step]]


def agree_on(texts: Sequence[str], one: Engine, other: Engine, parse_special: bool) -> bool:
    return all(one.encode(text, parse_special) == other.encode(text, parse_special) for text in texts)


def _probed(fast: Engine, reference: Defined) -> Engine:
    """Return the engine if it gives the reference's ids for the probes. Those ids are cached, since it loads slowly."""
    probes = [(text, parse_special) for text in probe_texts(reference.added_tokens) for parse_special in (False, True)]
    entry = CacheEntry([reference.hash_of_all, json.dumps(probes)], [reference.name])
    try:
        expected = entry.get(lambda: {"ids": [reference.encode(*probe) for probe in probes]})["ids"]
    except Exception as error:  # `tokenizers` raises the base class
        raise ValueError(f"some texts fail with {error}") from None
    for (text, parse_special), ids in zip(probes, expected, strict=True):
        # A refusal is not a wrong answer: the guard sends such a text to the reference.
        if (answer := _answer(fast, text, parse_special)) and answer.ids != ids:
            raise ValueError(f"{fast.name} gives other ids for {text[:40]!r}")
    return fast


def _answer(fast: Engine, text: str, parse_special: bool) -> SpotCheck | None:
    with suppress(ValueError):
        return SpotCheck(text, parse_special, TokenIds("i", fast.encode(text, parse_special)).tolist())
    return None
