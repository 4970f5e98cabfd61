"""What would make a store wrong is refused, and what is passed over is counted."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from helpers import BERT, ENGLISH, documents, jsonl, random_texts, rejects, run, tar, tokens, write_jsonl
from input_formats import FORMATS, parquet

import tokenmill
from tokenmill.corpora import MaskReader, PromptReader

TEXTS = random_texts(30)
BODY = ENGLISH * 5


@pytest.fixture
def said(capfd):
    return lambda: capfd.readouterr().err


def tree(folder, names):
    """Write files whose one row says their name."""
    for name in names:
        write_jsonl(folder / name, documents([name]))
    return folder


class TestChoiceOfFiles:
    @pytest.mark.parametrize("settings", [{}, {"shards": 2}])
    def test_exclude_reaches_into_an_archive(self, settings, build, said, tmp_path):
        names = ["set/train.jsonl", "set/valid.jsonl", "val/a.jsonl", "b/c.jsonl"]
        (tmp_path / "a.tar").write_bytes(tar({name: jsonl(documents([name])) for name in names}))
        store = build(tmp_path / "a.tar", tokenize=False, exclude=["val*", "b/c.*", "tset*"], quiet=False, **settings)
        assert tokens(store) == names[:1] and tokenmill.verify(store.path, deep=True) == 1
        assert "Patterns of --exclude that match nothing: 'tset*'\n" in said()

    @pytest.mark.parametrize("pattern", ["", "/**/*.jsonl"])
    def test_a_jobs_own_files_are_skipped_and_listed(self, pattern, build, capfd, tmp_path):
        tree(tmp_path / "in", ["part-0.jsonl", "_temporary/0/part-0.jsonl", "_old.jsonl", "z/_mine.jsonl"])
        store = build(f"{tmp_path}/in{pattern}", tokenize=False, quiet=False)
        assert tokens(store) == ["part-0.jsonl", "z/_mine.jsonl"] and len(store.manifest["skipped"]) == 2
        assert f"skipped: 2; the first is {tmp_path}/in/_old.jsonl" in capfd.readouterr().err

    def test_a_file_with_several_names_is_read_once(self, build, tmp_path):
        folder = tree(tmp_path / "in", ["blobs/0a", "other/b.jsonl"])
        (folder / "snapshots/1").mkdir(parents=True)
        (folder / "snapshots/1/a.jsonl").symlink_to("../../blobs/0a")
        (folder / "same").symlink_to("other")
        os.link(folder / "other/b.jsonl", folder / "c.jsonl")
        assert sorted(tokens(build([folder, folder / "blobs/0a"], tokenize=False))) == ["blobs/0a", "other/b.jsonl"]

    @pytest.mark.parametrize("pattern", ["", "/**/*.jsonl*"])
    @pytest.mark.parametrize(
        ("wanted", "unwanted"),
        [
            (["data/train-00000.jsonl", "latest.jsonl"], ["data/test-00000.jsonl", "data/test-00001.jsonl"]),
            (["Train1.jsonl"], ["Test1.jsonl", "c4-validation.0.jsonl"]),
            (["train/a.jsonl"], ["dev/a.jsonl"]),
            (["a.jsonl", "b.jsonl"], ["a.jsonl.gz"]),
        ],
    )
    def test_rows_that_may_not_be_wanted_are_refused(self, wanted, unwanted, pattern, build, tmp_path):
        folder = tree(tmp_path / "in", wanted + unwanted)
        with pytest.raises(tokenmill.TokenmillError) as error:
            build(f"{folder}{pattern}", tokenize=False)
        cure = [each.strip("'") for each in re.findall(r"--exclude ('.*?'|\S+)", str(error.value))]
        assert tokens(build(f"{folder}{pattern}", tokenize=False, exclude=cure)) == sorted(wanted)
        assert tokens(build([folder / name for name in wanted + unwanted], tokenize=False)) == wanted + unwanted
        assert len(build(folder, read_as="files")) == len(wanted + unwanted)

    @pytest.mark.parametrize(
        ("names", "pattern", "message"),
        [
            (["dataset_dict.json", "fit/0.jsonl", "held/0.jsonl"], "", "has the splits fit, held"),
            (["blobs/a", "snapshots/1/a.jsonl", "snapshots/2/a.jsonl"], "", "several revisions"),
            (["blobs/a", "snapshots/1/a.jsonl", "snapshots/2/a.jsonl"], "/snapshots", "several revisions"),
            (["_delta_log/0.json", "a.jsonl"], "", "is a Delta table"),
            (["_delta_log/0.json", "day=1/a.jsonl"], "/*/*.jsonl", "is a Delta table"),
        ],
    )
    def test_a_layout_that_holds_more_than_its_rows(self, names, pattern, message, build, tmp_path):
        with pytest.raises(tokenmill.TokenmillError, match=message):
            build(f"{tree(tmp_path / 'in', names)}{pattern}")

    def test_an_archive_is_like_a_folder(self, build, tmp_path):
        names = ["_tmp/part-0.json", "test/part-0.json", "train/part-0.json", "notice/a.json", "NOTICE"]
        (tmp_path / "a.tar").write_bytes(tar({name: jsonl(documents([name])) for name in names}))
        settings = {"tokenize": False, "output": tmp_path / "out"}
        with pytest.raises(tokenmill.TokenmillError, match=r"has the splits test, train\. Add --exclude test or"):
            build(tmp_path / "a.tar", **settings)
        assert tokens(build(tmp_path / "a.tar", exclude=["test"], **settings)) == names[2:4]

    def test_a_folder_may_have_the_name_of_a_file_that_is_no_data(self, build, tmp_path):
        names = ["citation/a.jsonl", "md5/a.jsonl"]
        assert tokens(build(tree(tmp_path / "in", names), tokenize=False)) == names


class TestKeys:
    @pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
    def test_the_summary_lists_those_that_were_not_read(self, name, build, said, tmp_path):
        rows = [{"text": text, "body": "", "id": n, "html": ""} for n, text in enumerate(TEXTS)]
        (tmp_path / name).write_bytes(FORMATS[name](rows))
        store = build(tmp_path / name, id_key="id", quiet=False)
        assert "Keys not read: body, html\n" in said() and "Keys not read: body" in run("stats", store.path).stdout

    def test_one_row_is_enough(self, build, capfd, tmp_path):
        path = write_jsonl(
            tmp_path / "a.jsonl", [*documents(TEXTS), {"text": "A title", "body": BODY}, *documents(TEXTS)]
        )
        assert build(path).statistics["unread_keys"] == ["body"]
        tokenmill.build(path, tokenize=False, dry_run=True)
        assert "Keys not read: body" in capfd.readouterr().out

    @pytest.mark.parametrize(
        ("name", "shards"), [("a.jsonl", None), ("a.jsonl", 3), ("a.parquet", None), ("a.tar", None)]
    )
    def test_one_that_a_whole_file_lacks(self, name, shards, build, tmp_path, small_pieces):
        (tmp_path / name).write_bytes(FORMATS[name]([{"title": ENGLISH, "description": "", "text": BODY}] * 20))
        settings = {"corpus": "cc-news", "tokenize": False, "shards": shards, "output": tmp_path / "out"}
        with pytest.raises(tokenmill.TokenmillError, match=f"{name} has the key 'maintext'.*--ignore-key maintext"):
            build(tmp_path / name, **settings)
        assert tokens(build(tmp_path / name, ignore_key="maintext", **settings)) == [ENGLISH + " "] * 20

    @pytest.mark.parametrize("as_bytes", [jsonl, parquet])
    def test_some_rows_and_a_small_file_may_lack_one(self, as_bytes, build, tmp_path, small_pieces):
        rows = [{"maintext": BODY}] * 20 + [{"maintext": BODY, "title": "A mill", "description": "It turns."}]
        (tmp_path / "a").write_bytes(as_bytes(rows[::-1] if as_bytes is parquet else rows))
        (tmp_path / "b").write_bytes(as_bytes(rows[:3]))
        assert len(build([tmp_path / "a", tmp_path / "b"], corpus="cc-news", shards=2)) == 24


class TestMending:
    """A flag that matches nothing is refused, and the work that is right without it is kept."""

    @pytest.fixture
    def mended(self, build, said, tmp_path, small_pieces):
        rows = [{"text": text, "from": "Github" if n % 2 else "Web", "score": n} for n, text in enumerate(TEXTS)]
        write_jsonl(tmp_path / "in/a.jsonl", rows)

        def mended(wrong, message, right):
            with pytest.raises(tokenmill.TokenmillError, match=message):
                build(tmp_path / "in", output=tmp_path / "out", **wrong)
            store = build(tmp_path / "in", output=tmp_path / "out", quiet=False, **right)
            resumed_after = re.findall(r"Resuming .* after (\S+)", said())
            clean = build(tmp_path / "in", **right)
            assert list(store) == list(clean) and store.statistics == clean.statistics
            assert [store.origin(n) for n in range(len(store))] == [clean.origin(n) for n in range(len(clean))]
            return resumed_after

        return mended

    @pytest.mark.parametrize(("right", "resumed_after"), [({}, ["30"]), ({"Github": 0}, [])])
    def test_a_source_to_sample(self, mended, right, resumed_after):
        wrong, right = ({"source_key": "from", "sample": each} for each in ({"github": 0}, right))
        assert mended(wrong, "'github', which no row has. The sources are: Github, Web", right) == resumed_after

    def test_a_source_to_sample_in_shards(self, mended):
        right = {"source_key": "from", "shards": 2}
        assert mended({**right, "sample": {"github": 0}}, "which no row has", right)

    @pytest.mark.parametrize(("right", "resumed_after"), [({}, ["30"]), ({"source_key": "from"}, [])])
    def test_a_source_key(self, mended, right, resumed_after):
        assert mended({"source_key": "form"}, "No row has the --source-key 'form'", right) == resumed_after

    def test_a_file_that_lacks_the_key_of_a_condition(self, mended, tmp_path):
        write_jsonl(tmp_path / "in/b.jsonl", documents(random_texts(6000)))
        shutil.copy(tmp_path / "in/a.jsonl", tmp_path / "in/c.jsonl")
        wrong = {"where": "score > 3"}
        assert mended(wrong, r"b\.jsonl has the key 'score'", {**wrong, "exclude": "b.jsonl"})

    def test_a_source_that_cannot_be_is_refused_at_once(self, build, tmp_path):
        with pytest.raises(tokenmill.TokenmillError, match="The sources are: text"):
            build(documents(TEXTS), sample={"web": 0.5}, output=tmp_path / "out")
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "build a -o b --lang de --lang fr",
        "export a -o b --format flat --eos --no-eos",
        "submit --tasks 2 build a -o b -t x -t y",
        "show a --seed 1 --seed=2",
    ],
)
def test_a_flag_of_one_value_may_be_given_once(arguments):
    assert "takes one value, and is given 2 times" in run(*arguments.split(), status=2).stderr


def test_a_mask_reader_keeps_its_punctuation(build, encode):
    class Masked(MaskReader):
        def process_line(self, data, tokenizer, tokenize):
            ids = self.process_sample(data["text"], tokenizer, tokenize)
            return [(ids, [0, len(ids)])]

    assert tokens(build(documents(["“don’t”"]), corpus=Masked)) == [encode("“don’t”")]


def test_a_sample_of_no_tokens_is_dropped(build):
    store = build(documents(["hello", "\u200b\ufeff", "bye"]), tokenizer=BERT)
    assert store.lengths.tolist() == [1, 1] and store.statistics["rows"]["dropped"] == {"empty": 1}


def test_the_summary_says_that_punctuation_was_changed(build, encode, capfd):
    class Plain(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return [[]], [self.process_sample(data["text"], tokenizer, tokenize)]

    for reader, text in [(Plain, '"don\'t"'), (type("Keeping", (Plain,), {"reserve_punct": True}), "“don’t”")]:
        assert tokens(build(documents(["“don’t”"]), corpus=reader, quiet=False)) == [encode(text)]
        assert ("set reserve_punct = True" in capfd.readouterr().err) == (reader is Plain)


WRONG_IDS = [[5, -100], {1: 2}, {"input_ids": [1]}, {1, 2}, [7, True], np.array([True]), np.array([-1]), [1.0]]


@pytest.mark.parametrize("base", [PromptReader, MaskReader])
def test_what_is_not_ids_makes_its_row_bad(base, build):
    class Wrong(base):
        def process_line(self, data, tokenizer, tokenize):
            ids = WRONG_IDS[data] if data >= 0 else [1, 2]
            return ([[]], [ids]) if base is PromptReader else [(ids, [0, len(ids)])]

    store = build([-1, *range(len(WRONG_IDS)), -1], corpus=Wrong, max_bad_rows="all")
    assert tokens(store) == [[1, 2]] * 2
    assert [(each["row"], each["reason"]) for each in rejects(store)] == [
        (row + 2, "invalid_result") for row in range(len(WRONG_IDS))
    ]


def test_an_id_past_the_vocabulary_is_named_unless_it_is_a_command(build, said):
    class Ending(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return [[]], [[data or tokenizer.get_command("eop").Id]]

    build([0], corpus=Ending, quiet=False)
    assert "gave the id" not in said()
    build([10**6], corpus=Ending, quiet=False)
    assert "gave the id 1,000,000" in said()


def test_a_reject_has_no_memory_address(build):
    class Yielding(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return (each for each in data) if data else ([[]], [[1]])

    (reject,) = rejects(build([[1], []], corpus=Yielding, max_bad_rows=1))
    assert "generator" in reject["problem"] and "0x" not in json.dumps(reject)
