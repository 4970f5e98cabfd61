"""Turns a sample back into text, in spans that are trained or not, and special tokens or not."""

from itertools import groupby
from typing import Any, NamedTuple

from tokenmill.workers.tokenizers.loading import load_tokenizer
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store import Store

SHOWN_AT_START, SHOWN_AT_END = 400, 150


class TextSpan(NamedTuple):
    """One that stands for tokens that are left out has their number, and no text."""

    text: str
    trained: bool
    special: bool = False
    left_out: int = 0


def tokenizer_of(store: Store) -> Tokenizer | None:
    path = store.tokenizer_path if store._built else None
    return load_tokenizer(path, engine="reference") if path else None


def decode(sample: dict[str, Any], tokenizer: Any, whole: bool) -> list[TextSpan]:
    """Unless it is wanted `whole`, a long sample loses its middle. With no tokenizer of ours, the text is the ids."""
    tokens, mask = sample["tokens"], sample["loss_masks"]
    left_out = len(tokens) - SHOWN_AT_START - SHOWN_AT_END
    if whole or left_out < SHOWN_AT_END:
        return _spans(tokens, mask, tokenizer)
    start, end = (
        _spans(tokens[part], mask[part], tokenizer) for part in (slice(SHOWN_AT_START), slice(-SHOWN_AT_END, None))
    )
    return [*start, TextSpan("", False, left_out=left_out), *end]


def _spans(tokens: Any, mask: list[int], tokenizer: Any) -> list[TextSpan]:
    decodes = isinstance(tokenizer, Tokenizer) and not isinstance(tokens, str)
    special_ids = set(tokenizer.reference.special_tokens.values()) if decodes else set()
    kinds = (
        (bool(trained), decodes and (token in special_ids or token >= len(tokenizer)))
        for token, trained in zip(tokens, mask, strict=True)
    )
    spans: list[TextSpan] = []
    end = 0
    for (trained, special), run in groupby(kinds):
        start, end = end, end + len(list(run))
        if not decodes:
            spans.append(
                TextSpan(
                    tokens[start:end] if isinstance(tokens, str) else "".join(f"{n} " for n in tokens[start:end]),
                    trained,
                )
            )
        elif special:
            spans += [TextSpan(_name(tokenizer, token), trained, True) for token in tokens[start:end]]
        else:
            # Decoded alone, a run would lose the space that SentencePiece and BERT keep with its first token.
            before = tokens[start - 1 : start] if spans and not spans[-1].special else []
            text, lead = tokenizer.DecodeIds(before + tokens[start:end]), tokenizer.DecodeIds(before)
            spans.append(
                TextSpan(
                    text[len(lead) :] if text.startswith(lead) else tokenizer.DecodeIds(tokens[start:end]), trained
                )
            )
    return spans


def _name(tokenizer: Tokenizer, token: int) -> str:
    try:
        return tokenizer.IdToToken(token)
    except KeyError:
        return f"id {token}"
