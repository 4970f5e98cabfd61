"""The bytes that each id stands for. A special token stands for a space, since it is no part of the text."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from tokenmill.core.columns import UTF8, Column
from tokenmill.core.errors import UsageError
from tokenmill.workers.tokenizers.cache_entry import CacheEntry, Values
from tokenmill.workers.tokenizers.loading import encode_with
from tokenmill.workers.tokenizers.native.characters import with_spaces
from tokenmill.workers.tokenizers.patterns import as_bytes
from tokenmill.workers.tokenizers.references import SentencePieceReference, TokenizersReference
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def spellings_of(tokenizer: Any, vocab_size: int) -> Column:
    """Return the spellings of a tokenizer of ours, or of any object with `EncodeAsIds` and `DecodeIds`."""
    if not hasattr(tokenizer, "DecodeIds"):
        raise UsageError(f"A {type(tokenizer).__name__} has no DecodeIds, which must give a store's words back.")
    if not isinstance(tokenizer, Tokenizer):
        return Column.of(list(_decoded(tokenizer, vocab_size)), UTF8)
    reference = tokenizer.reference

    def prepare() -> Values:
        special = {*reference.special_tokens.values(), reference.unknown_id}
        spellings = (b" " if token_id in special else each for token_id, each in enumerate(_spellings(tokenizer)))
        return Column.of(list(spellings), UTF8)._asdict()

    return Column(**CacheEntry(["spellings", reference.fingerprint], [reference.name]).get(prepare))


def _spellings(tokenizer: Tokenizer) -> Iterator[bytes]:
    reference, ids = tokenizer.reference, range(len(tokenizer))
    if isinstance(reference, SentencePieceReference):
        return map(_of_piece, map(reference.id_to_token, ids))
    if not isinstance(reference, TokenizersReference):
        return _decoded(tokenizer, len(tokenizer))
    spell, added = _speller(reference), set(reference.added_tokens)
    return (_of_piece(token) if token in added else spell(token) for token in map(reference.id_to_token, ids))


def _speller(reference: TokenizersReference) -> Callable[[str], bytes]:
    model, steps = reference.model_settings, reference.steps("normalizer") + reference.steps("pre_tokenizer")
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    within, at_end = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""

    def spell(token: str) -> bytes:
        before = b" " * (model["type"] == "WordLevel" or not token.startswith(within))
        after = b" " * bool(at_end and token.endswith(at_end))
        token = token.removeprefix(within).removesuffix(at_end)
        with suppress(ValueError):
            return before + (as_bytes(token) if is_byte_level else _of_piece(token)) + after
        return token.encode()  # which no text can give

    return spell


def _of_piece(piece: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else with_spaces(piece).encode()


def _decoded(tokenizer: Any, vocab_size: int) -> Iterator[bytes]:
    """Decode each id after another. Alone, it would lose the space that goes with it."""
    before = encode_with(tokenizer, "a").tolist()
    lead = tokenizer.DecodeIds(before)
    for token_id in range(vocab_size):
        text = " "
        with suppress(LookupError, ValueError):  # a vocabulary may have gaps
            text = tokenizer.DecodeIds([*before, token_id]).removeprefix(lead)
        yield text.encode(errors="replace")
