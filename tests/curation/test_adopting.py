"""`merge` of a store that GLM or a `LazyWriter` wrote."""

import os
import pickle

import numpy as np
import pytest
from helpers import documents, run, tokens

import tokenmill
from tokenmill.writers import LazyWriter

PROMPTS, TEXTS = [[1, 2], [], [1, 2], []], [[3], [4, 50_258], [3], [5]]


def write_as_glm(folder, dtype=np.int32, **fields):
    folder.mkdir()
    for name, items in fields.items():
        (folder / name).write_bytes(b"".join(np.array(item, dtype).tobytes() for item in items))
        (folder / f"{name}.len.pkl").write_bytes(pickle.dumps(list(map(len, items))))
    return folder


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint16])
def test_an_adopted_store_can_be_selected_from_and_exported(dtype, tmp_path, gpt2):
    old = write_as_glm(tmp_path / "old.lazy", dtype, prompt=PROMPTS, text=TEXTS)
    store = tokenmill.merge(old, tmp_path / "new.lazy", tokenizer=gpt2)
    assert tokens(store) == [prompt + text for prompt, text in zip(PROMPTS, TEXTS, strict=True)]
    assert store[0]["loss_masks"] == [0, 0, 1] and store.origin(1)[:3] == ("old", str(old), 2)
    assert [store.statistics[name] for name in ("samples", "tokens", "trained_tokens")] == [4, 9, 5]
    tokenmill.verify(store.path)
    tokenmill.export(
        tokenmill.select(store, tmp_path / "clean", dedup=True), tmp_path / "flat", "flat", ignore_masks=True
    )
    assert np.fromfile(tmp_path / "flat", np.uint16).tolist() == [1, 2, 3, 50_256, 4, 50_258, 50_256, 5, 50_256]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_file_cut_to_half_is_not_read_as_the_narrower_type(dtype, tmp_path):
    texts = np.random.default_rng(0).integers(128_000, size=(10, 20)).tolist()
    old = write_as_glm(tmp_path / "old.lazy", dtype, prompt=[[]] * 10, text=texts)
    assert tokens(tokenmill.load(old)) == texts
    os.truncate(old / "text", (old / "text").stat().st_size // 2)
    with pytest.raises(tokenmill.TokenmillError, match="second half is missing"):
        tokenmill.load(old)


def test_labels_with_a_low_end_token_are_not_taken_for_half_a_file(tmp_path):
    old = write_as_glm(tmp_path / "old.lazy", prompt=[[7]] * 50, text=[[900, 0]] * 50)
    assert tokens(tokenmill.load(old)) == [[7, 900, 0]] * 50


def test_the_error_names_the_command_that_adopts(tmp_path):
    old = write_as_glm(tmp_path / "old.lazy", text=[[1, 2, 3]], mask=[[1, 2]])
    assert f"tokenmill merge {old} -o STORE -t TOKENIZER" in run("stats", old, status=1).stderr
    assert "Name that with -t" in run("merge", old, "-o", tmp_path / "new", status=2).stderr
    run("merge", old, "-o", tmp_path / "new", "-t", "gpt2")
    assert list(tokenmill.load(tmp_path / "new")) == [{"tokens": [1, 2, 3], "loss_masks": [0, 1, 1]}]


def test_beside_a_store_of_ours(build, tmp_path, gpt2, encode):
    old = write_as_glm(tmp_path / "old.lazy", prompt=PROMPTS, text=TEXTS)
    store = tokenmill.merge([build(documents(["a mill"])), old], tmp_path / "new", tokenizer=gpt2)
    assert tokens(store)[:2] == [encode("a mill"), [1, 2, 3]] and not list(tmp_path.glob(".new*"))


def test_a_store_of_text(tmp_path):
    for name, items in {"prompt": ["é", ""], "text": ["a", "mill"]}.items():
        writer = LazyWriter(str(tmp_path / "old"), name)
        for item in items:
            writer.write(item)
        writer.close()
    assert tokens(tokenmill.merge(tmp_path / "old.lazy", tmp_path / "new")) == ["éa", "mill"]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"prompt": [[]], "text": [[100_000]]}, "the id 100,000"),
        ({"prompt": [[]], "text": [[1], [2]]}, "damaged"),
        ({"text": [[1], [2, 3]], "mask": [[0, 1], [0, 1]]}, "mask of sample 1"),
    ],
)
def test_what_cannot_be_right_is_refused(fields, problem, tmp_path, gpt2):
    with pytest.raises(tokenmill.TokenmillError, match=problem):
        tokenmill.merge(write_as_glm(tmp_path / "old.lazy", **fields), tmp_path / "new", tokenizer=gpt2)
