"""What a maker's class does to a text before its BPE sees it, which no `tokenizer.json` can say."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import chain, pairwise

import numpy as np

from tokenmill.core.columns import Column, bounds_of, lengths_of
from tokenmill.workers.tokenizers.engine import Engine
from tokenmill.workers.tokenizers.references import TokenizersReference

# Gives the segments of a text, which are encoded one by one. There is at least one.
Preparation = Callable[[str], list[str]]

_MAX_SEGMENT_CHARS = 400_000
_MAX_RUN_CHARS = 25_000
_RUN = re.compile(r"\s+|\S+")


def cut_as_meta_does(text: str) -> list[str]:
    """Cut a long text at fixed steps, and then within each long run of whitespace or of other characters."""
    if len(text) <= _MAX_RUN_CHARS:
        return [text]
    sections = (text[start : start + _MAX_SEGMENT_CHARS] for start in range(0, len(text), _MAX_SEGMENT_CHARS))
    return list(chain.from_iterable(map(_cut_long_runs, sections)))


def _cut_long_runs(text: str) -> list[str]:
    # A long run covers one of these blocks whole. Trying them is far quicker than finding every run.
    block = _MAX_RUN_CHARS // 2
    if not any(_RUN.fullmatch(text, start, start + block) for start in range(0, len(text) - block + 1, block)):
        return [text]
    cuts = (range(run.start() + _MAX_RUN_CHARS, run.end(), _MAX_RUN_CHARS) for run in _RUN.finditer(text))
    return [text[start:end] for start, end in pairwise([0, *chain.from_iterable(cuts), len(text)])]


def normalize_as_qwen_does(text: str) -> list[str]:
    """Apply Python's NFC. That of `tokenizers` does not know the marks of recent versions of Unicode."""
    return [unicodedata.normalize("NFC", text)]


class PreparingReference(TokenizersReference):
    """A reference that prepares each text first. Its `files` are the maker's, since its definition is not all of it."""

    def __init__(self, definition: str, prepare: Preparation, files: dict[str, bytes]) -> None:
        super().__init__(definition)
        self.prepare = prepare
        self.files = files

    def __reduce__(self) -> tuple[object, ...]:
        return PreparingReference, (self.definition, self.prepare, self.files)

    @property
    def definition_after_preparing(self) -> str:
        """The definition without its NFC, which would take a tenth of the engine's time to find nothing left to do."""
        return self.definition.replace('"normalizer":{"type":"NFC"}', '"normalizer":null', 1)

    def encode(self, text: str, parse_special: bool) -> list[int]:
        encode = super().encode
        return [token for segment in self.prepare(text) for token in encode(segment, parse_special)]


class PreparingEngine(Engine):
    """A fast engine that prepares each text first."""

    def __init__(self, engine: Engine, prepare: Preparation) -> None:
        self.name, self.chars_per_call = engine.name, engine.chars_per_call
        self._engine = engine
        self._prepare = prepare

    def encode(self, text: str, parse_special: bool) -> bytes | list[int]:
        segments = self._prepare(text)
        if len(segments) == 1:
            return self._engine.encode(segments[0], parse_special)
        return self._engine.encode_batch(segments, parse_special).data.tobytes()

    def encode_batch(self, texts: Sequence[str], parse_special: bool) -> Column:
        segments = list(map(self._prepare, texts))
        ids = self._engine.encode_batch(list(chain.from_iterable(segments)), parse_special)
        if len(ids.lengths) == len(texts):
            return ids
        return Column(ids.data, np.add.reduceat(ids.lengths, bounds_of(lengths_of(segments))[:-1]))
