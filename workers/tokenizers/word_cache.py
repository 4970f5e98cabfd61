"""The fast engine for tokenizers whose tokens stay within words: the reference encodes each word once."""

import re
import string
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, filterfalse, repeat
from operator import attrgetter, itemgetter, not_

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column, bounds_of, lengths_of
from tokenmill.workers.tokenizers.engine import Engine
from tokenmill.workers.tokenizers.references import TokenizersReference

_BLANKS = b" \t\n"
_DROPS_WHITESPACE = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
# These look no further than a character and its combining marks.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Precompiled", "StripAccents"}

KEY_BYTES = 16
MAX_SLOT_BITS = 21
_STEP_BITS = 3

_PAD = b"\xff"  # a byte that no text has
PADDING = _PAD * KEY_BYTES
_PADDINGS = np.frombuffer(b"".join(bytes(n).ljust(KEY_BYTES, _PAD) for n in range(KEY_BYTES + 1)), "<u8").reshape(-1, 2)
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)

Keys = NDArray[np.uint64]

MAX_CACHED_IDS = 6 << 20
MAX_DICT_BYTES = 32 << 20
_DICT_ENTRY_BYTES = 120  # what Python spends on an entry beside its contents
_WORDS_PER_STEP = 1 << 14  # keeps the arrays in use within the processor's cache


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


def keys_of(data: bytes, starts: NDArray[np.intp], lengths: NDArray[np.intp]) -> Keys:
    """Return each word's first KEY_BYTES, padded, as a row of two numbers. `data` must end in PADDING."""
    windows = np.ndarray(len(data) - KEY_BYTES, f"V{KEY_BYTES}", data, strides=(1,))
    keys = windows[starts].view("<u8").reshape(-1, 2)
    keys |= _PADDINGS.take(lengths, axis=0, mode="clip")
    return keys


class WordTable:
    """Maps a key to a number other than 0. A key has one slot, and takes it from whichever was there."""

    def __init__(self) -> None:
        # Small at first: a table that is made after the fork gets huge pages, and a look-up is twice as fast.
        self._bits, self._puts = MAX_SLOT_BITS - 2 * _STEP_BITS, 0
        self._slots = np.zeros((1 << self._bits, 3), np.uint64)

    def get(self, keys: Keys) -> NDArray[np.uint64]:
        """Return each key's number, or 0 for a key that is not here."""
        found = self._slots.take(self._slots_of(keys), axis=0)
        return found[:, 2] * ((found[:, 0] == keys[:, 0]) & (found[:, 1] == keys[:, 1]))

    def put(self, keys: Keys, values: NDArray[np.uint64]) -> None:
        self._puts += len(keys)
        if self._puts > len(self._slots) // 8 and self._bits < MAX_SLOT_BITS:
            old = self._slots[self._slots[:, 2] != 0]
            keys, values = np.concatenate([keys, old[:, :2]]), np.concatenate([values, old[:, 2]])
            self._bits += _STEP_BITS
            self._slots = np.zeros((1 << self._bits, 3), np.uint64)
        slots, first = np.unique(self._slots_of(keys), return_index=True)
        self._slots[slots] = np.column_stack([keys[first], values[first]])

    def _slots_of(self, keys: Keys) -> NDArray[np.intp]:
        mixed = keys[:, 0] * _MIXERS[0]
        mixed ^= keys[:, 1]
        mixed ^= mixed >> np.uint64(32)
        mixed *= _MIXERS[1]
        mixed >>= np.uint64(64 - self._bits)
        return mixed.view(np.intp)


class WordCache(Engine):
    """An engine that splits texts into words, and looks up the ids of those that it has met."""

    name = "word cache"
    min_chars = 400

    def __init__(self, reference: TokenizersReference) -> None:
        self._modes = [_Words(WordRule(reference, parse_special)) for parse_special in (False, True)]
        self._in_use = threading.Lock()

    def encode(self, text: str, parse_special: bool) -> bytes:
        return self.encode_batch([text], parse_special).data.tobytes()

    def encode_batch(self, texts: Sequence[str], parse_special: bool) -> Column:
        if not self._in_use.acquire(blocking=False):  # in a process forked while it was held, a wait would never end
            raise ValueError("another thread has the cache")
        try:
            return self._modes[parse_special].encode(texts)
        finally:
            self._in_use.release()


class _Words:
    """The concatenated ids of the known words. A word's span of them is one number: `start << 32 | length`."""

    _ids: NDArray[np.int32]
    _id_count: int

    def __init__(self, rule: WordRule) -> None:
        self._rule = rule
        self._forget()

    def encode(self, texts: Sequence[str]) -> Column:
        utf8 = list(map(str.encode, texts))
        data, text_bounds = self._rule.fold(b"".join(utf8)), bounds_of(lengths_of(utf8))
        starts, stops = self._rule.find_words(data, text_bounds)
        if not len(starts):
            return Column(np.empty(0, np.int32), np.zeros(len(texts), np.int64))
        padded = data + PADDING
        steps = (slice(at, at + _WORDS_PER_STEP) for at in range(0, len(starts), _WORDS_PER_STEP))
        ids = Column.joined([self._encode_words(padded, starts[step], stops[step]) for step in steps])
        return Column(ids.data, np.diff(bounds_of(ids.lengths)[starts.searchsorted(text_bounds)]))

    def _encode_words(self, data: bytes, starts: NDArray[np.intp], stops: NDArray[np.intp]) -> Column:
        if self._id_count > MAX_CACHED_IDS or self._dict_bytes > MAX_DICT_BYTES:
            self._forget()  # the common words are back within a few batches
        lengths = stops - starts
        keys, fits = keys_of(data, starts, lengths), lengths <= KEY_BYTES
        spans = self._short_words.get(keys) * fits
        missed = np.flatnonzero(spans == 0)
        if len(missed):
            slices = map(slice, starts[missed].tolist(), stops[missed].tolist())
            spans[missed] = self._spans_of(list(map(data.__getitem__, slices)))
            short = missed[fits[missed]]
            self._short_words.put(keys[short], spans[short])

        firsts, counts = spans.view(np.int64) >> 32, spans.view(np.int64) & 0xFFFFFFFF
        ends = counts.cumsum()
        return Column(self._ids.take(np.repeat(firsts - ends + counts, counts) + np.arange(ends[-1])), counts)

    def _spans_of(self, words: list[bytes]) -> list[int]:
        spans = dict(zip(words, map(self._long_words.get, words, repeat(0)), strict=True))
        new = list(filterfalse(spans.__getitem__, spans))
        if new:
            spans.update(self._learn(new))
        long = {word: spans[word] for word in new if len(word) > KEY_BYTES}
        self._long_words.update(long)
        self._dict_bytes += len(long) * _DICT_ENTRY_BYTES + sum(map(len, long))
        return list(map(spans.__getitem__, words))

    def _learn(self, words: list[bytes]) -> Iterable[tuple[bytes, int]]:
        words, (ids, counts) = self._rule.encode(words)
        bounds = bounds_of(counts) + self._id_count
        if bounds[-1] > len(self._ids):
            self._ids = np.resize(self._ids, bounds[-1] * 3 // 2)
        self._ids[self._id_count : bounds[-1]] = ids
        self._id_count = int(bounds[-1])
        return zip(words, (bounds[:-1] << 32 | counts).tolist(), strict=True)

    def _forget(self) -> None:
        self._short_words = WordTable()
        self._long_words: dict[bytes, int] = {}
        self._dict_bytes = 0
        self._ids = np.empty(1, np.int32)
        self._id_count = 1  # so that no span is 0
