"""What is passed over is said, and a clean run has no warning."""

import json
import os

import numpy as np
import pytest
from helpers import BERT, ENGLISH, documents, jsonl, random_texts, rejects, run, tar, tokens, write_jsonl
from input_formats import FORMATS, parquet

import tokenmill
from tokenmill.corpora import MaskReader, PromptReader

TEXTS = random_texts(30)
BODY = ENGLISH * 5


@pytest.fixture
def warnings(capfd):
    return lambda: [line for line in capfd.readouterr().err.splitlines() if line.startswith("Warning")]


def tree(folder, names):
    """Write files whose one row says their name."""
    for name in names:
        write_jsonl(folder / name, documents([name]))
    return folder


class TestChoiceOfFiles:
    @pytest.mark.parametrize("settings", [{}, {"shards": 2}])
    def test_exclude_reaches_into_an_archive(self, settings, build, warnings, tmp_path):
        names = ["set/train.jsonl", "set/valid.jsonl", "val/a.jsonl", "b/c.jsonl"]
        (tmp_path / "a.tar").write_bytes(tar({name: jsonl(documents([name])) for name in names}))
        store = build(tmp_path / "a.tar", tokenize=False, exclude=["val*", "b/c.*", "tset*"], **settings)
        assert tokens(store) == names[:1] and tokenmill.verify(store.path, deep=True) == 1
        assert [line for line in warnings() if "idle" not in line] == ["Warning: --exclude 'tset*' matches nothing."]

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

    @pytest.mark.parametrize(
        ("names", "splits"),
        [
            (["dataset_dict.json", "fit/0.jsonl", "held/0.jsonl"], "fit (1 file), held (1 file)"),
            (["data/test-00000.jsonl", "data/train-00000.jsonl"], "test (1 file), train (1 file)"),
            (["Test1.jsonl", "Train1.jsonl"], "test (1 file), train (1 file)"),
            (["a.jsonl", "a.jsonl.gz"], "1 file may be read twice"),
            (["blobs/a", "snapshots/1/a.jsonl", "snapshots/2/a.jsonl"], "all 2 revisions"),
            (["latest.jsonl", "train-0.jsonl", "train-1.jsonl"], None),
        ],
    )
    def test_rows_that_may_not_be_wanted_draw_a_warning(self, names, splits, build, warnings, tmp_path):
        build(tree(tmp_path / "in", names), tokenize=False)
        assert [splits in line for line in warnings()] == [True] * bool(splits)

    def test_an_archive_is_like_a_folder(self, build, warnings, tmp_path):
        names = ["_tmp/part-0.json", "test/part-0.json", "train/part-0.json", "notice/a.json", "NOTICE"]
        (tmp_path / "a.tar").write_bytes(tar({name: jsonl(documents([name])) for name in names}))
        assert tokens(build(tmp_path / "a.tar", tokenize=False)) == names[1:4]
        assert "the splits test (1 row), train (1 row)" in warnings()[0]

    def test_a_folder_may_have_the_name_of_a_file_that_is_no_data(self, build, tmp_path):
        names = ["citation/a.jsonl", "md5/a.jsonl"]
        assert tokens(build(tree(tmp_path / "in", names), tokenize=False)) == names


class TestUnreadText:
    @pytest.mark.parametrize("as_bytes", [jsonl, parquet])
    @pytest.mark.parametrize(
        ("key", "make"),
        [
            ("doc.body", lambda body: {"doc": {"text": "A title", "body": body}}),
            ("body", lambda body: {"doc": {"text": None}, "body": body}),
            ("lines", lambda body: {"doc": {"text": "A title"}, "lines": body.split(".")}),
        ],
    )
    def test_text_under_another_key_after_a_sound_row(self, key, make, as_bytes, build, warnings, tmp_path):
        rows = [make("") | {"doc": {"text": BODY, "body": ""}}, *(make(text) for text in random_texts(60, 0, 400))]
        (tmp_path / "a").write_bytes(as_bytes(rows))
        build(tmp_path / "a", text_key="doc.text", tokenize=False)
        assert [f"the key {key!r} has more text" in line for line in warnings()] == [True]

    @pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.tar"])
    def test_a_key_that_no_row_has(self, name, build, warnings, tmp_path, small_pieces):
        (tmp_path / name).write_bytes(
            FORMATS[name]([{"title": ENGLISH, "description": "", "text": f"{n} {BODY}"} for n in range(20)])
        )
        store = build(tmp_path / name, corpus="cc-news", tokenize=False)
        absent, unread = warnings()
        assert "no row has the key 'maintext'" in absent and absent.endswith("has: title, description, text.")
        assert "the key 'text' has more text than was read, in 20 rows" in unread and name in unread
        assert absent in run("stats", store.path).stdout

    def test_one_odd_file_among_many_rows(self, build, warnings, tmp_path):
        write_jsonl(tmp_path / "in/a.jsonl", [{"title": "", "content": ENGLISH}] * 2000)
        write_jsonl(tmp_path / "in/b.jsonl", [{"title": ENGLISH, "body": "Short."}] * 10)
        build(tmp_path / "in", corpus="wudao", tokenize=False)
        (warning,) = warnings()
        assert "no row of 1 file has the key 'content'" in warning and "b.jsonl" in warning

    def test_a_stream_and_a_dry_run_say_it_too(self, warnings, tmp_path):
        rows = [{"text": "A title", "article": {"body": BODY}}]
        list(tokenmill.stream(rows, tokenize=False))
        tokenmill.build(write_jsonl(tmp_path / "a.jsonl", rows), tokenize=False, dry_run=True)
        assert ["'article' has more text" in line for line in warnings()] == [True, True]

    @pytest.mark.parametrize("as_bytes", [jsonl, parquet])
    def test_metadata_and_keys_that_some_rows_lack_draw_none(self, as_bytes, build, warnings, tmp_path):
        rows = [{"maintext": BODY, "title": "A mill", "description": "It turns.", "summary": ENGLISH * 2}] * 20
        rows = [
            {**row, "url": f"https://{n}{BODY * 2}", "meta": json.dumps({n: BODY * 2})} for n, row in enumerate(rows)
        ]
        (tmp_path / "a").write_bytes(as_bytes([*rows, {"maintext": BODY}]))
        (tmp_path / "b").write_bytes(as_bytes([{"maintext": BODY}]))
        build([tmp_path / "a", tmp_path / "b"], corpus="cc-news", quiet=False)
        assert not warnings()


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


def test_an_id_past_the_vocabulary_draws_a_warning_unless_it_is_a_command(build, warnings):
    class Ending(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return [[]], [[data or tokenizer.get_command("eop").Id]]

    build([0], corpus=Ending)
    assert not warnings()
    build([10**6], corpus=Ending)
    assert "the id 1,000,000" in warnings()[0]


def test_a_reject_has_no_memory_address(build):
    class Yielding(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return (each for each in data) if data else ([[]], [[1]])

    (reject,) = rejects(build([[1], []], corpus=Yielding, max_bad_rows=1))
    assert "generator" in reject["problem"] and "0x" not in json.dumps(reject)
