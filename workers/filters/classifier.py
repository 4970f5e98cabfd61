"""Runs a fastText classifier: its first layer on the kernel, and its last in NumPy."""

import mmap
import re
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.core.columns import UTF8, Column
from tokenmill.workers import kernel

Floats = NDArray[np.float32]

_MAGIC, _VERSION, _SUPERVISED = 793712314, 12, 3
_HIERARCHICAL_SOFTMAX, _SOFTMAX = 1, 3
_CENTROIDS = 256
_MAX_UNPACKED_BYTES = 1 << 30  # of a quantized matrix, which somebody has made small on purpose
_NUMBERS_AT_ONCE, _SHARES = 1 << 16, 64
_AFTER_SPELLING_BYTES = 10  # in an entry: a NUL, how often it occurred, and whether it is a label
_ENTRY = re.compile(rb"([^\0]*)\0.{%d}" % (_AFTER_SPELLING_BYTES - 1), re.S)
_SMOOTHING = 1e-5  # which fastText adds before each logarithm, and so to each probability


class _Arguments(NamedTuple):
    magic: int
    version: int
    dimension: int
    window: int
    epochs: int
    min_count: int
    negatives: int
    max_words: int
    loss: int
    model: int
    buckets: int
    min_characters: int
    max_characters: int
    update_rate: int
    sampling_threshold: float


class Unsupported(ValueError):
    """A model that only the library runs."""


class Classifier:
    """Making one reads the whole layout, and so notices a file that is cut short, which the library does not."""

    def __init__(self, path: Path) -> None:
        file = _ModelFile(path)
        arguments = _Arguments(*file.numbers("14id"))
        if (arguments.magic, arguments.version, arguments.model) != (_MAGIC, _VERSION, _SUPERVISED):
            raise Unsupported("it is not a classifier in today's format")
        entry_count, word_count, _, _, kept_count = file.numbers("3i2q")
        words = file.words(word_count)
        labels, counts = zip(*(file.label() for _ in range(entry_count - word_count)), strict=True)
        kept_buckets = np.full(arguments.buckets * (kept_count >= 0), -1, np.int32)
        buckets, places = file.array(np.int32, 2 * max(kept_count, 0)).reshape(-1, 2).T
        kept_buckets[buckets] = places
        (is_quantized,) = file.numbers("?")
        rows = file.matrix(is_quantized)
        weights = file.matrix(file.numbers("?")[0] and is_quantized)
        if arguments.loss not in (_HIERARCHICAL_SOFTMAX, _SOFTMAX):
            raise Unsupported("its sigmoid is a table of steps, so that a rounding could move a probability by 0.008")
        if not kernel.IS_BUILT:
            raise Unsupported("there is no kernel")
        if len(weights) < arguments.dimension:  # both layers are linear, and their product is small enough for a cache
            with ThreadPoolExecutor() as threads:  # since the rows may take gigabytes
                products = list(threads.map(partial(np.einsum, "ld,rd->rl", weights), np.array_split(rows, _SHARES)))
            rows, weights = np.ascontiguousarray(np.concatenate(products)), np.eye(len(weights), dtype=np.float32)

        self.labels = [label.decode() for label in labels]
        self._weights, self.dimension = weights.astype(float), weights.shape[1]
        self._tree = _huffman_tree(counts) if arguments.loss == _HIERARCHICAL_SOFTMAX else None
        ngrams = arguments.buckets, arguments.min_characters, arguments.max_characters, arguments.max_words
        entries = Column.of([*words, *labels], UTF8)
        self._embedder = kernel.Embedder(
            entries, word_count, rows.view(np.uint8), self.dimension, kept_buckets, *ngrams
        )

    def probabilities(self, texts: Column, max_characters: int | None) -> Iterator[Floats]:
        """Yield each label's probability, for some texts at a time. It is NaN if the model knows nothing in a text."""
        while len(texts.lengths):
            some, texts = texts.cut_at(_NUMBERS_AT_ONCE // max(self._weights.shape) + 1)
            yield self._last_layer(self._embedder.embed(some, max_characters))

    def _last_layer(self, vectors: Floats) -> Floats:
        # Not with BLAS, whose rounding depends on a text's place in its batch, and so on the number of workers.
        scores = np.einsum("td,ld->tl", vectors.astype(float), self._weights)
        if self._tree is None:
            powers = np.exp(scores - scores.max(axis=1, keepdims=True))
            return (powers / powers.sum(axis=1, keepdims=True) + _SMOOTHING).astype(np.float32)
        count = len(self.labels)
        rights = (1 + np.tanh(scores.T / 2)) / 2  # the sigmoid, with no overflow
        reached = np.ones((2 * count - 1, len(vectors)))
        for nodes, lefts, others in self._tree:
            reached[lefts] = reached[nodes] * (1 - rights[nodes - count] + _SMOOTHING)
            reached[others] = reached[nodes] * (rights[nodes - count] + _SMOOTHING)
        return reached[:count].T.astype(np.float32)


class _ModelFile:
    """Reads a model's parts in their order. A plain matrix stays in the file's pages, which all workers share."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.array(np.uint8, struct.calcsize(f"<{layout}")).data)

    def array(self, dtype: DTypeLike, count: int) -> np.ndarray:
        if self._memory.tell() + count * np.dtype(dtype).itemsize > len(self._memory):
            raise EOFError("it is cut short, or is no fastText model. Download or copy it again.")
        array = np.frombuffer(self._memory, dtype, count, self._memory.tell())
        self._memory.seek(array.nbytes, 1)
        return array

    def words(self, count: int) -> list[bytes]:
        """Return that many entries' spellings. There may be millions, so no Python runs for each."""
        words = list(map(itemgetter(1), islice(_ENTRY.finditer(self._memory, self._memory.tell()), count)))
        self._memory.seek(sum(map(len, words)) + _AFTER_SPELLING_BYTES * len(words), 1)
        return words

    def label(self) -> tuple[bytes, int]:
        """Return a label, and how often it occurred."""
        return self._memory.read(max(self._memory.find(b"\0") - self._memory.tell(), 0)), self.numbers("xqx")[0]

    def matrix(self, is_quantized: int) -> Floats:
        if not is_quantized:
            height, width = self.numbers("2q")
            return self.array(np.float32, height * width).reshape(height, width)
        has_norms, height, width, code_count = self.numbers("?2qi")
        if height * width * 4 > _MAX_UNPACKED_BYTES:
            raise Unsupported("it is too large to unpack")
        matrix = self._decoded(self.array(np.uint8, code_count).reshape(height, -1))
        return matrix * self._decoded(self.array(np.uint8, height)[:, None]) if has_norms else matrix

    def _decoded(self, codes: NDArray[np.uint8]) -> Floats:
        """Read a product quantizer, and return the rows that these codes stand for. Each code is some columns."""
        _, part_count, width, last_width = self.numbers("4i")
        widths = [width] * (part_count - 1) + [last_width]
        centroids = [self.array(np.float32, _CENTROIDS * each).reshape(_CENTROIDS, each) for each in widths]
        return np.hstack([part[code] for part, code in zip(centroids, codes.T, strict=True)])


def _huffman_tree(counts: tuple[int, ...]) -> list[np.ndarray]:
    """Return each level from the root down, as a line of its inner nodes and one each of their left and right children.

    The labels come from the commonest down. fastText joins the two rarest nodes, and takes an inner one at a tie.
    """
    weights, children = list(counts), dict[int, list[int]]()
    leaf, inner = len(counts) - 1, len(counts)
    for node in range(len(counts), 2 * len(counts) - 1):
        pair = children[node] = []
        for _ in range(2):
            takes_leaf = leaf >= 0 and (inner == node or weights[leaf] < weights[inner])
            pair.append(leaf if takes_leaf else inner)
            leaf, inner = leaf - takes_leaf, inner + (not takes_leaf)
        weights.append(sum(weights[child] for child in pair))
    levels, nodes = [], [len(weights) - 1]
    while nodes := [node for node in nodes if node in children]:
        levels.append(np.array([[node, *children[node]] for node in nodes]).T)
        nodes = levels[-1][1:].ravel().tolist()
    return levels
