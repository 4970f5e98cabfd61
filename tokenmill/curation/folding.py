"""What each character becomes in a word: its NFKD without letter case, which equates the same texts as NFKC does."""

import re
import unicodedata
from functools import cache

import numpy as np

from tokenmill.core.columns import bounds_of, lengths_of
from tokenmill.workers.kernel.wording import FoldedKind, Folding
from tokenmill.workers.tokenizers.cache_entry import CacheEntry, Values

_IDEOGRAPHS = range(0x20000, 0x34000)  # of which Python may not know the newest. No later plane has letters
_WITHOUT_SPACES = re.compile(
    r"(CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|BOPOMOFO|YI|THAI|LAO|KHMER|MYANMAR|TAI|NEW TAI|JAVANESE|BALINESE)\b"
)
_ZERO_WIDTH_SPACE = "\u200b"


@cache
def folding() -> Folding:
    return Folding(**CacheEntry(["folding", unicodedata.unidata_version]).get(_prepare))


def _prepare() -> Values:
    folded = [_folded(chr(code_point)) for code_point in range(_IDEOGRAPHS.stop)]
    characters = np.frombuffer(b"".join(map(_entry, "".join(folded))), np.uint64)
    return Folding(bounds_of(lengths_of(folded)).astype(np.uint32), characters)._asdict()


def _folded(character: str) -> str:
    is_invisible = unicodedata.category(character) == "Cf" or "VARIATION SELECTOR" in unicodedata.name(character, "")
    if is_invisible and character != _ZERO_WIDTH_SPACE:  # such as a soft hyphen
        return ""
    if character.isdecimal():
        return str(unicodedata.decimal(character))
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())


def _entry(character: str) -> bytes:
    """Return a `Folded` of folding.h."""
    category = unicodedata.category(character)[0]
    if category == "M":
        kind = FoldedKind.MARK
    elif ord(character) in _IDEOGRAPHS or (category in "LN" and _WITHOUT_SPACES.match(unicodedata.name(character, ""))):
        kind = FoldedKind.LONE_LETTER
    else:
        kind = FoldedKind.WORD_LETTER if category in "LN" else FoldedKind.SEPARATOR
    spelling = b"" if kind is FoldedKind.SEPARATOR else character.encode()
    return spelling.ljust(4, b"\0") + bytes([len(spelling), kind, unicodedata.combining(character), 0])
