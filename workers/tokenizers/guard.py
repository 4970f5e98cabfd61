"""Runs a fast engine only where it gives the reference's ids.

A probe at the start decides whether it runs at all. A document that it refuses goes to the reference.
Spot checks stop the run on any other difference.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokenmill.core.columns import Column
from tokenmill.core.errors import TokenmillError
from tokenmill.workers.tokenizers import head_start, llama_style
from tokenmill.workers.tokenizers.engine import Engine, first_disagreement, probe_texts
from tokenmill.workers.tokenizers.fast import Fastokens
from tokenmill.workers.tokenizers.makers import PreparingEngine, PreparingReference
from tokenmill.workers.tokenizers.references import Reference, SentencePieceReference, TokenizersReference
from tokenmill.workers.tokenizers.word_cache import WordCache, splits_at_whitespace

# The reference is some 70 times slower, so checking one character in 4,000 costs about 3% of a worker's time.
SPOT_CHECK_CHARS = 1_000
CHARS_BETWEEN_SPOT_CHECKS = 4_000_000


def choose_engine(reference: Reference) -> tuple[Engine, str | None]:
    """Return the engine and, if it is not a fast one, why not."""
    try:
        fast = _fast_engine(reference)
    except ValueError as error:
        return reference, f"no fast engine can run it: {error}"
    # fastokens keeps a cache for each thread. This one's ends with it, and is not left behind in the consumer.
    with ThreadPoolExecutor(max_workers=1) as thread:
        probes = probe_texts(reference.added_tokens)
        differing = thread.submit(first_disagreement, fast, reference, probes, modes=(False, True)).result()
    if differing is not None:
        return reference, f"the fast engine gives other ids for {differing[:40]!r}"
    head_start.keep_until_exit(fast, reference)
    return Guard(fast, reference), None


def _fast_engine(reference: Reference) -> Engine:
    """Return the fast engine for this tokenizer. Raise ValueError, with the reason, if there is none."""
    if isinstance(reference, SentencePieceReference):
        return llama_style.of_sentencepiece(reference)
    if not isinstance(reference, TokenizersReference):
        raise ValueError("it is a slow (Python) tokenizer")
    if isinstance(reference, PreparingReference):
        return PreparingEngine(_fastokens(reference.definition_after_preparing, reference), reference.prepare)
    if reference.is_split_bpe:
        return _fastokens(reference.definition, reference)
    return WordCache(reference) if splits_at_whitespace(reference) else llama_style.of_tokenizer_json(reference)


def _fastokens(definition: str, reference: Reference) -> Fastokens:
    loading = head_start.loading(definition)
    reference.encode("", False)  # loads the reference meanwhile
    return Fastokens(loading.result())


class Guard(Engine):
    """A fast engine with the reference behind it, for the texts that it refuses and for spot checks."""

    def __init__(self, fast: Engine, reference: Engine) -> None:
        self.name, self._fast, self._reference = fast.name, fast, reference
        self._chars_until_check = 0

    def encode(self, text: str, parse_special: bool) -> bytes | list[int]:
        if len(text) < self._fast.min_chars:
            return self._reference.encode(text, parse_special)
        self._chars_until_check -= len(text)
        if self._chars_until_check < 0:
            self._spot_check(text, parse_special)
        try:
            return self._fast.encode(text, parse_special)
        except ValueError:
            return self._reference.encode(text, parse_special)

    def encode_batch(self, texts: Sequence[str], parse_special: bool) -> Column:
        chars = sum(map(len, texts))
        step = len(texts) * self._fast.chars_per_call // max(chars, 1) + 1
        parts = (self._encode_some(texts[start : start + step], parse_special) for start in range(0, len(texts), step))
        ids = Column.filled(parts, np.empty(chars // 2, np.int32), len(texts))
        self._chars_until_check -= chars
        if self._chars_until_check < 0 and texts:
            self._spot_check(texts[len(texts) // 2], parse_special)
        return ids

    def _encode_some(self, texts: Sequence[str], parse_special: bool) -> Column:
        if len(texts) < 2:
            return super().encode_batch(texts, parse_special)
        try:
            return self._fast.encode_batch(texts, parse_special)
        except ValueError:  # halving finds the few texts at fault
            middle = len(texts) // 2
            return Column.joined([self._encode_some(half, parse_special) for half in (texts[:middle], texts[middle:])])

    def _spot_check(self, text: str, parse_special: bool) -> None:
        self._chars_until_check = CHARS_BETWEEN_SPOT_CHECKS
        sample = text[:SPOT_CHECK_CHARS]
        if first_disagreement(self._fast, self._reference, [sample], modes=[parse_special]) is not None:
            raise TokenmillError(
                f"The fast engine, {self.name}, and the reference tokenizer disagree on {sample!r}. "
                "Build again with --engine reference --overwrite, and please report this text."
            )
