"""What the word cache needs to know of BERT, T5 and their kin: where words end, and what the ids of one are."""

import re
import string
from collections.abc import Callable
from itertools import chain, compress
from operator import attrgetter, itemgetter, not_

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column, lengths_of
from tokenmill.workers.tokenizers.references import TokenizersReference

_BLANKS = b" \t\n"
_DROPS_WHITESPACE = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
# These look no further than a character and its combining marks.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Precompiled", "StripAccents"}


def splits_at_whitespace(reference: TokenizersReference) -> bool:
    return any(step["type"] in _DROPS_WHITESPACE for step in reference.steps("pre_tokenizer")[:1])


class WordRule:
    """How to split a text into words whose ids add up to the text's. Short words repeat most, so it cuts often."""

    def __init__(self, reference: TokenizersReference, parse_special: bool) -> None:
        self._reference = reference
        self._parse_special = parse_special
        normalizers, pre_tokenizers = reference.steps("normalizer"), reference.steps("pre_tokenizer")
        matched = reference.matched_tokens(parse_special)
        if others := {step["type"] for step in normalizers} - _LOCAL_NORMALIZERS:
            raise ValueError(f"its {min(others)} normalizer may look across words")
        if any(step["type"] != "Metaspace" or step["prepend_scheme"] == "first" for step in pre_tokenizers[1:]):
            raise ValueError("its pre-tokenizer may look across words")
        if any(re.search(r"\s", token + reference.normalize(token)) for token in matched):
            raise ValueError("one of its added tokens has a space")

        # Whether a word ends between two bytes. It keeps the space before it, which a combining mark would join.
        cuts = np.zeros((256, 256), bool)
        cuts[:, list(_BLANKS)] = cuts[list(b"\t\n"), :] = True
        cuts[ord("\r"), ord("\n")] = False
        self.fold: Callable[[bytes], bytes] = bytes
        is_bert = [step["type"] for step in normalizers + pre_tokenizers] == ["BertNormalizer", "BertPreTokenizer"]
        if is_bert and not matched:
            alone = list(string.punctuation.encode() + b" ")
            cuts[:, alone] = cuts[alone, :] = True
            cuts[:, 0xE5:0xEA] |= normalizers[0]["handle_chinese_chars"]  # how U+5000 to U+9FFF begin
            self.fold = bytes.lower if normalizers[0]["lowercase"] else bytes
        self._cuts_by_pair = cuts.T.ravel()  # two bytes read as a little-endian number
        self._is_idle = bytes(byte in _BLANKS and not reference.encode(chr(byte), parse_special) for byte in range(256))

        # Most words have only characters that pass the first steps unchanged, and these take two thirds of the time.
        self._prefix = "".join(reference.pre_tokenize("a")).removesuffix("a")
        self._case = str.lower if reference.pre_tokenize("A") == [self._prefix + "a"] else str
        plain = "".join(char for char in map(chr, range(33, 127)) if not matched and self._passes(f"a{char}a"))
        self._match_plain = re.compile(f" ?([{re.escape(plain)}]+)" if plain else "(?!)").fullmatch

    def find_words(self, data: bytes, text_bounds: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return where each word starts and stops. A blank on its own has no ids, and is left out."""
        is_bound = np.empty(len(data) + 1, bool)
        is_bound[1:-1] = self._cuts_by_pair.take(np.ndarray(max(len(data) - 1, 0), "<u2", data, strides=(1,)))
        is_bound[text_bounds] = True
        is_first, is_last = is_bound[:-1], is_bound[1:]
        counts = ~(np.frombuffer(data.translate(self._is_idle), bool) & is_first & is_last)
        return np.flatnonzero(is_first & counts), np.flatnonzero(is_last & counts) + 1

    def encode(self, words: list[bytes]) -> tuple[list[bytes], Column]:
        """Return the words in another order, and their ids in that order."""
        texts = list(map(bytes.decode, words))
        plain = list(map(self._match_plain, texts))
        is_other = list(map(not_, plain))
        parts = map(self._prefix.__add__, map(self._case, map(itemgetter(1), filter(None, plain))))
        tokens = list(map(self._reference.model.tokenize, parts))
        others = [self._reference.encode(text, self._parse_special) for text in compress(texts, is_other)]
        ids = chain(map(attrgetter("id"), chain.from_iterable(tokens)), chain.from_iterable(others))
        reordered = [*compress(words, plain), *compress(words, is_other)]
        return reordered, Column(np.fromiter(ids, np.int32), lengths_of(tokens + others))

    def _passes(self, word: str) -> bool:
        return self._reference.pre_tokenize(word) == [self._prefix + self._case(word)]
