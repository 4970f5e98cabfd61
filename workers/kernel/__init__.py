"""The kernel: the loops that run for each byte or word, in C. An install that had no compiler lacks it.

json.c ─▶ a column of UTF-8 ─▶ words.c ─▶ word_table.c ─┬─▶ ids (encoder.c, and a model for each new word)
                                                        └─▶ a fastText vector (fasttext.c)

ids ─▶ decoding.h ─▶ a column of UTF-8 ─▶ folding.c ─▶ hashes of words ─▶ ngrams.c, all through `wording.py`
"""

import sys
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from jiter import from_json
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.core.columns import UTF8, Column

try:
    from tokenmill.workers.kernel import _native
except ImportError:
    IS_BUILT = False
else:
    IS_BUILT = True

HOW_TO_GET_IT = (
    "This install lacks the kernel, which is faster. To get it, install a C compiler and Python's headers, and then "
    "install tokenmill again with pip's --force-reinstall --no-deps --no-cache-dir."
)
ALLOWS_AVX2 = True  # it runs only where the processor has it; the tests switch this off for the portable path

Callback = Callable[[bytes], bytes]
Vocabulary = dict[str, Any]  # the members of `vocabulary.h`'s struct: arrays, and settings, which are numbers


class Encoder:
    """The engine that turns UTF-8 into ids, by the tables and settings of `vocabulary.h` and callbacks of `encoder.h`.

    It raises ValueError for a text of which it is not sure, and while another thread is in one of its callbacks.
    """

    name = "kernel"
    parses_special = True

    def __init__(self, vocabulary: Vocabulary, normalize: Callback, spell: Callback) -> None:
        tables = {name: each for name, each in vocabulary.items() if isinstance(each, np.ndarray)}
        self._encoder = _native.new_encoder(tables, **{name: vocabulary[name] for name in vocabulary.keys() - tables})
        self._normalize, self._spell = normalize, spell

    def encode(self, text: str, parse_special: bool) -> bytearray:
        data = text.encode()
        return self._encode((data, len(data).to_bytes(8, "little")), parse_special)[0]

    def encode_batch(self, texts: Column, parse_special: bool) -> Column:
        return _column(*self._encode(texts, parse_special), np.int32)

    def _encode(self, texts: Column | tuple[bytes, bytes], parse_special: bool) -> tuple[bytearray, bytearray]:
        if parse_special and not self.parses_special:
            raise ValueError("its special tokens are found only after normalizing")
        return _native.encode(self._encoder, texts, parse_special, self._normalize, self._spell, ALLOWS_AVX2)

    def count_special_strings(self, texts: Column) -> NDArray[np.int64]:
        return np.frombuffer(_native.count_special(self._encoder, texts), np.int64)


class Embedder:
    """The input side of a fastText model, which gives each text the vector to classify. See `fasttext.h` for its parts.

    `ngrams` are the number of buckets, the fewest and the most characters, and the most words.
    """

    def __init__(
        self, entries: Column, word_count: int, rows: np.ndarray, dimension: int, kept_buckets: np.ndarray, *ngrams: int
    ) -> None:
        self._embedder = _native.new_embedder(entries, word_count, rows, dimension, kept_buckets, *ngrams)
        self._dimension = dimension

    def embed(self, texts: Column, max_characters: int | None) -> NDArray[np.float32]:
        """Return a row for each text, which is NaN if the model knows nothing in it. A line end counts as a space."""
        means = _native.embed(self._embedder, texts, min(max_characters or sys.maxsize, sys.maxsize))
        return np.frombuffer(means, np.float32).reshape(-1, self._dimension)


class Scan(NamedTuple):
    """Some rows as columns. A row whose text is empty here has to be parsed on its own."""

    texts: Column
    values: dict[str, list[Any]]  # of each other key that was asked for, with None where a row lacks it
    keys: list[str]  # that the rows have at the top


def scan_json_lines(lines: bytes, text_key: str, other_keys: Sequence[str]) -> Scan:
    """Take these keys out of each line. Dots in a key lead into objects. Raise ValueError for too many of either."""
    paths = tuple(tuple(key.encode().split(b".")) for key in [text_key, *other_keys])
    texts, lengths, arrays, keys = _native.scan_json(lines, paths, ALLOWS_AVX2)
    values = {key: from_json(array) for key, array in zip(other_keys, arrays, strict=True)}
    return Scan(_column(texts, lengths, UTF8), values, list(map(bytes.decode, keys)))


def hashes_of(texts: Column, seed: int = 0) -> NDArray[np.uint64]:
    """Return each text's XXH3. The library does the hashing, and the kernel only spares it a loop in Python."""
    if IS_BUILT:
        return np.frombuffer(_native.hash_each(xxh3_64_intdigest, texts, seed), np.uint64)
    return np.fromiter(map(xxh3_64_intdigest, texts.items(), repeat(seed)), np.uint64)


def _column(data: bytearray, lengths: bytearray, dtype: DTypeLike) -> Column:
    return Column(np.frombuffer(data, dtype), np.frombuffer(lengths, np.int64))
