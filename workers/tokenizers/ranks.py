"""Restates a ranked vocabulary, as tiktoken runs it, as the definition of a `tokenizer.json`."""

import json
from collections.abc import Mapping, Sequence
from operator import add

from tokenmill.workers.tokenizers.byte_level import as_characters, split_steps

_FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
_DECODER = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def define(
    ranked: Sequence[bytes], pattern: str, special_tokens: Mapping[str, int], first_id: int = 0, nfc: bool = False
) -> str:
    """Return the definition of BPE over the matches of `pattern`. The ranked tokens' ids count from `first_id`."""
    ids = {as_characters(token): first_id + rank for rank, token in enumerate(ranked)}
    if len(ids) < len(ranked) or not ids.keys().isdisjoint(special_tokens):
        raise ValueError("it lists a token twice")
    merges = [" ".join(parts) for token in ids if len(parts := _last_merge(token, ids)) == 2]
    # `tokenizers` renumbers an added token that the model lacks, to follow the model's own.
    leading = {token: token_id for token, token_id in special_tokens.items() if token_id < first_id}
    vocabulary = dict(sorted((leading | ids).items()))  # fastokens loads it a tenth sooner in this order
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": token, **_FLAGS, "special": True} for token, token_id in special_tokens.items()
        ],
        "normalizer": {"type": "NFC"} if nfc else None,
        "pre_tokenizer": split_steps(pattern),
        "post_processor": None,
        "decoder": _DECODER,
        # tiktoken takes a word that is a token as it is, even if no merges lead to it.
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocabulary, "merges": merges},
    }
    return json.dumps(definition, ensure_ascii=False, separators=(",", ":"))


def _last_merge(token: str, ids: Mapping[str, int]) -> list[str]:
    """Merge a token's bytes until two parts are left, or more if no rank joins them.

    tiktoken would join any two parts that spell the token. But within any text its bytes merge in this same order,
    so no other pair ever does. Without those pairs, the engines load in two thirds of the time.
    """
    parts, no_id = list(token), 1 << 32
    pair_ids = [ids.get(pair, no_id) for pair in map(add, token, token[1:])]
    while len(parts) > 2 and (best := min(pair_ids)) != no_id:
        at = pair_ids.index(best)
        parts[at] += parts.pop(at + 1)
        del pair_ids[at]
        if at:
            pair_ids[at - 1] = ids.get(parts[at - 1] + parts[at], no_id)
        if at < len(pair_ids):
            pair_ids[at] = ids.get(parts[at] + parts[at + 1], no_id)
    return parts
