"""Each code point's classes. They are asked of the reference's own regex engine, whose Unicode is not Python's."""

import sys
import unicodedata

import numpy as np
from numpy.typing import NDArray

from tokenmill.workers.kernel.tables import CharacterClass
from tokenmill.workers.tokenizers.cache_entry import CacheEntry, Values
from tokenmill.workers.tokenizers.patterns import LOWER, UPPER

SPACE_SYMBOL = "\u2581"  # as SentencePiece writes a space

_PATTERNS = {
    CharacterClass.LETTER: r"\p{L}",
    CharacterClass.NUMBER: r"\p{N}",
    CharacterClass.WHITESPACE: r"\s",
    CharacterClass.NEWLINE: r"[\r\n]",
    CharacterClass.UPPER: UPPER,
    CharacterClass.LOWER: LOWER,
}
_SURROGATES = slice(0xD800, 0xE000)
_HANGUL_VOWELS_AND_FINALS = slice(0x1161, 0x11C3)  # which compose by a rule, and not by a table


def character_classes() -> Values:
    """Return the table `classes`, and the string `late_digits`: those that only the Digits step knows."""
    return CacheEntry(["classes", unicodedata.unidata_version], ["tokenizers"]).get(_prepare)


def with_spaces(text: str) -> str:
    return text.replace(SPACE_SYMBOL, " ")


def _prepare() -> Values:
    from tokenizers import Regex, decoders, pre_tokenizers

    classes = np.zeros(sys.maxunicode + 1, np.uint8)
    characters = _text_of(np.delete(np.arange(len(classes)), _SURROGATES))
    for name, pattern in _PATTERNS.items():
        # A decoder is the one step that runs a pattern without keeping offsets, which take far longer.
        classes[_code_points(decoders.Replace(Regex(f"[^{pattern}]+"), "").decode([characters]))] |= int(name)
    others = classes & int(CharacterClass.LETTER | CharacterClass.NUMBER | CharacterClass.WHITESPACE) == 0
    classes[others] |= int(CharacterClass.SYMBOL)

    others[_SURROGATES] = others[0x20000:] = False  # the later planes are for ideographs, tags and private use
    runs = pre_tokenizers.Digits().pre_tokenize_str(_text_of(np.flatnonzero(others)))
    late_digits = "".join(run for run, _ in runs[1::2])

    classes[_code_points(_changed_by_nfc(characters) + SPACE_SYMBOL + late_digits)] |= int(CharacterClass.CHANGES)
    classes[_HANGUL_VOWELS_AND_FINALS] |= int(CharacterClass.CHANGES)
    return {"classes": classes, "late_digits": late_digits}


def _changed_by_nfc(characters: str) -> str:
    """Return the characters that NFC replaces, reorders, or joins to the one before."""
    changed = list(filter(unicodedata.combining, characters))
    for character in filter(unicodedata.decomposition, characters):
        is_replaced = unicodedata.normalize("NFC", character) != character
        changed.append(character if is_replaced else unicodedata.normalize("NFD", character)[1:])
    return "".join(changed)


def _text_of(code_points: NDArray[np.intp]) -> str:
    return code_points.astype("<u4").tobytes().decode("utf-32-le")


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
