"""The words of a stock's samples, and of other texts as they would stand in one.

Each character is folded to its NFKD without letter case, which equates the same texts as NFKC does.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np

from tokenmill.building.identifying import record_of
from tokenmill.core.columns import Column, Integers, bounds_of, column_of_texts, lengths_of, prefixed, repeated
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.phrases import printable
from tokenmill.curation.stock import Stock
from tokenmill.workers import kernel
from tokenmill.workers.kernel.wording import Decoder, FoldedKind, Folding
from tokenmill.workers.tokenizers.cache_entry import CacheEntry, Values
from tokenmill.workers.tokenizers.loading import as_tokenizer, encode_with
from tokenmill.workers.tokenizers.spellings import spellings_of
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

_NO_ID = -1  # which decodes as a space

_IDEOGRAPHS = range(0x20000, 0x34000)  # of which Python may not know the newest. No later plane has letters
_WITHOUT_SPACES = re.compile(
    r"(CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|BOPOMOFO|YI|THAI|LAO|KHMER|MYANMAR|TAI|NEW TAI|JAVANESE|BALINESE)\b"
)
_ZERO_WIDTH_SPACE = "\u200b"


class Words:
    """Turns ids back into text, and that into hashes of folded words. `tokenizer` is for a store without a copy."""

    def __init__(self, stock: Stock, tokenizer: object = None) -> None:
        if not kernel.IS_BUILT:
            raise TokenmillError(f"Only the kernel compares words. {kernel.HOW_TO_GET_IT}")
        self._stock, self._folding = stock, folding()
        self._tokenizer = _tokenizer_of(stock, tokenizer)
        record = stock.manifest.identity.tokenizer
        each_byte = Column(np.arange(256, dtype=np.uint8), np.ones(256, np.int64))
        self._decoder = Decoder(spellings_of(self._tokenizer, record.vocab_size) if record else each_byte)
        if record and 0 < len(self._folding.words(self.as_stored(["a a a a"])).data) < 4:
            raise UsageError(
                f"The ids of {printable(record.name)} do not say where a word ends, so words cannot be compared. "
                "Build the store with another tokenizer, or with --no-tokenize."
            )

    def of(self, positions: Integers) -> Column:
        return self._folding.words(self.texts(positions))

    def texts(self, positions: Integers) -> Column:
        """Return the samples as UTF-8. A prompt ends with a space, as it does for some tokenizers in any case."""
        return self._decoder.decode(self._ids(positions))

    def token_ends(self, position: int) -> Integers:
        """Return where each of a sample's tokens ends in its text."""
        ids = self._ids(np.array([position])).data
        return self._decoder.sizes(ids).cumsum()[ids != _NO_ID]

    def count_untrained(self, positions: Integers) -> Integers:
        """Return how many words each sample has before its first trained token."""
        fields = self._stock.fields(positions)
        opening = fields["prompt"] if "prompt" in fields else fields["text"].heads(fields["mask"].heads(1).sums())
        return self._folding.words(self._decoder.decode(opening)).lengths

    def as_stored(self, texts: Sequence[str]) -> Column:
        """Return texts without what the tokenizer loses, as BERT's does accents, so that they match the samples."""
        if self._tokenizer is None:
            return column_of_texts(texts)
        if isinstance(self._tokenizer, Tokenizer):
            return self._decoder.decode(self._tokenizer.encode_batch(texts))
        return self._decoder.decode(Column.of([encode_with(self._tokenizer, text) for text in texts], np.int32))

    def _ids(self, positions: Integers) -> Column:
        fields = self._stock.fields(positions)
        if "prompt" not in fields or not len(fields["prompt"].data):
            return fields["text"]
        prompts, texts = (
            Column(fields[name].data.astype(np.int32), fields[name].lengths) for name in ("prompt", "text")
        )
        return prefixed(prefixed(texts, repeated(_NO_ID, prompts.lengths.clip(max=1))), prompts)


def spelled(folded_words: Sequence[bytes]) -> str:
    return unicodedata.normalize("NFC", b" ".join(folded_words).decode())


def _tokenizer_of(stock: Stock, given: object) -> object:
    """Return the stores' tokenizer: their own copy, or the one given if that is the same. Stores of text have none."""
    store = stock.stores[0]
    record = store.head.identity.tokenizer
    if record is None:
        return None
    if given is None and store.tokenizer_path is None:
        raise UsageError(f"{store.path} has no copy of its tokenizer, {printable(record.name)}. Name it with -t.")
    tokenizer = as_tokenizer(store.tokenizer_path if given is None else given, "auto", "text")
    if given is not None and record_of(tokenizer).fingerprint != record.fingerprint:
        raise UsageError(f"{store.path} was built with {printable(record.name)}, and -t gives other ids.")
    return tokenizer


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
