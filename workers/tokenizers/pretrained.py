"""Resolves a Hub name or a model folder through `AutoTokenizer`, once: importing transformers takes seconds.

transformers 5 rebuilds a tokenizer from the class that its configuration names, which is not always the right one.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenmill.core.console import warn
from tokenmill.core.errors import TokenmillError
from tokenmill.workers.tokenizers.engine import first_disagreement, probe_texts
from tokenmill.workers.tokenizers.folders import has_config
from tokenmill.workers.tokenizers.references import Reference, TokenizersReference, TransformersReference, serialize
from tokenmill.workers.tokenizers.resolved import model_entry, model_folder

_PLAIN_TEXTS = [
    "The old mill turns 24 hours a day, doesn't it?",
    "Die Mühle am Fluß, le moulin à café",
    "磨坊 的 水车 かな 한글",
    "мельница طاحونة चक्की",
]

# A reference, the strings of its special tokens by role, and its chat template.
Model = tuple[Reference, dict[str, str], str | dict[str, str] | None]

_MAX_REASON_CHARS = 500


def compare_with_own_file(name: str, loaded: Reference) -> str | None:
    """Raise an error if `loaded` loses text that the model's file keeps. Describe any other difference."""
    from tokenizers import Tokenizer

    path = _own_file(name)
    if path is None or not path.is_file():
        return None
    try:
        own = TokenizersReference(serialize(Tokenizer.from_file(str(path))))
    except Exception as error:  # `tokenizers` raises the base class
        return f"that file does not even load ({error})"
    for text in _PLAIN_TEXTS:
        kept, left = (own.decode(each.encode(text, False)) for each in (own, loaded))
        if (_substance(kept) & _substance(text)) - _substance(left):
            raise TokenmillError(
                f"transformers {version('transformers')} loads {name} wrongly, and would lose text: {text!r} becomes "
                f"{left!r}. The model's own tokenizer.json keeps it. {_cure(name)}"
            )

    # Unigram's ties, as within `-------`, go by the last bit of a score, which depends on who parsed the file.
    order = sorted if own.model_settings["type"] == "Unigram" else list

    def differs(text: str) -> bool:
        return bool(order(own.encode(text, False)) != order(loaded.encode(text, False)))

    differing = next(filter(differs, [*_PLAIN_TEXTS, *probe_texts([])]), None)
    return None if differing is None else f"the two give other ids for {_shortened(differing, differs)!r}"


def _shortened(text: str, differs: Callable[[str], bool]) -> str:
    """Return a short part of the text that still shows the difference."""
    while shorter := next(filter(differs, filter(None, [text[:-1], text[1:]])), None):
        text = shorter
    return text


def warn_of_difference(name: str, difference: str | None) -> None:
    if difference:
        warn(
            f"Warning: transformers {version('transformers')} departs from the tokenizer.json of {name}: "
            f"{difference}. The ids of transformers are used. {_cure(name)}"
        )


def _own_file(name: str) -> Path | None:
    folder = model_folder(name)
    return folder and folder / "tokenizer.json"


def _cure(name: str) -> str:
    return (
        f"For the file's ids, give -t {_own_file(name)}; or, to keep the chat template, a copy of its folder with "
        '"tokenizer_class": "PreTrainedTokenizerFast" in tokenizer_config.json.'
    )


def _substance(text: str) -> Counter[str]:
    """Count a text's letters, digits and gaps between words. A model's settings may well drop case and accents."""
    words = unicodedata.normalize("NFKD", text.casefold()).split()
    return Counter(character for character in " ".join(words) if character.isalnum() or character == " ")


def load_pretrained(name: str) -> Model:
    entry = model_entry(name)
    if entry and (cached := entry.read()):
        warn_of_difference(name, cached["difference"])
        return TokenizersReference(cached["definition"]), dict(cached["roles"]), cached["chat_template"]

    live = _auto_tokenizer(name)
    roles = {
        key.removesuffix("_token"): str(token)
        for key, token in live.special_tokens_map.items()
        if token and key.endswith("_token")
    }
    reference = _reference_for(live)
    difference = compare_with_own_file(name, reference)
    warn_of_difference(name, difference)
    entry = model_entry(name)  # the download may have added files
    if entry and isinstance(reference, TokenizersReference):
        entry.write(
            definition=reference.definition, roles=roles, chat_template=live.chat_template, difference=difference
        )
    return reference, roles, live.chat_template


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

    # transformers 4 refuses a folder that names no class, where 5 takes this one.
    loader: Any = PreTrainedTokenizerFast if os.path.isdir(name) and not has_config(Path(name)) else AutoTokenizer
    try:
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
