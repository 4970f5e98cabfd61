"""`--classify`, against the fastText library."""

import re
import shutil
from pathlib import Path

import fasttext
import numpy as np
import pytest
from helpers import ENGLISH, GERMAN, Prompts, contents, documents, pages, predicted, run, tokens, write_jsonl

import tokenmill
from tokenmill.corpora import PromptReader
from tokenmill.workers import kernel
from tokenmill.workers.filters.classify import Classify

TEXTS = pages(150)
ROWS = [{"text": text, "n": n} for n, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def models(language_model, quality_model):
    return {"lid": language_model, "quality": quality_model}


@pytest.fixture(scope="module")
def expected(models):
    lid, quality = (fasttext.load_model(path) for path in models.values())
    tops = [next(iter(predicted(lid, text).items())) for text in TEXTS]
    return {
        "lid.label": np.array([label for label, _ in tops]),
        "lid.score": np.array([score for _, score in tops]),
        "lid.de": np.array([predicted(lid, text).get("de", 0) for text in TEXTS]),
        "quality.hq": np.array([predicted(quality, text)["hq"] for text in TEXTS]),
    }


@pytest.mark.parametrize("has_kernel", [True, False])
def test_labels_and_probabilities_are_columns(has_kernel, build, models, expected, monkeypatch):
    monkeypatch.setattr(kernel, "IS_BUILT", has_kernel)
    store = build(ROWS, classify=models, store_column=list(expected), source_key="lid.label")
    assert store.column("lid.label").tolist() == expected["lid.label"].tolist()
    assert [store.origin(index).source for index in range(len(store))] == expected["lid.label"].tolist()
    for key in ["lid.score", "lid.de", "quality.hq"]:
        assert store.column(key) == pytest.approx(expected[key], abs=1e-4)


def test_conditions_keep_what_the_library_would(build, models, expected, encode):
    line = float(np.median(expected["quality.hq"][expected["lid.label"] == "en"].repeat(3)[1:]))  # some text's own
    store = build(ROWS, classify=models, where=[f"quality.hq >= {line!r}", "lid.label == en", "n >= 10"])
    is_kept = (expected["quality.hq"] >= line) & (expected["lid.label"] == "en") & (np.arange(len(ROWS)) >= 10)
    assert 10 < is_kept.sum() < 100 and tokens(store) == [encode(TEXTS[n]) for n in np.flatnonzero(is_kept)]
    assert store.statistics["rows"]["dropped"] == {"where": (~is_kept).sum()}


def test_what_a_cheaper_condition_drops_is_not_classified(build, models, expected, encode, monkeypatch):
    seen, keeps = {"lid": 0, "quality": 0}, Classify.keeps

    def counting(self, candidates):
        seen[self.name] += len(candidates)
        return keeps(self, candidates)

    monkeypatch.setattr(Classify, "keeps", counting)
    build(
        ROWS, classify=models, where=["lid.label == de", "n < 50"], store_column="quality.hq", min_tokens=40, workers=0
    )
    passes = np.array([n < 50 and len(encode(text)) >= 40 for n, text in enumerate(TEXTS)])
    assert seen == {"lid": passes.sum(), "quality": (passes & (expected["lid.label"] == "de")).sum()}


def test_lang_is_a_classifier(build, language_model, expected):
    short = build(ROWS, lang="de", lang_model=language_model, store_column="lang.score")
    where = ["lang.label == de", "lang.score >= 0.5"]
    long = build(ROWS, classify={"lang": language_model}, where=where, store_column="lang.score")
    assert tokens(short) == tokens(long) and short.column("lang.score").tolist() == long.column("lang.score").tolist()
    assert len(short) == ((expected["lid.label"] == "de") & (expected["lid.score"] >= 0.5)).sum()


def test_the_scores_are_the_same_for_any_workers_and_batches(build, models, expected, request):
    flags = {"classify": models, "store_column": list(expected)}
    one = contents(build(ROWS, workers=0, **flags).path)[0]
    request.getfixturevalue("small_pieces")
    assert contents(build(ROWS, **flags).path)[0] == one


def test_any_corpus_can_take_its_source_from_a_classifier(build, language_model, encode):
    rows = [{"prompt": [], "text": encode(text)} for text in (ENGLISH, GERMAN, GERMAN)]
    store = build(rows, corpus=Prompts, classify={"lid": language_model}, source_key="lid.label", sample={"en": 0})
    assert tokens(store) == [encode(GERMAN)] * 2 and list(store.statistics["sources"]) == ["de"]


class Translations(PromptReader):
    def process_line(self, data, tokenizer, tokenize):
        return [[], []], [self.process_sample(data[key], tokenizer, tokenize) for key in ("en", "de")]


def test_a_dropped_sample_does_not_name_its_rows_source(build, language_model):
    flags = {"classify": {"lid": language_model}, "source_key": "lid.label", "where": "lid.label == de"}
    store = build([{"en": ENGLISH, "de": GERMAN}], corpus=Translations, **flags)
    assert len(store) == 1 and store.origin(0).source == "de" and list(store.statistics["sources"]) == ["de"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "Nothing uses the classifier q"),
        ({"where": "q.good > 0.5"}, "no label 'good'. It has: cc hq"),
        ({"where": "q.label == good"}, "no label 'good'"),
        ({"where": "q.hq == high"}, "holds numbers"),
        ({"source_key": "q.hq"}, "give --source-key q.label"),
        ({"classify": {"q.r": "a.bin"}}, "a name without dots"),
        ({"classify": {"q": __file__}, "store_column": "q.label"}, "Cannot load the model"),
    ],
)
def test_refusals(flags, message, build, quality_model):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        build(ROWS, **{"classify": {"q": quality_model}, **flags})


@pytest.mark.parametrize("size", [0, 40, 500, -3000, -1])
@pytest.mark.parametrize("name", ["lid", "quality"])
def test_a_model_that_is_cut_short_is_refused(name, size, build, models, tmp_path):
    (tmp_path / "cut").write_bytes(Path(models[name]).read_bytes()[:size])
    with pytest.raises(tokenmill.TokenmillError, match=r"Cannot load the model .*(cut short|empty)"):
        build(ROWS, classify={"m": tmp_path / "cut"}, store_column="m.label")


def test_a_model_may_move_but_not_change(build, models, tmp_path):
    flags = {"store_column": "m.label", "output": tmp_path / "out"}
    build(ROWS, classify={"m": models["quality"]}, **flags)
    build(tmp_path / "rows.jsonl", classify={"m": shutil.copy(models["quality"], tmp_path / "copy.bin")}, **flags)
    with pytest.raises(tokenmill.TokenmillError, match="--classify has changed"):
        build(tmp_path / "rows.jsonl", classify={"m": models["lid"]}, **flags)


def test_a_dry_run_shows_the_spread_and_an_example_of_each_drop(models, expected, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [*ROWS, *documents([""])])
    flags = [f"--classify={name}={model}" for name, model in models.items()]
    said = run(
        "build", path, "-t", "gpt2", "--dry-run", *flags, "--where", "lid.label == en", "--where", "n >= 0"
    ).stdout
    english = expected["quality.hq"][expected["lid.label"] == "en"]
    shown = re.search(r"^quality\.hq +(.*)", said, re.MULTILINE)[1].split()
    wanted = np.percentile(english, [0, 1, 10, 25, 50, 75, 90, 99, 100], method="nearest")
    assert int(shown[0]) == len(english) and list(map(float, shown[2:])) == pytest.approx(wanted, abs=1e-3)
    assert f"lid.label: en {len(english) / len(TEXTS):.1%}" in said
    first_german = TEXTS[expected["lid.label"].tolist().index("de")]
    assert re.search(rf'Dropped as where lid.label == "en", for example:\n.*{first_german[:20]}', said)
    assert "Dropped as where, for example:\n  (n null)" in said
