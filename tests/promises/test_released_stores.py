"""Stores that the first release wrote: a finished one opens and takes an append, and a begun one is refused.

Each was built in `stores/version-1-builds`, by the command that `BUILDS` and `finish` describe. Row 36 of the input
is bad, and the half-built stores stopped there because they had no `--max-bad-rows`.
"""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, contents, documents, files_in, jsonl, tokens, write_jsonl

import tokenmill

WORDS = ["grain", "becomes", "flour"]  # the ids 1, 2 and 3
IDS = [[1 + (row >> bit) % 3 for bit in range(3)] for row in range(40)]
BAD_ROW = 36
# With the padding, each input is four pieces. The table is cut so only if its padding column is read.
BUILDS = {"lines": ("rows.jsonl", "text"), "table": ("rows.parquet", "mine.py:Mine")}


def write_lines(path):
    lines = [jsonl([{"text": " ".join(WORDS[n - 1] for n in ids), "padding": " " * 100_000}]) for ids in IDS]
    lines[BAD_ROW - 1] = lines[BAD_ROW - 1].replace(b"padding", b"\xff")
    path.write_bytes(b"".join(lines))


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stores/version-1-builds", tmp_path / "builds"))
    write_lines(Path("rows.jsonl"))


def finish(kind, store, *more_inputs, **settings):
    source, corpus = BUILDS[kind]
    return tokenmill.build([source, *more_inputs], store, "tokenizer.json", corpus, max_bad_rows=1, **settings)


def assert_whole(store):
    good_rows = [row for row in range(1, len(IDS) + 1) if row != BAD_ROW]
    assert [store.origin(index).row for index in range(len(store))] == good_rows
    assert tokens(store) == [IDS[row - 1] for row in good_rows]
    assert store.statistics["rows"] == {"read": 40, "kept": 39, "dropped": {}, "bad": {"invalid_utf8": 1}}
    tokenmill.verify(store.path)


def test_the_same_command_writes_the_same_bytes():
    assert contents(finish("lines", "new").path)[0] == contents(Path("lines-finished"))[0]


@pytest.mark.parametrize("kind", BUILDS)
def test_a_finished_store_is_left_alone_and_can_be_appended_to(kind, capsys):
    assert_whole(finish(kind, f"{kind}-finished"))
    assert "Nothing to do" in capsys.readouterr().err
    more = write_jsonl(Path("more.jsonl"), documents(["becomes"]))
    assert tokens(finish(kind, f"{kind}-finished", more, append=True))[-2:] == [IDS[-1], [2]]


def test_a_finished_store_is_an_input():
    texts, old = tokenmill.build("lines-finished", "texts", tokenize=False), tokenmill.load("lines-finished")
    assert tokens(texts) == [" ".join(WORDS[n - 1] for n in ids) for ids in IDS[: BAD_ROW - 1] + IDS[BAD_ROW:]]
    assert [texts.origin(n) for n in range(len(old))] == [old.origin(n) for n in range(len(old))]


@pytest.mark.parametrize(("state", "shards"), [("half-built", None), ("in-parts", 2)])
def test_a_begun_store_is_refused_with_a_cure_that_works(state, shards):
    before = files_in(Path(f"lines-{state}"))
    with pytest.raises(tokenmill.TokenmillError, match=r"(?s)begun under other rules.*--overwrite"):
        finish("lines", f"lines-{state}", shards=shards)
    assert files_in(Path(f"lines-{state}")) == before
    assert_whole(finish("lines", f"lines-{state}", shards=shards, overwrite=True))


def test_a_shard_does_not_begin_beside_an_old_part():
    shutil.rmtree("lines-in-parts/parts/1-of-2")
    with pytest.raises(tokenmill.TokenmillError, match="begun under other rules"):
        finish("lines", "lines-in-parts", shard="1/2")
