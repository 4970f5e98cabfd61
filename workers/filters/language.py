"""The language filter: fastText's top label for a text."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import StrPath
from tokenmill.core.settings import Settings
from tokenmill.workers.candidates import Candidates
from tokenmill.workers.filters.filter import Filter, Timing

MIN_SCORE = 0.5

_LABEL_PREFIX = "__label__"
_WHERE_TO_GET = (
    "Download lid.176.bin from https://fasttext.cc/docs/en/language-identification.html and give its path "
    "to --lang-model (lang_model= in Python), or name a file on the Hub as hf://OWNER/REPO/FILE."
)


class LanguageModel(Protocol):
    """A fastText model, or any object of a reader's own that predicts as one does."""

    def predict(self, text: str) -> Sequence[Sequence[Any]]: ...


class Language(Filter):
    """`--lang`: keeps the samples in some languages. It is made before the fork, so the workers share one model."""

    timing, reason = Timing.LANGUAGE, "language"

    def __init__(self, model: LanguageModel | None, settings: Settings, tokenizer: object) -> None:
        self._model = checked_model(model, settings)
        self._settings = settings
        self._decode = getattr(tokenizer, "DecodeIds", None)

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        texts = candidates.texts if None not in candidates.texts else self._texts_or_decoded(candidates)
        return np.array([is_language(self._model, text, self._settings) for text in texts])

    def _texts_or_decoded(self, candidates: Candidates) -> Iterator[str]:
        if self._decode is None:
            raise UsageError("--lang needs a sample's text: use process_sample, or a tokenizer that has DecodeIds.")
        ids = zip(*(column.items() for name, column in candidates.fields.items() if name != "mask"), strict=True)
        for text, parts in zip(candidates.texts, ids, strict=True):
            yield str(self._decode(list(chain(*parts)))) if text is None else text


def load_language_model(name: StrPath) -> LanguageModel:
    """Load a fastText model from a path, or from a Hub file named `hf://OWNER/REPO/FILE`."""
    import fasttext

    try:
        return fasttext.load_model(str(language_model_file(name)))
    except Exception as error:  # the Hub's client raises many types
        reason = str(error).strip().partition("\n")[0]
        raise TokenmillError(f"Cannot load the language model {name}: {reason}\n{_WHERE_TO_GET}") from None


def language_model_file(name: StrPath) -> Path:
    if not os.fspath(name).startswith("hf://"):
        return Path(name)
    from huggingface_hub import hf_hub_download

    owner, repository, file = os.fspath(name).removeprefix("hf://").split("/", 2)
    return Path(hf_hub_download(f"{owner}/{repository}", file))


def checked_model(model: LanguageModel | None, settings: Settings) -> LanguageModel:
    """Require that there is a model, and that it knows the language to keep."""
    if model is None:
        raise UsageError(f"The language filter needs a fastText model. {_WHERE_TO_GET}")
    if hasattr(model, "get_labels") and (unknown := _labels(settings.lang).difference(model.get_labels())):
        known = " ".join(sorted(label.removeprefix(_LABEL_PREFIX) for label in model.get_labels()))
        label = min(unknown).removeprefix(_LABEL_PREFIX)
        raise UsageError(f"The language model has no label {label!r}. It has: {known}.\n{_WHERE_TO_GET}")
    return model


def is_language(model: LanguageModel, text: str, settings: Settings) -> bool:
    """With no least score, this is the rule of GLM's corpus: any top label counts, and line ends are deleted."""
    least = settings.lang_min_score
    labels, *scores = model.predict(text[: settings.lang_chars].replace("\n", "" if least is None else " "))
    return bool(labels) and labels[0] in _labels(settings.lang) and (not least or scores[0][0] >= least)


@cache
def _labels(lang: str | None) -> frozenset[str]:
    return frozenset(_LABEL_PREFIX + label for label in (lang or "en").split(","))
