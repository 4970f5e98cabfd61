"""`--add-token`: a tokenizer with further special tokens, in a form that `AutoTokenizer` loads."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tokenmill.core.errors import UsageError
from tokenmill.workers.tokenizers.guard import agree_on
from tokenmill.workers.tokenizers.pretrained import load_pretrained
from tokenmill.workers.tokenizers.references import Reference, SentencePieceReference, TokenizersReference, serialize
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.names import TOKENIZER_CONFIG

_PLAIN_TEXTS = ["The mill's wheel turned 1,024 times.", "Mühle, étoile, 磨坊\nflour"]


def with_added_tokens(tokenizer: object, tokens: Sequence[str]) -> Tokenizer:
    """Return the tokenizer with these special tokens, under the ids that transformers' `add_special_tokens` gives."""
    if not isinstance(tokenizer, Tokenizer):
        raise UsageError("--add-token needs a tokenizer from -t or load_tokenizer, and cannot go with --no-tokenize.")
    reference: Reference | None = tokenizer.reference
    if tokenizer.reference.special_tokens.keys() >= set(tokens):
        return tokenizer
    if isinstance(reference, SentencePieceReference):
        reference = _as_transformers_has_it(reference)
    if not isinstance(reference, TokenizersReference):
        raise UsageError(f"No token can be added to {tokenizer.name} as it is. Give -t the model's tokenizer.json.")
    from tokenizers import Tokenizer as Backend

    backend = Backend.from_str(reference.definition)
    backend.add_special_tokens([token for token in tokens if token not in reference.special_tokens])
    return replace(
        tokenizer, reference=TokenizersReference(serialize(backend)), fast=tokenizer.why_not_fast != "as asked"
    )


def files_for_transformers(tokenizer: Tokenizer, templates: Mapping[str, str] | None) -> dict[str, bytes]:
    """Return what `AutoTokenizer` needs beside the tokenizer's own files. `templates` are those that the build used."""
    if "tokenizer.json" not in tokenizer.reference.files:
        return {}
    config: dict[str, object] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= {f"{role}_token": token for role, token in tokenizer.roles.items()}
    config["model_input_names"] = ["input_ids", "attention_mask"]
    if templates:
        named = [{"name": name, "template": template} for name, template in templates.items()]
        config["chat_template"] = named if len(named) > 1 else templates["default"]
    return {TOKENIZER_CONFIG: json.dumps(config, indent=1).encode()}


def _as_transformers_has_it(own: SentencePieceReference) -> Reference | None:
    """Return a Llama-style model as transformers converts it, which is what the trained model will be run with."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(own.model)
        config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": "bos" in own.roles}
        Path(folder, TOKENIZER_CONFIG).write_text(json.dumps(config))
        converted, _, _ = load_pretrained(folder)
    return converted if agree_on(_PLAIN_TEXTS, converted, own, parse_special=False) else None
