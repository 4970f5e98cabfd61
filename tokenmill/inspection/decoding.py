"""Turns a sample back into text, in spans that are trained or not, and special tokens or not."""

from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from tokenmill.core.errors import UsageError
from tokenmill.core.phrases import printable
from tokenmill.core.samples import SampleDict
from tokenmill.workers.tokenizers.loading import load_tokenizer
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.folder import is_glm_store
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store

SHOWN_AT_START, SHOWN_AT_END = 400, 150


class TextSpan(NamedTuple):
    """Some decoded tokens. A span that stands for `left_out` tokens has no text."""

    text: str
    trained: bool
    special: bool = False
    left_out: int = 0


def tokenizer_of(store: Store, name: str | None = None) -> Tokenizer | None:
    """Load the store's own copy of its tokenizer, unless another is named."""
    whole = None if is_glm_store(store.path) else StoreParts(store.path)
    path = name or (whole and whole.tokenizer_path)
    tokenizer = load_tokenizer(path, engine="reference") if path else None
    own = whole and whole.head.identity.tokenizer
    if name and tokenizer and own and own.file and own.fingerprint != tokenizer.reference.fingerprint:
        raise UsageError(f"The store was built with {printable(own.name)}, and {name} has other ids. Leave out -t.")
    return tokenizer


def decode(sample: SampleDict, tokenizer: object, whole: bool) -> list[TextSpan]:
    """Decode a sample, without the middle of a long one unless `whole`. With no tokenizer of ours, show the ids."""
    tokens, mask = sample["tokens"], sample["loss_masks"]
    left_out = len(tokens) - SHOWN_AT_START - SHOWN_AT_END
    if whole or left_out < SHOWN_AT_END:
        return _spans(tokens, mask, tokenizer)
    start, end = (
        _spans(tokens[part], mask[part], tokenizer) for part in (slice(SHOWN_AT_START), slice(-SHOWN_AT_END, None))
    )
    return [*start, TextSpan("", False, left_out=left_out), *end]


def _spans(tokens: str | list[int], mask: list[int], tokenizer: object) -> list[TextSpan]:
    if isinstance(tokens, str) or not isinstance(tokenizer, Tokenizer):
        runs = groupby(
            zip(mask, tokens if isinstance(tokens, str) else map("{} ".format, tokens), strict=True), itemgetter(0)
        )
        return [TextSpan("".join(text for _, text in run), bool(trained)) for trained, run in runs]
    special_ids = set(tokenizer.reference.special_tokens.values())
    is_special = (token in special_ids or token >= len(tokenizer) for token in tokens)
    spans: list[TextSpan] = []
    end = 0
    for (trained, special), run in groupby(zip(map(bool, mask), is_special, strict=True)):
        start, end = end, end + len(list(run))
        if special:
            spans += [TextSpan(_name(tokenizer, token), trained, True) for token in tokens[start:end]]
        else:
            before = tokens[start - 1 : start] if spans and not spans[-1].special else []
            spans.append(TextSpan(_text_after(before, tokens[start:end], tokenizer), trained))
    return spans


def _text_after(before: list[int], ids: list[int], tokenizer: Tokenizer) -> str:
    """Decode ids after their predecessor. Alone, they would lose the space that goes with their first token."""
    text, lead = tokenizer.DecodeIds(before + ids), tokenizer.DecodeIds(before)
    return text[len(lead) :] if text.startswith(lead) else tokenizer.DecodeIds(ids)


def _name(tokenizer: Tokenizer, token: int) -> str:
    try:
        return tokenizer.IdToToken(token)
    except KeyError:
        return f"id {token}"
