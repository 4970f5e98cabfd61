"""What every way of turning text into ids offers."""

from array import array
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tokenmill.core.columns import Column, texts_in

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


class Engine(Protocol):
    """Turns text into ids. A fast one raises ValueError where it may be wrong, and the guard uses the reference."""

    name: str

    def encode(self, text: str, parse_special: bool) -> bytes | bytearray | list[int]:
        """Return the ids with nothing added at either end, as a list or as the bytes of an int32 array."""

    def encode_batch(self, texts: Column, parse_special: bool) -> Column:
        """Return the ids of each text in a column of UTF-8."""
        return Column.of([array("i", self.encode(text, parse_special)) for text in texts_in(texts)], np.int32)


def probe_texts(added_tokens: Sequence[str]) -> list[str]:
    """Return the fixed probes, and a tokenizer's added tokens beside words, spaces and each other."""
    step = len(added_tokens) // _MAX_ADDED_TOKENS + 1
    return _PROBES + [f"{token}a{token} b  {token}\n{token}{token[:-1]} {token}" for token in added_tokens[::step]]


def agree_on(texts: Sequence[str], one: Engine, other: Engine, parse_special: bool) -> bool:
    return all(one.encode(text, parse_special) == other.encode(text, parse_special) for text in texts)


def require_unicode(text: str) -> None:
    """Raise UnicodeEncodeError for half of a surrogate pair, to which each library would answer in its own way."""
    if not text.isascii():
        text.encode()
