"""The language filter: fastText's top label for a text."""

import os
from pathlib import Path
from typing import Any

from tokenmill.core.errors import TokenmillError, UsageError

_LABEL_PREFIX = "__label__"
_WHERE_TO_GET = (
    "Download lid.176.bin from https://fasttext.cc/docs/en/language-identification.html and give its path "
    "to --lang-model (lang_model= in Python), or name a file on the Hub as hf://OWNER/REPO/FILE."
)


def load_language_model(name: str | os.PathLike[str]) -> Any:
    """Load a fastText model from a path, or from a Hub file named `hf://OWNER/REPO/FILE`."""
    import fasttext

    try:
        return fasttext.load_model(str(language_model_file(name)))
    except Exception as error:  # the Hub's client raises many types
        reason = str(error).strip().partition("\n")[0]
        raise TokenmillError(f"Cannot load the language model {name}: {reason}\n{_WHERE_TO_GET}") from None


def language_model_file(name: str | os.PathLike[str]) -> Path:
    if not os.fspath(name).startswith("hf://"):
        return Path(name)
    from huggingface_hub import hf_hub_download

    owner, repository, file = os.fspath(name).removeprefix("hf://").split("/", 2)
    return Path(hf_hub_download(f"{owner}/{repository}", file))


def check_language(model: Any, language: str) -> None:
    if model is None:
        raise UsageError(f"The language filter needs a fastText model. {_WHERE_TO_GET}")
    if not hasattr(model, "get_labels"):  # a reader may bring any object with `predict`
        return
    known = sorted(label.removeprefix(_LABEL_PREFIX) for label in model.get_labels())
    if language not in known:
        raise UsageError(f"The language model has no label {language!r}. It has: {' '.join(known)}.\n{_WHERE_TO_GET}")


def is_language(model: Any, text: str, language: str, max_chars: int | None) -> bool:
    labels = model.predict(text[:max_chars].replace("\n", ""))[0]
    return bool(labels) and labels[0] == _LABEL_PREFIX + language
