"""Prepares BPE over characters with byte fallback, as Llama 2 and Gemma have it, from either of its two files.

Such a model merges a whole text at once. But no merge reaches across two bytes that no merge joins, so the text can be
cut into words wherever those meet.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from tokenmill.workers.kernel.tables import (
    IS_SPECIAL,
    Model,
    Normalizing,
    Root,
    SpaceRule,
    Splitter,
    Tables,
    by_pair,
    merge_tables,
    pair_table,
    trie_tables,
)
from tokenmill.workers.tokenizers.native.added_tokens import added_token_tries, encoded
from tokenmill.workers.tokenizers.native.characters import SPACE_SYMBOL, with_spaces
from tokenmill.workers.tokenizers.native.prepared import Prepared
from tokenmill.workers.tokenizers.native.sentencepiece_model import BPE, BYTE, NORMAL, UNUSED, USER_DEFINED, parse_model
from tokenmill.workers.tokenizers.references import SentencePieceReference, TokenizersReference

_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_SYMBOL}
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE_SYMBOL}
_SPACE_RULES = {"never": SpaceRule.NEVER, "first": SpaceRule.IF_FIRST_AND_MISSING, "always": SpaceRule.IF_MISSING}
_SETTINGS = {"model": Model.CHARACTER_BPE, "splitter": Splitter.BY_PAIRS, "normalizing": Normalizing.THOSE_THAT_CHANGE}

Pair = tuple[str, str]


def prepare_llama_style(reference: TokenizersReference) -> Prepared:
    normalizers = reference.steps("normalizer")
    if (
        reference.model_settings.get("ignore_merges")
        or any(step not in (_REPLACE_SPACES, _PREPEND_SPACE) for step in normalizers)
        or normalizers.count(_PREPEND_SPACE) > 1
    ):
        raise ValueError("it is neither byte-level nor Llama-style BPE")
    match reference.steps("pre_tokenizer"):
        case [{"type": "Metaspace", "replacement": "\u2581", "split": splits, "prepend_scheme": scheme}]:
            later_rule = _SPACE_RULES[scheme]
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if _REPLACE_SPACES in normalizers:
            later_rule, splits = SpaceRule.NEVER, False  # Gemma's Split finds no space left
        case _:
            raise ValueError("it splits words in a way of its own")

    vocabulary, merges = reference.merge_tables()
    if not vocabulary.keys() >= set(_BYTE_TOKENS) or not set(_BYTE_TOKENS).isdisjoint(chain.from_iterable(merges)):
        raise ValueError("it lacks some bytes, or merges them")
    # No plain space reaches the model, so a token that has one is never used.
    ids = {with_spaces(token): token_id for token, token_id in vocabulary.items() if " " not in token}
    groups = [[(with_spaces(left), with_spaces(right))] for left, right in merges if " " not in left + right]
    tables = _tables(ids, groups, [vocabulary[token] for token in _BYTE_TOKENS], splits_at_spaces=splits)
    keeps_spaces = _REPLACE_SPACES not in normalizers  # until its normalized tokens are found, unlike the kernel
    tries = added_token_tries(reference, with_spaces, space_comes_later=later_rule != SpaceRule.NEVER or keeps_spaces)
    space_rule = SpaceRule.ALWAYS if _PREPEND_SPACE in normalizers else later_rule
    return Prepared(tables | trie_tables(tries), {**_SETTINGS, "space_rule": space_rule}, {"normalizer": "spaces"})


def prepare_sentencepiece(reference: SentencePieceReference) -> Prepared:
    proto = parse_model(reference.model)
    training, spec = proto.trainer_spec, proto.normalizer_spec
    if training.model_type != BPE or not training.byte_fallback or not spec.escape_whitespaces:
        raise ValueError("it is not BPE with byte fallback")
    by_kind = defaultdict[int, dict[str, int]](dict)
    for token_id, token in enumerate(proto.pieces):
        by_kind[token.type][with_spaces(token.piece)] = token_id
    ids = by_kind[NORMAL]
    scores = {token: proto.pieces[token_id].score for token, token_id in ids.items() if len(token) > 1}
    # SentencePiece gives a tie between two tokens to the leftmost, which ranks cannot say. Llama's runs of spaces tie,
    # and the probe shows whether "longest first" comes to the same.
    words = [score for token, score in scores.items() if token.strip(" ")]
    runs = {score for token, score in scores.items() if not token.strip(" ")}
    if by_kind[UNUSED] or len(set(words) - runs) < len(words) or not set("".join(ids)) <= ids.keys():
        raise ValueError("its scores do not make a list of merges")
    groups = [
        [(token[:at], token[at:]) for at in range(1, len(token)) if token[:at] in ids and token[at:] in ids]
        for token in sorted(scores, key=lambda token: (-scores[token], -len(token)))
    ]
    tables = _tables(ids, list(filter(None, groups)), [by_kind[BYTE][token] for token in _BYTE_TOKENS])
    special = {token: token_id | IS_SPECIAL for token, token_id in encoded(reference.special_tokens).items()}
    tables |= trie_tables(
        {
            Root.RAW_ADDED_TOKENS: special,
            Root.SPECIAL_TOKENS: special,
            Root.NORMALIZED_ADDED_TOKENS: encoded(by_kind[USER_DEFINED]),
        }
    )
    if spec.precompiled_charsmap or spec.remove_extra_whitespaces or training.treat_whitespace_as_suffix:
        return Prepared(tables, {**_SETTINGS, "normalizing": Normalizing.EVERY_SEGMENT}, {"normalizer": "reference"})
    space_rule = SpaceRule.ALWAYS if spec.add_dummy_prefix else SpaceRule.NEVER
    return Prepared(tables, {**_SETTINGS, "space_rule": space_rule}, {"normalizer": "spaces"})


def _tables(
    ids: Mapping[str, int], groups: Sequence[Sequence[Pair]], fallbacks: Sequence[int], splits_at_spaces: bool = False
) -> Tables:
    """`groups` has, for each rank, the pairs that merge into its token."""
    ranks = {(ids[left], ids[right]): rank for rank, pairs in enumerate(groups) for left, right in pairs}
    byte_ids = [ids.get(chr(byte), fallback) if byte < 0x80 else fallback for byte, fallback in enumerate(fallbacks)]
    characters = {ord(token): token_id for token, token_id in ids.items() if len(token) == 1}
    cuts = np.ones((256, 256), bool)
    cuts[:, 0x80:0xC0] = False  # within a character
    for left, right in chain.from_iterable(groups):
        cuts[left.encode()[-1], right.encode()[0]] = False
    cuts[:, ord(" ")] |= splits_at_spaces
    tables = merge_tables(ranks, [ids["".join(pairs[0])] for pairs in groups], byte_ids) | {"cuts": by_pair(cuts)}
    return tables | pair_table("character", list(characters), [0] * len(characters), list(characters.values()))
