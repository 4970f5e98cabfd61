"""What the word cache needs to know of BERT, T5 and their kin: where words end, and what the ids of one are."""

import re
import string
from itertools import chain

import numpy as np

from tokenmill.workers.tokenizers.references import TokenizersReference
from tokenmill.writers.field import Column, lengths_of

_DROPS_WHITESPACE = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
# These look no further than a character and its combining marks.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Precompiled", "StripAccents"}


def splits_at_whitespace(reference: TokenizersReference) -> bool:
    return any(step["type"] in _DROPS_WHITESPACE for step in reference.steps("pre_tokenizer")[:1])


class WordRule:
    """A word ends between two bytes where `cuts[first, second]` is set, and a text's ids are those of its words.

    A word keeps the space before it, with which a combining mark would make a grapheme.
    """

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

        self.cuts = cuts = np.zeros((256, 256), bool)
        cuts[:, list(b" \t\n")] = cuts[list(b"\t\n"), :] = True
        cuts[ord("\r"), ord("\n")] = False
        is_bert = [step["type"] for step in normalizers + pre_tokenizers] == ["BertNormalizer", "BertPreTokenizer"]
        if is_bert and not matched:  # shorter words repeat more often
            punctuation = list(string.punctuation.encode())
            cuts[:, punctuation] = cuts[punctuation, :] = True
            cuts[ord(" "), punctuation] = False
            cuts[:, 0xE5:0xEA] |= normalizers[0]["handle_chinese_chars"]  # how U+5000 to U+9FFF begin

        # Most words have only characters that pass the first steps unchanged, and these take two thirds of the time.
        self._prefix = "".join(reference.pre_tokenize("a")).removesuffix("a")
        self._fold = str.lower if reference.pre_tokenize("A") == [self._prefix + "a"] else str
        plain = "".join(char for char in map(chr, range(33, 127)) if not matched and self._passes(f"a{char}a"))
        self._match_plain = re.compile(f" ?([{re.escape(plain)}]+)" if plain else "(?!)").fullmatch

    def encode(self, words: list[str]) -> Column:
        run_model, prefix, fold = self._reference.run_model, self._prefix, self._fold
        ids = [
            run_model(prefix + fold(plain[1]))
            if (plain := self._match_plain(word))
            else self._reference.encode(word, self._parse_special)
            for word in words
        ]
        return Column(np.fromiter(chain.from_iterable(ids), np.int32), lengths_of(ids))

    def _passes(self, word: str) -> bool:
        return self._reference.pre_tokenize(word) == [self._prefix + self._fold(word)]
