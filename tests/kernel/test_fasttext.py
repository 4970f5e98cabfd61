"""Classifiers on the kernel against the fastText library."""

import random
from pathlib import Path

import fasttext
import numpy as np
import pytest
from helpers import documents, random_texts, tokens, train_fasttext

from tokenmill.core.columns import column_of_texts
from tokenmill.workers.filters.classifier import Classifier

ODD = ["", " ", "</s>", "the </s> Mühle", "__label__en __label__zz mill", "a\0b\x0bc\rd", "x" * 500, "🙂" * 40, "<"]
TEXTS = [*random_texts(300), *ODD, " ".join(random_texts(3000))]


def trained(folder, settings, quantizing=None):
    draw = random.Random(0)
    lines = (f"__label__{min(len(text) // 30, draw.randrange(9))} {' '.join(text.split())}\n" for text in TEXTS[:300])
    return train_fasttext(folder, lines, settings, quantizing)


def check(path, max_characters=None):
    library, ours = fasttext.load_model(str(path)), Classifier(Path(path))
    assert ours.labels == library.get_labels()
    found = np.concatenate(list(ours.probabilities(column_of_texts(TEXTS), max_characters)))
    for text, probabilities in zip(TEXTS, found, strict=True):
        labels, scores = library.predict(text[:max_characters].replace("\n", " "), k=-1)
        expected = dict(zip(labels, scores, strict=True))
        if not expected:
            assert np.isnan(probabilities).all()
        else:
            assert probabilities == pytest.approx([expected.get(label, 0) for label in ours.labels], abs=1e-4), text


@pytest.mark.parametrize("max_characters", [None, 7])
def test_the_language_model(language_model, max_characters):
    check(language_model, max_characters)


@pytest.mark.parametrize(
    ("settings", "quantizing"),
    [
        ({"wordNgrams": 2}, None),
        ({"wordNgrams": 3, "minn": 1, "maxn": 3, "loss": "hs", "minCount": 3}, None),
        pytest.param({}, None, marks=pytest.mark.heavy),
        pytest.param({"minn": 2, "maxn": 5}, {"dsub": 3}, marks=pytest.mark.heavy),
        pytest.param({"wordNgrams": 2, "minn": 2, "maxn": 4}, {"cutoff": 400, "qnorm": True}, marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_trained_models(settings, quantizing, tmp_path):
    check(trained(tmp_path, settings, quantizing))


def test_a_model_that_the_kernel_cannot_serve_runs_on_the_library(build, encode, tmp_path):
    path, texts = trained(tmp_path, {"loss": "ova"}), list(filter(str.strip, TEXTS[:300]))
    with pytest.raises(ValueError, match="sigmoid"):
        Classifier(path)
    library = fasttext.load_model(str(path))
    expected = [encode(text) for text in texts if library.predict(text.replace("\n", " "))[0] == ("__label__1",)]
    assert tokens(build(documents(texts), lang="1", lang_model=path, lang_min_score=0)) == expected


def test_a_score_on_the_line_is_judged_as_the_library_judges_it(build, language_model):
    texts = ["Das Mühlrad dreht sich.", "The mill wheel turns.", "the mill", "It is a wheel."]
    library = fasttext.load_model(language_model)
    scores = [float(library.predict(text)[1][0]) for text in texts[1:]]
    for least in (min(scores), np.nextafter(min(scores), 1)):
        store = build(documents(texts), lang="en", lang_model=language_model, lang_min_score=least)
        assert len(store) == sum(score >= least for score in scores)
