"""Resolves a Hub name or a model folder through `AutoTokenizer`, once: importing transformers takes seconds."""

import os
from typing import Any

from tokenmill.core.errors import TokenmillError
from tokenmill.workers.tokenizers.cache import model_entry
from tokenmill.workers.tokenizers.engine import first_disagreement, probe_texts
from tokenmill.workers.tokenizers.references import Reference, TokenizersReference, TransformersReference, serialize


def load_pretrained(name: str) -> tuple[Reference, dict[str, str], str | dict[str, str] | None]:
    """Return the reference for `name`, the strings of its special tokens by role, and its chat template."""
    entry = model_entry(name)
    if entry and (cached := entry.read()):
        return TokenizersReference(cached["definition"]), dict(cached["roles"]), cached["chat_template"]

    live = _auto_tokenizer(name)
    roles = {
        key.removesuffix("_token"): str(token)
        for key, token in live.special_tokens_map.items()
        if token and key.endswith("_token")
    }
    reference = TransformersReference(live)
    if not live.is_fast:
        return reference, roles, live.chat_template
    saved = TokenizersReference(serialize(live.backend_tokenizer))
    # Added tokens are compared as parsed only: as text, a Unigram model differs on purpose.
    if (
        first_disagreement(saved, reference, probe_texts([]), modes=[False]) is not None
        or first_disagreement(saved, reference, probe_texts(saved.added_tokens), modes=[True]) is not None
    ):
        reference.files = saved.files
        return reference, roles, live.chat_template
    if entry := model_entry(name):  # the download may have added files
        entry.write(definition=saved.definition, roles=roles, chat_template=live.chat_template)
    return saved, roles, live.chat_template


def _auto_tokenizer(name: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found" is no news here
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # it raises a dozen types
        reason = str(error).strip().partition("\n")[0]
        raise TokenmillError(
            f"Cannot load the tokenizer {name!r}: {reason}\n"
            "Give -t a Hub name, a model folder, a tokenizer.json or a SentencePiece .model."
        ) from None
    # Given only a config.json, transformers makes a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise TokenmillError(f"{name} holds no vocabulary. Give -t a model that has its tokenizer's files.")
    return tokenizer
