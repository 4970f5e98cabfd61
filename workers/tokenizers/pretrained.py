"""Resolves a Hub name or a model folder through `AutoTokenizer`, once: importing transformers takes seconds.

The maker's file decides the ids, since transformers 5 rebuilds a tokenizer from the class that its configuration names,
which is not always the right one. transformers gives the roles, the chat template and the tokens that are added.
"""

import json
import os
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from tokenmill.core.errors import TokenmillError
from tokenmill.workers.tokenizers.engine import first_disagreement, probe_texts
from tokenmill.workers.tokenizers.folders import has_config
from tokenmill.workers.tokenizers.makers import load_tekken
from tokenmill.workers.tokenizers.references import Reference, TokenizersReference, TransformersReference, serialize
from tokenmill.workers.tokenizers.resolved import model_entry

# A reference, the strings of its special tokens by role, and its chat template.
Model = tuple[Reference, dict[str, str], str | dict[str, str] | None]

_MAX_REASON_CHARS = 500


def load_pretrained(name: str) -> Model:
    entry = model_entry(name)
    if entry and (cached := entry.read()):
        return TokenizersReference(cached["definition"]), dict(cached["roles"]), cached["chat_template"]

    live = _auto_tokenizer(name)
    roles = {
        key.removesuffix("_token"): str(token)
        for key, token in live.special_tokens_map.items()
        if token and key.endswith("_token")
    }
    own = _makers_file(name, "tekken.json") or _makers_file(name, "tokenizer.json")
    reference = _from_file(own, live) if own else _reference_for(live)
    entry = model_entry(name)  # the download may have added files
    if entry and isinstance(reference, TokenizersReference):
        entry.write(definition=reference.definition, roles=roles, chat_template=live.chat_template)
    return reference, roles, live.chat_template


def _makers_file(name: str, file: str) -> Path | None:
    if os.path.isdir(name):
        return Path(name, file) if Path(name, file).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with suppress(EntryNotFoundError):
        return Path(hf_hub_download(name, file))
    return None


def _from_file(path: Path, live: Any) -> Reference:
    """Return the maker's file with the tokens that the configuration adds, and its start token."""
    from tokenizers import Tokenizer

    definition, is_tekken = path.read_text(encoding="utf-8"), path.name == "tekken.json"
    if is_tekken:
        definition = cast(TokenizersReference, load_tekken(path, definition.encode())[0]).definition
        for token_id, token in live.added_tokens_decoder.items():  # a fine-tune names the spare ones
            definition = definition.replace(f'"<SPECIAL_{token_id}>"', json.dumps(token.content, ensure_ascii=False), 2)
    try:
        backend = Tokenizer.from_str(definition)
    except Exception as error:  # `tokenizers` raises the base class
        raise TokenmillError(f"{path} is not a tokenizer.json: {error}. Download it again.") from None
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    added = [
        token
        for token_id, token in sorted(live.added_tokens_decoder.items())
        if token.content not in known or token.special > known[token.content].special
        if backend.id_to_token(token_id) in (None, token.content)
    ]
    if is_tekken and not added:
        return TokenizersReference(definition)
    backend.add_tokens(added)
    if getattr(live, "is_fast", False):
        backend.post_processor = live.backend_tokenizer.post_processor
    return TokenizersReference(serialize(backend))


def _reference_for(live: Any) -> Reference:
    """Return the backend of a live tokenizer if that alone gives its ids, and otherwise the live one."""
    reference = TransformersReference(live)
    if not getattr(live, "is_fast", False):
        return reference
    saved = TokenizersReference(serialize(live.backend_tokenizer))
    # Added tokens are compared as parsed only: as text, a Unigram model differs on purpose.
    if (
        first_disagreement(saved, reference, probe_texts([]), modes=[False]) is not None
        or first_disagreement(saved, reference, probe_texts(saved.added_tokens), modes=[True]) is not None
    ):
        reference.files = saved.files
        return reference
    return saved


def _auto_tokenizer(name: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found" is no news here
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        # transformers 4 refuses a folder that names no class, and mistral-common's class gives no template.
        is_plain = (os.path.isdir(name) and not has_config(Path(name))) or _makers_file(name, "tekken.json")
        loader: Any = PreTrainedTokenizerFast if is_plain else AutoTokenizer
        tokenizer = loader.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # it raises a dozen types
        raise TokenmillError(
            f"Cannot load the tokenizer {name!r}: {_whole_sentences(str(error))}\n"
            "Give -t a Hub name, a model's folder, or a file such as tokenizer.json or tokenizer.model."
            + _protobuf_cure()
        ) from None
    # Given only a config.json, transformers makes a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise TokenmillError(f"{name} holds no vocabulary. Give -t a model that has its tokenizer's files.")
    return tokenizer


def _protobuf_cure() -> str:
    try:
        import_module("sentencepiece.sentencepiece_model_pb2")  # as transformers does to convert such a model
    except Exception:  # protobuf's VersionError, which its older releases lack
        return " For a SentencePiece model, transformers also needs a newer protobuf, or sentencepiece==0.2.2."
    return ""


def _whole_sentences(message: str) -> str:
    """Return a message on one line, without the later sentences of a long one, which may list every known model."""
    kept, *others = re.split(r"(?<=[.!?]) ", " ".join(message.split()))
    for sentence in others:
        if len(kept) + len(sentence) > _MAX_REASON_CHARS:
            break
        kept += f" {sentence}"
    return kept
