"""Tokenizes a text that has special tokens in it, and finds which tokens some spans of its characters became."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.references import (
    Defined,
    SentencePieceReference,
    TokenizersReference,
    require_unicode,
)
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenizers import Tokenizer as Backend

Span = tuple[int, int]

_ALIAS = "\ufdd0"  # Unicode keeps this code point for a program's own use


class Locator:
    """Finds spans of characters among a text's tokens. A marker is a special token that a chat template put there.

    `examples` are texts that the chat templates wrote.
    """

    def __init__(self, tokenizer: Tokenizer, examples: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self.special_pattern = tokenizer.special_pattern
        reference = tokenizer.reference
        if not isinstance(reference, Defined):
            raise TokenmillError(
                f"{tokenizer.name} is a slow (Python) tokenizer and gives no offsets, which loss masks need. "
                "Give -t its tokenizer.json or its .model."
            )
        self._reference = reference
        self._prepare = reference.prepare if isinstance(reference, TokenizersReference) else None
        # SentencePiece puts a space before the text after each marker. Mistral's templates write that space out.
        self._skips_space_after_marker = (
            isinstance(reference, SentencePieceReference)
            and reference.doubles_first_space
            and any(
                text.startswith(" ", found.end()) for text in examples for found in self.special_pattern.finditer(text)
            )
        )
        self._added_tokens = set(reference.added_tokens)
        is_fast = tokenizer.why_not_fast is None
        self._token_bytes = _token_bytes(reference) if is_fast and isinstance(reference, TokenizersReference) else None

    def locate(
        self, text: str, spans: Sequence[Span], markers: Sequence[Span] | None = None
    ) -> tuple[TokenIds, list[Span]]:
        """Return the ids, and for each span those that overlap it. Given `markers`, other special strings stay text."""
        require_unicode(text)
        # A maker's class cuts each long message by itself, so its cuts in a whole conversation would mean nothing.
        is_whole = self._prepare is None or len(self._prepare(text)) == 1
        if self._token_bytes is not None and markers is None and is_whole:
            ids = self._tokenizer.encode(text, True)
            located = self._by_bytes(text, ids, spans, self._token_bytes)
            if located is not None:
                return ids, located
        if isinstance(self._reference, SentencePieceReference):
            found, offsets = self._with_sentencepiece(self._reference, text, markers)
        else:
            found, offsets = self._with_tokenizers(text, markers)
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        ends = np.maximum(ends, starts + 1)  # the first bytes of a character have no width
        located = []
        for start, end in spans:
            first = int(ends.searchsorted(start, "right"))
            # A marker that has swallowed the span's first spaces is not part of it.
            first += first < len(starts) and text[starts[first] : start].strip() in self._added_tokens
            located.append((first, int(starts.searchsorted(end))))
        return TokenIds.of(found), located

    @staticmethod
    def _by_bytes(text: str, ids: TokenIds, spans: Sequence[Span], token_bytes: NDArray[np.int64]) -> list[Span] | None:
        """Locate spans by the tokens' lengths, if those add up to the text's. The fast engine gives no offsets."""
        edges = [*chain.from_iterable(spans), len(text)]
        if not text.isascii():
            if not unicodedata.is_normalized("NFC", text):
                return None
            edges = list(accumulate(len(text[start:end].encode()) for start, end in pairwise([0, *edges])))
        ends = token_bytes.take(np.frombuffer(ids, np.int32)).cumsum().data
        if not ids or ends[-1] != edges.pop():
            return None
        # For a few edges, Python's search is done before NumPy's has taken its arguments.
        pairs = zip(edges[::2], edges[1::2], strict=True)
        return [(bisect_right(ends, start), bisect_left(ends, end) + 1) for start, end in pairs]

    def _with_tokenizers(self, text: str, markers: Sequence[Span] | None) -> tuple[list[int], list[Span]]:
        if markers is None:
            encoding = self._backend.encode(text, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        if _ALIAS in text:
            raise ValueError("it has both a special token's string and the noncharacter U+FDD0")
        characters = list(text)
        for start, _ in markers:
            characters[start] = _ALIAS
        backend, true_ids = self._backend_with_aliases
        encoding = backend.encode("".join(characters), add_special_tokens=False)
        return [true_ids.get(token, token) for token in encoding.ids], encoding.offsets

    def _with_sentencepiece(
        self, reference: SentencePieceReference, text: str, markers: Sequence[Span] | None
    ) -> tuple[list[int], list[Span]]:
        markers = [match.span() for match in self.special_pattern.finditer(text)] if markers is None else markers
        ids, offsets = [], []
        for position, (start, end) in enumerate(pairwise([0, *chain.from_iterable(markers), len(text)])):
            if self._skips_space_after_marker and position and position % 2 == 0 and text.startswith(" ", start, end):
                start += 1
            part = text[start:end]
            own_ids, own = (
                ([reference.special_tokens[part]], [(0, len(part))]) if position % 2 else reference.locate(part)
            )
            ids += own_ids
            offsets += [(start + first, start + last) for first, last in own]
        return ids, offsets

    @cached_property
    def _backend(self) -> "Backend":
        assert isinstance(self._reference, TokenizersReference)
        backend = self._reference.new_backend()
        backend.post_processor = None  # which would trim the offsets
        return backend

    @cached_property
    def _backend_with_aliases(self) -> tuple["Backend", dict[int | None, int]]:
        """A backend that takes special strings as text, and knows each special token by an alias of equal length."""
        from tokenizers import AddedToken

        assert isinstance(self._reference, TokenizersReference)
        backend = self._reference.new_backend()
        backend.post_processor, backend.encode_special_tokens = None, True
        special = {token_id: token for token_id, token in backend.get_added_tokens_decoder().items() if token.special}
        aliases = {
            token_id: AddedToken(_ALIAS + token.content[1:], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for token_id, token in special.items()
        }
        backend.add_tokens(list(aliases.values()))
        true_ids = {backend.token_to_id(alias.content): token_id for token_id, alias in aliases.items()}
        return backend, true_ids


def _token_bytes(reference: TokenizersReference) -> NDArray[np.int64] | None:
    """Return how many bytes of text each id stands for, if that is fixed."""
    prefixes = [step["add_prefix_space"] for step in reference.steps("pre_tokenizer") if step["type"] == "ByteLevel"]
    if not prefixes or prefixes[0] or any(step["type"] != "NFC" for step in reference.steps("normalizer")):
        return None
    sizes, vocabulary = np.zeros(reference.vocab_size, np.int64), reference.model_tables()["vocab"]
    sizes[list(vocabulary.values())] = list(map(len, vocabulary))
    for token in reference.added_token_settings:
        sizes[token["id"]] = len(token["content"].encode())
    return sizes
