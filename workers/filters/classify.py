"""`--classify` and `--lang`: the columns that a fastText model gives each sample, and the conditions on them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.cells import Cells
from tokenmill.core.columns import Column, column_of_texts, reordered, texts_in
from tokenmill.core.conditions import Condition
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import StrPath
from tokenmill.core.phrases import printable
from tokenmill.core.settings import LANGUAGE, Settings
from tokenmill.workers.candidates import Candidates
from tokenmill.workers.filters.classifier import Classifier, Unsupported
from tokenmill.workers.filters.filter import Filter
from tokenmill.workers.inputs.formats.stored_rows import STORE_CORPUS

MIN_SCORE = 0.5
PREFIX = "__label__"
_CLOSE = 2e-4  # the kernel has each of two probabilities within 1e-4
_MAX_SHOWN_LABELS = 8
_WHERE_TO_GET = (
    "Give a fastText model's path, or name a file on the Hub as hf://OWNER/REPO/FILE. For languages, download "
    "lid.176.bin from https://fasttext.cc/docs/en/language-identification.html."
)


class Model(Protocol):
    """A fastText model, or any object of a reader's own that predicts as one does."""

    def predict(self, text: str, k: int = 1) -> Sequence[Sequence[Any]]: ...


_ON_KERNEL = WeakKeyDictionary[Model, Classifier | None]()  # a reader sees the library's own object


class Classify(Filter):
    """Gives the samples one classifier's columns. It is made before the fork, so the workers share one model."""

    def __init__(self, name: str, model: Model, settings: Settings, tokenizer: object) -> None:
        self.name, self._model, self._settings = name, model, settings
        self._decode = getattr(tokenizer, "DecodeIds", None)
        self._kernel: Classifier | None = None
        with suppress(TypeError):  # a reader's own model may be of any kind
            self._kernel = _ON_KERNEL.get(model)
        is_language = name not in settings.classify
        self._max_characters = settings.lang_chars if is_language else None
        # With no least score, the rule is that of GLM's corpus: any top label counts, and line ends are deleted.
        self._line_end = "" if is_language and settings.lang_min_score is None else " "
        self.conditions = [Meets(each, "language") for each in _language_conditions(settings) if is_language]
        self.conditions += [Meets(each, "where") for each in settings.conditions_on(name)]
        self._labels = list(getattr(model, "get_labels", list)())
        self._names = [label.removeprefix(PREFIX) for label in self._labels]
        self._label_of = {key: self._label_number(key) for key in self._keys()}
        for each in self.conditions:
            self._require_fitting(each.condition)

    @property
    def cost(self) -> tuple[bool, bool, int, str]:
        """What orders the classifiers: those that drop samples come first, and of those the cheapest."""
        return not self.conditions, not self._kernel, self._kernel.dimension if self._kernel else 0, self.name

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        texts = candidates.contents if candidates.has_text.all() else column_of_texts([*self._decoded(candidates)])
        labels, scores = self._predicted(texts)
        columns = dict(zip([f"{self.name}.score", *self._label_of], map(Cells.of_numbers, scores.T), strict=True))
        candidates.add_columns({f"{self.name}.label": Cells.of_names(labels, self._names), **columns})
        if self._settings.classifier_of(self._settings.source_key) == self.name:
            candidates.take_sources_from(f"{self.name}.label")
        return np.ones(len(candidates), bool)

    def _predicted(self, texts: Column) -> tuple[NDArray[np.uint32], NDArray[np.float64]]:
        """Return each text's label, and a line of its score and the probabilities that are asked for."""
        count = len(texts.lengths)
        labels, scores = np.zeros(count, np.uint32), np.full((count, 1 + len(self._label_of)), np.nan)
        is_sure, end = np.zeros(count, bool), 0
        if not self._line_end:
            texts = column_of_texts(list(map(self._as_one_line, texts_in(texts))))
        for some in self._kernel.probabilities(texts, self._max_characters) if self._kernel else ():
            own, best = slice(end, end := end + len(some)), some.max(axis=1, keepdims=True)
            labels[own], scores[own] = some.argmax(axis=1) + 1, np.hstack([best, some[:, [*self._label_of.values()]]])
            is_sure[own] = (some > best - _CLOSE).sum(axis=1) == 1
        # Near a tie or a threshold, the library's own rounding has to decide.
        score_of = dict(zip([f"{self.name}.score", *self._label_of], scores.T, strict=True))
        for key, _, values in (each.condition for each in self.conditions if each.condition.key in score_of):
            is_sure &= (abs(score_of[key][:, None] - np.array(values, float)) > _CLOSE).all(axis=1)
        for index, text in zip(np.flatnonzero(~is_sure), texts_in(reordered(texts, ~is_sure)), strict=True):
            labels[index], scores[index] = self._by_the_library(self._as_one_line(text))
        return labels, scores

    def _by_the_library(self, line: str) -> tuple[int, list[float] | float]:
        labels, *scores = self._model.predict(line)
        if not labels:  # the model knows nothing in the text
            return 0, np.nan
        if (name := labels[0].removeprefix(PREFIX)) not in self._names:  # a reader's own model need not list them
            self._names.append(name)
        found = dict(zip(*self._model.predict(line, k=-1), strict=True)) if self._label_of else {}
        others = [found.get(self._labels[number], 0) for number in self._label_of.values()]
        return self._names.index(name) + 1, [scores[0][0] if scores else np.nan, *others]

    def _as_one_line(self, text: str) -> str:
        return text[: self._max_characters].replace("\n", self._line_end)

    def _decoded(self, candidates: Candidates) -> Iterator[str]:
        """Yield each sample's text, from its ids if need be."""
        if self._decode is None:
            raise UsageError("A classifier needs a sample's text: use process_sample, or a tokenizer with DecodeIds.")
        for content, has_text in zip(candidates.contents.items(), candidates.has_text, strict=True):
            yield str(content, "utf-8") if has_text else str(self._decode(content.cast("i").tolist()))

    def _keys(self) -> list[str]:
        """Return the keys of the labels whose probabilities are asked for."""
        settings, name = self._settings, self.name
        keys = [key for key in _named_keys(settings) if settings.classifier_of(key) == name]
        if settings.source_key in keys and settings.source_key != f"{name}.label":
            raise UsageError(f"A source is a name, so give --source-key {name}.label, not {settings.source_key}.")
        if not (keys or self.conditions or settings.dry_run):
            raise UsageError(
                f"Nothing uses the classifier {name}. Add, for instance, --store-column {name}.label or "
                f"--where '{name}.score >= 0.5'. --dry-run shows its scores."
            )
        if settings.dry_run and len(self._labels) <= _MAX_SHOWN_LABELS:
            keys += [f"{name}.{label}" for label in self._names]
        return [key for key in dict.fromkeys(keys) if key not in (f"{name}.label", f"{name}.score")]

    def _label_number(self, key: str) -> int:
        return self._require_label(key.partition(".")[2].removeprefix(PREFIX))

    def _require_label(self, label: str) -> int:
        if label not in self._names:
            listing = printable(" ".join(sorted(self._names)), 2000)
            cure = f"\n{_WHERE_TO_GET}" * (self.name not in self._settings.classify)
            if self._settings.corpus == STORE_CORPUS:
                cure += f"\nIf {self.name}.{label} is a column of the input, give this classifier another name."
            raise UsageError(f"The model of {self.name} has no label {label!r}. It has: {listing}.{cure}")
        return self._names.index(label)

    def _require_fitting(self, condition: Condition) -> None:
        is_of_label = condition.key == f"{self.name}.label"
        condition.require_kind("string" if is_of_label else "number")
        for label in condition.values if is_of_label and self._labels else ():
            self._require_label(label)


class Meets(Filter):
    """Keeps the samples whose classifier's column meets a condition."""

    def __init__(self, condition: Condition, reason: str) -> None:
        self.condition, self.reason, self.detail = condition, reason, str(condition)

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        return candidates.columns[self.condition.key].meet(self.condition)


def classifier_filters(settings: Settings, tokenizer: object, language_model: Model | None) -> list[Filter]:
    """Return each classifier, followed by the conditions on it."""
    models = {name: load_model(path) for name, path in settings.classify.items()}
    if language_model:
        models[LANGUAGE] = language_model
    elif keys := [key for key in _named_keys(settings) if settings.classifier_of(key) not in (None, *models)]:
        raise UsageError(f"This reader judges the language itself, so there is no {keys[0]}. Use --classify.")
    classifiers = [Classify(name, model, settings, tokenizer) for name, model in models.items()]
    return [each for own in sorted(classifiers, key=lambda own: own.cost) for each in [own, *own.conditions]]


def _named_keys(settings: Settings) -> list[str]:
    return [settings.source_key or "", *(Condition.parse(each).key for each in settings.where), *settings.store_column]


def _language_conditions(settings: Settings) -> Iterator[Condition]:
    yield Condition(f"{LANGUAGE}.label", "in", tuple((settings.lang or "en").split(",")))
    if settings.lang_min_score:
        yield Condition(f"{LANGUAGE}.score", ">=", (settings.lang_min_score,))


def is_language(model: Model, text: str, settings: Settings) -> bool:
    """Judge one text as the filters would, for a reader that does so itself."""
    least = settings.lang_min_score
    labels, *scores = model.predict(text[: settings.lang_chars].replace("\n", "" if least is None else " "))
    values = (labels[0].removeprefix(PREFIX), scores[0][0] if least else None) if labels else ("", 0)
    return all(each.test(value) for each, value in zip(_language_conditions(settings), values, strict=False))


def required_model(model: Model | None) -> Model:
    if model is None:
        raise UsageError(f"The language filter needs --lang-model (lang_model= in Python). {_WHERE_TO_GET}")
    return model


def load_model(name: StrPath) -> Model:
    """Load a fastText classifier from a path, or from a Hub file named `hf://OWNER/REPO/FILE`."""
    import fasttext

    try:
        file, classifier = model_file(name), None
        with suppress(Unsupported):
            classifier = Classifier(file)
        model = fasttext.load_model(str(file))
        model.predict("")  # which a model of word vectors refuses
    except Exception as error:  # the Hub's client raises many types
        reason = str(error).strip().partition("\n")[0]
        raise TokenmillError(f"Cannot load the model {name}: {reason}\n{_WHERE_TO_GET}") from None
    _ON_KERNEL[model] = classifier
    return model


def model_file(name: StrPath) -> Path:
    if not os.fspath(name).startswith("hf://"):
        return Path(name).expanduser()
    from huggingface_hub import hf_hub_download

    owner, repository, file = os.fspath(name).removeprefix("hf://").split("/", 2)
    return Path(hf_hub_download(f"{owner}/{repository}", file))
