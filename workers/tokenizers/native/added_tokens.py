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
    tries = {
        Root.RAW_ADDED_TOKENS: {},
        Root.NORMALIZED_ADDED_TOKENS: {},
        Root.SPECIAL_TOKENS: encoded(reference.special_tokens),
    }
    for token in reference.added_token_settings:
        is_doubtful = (
            token["lstrip"] or token["rstrip"] or token["single_word"] or (token["normalized"] and space_comes_later)
        )
        flagged_id = token["id"] | IS_SPECIAL * token["special"] | IS_DOUBTFUL * is_doubtful
        if not token["normalized"]:
            tries[Root.RAW_ADDED_TOKENS][token["content"].encode()] = flagged_id
        elif spell:
            spelling = spell(reference.normalize(token["content"])).encode()
            tries[Root.NORMALIZED_ADDED_TOKENS][spelling] = flagged_id | IS_DOUBTFUL * (
                spelling in tries[Root.NORMALIZED_ADDED_TOKENS]
            )
    return tries


def encoded(ids: Mapping[str, int]) -> dict[bytes, int]:
    return {token.encode(): token_id for token, token_id in ids.items()}
