"""The language filter: fastText's top label for a text."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column, column_of_texts, reordered, texts_in
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import StrPath
from tokenmill.core.settings import Settings
from tokenmill.workers import kernel
from tokenmill.workers.candidates import Candidates
from tokenmill.workers.filters.classifier import Classifier
from tokenmill.workers.filters.filter import Filter, Timing

MIN_SCORE = 0.5

_CLOSE = 2e-4  # the kernel has each of two probabilities within 1e-4
_LABEL_PREFIX = "__label__"
_WHERE_TO_GET = (
    "Download lid.176.bin from https://fasttext.cc/docs/en/language-identification.html and give its path "
    "to --lang-model (lang_model= in Python), or name a file on the Hub as hf://OWNER/REPO/FILE."
)


class LanguageModel(Protocol):
    """A fastText model, or any object of a reader's own that predicts as one does."""

    def predict(self, text: str) -> Sequence[Sequence[Any]]: ...


_FILES = WeakKeyDictionary[LanguageModel, Path]()  # a reader sees the library's own object, which does not say


class Language(Filter):
    """`--lang`: keeps the samples in some languages. It is made before the fork, so the workers share one model."""

    timing, reason = Timing.LANGUAGE, "language"

    def __init__(self, model: LanguageModel | None, settings: Settings, tokenizer: object) -> None:
        self._model = checked_model(model, settings)
        self._settings = settings
        self._decode = getattr(tokenizer, "DecodeIds", None)
        self._classifier: Classifier | None = None
        with suppress(KeyError, TypeError, ValueError):  # a reader's own model, or one that only the library runs
            self._classifier = Classifier(_FILES[self._model]) if kernel.IS_BUILT else None

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        texts = candidates.contents if candidates.has_text.all() else column_of_texts([*self._decoded(candidates)])
        is_kept, is_doubtful = np.zeros(len(candidates), bool), np.ones(len(candidates), bool)
        if self._classifier:
            is_kept, is_doubtful = self._classified(self._classifier, texts)
        doubtful = texts_in(reordered(texts, is_doubtful))
        is_kept[is_doubtful] = [is_language(self._model, text, self._settings) for text in doubtful]
        return is_kept

    def _classified(self, classifier: Classifier, texts: Column) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Tell which texts stay, and which are so close to the line that the library's rounding has to decide."""
        settings = self._settings
        if settings.lang_min_score is None:
            texts = column_of_texts([_as_one_line(text, settings) for text in texts_in(texts)])
        is_wanted = np.isin(classifier.labels, list(_labels(settings.lang)))
        margins = np.concatenate(
            [
                some[:, is_wanted].max(axis=1) - some[:, ~is_wanted].max(axis=1, initial=settings.lang_min_score or 0)
                for some in classifier.probabilities(texts, settings.lang_chars)
            ]
        )
        return margins > 0, ~(abs(margins) > _CLOSE)

    def _decoded(self, candidates: Candidates) -> Iterator[str]:
        """Yield each sample's text, from its ids if need be."""
        if self._decode is None:
            raise UsageError("--lang needs a sample's text: use process_sample, or a tokenizer that has DecodeIds.")
        ids = zip(*(column.items() for name, column in candidates.fields.items() if name != "mask"), strict=True)
        for content, has_text, parts in zip(candidates.contents.items(), candidates.has_text, ids, strict=True):
            yield str(content, "utf-8") if has_text else str(self._decode(list(chain(*parts))))


def load_language_model(name: StrPath) -> LanguageModel:
    """Load a fastText model from a path, or from a Hub file named `hf://OWNER/REPO/FILE`."""
    import fasttext

    try:
        file = language_model_file(name)
        model = fasttext.load_model(str(file))
    except Exception as error:  # the Hub's client raises many types
        reason = str(error).strip().partition("\n")[0]
        raise TokenmillError(f"Cannot load the language model {name}: {reason}\n{_WHERE_TO_GET}") from None
    _FILES[model] = file.absolute()
    return model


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
    least = settings.lang_min_score
    labels, *scores = model.predict(_as_one_line(text, settings))
    return bool(labels) and labels[0] in _labels(settings.lang) and (not least or scores[0][0] >= least)


def _as_one_line(text: str, settings: Settings) -> str:
    """With no least score, the rule is that of GLM's corpus: any top label counts, and line ends are deleted."""
    return text[: settings.lang_chars].replace("\n", "" if settings.lang_min_score is None else " ")


@cache
def _labels(lang: str | None) -> frozenset[str]:
    return frozenset(_LABEL_PREFIX + label for label in (lang or "en").split(","))
