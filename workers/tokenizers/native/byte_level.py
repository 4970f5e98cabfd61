"""Prepares BPE over bytes: GPT-2's, and all that have followed it."""

from contextlib import suppress

import numpy as np

from tokenmill.core.columns import bounds_of, column_of_texts
from tokenmill.workers.kernel import Encoder
from tokenmill.workers.kernel.tables import (
    NO_ID,
    Model,
    Normalizing,
    Root,
    SpaceRule,
    Splitter,
    Tables,
    merge_tables,
    trie_tables,
)
from tokenmill.workers.tokenizers import patterns
from tokenmill.workers.tokenizers.makers import PreparingReference
from tokenmill.workers.tokenizers.native.added_tokens import added_token_tries
from tokenmill.workers.tokenizers.native.prepared import Prepared
from tokenmill.workers.tokenizers.references import TokenizersReference

_SPLITTERS = {
    patterns.GPT_2: Splitter.GPT_2,
    patterns.LLAMA_3: Splitter.LLAMA_3,
    patterns.QWEN: Splitter.QWEN,
    patterns.O200K: Splitter.O200K,
    patterns.TEKKEN: Splitter.TEKKEN,
}


def prepare_byte_level(reference: TokenizersReference) -> Prepared:
    splitter, adds_space = _splitter(reference), reference.steps("pre_tokenizer")[-1].get("add_prefix_space", False)
    normalizers = [step["type"] for step in reference.steps("normalizer")]
    if others := set(normalizers) - {"NFC"}:
        raise ValueError(f"it has a {min(others)} normalizer")
    vocabulary, merges = reference.merge_tables()
    byte_ids = [vocabulary.get(character, NO_ID) for character in patterns.as_characters(bytes(range(256)))]
    if NO_ID in byte_ids and (
        reference.model_settings.get("unk_token") or reference.model_settings.get("byte_fallback")
    ):
        raise ValueError("it has another token in place of some bytes")
    ranks = {(vocabulary[left], vocabulary[right]): rank for rank, (left, right) in enumerate(merges)}
    tables = merge_tables(ranks, [vocabulary[left + right] for left, right in merges], byte_ids)

    tries = added_token_tries(reference, str, space_comes_later=adds_space)
    if isinstance(reference, PreparingReference):  # which normalizes before it looks for any token
        tries[Root.NORMALIZED_ADDED_TOKENS] |= tries.pop(Root.RAW_ADDED_TOKENS)
    if reference.model_settings.get("ignore_merges"):
        tries[Root.WORD_TOKENS] = _beyond_merges(vocabulary, tables)
    has_digits_step = splitter == Splitter.GPT_2_AFTER_DIGITS
    settings = {
        "model": Model.BYTE_BPE,
        "splitter": splitter,
        "space_rule": SpaceRule.IF_MISSING if adds_space else SpaceRule.NEVER,
        "normalizing": Normalizing.THOSE_THAT_CHANGE if normalizers or has_digits_step else Normalizing.NO_SEGMENT,
    }
    return Prepared(tables | trie_tables(tries), dict(settings), {"normalizer": "nfc" if normalizers else None})


def _splitter(reference: TokenizersReference) -> Splitter:
    match reference.steps("pre_tokenizer"):
        case [{"type": "ByteLevel", "use_regex": True}]:
            return Splitter.GPT_2
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False},
        ]:
            return Splitter.GPT_2_AFTER_DIGITS
        case [
            {"type": "Split", "pattern": {"Regex": pattern}} as split,
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ]:
            # These patterns match every character, so keeping the matches is the same as isolating them.
            if pattern in _SPLITTERS and (split["behavior"], split["invert"]) in [
                ("Isolated", False),
                ("Removed", True),
            ]:
                return _SPLITTERS[pattern]
    raise ValueError("it splits words by a pattern of its own")


def _beyond_merges(vocabulary: dict[str, int], merges: Tables) -> dict[bytes, int]:
    """Return the tokens that their own bytes do not merge into."""
    ids = {}
    for token, token_id in vocabulary.items():
        with suppress(ValueError):  # a word is whole characters
            ids[patterns.as_bytes(token).decode()] = token_id
    ids.pop("", None)
    never_cuts = merges | trie_tables({}) | {"cuts": np.zeros(1 << 16, bool)}
    encoder = Encoder(never_cuts, {"model": Model.BYTE_BPE, "splitter": Splitter.BY_PAIRS}, bytes, bytes)
    found = encoder.encode_batch(column_of_texts(list(ids)), False)
    firsts = np.append(found.data, NO_ID)[bounds_of(found.lengths)[:-1]]
    is_reached = (found.lengths == 1) & (firsts == list(ids.values()))
    return {word.encode(): ids[word] for word, reached in zip(ids, is_reached, strict=True) if not reached}
