"""The classes that users subclass: `DocumentReader`, `MaskReader`, `COLUMNS`, and the names that a subclass may use."""

import copy
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SMOL, answer, documents, mostly_heavy, question, rejects, stock_template, tokens
from input_formats import parquet
from xxhash import xxh3_64_intdigest

import tokenmill
from tokenmill.corpora import (
    NAMED_CORPORA,
    BadRow,
    DocumentReader,
    MaskReader,
    Pile,
    PromptReader,
    Stories,
    WuDaoCorpus,
)
from tokenmill.writers import LazyLoader, LazyWriter

Text = NAMED_CORPORA["text"]


class Edu(DocumentReader):
    COLUMNS = ["text", "score", "dump"]

    def document(self, row):
        if row["score"] is None:
            raise BadRow("unscored", "it has no score.")
        return (row["text"], row["dump"]) if row["score"] >= 3 else self.drop("low_score", row["dump"])


@pytest.fixture
def table(tmp_path):
    """A table with a column that makes every row bad, if it is read."""
    columns = {"text": ["“a”", "b", "", "d", "e"], "score": [3, 1, 4, None, 5], "dump": ["x", "y", "x", "y", None]}
    pq.write_table(pa.table({**columns, "other": pa.array([b"\xff"] * 5).view(pa.string())}), tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


@pytest.mark.parametrize("hooks", [{}, {"print_info": lambda self, info: None}])
def test_a_document_reader(hooks, table, build, encode):
    store = build(table, corpus=type("Edu", (Edu,), hooks), max_bad_rows=1)
    assert tokens(store) == [encode("“a”"), encode("e")]
    assert store.statistics["rows_by_source"] == {
        "x": {"read": 2, "kept": 1, "dropped": {"empty": 1}, "bad": {}},
        "y": {"read": 1, "kept": 0, "dropped": {"low_score": 1}, "bad": {}},
        "Edu": {"read": 2, "kept": 1, "dropped": {}, "bad": {"unscored": 1}},
    }


def test_a_document_reader_may_map_punctuation_and_take_any_tokenizer(build, encode):
    class Mapping(DocumentReader):
        reserve_punct = False

        def document(self, row):
            return row

    class Letters:
        def EncodeAsIds(self, text):
            return list(text.encode())

    store = build(["“a”"], corpus=Mapping)
    assert tokens(store) == [encode('"a"')] and store.origin(0).hash == xxh3_64_intdigest("“a”".encode())
    assert tokens(build(["“a”"], corpus=Mapping, tokenizer=Letters())) == [list(b'"a"')]


def test_a_wrong_document_is_a_bad_row(build):
    class Echo(DocumentReader):
        def document(self, row):
            return row["result"]

    store = build([{"result": result} for result in (None, 7, ["a", "b"], {}, "fine")], corpus=Echo, max_bad_rows=4)
    assert {reject["reason"] for reject in rejects(store)} == {"invalid_result"} and len(store) == 1


def test_a_mask_reader(build, encode):
    class Answers(MaskReader):
        def process_line(self, data, tokenizer, tokenize):
            asked, said = (self.process_sample(text, tokenizer, tokenize) for text in data[:2])
            pairs = [(asked + said, [len(asked), len(said)])]
            return (pairs, data[2]) if data[2] else pairs

    for reader in (Answers, type("Answers", (Answers,), {"print_info": lambda self, info: None})):
        store = build([["Why?", " So.", "faq"], ["a", " b", None]], corpus=reader)
        assert store[0] == {"tokens": encode("Why? So."), "loss_masks": [0, 0, 1, 1]}
        assert [store.origin(index).source for index in range(2)] == ["faq", "Answers"]


@pytest.mark.parametrize("mask", [[1] * 9, [0] * 4 + [1] * 5])
def test_a_mask_with_an_item_for_each_token_is_refused(mask, build):
    reader = type("Mine", (MaskReader,), {"process_line": lambda *_: [(range(9), mask)]})
    with pytest.raises(tokenmill.TokenmillError, match=r"run lengths, not an item for each token.*\[0, 9\]"):
        build(documents(["a"]), corpus=reader)


@pytest.mark.parametrize(
    ("base", "members", "cure"),
    [
        (DocumentReader, {}, "define document"),
        (PromptReader, {}, "define process_line"),
        (MaskReader, {}, "define process_line"),
        (Stories, {"__init__": lambda self, **kwargs: None}, "call super"),
    ],
)
def test_an_unfinished_reader_is_not_taken_for_bad_rows(base, members, cure, build):
    with pytest.raises(tokenmill.TokenmillError, match=f"^Mine.* must {cure}"):
        build(documents(["a"]), corpus=type("Mine", (base,), members), max_bad_rows="all")


def test_a_subclass_decides_what_a_drop_comes_to(build):
    class Lenient(NAMED_CORPORA["cc-news"]):
        def drop(self, reason, source=None):
            return ([""], [reason]) if reason == "too_short" else ([], [], "blank")

    store = build([{"maintext": "a"}, {"maintext": ""}], corpus=Lenient, tokenize=False)
    assert tokens(store) == ["too_short"] and store.statistics["rows_by_source"]["blank"]["read"] == 1


def test_a_hook_may_change_a_record_on_its_way(build):
    class Retitled(WuDaoCorpus):
        def tokenize_worker(self, input, *others):
            def get():
                record = input.get()
                if record != "STOP":
                    record["title"] = "New"
                return record

            super().tokenize_worker(SimpleNamespace(get=get), *others)

    store = build([{"title": "Old", "content": "a" * 100}], corpus=Retitled, tokenize=False)
    assert tokens(store) == ["New " + "a" * 100]


def test_a_template_that_draws_is_repeatable(build):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt else range(10) | random }}"
    )
    rows = [{"messages": [question("a"), answer("b")]}] * 20
    first, second = (tokens(build(rows, corpus="chat", chat_template=template)) for _ in range(2))
    assert first == second and len(set(map(tuple, first))) > 1


class TestColumns:
    def test_any_reader_may_set_them(self, table, build):
        class Keys(PromptReader):
            COLUMNS = ("dump", "score")

            def process_line(self, data, tokenizer, tokenize):
                return [""], [" ".join(sorted(data))]

        assert set(tokens(build(table, corpus=Keys, tokenize=False))) == {"dump score"}

    @pytest.mark.parametrize("columns", ["text", 2, {"text": 0}])
    def test_an_attribute_of_another_kind_is_reported_and_ignored(self, columns, build, capsys):
        reader = type("Mine", (Stories,), {"COLUMNS": columns})
        assert tokens(build(documents(["a"]), corpus=reader, tokenize=False, quiet=False)) == ["a"]
        assert "Mine.COLUMNS is not a list of names" in capsys.readouterr().err

    def test_what_is_left_unread_is_listed_and_what_is_missing_refused(self, table, build, capfd):
        reader = type("Mine", (Stories,), {"COLUMNS": ["text", "dump"]})
        build([table, Path(shutil.copy(table, table.with_stem("copy")))], corpus=reader, quiet=False)
        assert capfd.readouterr().err.count("Keys not read: other, score\n") == 1
        table.write_bytes(parquet(documents(["a"] * 10)))
        with pytest.raises(tokenmill.TokenmillError, match="has the key 'dump', which the corpus reads"):
            build(table, corpus=reader)

    def test_a_keyword_that_the_corpus_ignores_does_not_choose_them(self, table, tmp_path):
        writers = {name: LazyWriter(tmp_path / "out", name) for name in ("prompt", "text")}
        Stories(writers, path=table, text_key="dump", source_key="other").process()
        for writer in writers.values():
            writer.close()
        assert LazyLoader(tmp_path / "out", "text")[:] == ["“a”", "b", "d", "e"]

    def test_a_subclass_that_reads_no_row_itself_inherits_them(self, table, build):
        assert len(build(table, corpus=type("Mine", (Text,), {}), source_key="dump")) == 4

    def test_a_subclass_with_a_method_of_its_own_gets_every_column(self, build, tmp_path):
        class Signed(Text):
            def process_line(self, data, tokenizer, tokenize):
                return super().process_line({"text": data["text"] + data.get("by", "")}, tokenizer, tokenize)

        pq.write_table(pa.table({"text": ["a"], "by": ["b"]}), tmp_path / "signed.parquet")
        assert tokens(build(tmp_path / "signed.parquet", corpus=Signed, tokenize=False)) == ["ab"]

    def test_a_resume_with_other_columns_is_refused(self, build, tmp_path, small_pieces):
        def reader(columns, refused):
            members = {"COLUMNS": columns, "document": lambda _, row: None if row["text"] == refused else row["text"]}
            return type("Mine", (Edu,), members)

        texts = [f"row {n}" for n in range(300)]
        pq.write_table(pa.table({"text": texts, "padding": ["x" * 200] * 300}), tmp_path / "rows.parquet")
        settings = {"output": tmp_path / "out", "tokenize": False, "force_resume": True}
        with pytest.raises(tokenmill.TokenmillError, match="row 201 is bad"):
            build(tmp_path / "rows.parquet", corpus=reader(["text", "padding"], "row 200"), **settings)
        with pytest.raises(tokenmill.TokenmillError, match="other COLUMNS"):  # which would cut the table elsewhere
            build(tmp_path / "rows.parquet", corpus=reader(["text"], None), **settings)
        assert tokens(build(tmp_path / "rows.parquet", corpus=reader(["text", "padding"], None), **settings)) == texts


def test_no_reader_of_ours_has_a_private_member():
    for reader_class in NAMED_CORPORA.values():
        assert not [name for name in dir(reader_class) if name.startswith("_") and not name.endswith("__")]


@pytest.mark.parametrize("corpus", ["text", "chat"])
@pytest.mark.parametrize("hooks", mostly_heavy([{}, {"print_info": lambda self, info: None}]))
def test_the_engine_leaves_nothing_on_a_reader(corpus, hooks, build):
    class Mine(NAMED_CORPORA[corpus]):
        _split = _encode = _options = _render = _parse = _keys = "mine"

        def process_line(self, data, tokenizer, tokenize):
            self.drop("changed_my_mind")
            result = super().process_line(data, tokenizer, tokenize)
            assert vars(self).keys() == {"writers", "tokenizer", "tokenize"}
            return result

    rows = [{"text": "a", "messages": [question("a"), answer("b")]}]
    settings = {"chat_template": stock_template("qwen2_5"), "tokenizer": SMOL} if corpus == "chat" else {}
    assert list(build(rows, corpus=type("Mine", (Mine,), hooks), **settings)) == list(
        build(rows, corpus=corpus, **settings)
    )


def test_a_copy_of_a_reader_keeps_its_settings(tmp_path):
    reader = Text({}, path=tmp_path, text_key="body")
    for each in (reader, copy.copy(reader), pickle.loads(pickle.dumps(reader))):
        assert each.process_line({"body": "a"}, None, False) == ([""], ["a"]) and tmp_path == each.PATH


def test_a_method_that_is_put_on_a_class_of_ours_is_called(build, monkeypatch):
    monkeypatch.setattr(Pile, "process_line", lambda self, data, tokenizer, tokenize: ([""], ["patched"]))
    assert tokens(build(documents(["a"]), corpus=Pile, tokenize=False)) == ["patched"]
