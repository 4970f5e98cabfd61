"""No command removes what it did not write, nor a good output before its successor is whole."""

import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import (
    contents,
    disturbed,
    documents,
    files_in,
    jsonl,
    litter_in,
    mostly_heavy,
    random_texts,
    tokens,
    write_jsonl,
)

import tokenmill
from tokenmill.writers import LazyWriter

OLD, NEW = random_texts(30, seed=1), random_texts(30, seed=2)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hidden():
    return litter_in(Path())


class TestExport:
    @pytest.fixture
    def store(self, build):
        for number, texts in enumerate([OLD, NEW]):
            write_jsonl(Path(f"raw/part-0000{number}-of-00002.jsonl"), documents(texts))
        return build("raw")

    @pytest.mark.parametrize("flags", [{"shards": 2}, {"shards": 3}, {"shard": "0/2"}, {"shards": 2, "dry_run": True}])
    @pytest.mark.parametrize("output", ["raw", "link"])
    def test_the_raw_corpus_is_refused_even_with_overwrite(self, store, output, flags):
        Path("link").symlink_to("raw")
        before = files_in(Path())
        with pytest.raises(tokenmill.UsageError, match="is an input of"):
            tokenmill.export(store, output, "jsonl", overwrite=True, **flags)
        assert files_in(Path()) == before

    def test_so_is_an_input_that_was_edited_or_moved(self, store):
        write_jsonl(Path("raw/part-00000-of-00002.jsonl"), documents(["edited"]))
        os.rename("raw/part-00001-of-00002.jsonl", "moved.jsonl")
        for output in ("raw/part-00000-of-00002.jsonl", "moved.jsonl"):
            with pytest.raises(tokenmill.UsageError, match="is an input of"):
                tokenmill.export(store, output, "jsonl", overwrite=True)

    @pytest.mark.parametrize(
        ("mine", "output", "flags", "is_replaced"),
        [
            ("mine.parquet", "mine.parquet", {"format": "parquet"}, True),
            ("train.idx", "train", {"format": "megatron"}, True),
            ("train.tokenmill.json", "train", {"format": "megatron"}, True),
            ("train_000002.bin", "train", {"format": "flat", "shards": 2}, False),
            ("set/part-00000-of-00009.parquet", "set", {"format": "parquet", "shards": 2}, False),
        ],
    )
    def test_anothers_file_needs_overwrite(self, store, mine, output, flags, is_replaced):
        write_jsonl(Path(mine), ["mine"])
        with pytest.raises(tokenmill.UsageError, match=f"{mine}.*--overwrite"):
            tokenmill.export(store, output, eos=True, **flags)
        assert Path(mine).read_bytes() == jsonl(["mine"]) and not hidden()
        tokenmill.export(store, output, eos=True, overwrite=True, **flags)
        assert (Path(mine).read_bytes() != jsonl(["mine"])) == is_replaced

    @pytest.mark.parametrize(
        ("earlier", "later"),
        [
            ({"format": "megatron", "split": {"train": 2, "val": 1, "test": 1}}, {"split": {"train": 2, "val": 1}}),
            ({"format": "megatron"}, {"shards": 2}),
            ({"format": "parquet", "shards": 3, "split": {"train": 2, "val": 1}}, {"shards": None, "split": None}),
            ({"format": "parquet"}, {"format": "scatter"}),
        ],
    )
    def test_what_the_old_receipt_lists_goes(self, store, earlier, later):
        tokenmill.export(store, "again/out", **earlier)
        for folder in ("again", "fresh"):
            tokenmill.export(store, f"{folder}/out", **earlier | later)
        assert files_in(Path("again")) == files_in(Path("fresh"))
        assert len(list(Path("again").rglob("*"))) == len(list(Path("fresh").rglob("*")))

    def test_a_receipt_cannot_reach_out_of_its_folder(self, store):
        receipt = Path(tokenmill.export(store, "exports/out", "pickle")["receipt"])
        write_jsonl(Path("mine"), ["mine"])
        saved = json.loads(receipt.read_text())
        saved["outputs"] |= dict.fromkeys(["../mine", os.path.abspath("mine")], saved["outputs"]["out"])
        receipt.write_text(json.dumps(saved))
        tokenmill.export(store, "exports/out", "pickle", shuffle=True)
        assert Path("mine").exists()

    def test_an_earlier_phase_is_not_overwritten(self, store):
        first = tokenmill.export(store, "one", "pickle", tokens=300)["receipt"]
        second = tokenmill.export(store, "two", "pickle", tokens=300, after=first)["receipt"]
        before = files_in(Path())
        for flags in [{"after": first}, {"after": first, "overwrite": True}, {"after": second}]:
            with pytest.raises(tokenmill.UsageError, match="phase"):
                tokenmill.export(store, "one", "pickle", **flags)
        assert files_in(Path()) == before


class TestOverwrite:
    @pytest.fixture
    def build(self, build):
        def text_store(texts, tail=b"", **settings):
            Path("rows.jsonl").write_bytes(jsonl(documents(texts)) + tail)
            return build(
                "rows.jsonl", **{"output": "out", "tokenizer": None, "tokenize": False, "workers": 1, **settings}
            )

        return text_store

    @pytest.mark.parametrize("after", [None, 3])
    @pytest.mark.parametrize("before", mostly_heavy([None, 2]))
    def test_a_failed_build_leaves_the_store_and_can_be_resumed(self, build, before, after):
        build(OLD, shards=before)
        Path("out/notes.txt").write_text("mine")
        for wrong in [{"text_key": "txet"}, {"min_tokens": 0, "tail": b"{\n"}]:
            with pytest.raises(tokenmill.TokenmillError, match="is bad"):
                build(NEW, overwrite=True, shards=after, **wrong)
            assert tokens(tokenmill.load("out")) == OLD and tokenmill.verify("out") == 0
        assert tokens(build(NEW, b"{\n", shards=after, max_bad_rows=1, overwrite=not after)) == NEW
        assert Path("out/notes.txt").read_text() == "mine" and not hidden()
        assert Path("out/parts").exists() == bool(after) != Path("out/text").exists()

    def test_the_same_command_without_overwrite_resumes_the_successor(self, build, small_pieces, capsys):
        build(OLD)
        with pytest.raises(tokenmill.TokenmillError, match="is bad"):
            build(NEW, b"{\n", overwrite=True)
        assert tokens(build(NEW, b"{\n", max_bad_rows=1, quiet=False)) == NEW and "Resuming" in capsys.readouterr().err

    def test_an_abandoned_successor_is_cleared(self, build):
        build(OLD)
        with pytest.raises(tokenmill.TokenmillError, match="is bad"):
            build(OLD, overwrite=True, text_key="txet")
        assert tokens(build(OLD)) == OLD and not hidden()

    def test_shards_that_run_one_by_one_replace_the_store_together(self, build):
        build(OLD, shards=2)
        for shard in range(2):
            assert tokens(tokenmill.load("out")) == OLD
            build(NEW, shard=(shard, 2), overwrite=True)
        assert tokens(tokenmill.load("out")) == NEW and not hidden()

    def test_a_file_that_the_manifest_does_not_list_stays(self, build):
        build(OLD)
        Path("out/rejects.jsonl").write_text("mine")
        build(NEW, overwrite=True)
        assert Path("out/rejects.jsonl").read_text() == "mine"

    @pytest.mark.parametrize("step", ["build", "shards", "select", "merge"])
    @pytest.mark.heavy
    def test_after_a_kill_at_any_rename_one_store_opens_whole(self, build, step):
        new = build(NEW, output="new")
        replace = {
            "build": lambda: build(NEW, overwrite=True, workers=0),
            "shards": lambda: build(NEW, overwrite=True, shards=2, workers=0),
            "select": lambda: tokenmill.select(new, "out", dedup=True, overwrite=True, workers=0, quiet=True),
            "merge": lambda: tokenmill.merge(new, "out", overwrite=True, quiet=True),
        }[step]
        old, seen = build(OLD, output="old"), []
        for rename in itertools.count():
            shutil.rmtree("out", ignore_errors=True)
            shutil.copytree(old.path, "out")
            status = disturbed(replace, rename, lambda: os.kill(os.getpid(), signal.SIGKILL))
            seen.append([OLD, NEW].index(tokens(tokenmill.load("out"))))
            tokenmill.verify("out")
            if not status:
                break
        assert seen == sorted(seen) and seen[0] == 0 and seen[-2] == 1 and not hidden()


def test_the_next_merge_clears_what_a_killed_adoption_left(build, gpt2):
    ours = build(documents(["mill"]))
    for field, ids in {"prompt": [], "text": [5, 6]}.items():
        with LazyWriter("glm.lazy", field, is_array=True) as writer:
            writer.write(ids)

    def merge(output="out"):
        return tokenmill.merge(["glm.lazy", ours], output, tokenizer=gpt2, quiet=True)

    assert disturbed(merge, 4, lambda: os.kill(os.getpid(), signal.SIGKILL)) and hidden()
    assert contents(merge().path) == contents(merge("clean").path) and not hidden()
