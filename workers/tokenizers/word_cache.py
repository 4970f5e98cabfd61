"""The fast engine for tokenizers whose tokens stay within words: the reference encodes each word once."""

import threading
from collections.abc import Iterable, Sequence
from itertools import filterfalse, repeat

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column, bounds_of, lengths_of
from tokenmill.workers.tokenizers.engine import Engine
from tokenmill.workers.tokenizers.references import TokenizersReference
from tokenmill.workers.tokenizers.word_rules import WordRule
from tokenmill.workers.tokenizers.word_table import KEY_BYTES, PADDING, WordTable, keys_of

MAX_CACHED_IDS = 6 << 20
MAX_DICT_BYTES = 32 << 20
_DICT_ENTRY_BYTES = 120  # what Python spends on an entry beside its contents
_WORDS_PER_STEP = 1 << 14  # keeps the arrays in use within the processor's cache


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
    """The ids of the known words, back to back. A word's span of them is one number: `start << 32 | length`."""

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
