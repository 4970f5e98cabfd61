"""A tokenizer's added tokens, as the tries in which the kernel looks for them."""

from collections.abc import Callable, Mapping

from tokenmill.workers.kernel.tables import IS_DOUBTFUL, IS_SPECIAL, Root
from tokenmill.workers.tokenizers.references import TokenizersReference

Tries = dict[Root, dict[bytes, int]]


def added_token_tries(
    reference: TokenizersReference, spell: Callable[[str], str] | None, space_comes_later: bool
) -> Tries:
    """`spell` gives a normalized token as the kernel meets it in a text, if it does.

    A token that takes whitespace with it or must stand alone is left to the reference. So is a normalized one if the
    pre-tokenizer puts a space before what follows it, since by then the kernel has placed its spaces.
    """
    raw: dict[bytes, int] = {}
    normalized: dict[bytes, int] = {}
    for token in reference.added_token_settings:
        has_conditions = token["lstrip"] or token["rstrip"] or token["single_word"]
        flagged_id = token["id"] | IS_SPECIAL * token["special"] | IS_DOUBTFUL * has_conditions
        if not token["normalized"]:
            raw[token["content"].encode()] = flagged_id
        elif spell:
            spelling = spell(reference.normalize(token["content"])).encode()
            normalized[spelling] = flagged_id | IS_DOUBTFUL * (space_comes_later or spelling in normalized)
    special = encoded(reference.special_tokens)
    return {Root.RAW_ADDED_TOKENS: raw, Root.NORMALIZED_ADDED_TOKENS: normalized, Root.SPECIAL_TOKENS: special}


def encoded(ids: Mapping[str, int]) -> dict[bytes, int]:
    return {token.encode(): token_id for token, token_id in ids.items()}
