"""What a build takes from a row for any corpus: `--where`, `--id-key` and `--source-name`; and rows from Python."""

import datetime
import decimal
import json
import operator
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    contents,
    documents,
    jsonl,
    mostly_heavy,
    parquet_rows,
    random_texts,
    rejects,
    run,
    tar,
    tokens,
    write_jsonl,
)
from input_formats import FORMATS, parquet

import tokenmill
from tokenmill.corpora import PromptReader
from tokenmill.writers import LazyLoader

TEXTS = random_texts(60)
ROWS = [
    {"text": text, "id": f"é-{n}", "score": n % 5, "lang": ["en", "fr", "de"][n % 3]} for n, text in enumerate(TEXTS)
]


def ids(store):
    return [store.id(index) for index in range(len(store))]


def kept(rows, where, **settings):
    rows = [{"text": str(number), **row} for number, row in enumerate(rows)]
    return [int(each["tokens"]) for each in tokenmill.stream(rows, tokenize=False, where=where, workers=1, **settings)]


class Lines(PromptReader):
    is_json = False

    def process_line(self, data, tokenizer, tokenize):
        return [""], [json.loads(data)["text"]]


class Hooked(PromptReader):
    COLUMNS = ["text"]

    def process_line(self, data, tokenizer, tokenize):
        return [""], [data["text"]]

    def print_info(self, info):
        pass


class TestWhere:
    @pytest.mark.parametrize("name", mostly_heavy(name for name in FORMATS if name != "large.parquet"))
    def test_every_format(self, name, build, tmp_path, small_pieces):
        (tmp_path / name).write_bytes(FORMATS[name](ROWS))
        store = build(tmp_path / name, tokenize=False, where=["score >= 3", 'lang in ["en", "de"]'], id_key="id")
        expected = [row for row in ROWS if row["score"] >= 3 and row["lang"] != "fr"]
        assert list(zip(tokens(store), ids(store), strict=True)) == [(row["text"], row["id"]) for row in expected]
        assert store.statistics["rows"]["dropped"] == {"where": len(ROWS) - len(expected)}

    @pytest.mark.parametrize(
        ("corpus", "name"), [(Lines, "a.jsonl"), (Hooked, "a.jsonl"), (Hooked, "a.parquet"), ("stories", "a.csv")]
    )
    def test_every_kind_of_reader(self, corpus, name, build, tmp_path):
        (tmp_path / name).write_bytes(FORMATS[name](ROWS))
        store = build(tmp_path / name, corpus=corpus, tokenize=False, where="score==4", id_key="id")
        assert tokens(store) == TEXTS[4::5] and ids(store) == [row["id"] for row in ROWS[4::5]]

    @pytest.mark.parametrize("name", ["==", "!=", "<", "<=", ">", ">="])
    def test_each_operator_and_what_fails_them_all(self, name):
        compare = getattr(operator, {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}[name])
        values = [1, 2.5, 2**70, np.float32(2.5), decimal.Decimal("2.5")]
        rows = [*({"a": {"b": value}} for value in [*values, None, float("nan")]), {"a": None}, {}]
        assert kept(rows, f"a.b {name} 2.5") == [n for n, value in enumerate(values) if compare(value, 2.5)]

    @pytest.mark.parametrize(
        ("where", "values", "expected"),
        [
            ("a == CC-MAIN-2024-10", ["CC-MAIN-2024-10", "x"], [0]),
            ('a == "3"', ["3", "3.0"], [0]),
            ('a != "x y"', ["x y", b"x y", "z", None], [2]),
            ("a != 2025-01-01", [pd.Timestamp("2024-01-01"), pd.NaT], [0]),
            ("a == true", [True, False], [0]),
            ("a in [1, 2.5]", [1.0, 2, 2.5], [0, 2]),
            ("a >= 2024-02-01", [datetime.date(2024, 1, 31), datetime.datetime(2024, 2, 1), "2024-03"], [1, 2]),
        ],
    )
    def test_values(self, where, values, expected):
        assert kept([{"a": value} for value in values], where) == expected

    @pytest.mark.parametrize(
        ("where", "values", "expected"),
        [
            ("a == MIT", [["MIT"], ["GPL"], ["GPL", "MIT"], [], None, '["MIT"]', "MIT"], [0, 2, 5, 6]),
            ('a in ["MIT", "ISC"]', [["ISC", "GPL"], ["GPL", None]], [0]),
            ("a != GPL", [["MIT"], ["MIT", "GPL"], []], [0]),
            ("a.1 > 2", [[5, 1], [1, 5], [5], "[1, 5]"], [1, 3]),
            ("a.0.2 >= 0.5", [[[0, 9, 0.7]], [[0, 9, 0.2]]], [0]),
            ("a.lang == en", ['{"lang": "en"}', '{"lang": "fr"}', "{}", "[deleted]", {"lang": "en"}], [0, 4]),
            ("a.b.c == 1", [json.dumps({"b": json.dumps({"c": 1})})], [0]),
        ],
    )
    def test_lists_and_json_in_strings(self, where, values, expected, build):
        assert kept([{"a": value} for value in values], where) == expected
        rows = [{"text": str(number), "a": value} for number, value in enumerate(values)]
        assert tokens(build(rows, tokenize=False, where=where, workers=0)) == list(map(str, expected))

    def test_lists_and_json_in_the_columns_of_a_table(self, build, tmp_path):
        columns = {
            "text": ["0", "1", "2"],
            "licenses": [["MIT"], ["GPL"], ["MIT"]],
            "meta": ['{"n": 1}', None, '{"n": 2}'],
        }
        columns["scores"] = pa.array([[0.7], [0.65], [0.9]], pa.list_(pa.float32()))
        pq.write_table(pa.table(columns), tmp_path / "a.parquet")
        for where, expected in {
            "licenses == MIT": "02",
            "meta.n > 1": "2",
            "scores.0 >= 0.7": "02",
            "scores == 0.7": "0",
        }.items():
            assert tokens(build(tmp_path / "a.parquet", tokenize=False, where=where, workers=0)) == list(expected)

    def test_a_string_that_only_begins_as_json_is_a_bad_row(self):
        with pytest.raises(tokenmill.TokenmillError, match=r"invalid_json.*'a\.b' leads into a string"):
            kept([{"a": '{"b": 1'}], "a.b == 1")

    @pytest.mark.parametrize("kind", mostly_heavy([np.float32, np.float16, np.float64]))
    def test_a_float_is_compared_in_its_own_precision(self, kind, build, tmp_path):
        scores = np.array([0.65, 0.7, 0.9], kind)
        nested = pa.StructArray.from_arrays([scores], ["s"])
        pq.write_table(pa.table({"text": ["0", "1", "2"], "s": scores, "a": nested}), tmp_path / "a.parquet")
        for where, expected in {"s >= 0.7": [1, 2], "a.s < 0.7": [0], "s in [0.9, 1e99]": [2]}.items():
            assert tokens(build(tmp_path / "a.parquet", tokenize=False, where=where)) == list(map(str, expected))
            assert kept([{"s": score, "a": {"s": score}} for score in scores], where) == expected

    @pytest.mark.parametrize(("where", "value"), [("a > 3", "4"), ("a == x", 4), ("a == 1", True), ("a > 1", [1])])
    def test_another_type_is_a_bad_row(self, where, value):
        with pytest.raises(tokenmill.TokenmillError, match=r"wrong_type.*cannot compare"):
            kept([{"a": value}], where)

    @pytest.mark.parametrize(
        "where",
        ["a", "a = 3", "a > 3 and b < 2", "a in en", "a == [1]", "a == null", "a in []", "__import__('os') == exit()"],
    )
    def test_what_is_no_comparison_is_refused(self, where):
        with pytest.raises(tokenmill.UsageError, match="Cannot use --where"):
            kept([], where)

    @pytest.mark.parametrize("as_bytes", [jsonl, parquet])
    def test_a_key_that_no_row_has(self, as_bytes, tmp_path):
        (tmp_path / "rows").write_bytes(as_bytes(ROWS))
        said = run("build", tmp_path / "rows", "-o", tmp_path / "out", "--no-tokenize", "--where", "scor > 1", status=1)
        assert "has the key 'scor', which --where compares" in said.stderr and "score" in said.stderr

    @pytest.mark.parametrize(
        ("value", "kept"), [(".5", "bc"), ("+2", "c"), ("5e-1", "bc"), ("1.", "c"), ("-.5", "abc")]
    )
    def test_a_number_as_people_write_it(self, build, tmp_path, value, kept):
        (tmp_path / "a.csv").write_text("Text,Score,ID\na,0.1,1\nb,0.9,2\nc,10,3\n")
        assert tokens(build(tmp_path / "a.csv", tokenize=False, where=f"score >= {value}", id_key="id")) == [*kept]

    @pytest.mark.parametrize("condition", ["a >= 0,5", "a != en,fr", "a > 5k", "a < 50%", "a != None", "a == 007"])
    def test_a_value_that_could_be_meant_in_several_ways(self, build, condition):
        with pytest.raises(tokenmill.UsageError, match="could be meant in several ways"):
            build(ROWS, where=condition)

    def test_a_folders_column_is_read_as_a_number_and_serves_for_bare_text(self, build, tmp_path):
        for year in (999, 2024):
            (tmp_path / f"in/year={year}").mkdir(parents=True)
            (tmp_path / f"in/year={year}/a.txt").write_text(f"In {year}.")
        store = build(tmp_path / "in", tokenize=False, where="year > 1000", read_as="files", source_key="year")
        assert tokens(store) == ["In 2024."] and store.statistics["rows_by_source"]["999"]["dropped"] == {"where": 1}

    def test_it_belongs_to_the_build_in_any_spelling(self, build, tmp_path):
        build(ROWS, output=tmp_path / "out", where="score>=3")
        build(ROWS, output=tmp_path / "out", where=["score >= 3"])
        with pytest.raises(tokenmill.TokenmillError, match="--where was"):
            build(ROWS, output=tmp_path / "out", where="score > 3")


class TestIds:
    EXPECTED = [row["id"] for row in ROWS]

    def test_an_id_follows_its_sample(self, build, tmp_path, small_pieces, encode):
        first, second = write_jsonl(tmp_path / "a.jsonl", ROWS[:40]), write_jsonl(tmp_path / "b.jsonl", ROWS[40:])
        sharded = build(first, id_key="id", shards=3)
        assert ids(sharded) == self.EXPECTED[:40]
        store = build(second, output=tokenmill.merge(sharded, tmp_path / "flat.lazy").path, id_key="id", append=True)
        assert ids(store) == self.EXPECTED and contents(store.path) == contents(
            build([first, second], id_key="id").path
        )
        assert tokenmill.verify(store.path, deep=True) and "row 2, id é-1" in run("show", store.path, 1).stdout
        assert LazyLoader(store.path, "text", is_array=True)[59].tolist() == encode(TEXTS[59])
        assert store[0].keys() == {"tokens", "loss_masks"} and len(store.origin(0)) == 4

    def test_each_sample_of_a_row_has_its_id_in_a_stream(self):
        class Twice(PromptReader):
            def process_line(self, data, tokenizer, tokenize):
                return ["", ""], [data["text"]] * 2

        samples = tokenmill.stream(ROWS[:2], corpus=Twice, tokenize=False, id_key="id")
        assert [sample["id"] for sample in samples] == ["é-0", "é-0", "é-1", "é-1"]

    def test_an_id_is_a_string_or_an_integer(self, build):
        good, bad = [0, 2**70, b"a", uuid.UUID(int=1), np.int64(5)], [None, "", 1.5, True, [1]]
        rows = [*({"text": "a", "meta": {"id": value}} for value in good + bad), {"text": "a"}]
        store = build(iter(rows), id_key="meta.id", max_bad_rows="all")
        assert ids(store) == ["0", str(2**70), "a", str(uuid.UUID(int=1)), "5"]
        assert [each["reason"] for each in rejects(store)] == ["missing_key"] * 2 + ["wrong_type"] * 3 + ["missing_key"]

    @pytest.mark.parametrize("format", ["parquet", "jsonl"])
    def test_exports(self, format, build, tmp_path, encode):
        stores, path = [build(ROWS[:40], id_key="id"), build(ROWS[40:])], tmp_path / f"out.{format}"
        expected = self.EXPECTED[:40] + [None] * 20
        assert ids(tokenmill.merge(stores, tmp_path / "merged")) == expected
        assert ids(tokenmill.merge(stores[::-1], tmp_path / "reversed")) == expected[40:] + expected[:40]
        id_of = {tuple(encode(text)): row_id for text, row_id in zip(TEXTS, expected, strict=True)}
        read = (
            parquet_rows if format == "parquet" else lambda path: list(map(json.loads, path.read_bytes().splitlines()))
        )
        tokenmill.export(stores, path, format, shuffle=True)
        assert {tuple(row["input_ids"]): row["id"] for row in read(path)} == id_of
        tokenmill.export(stores, path, format, seq_len=512, pack="best-fit", eos=False)
        for row in read(path):
            segments = np.split(row["input_ids"], np.cumsum(row["seq_lengths"])[:-1])
            assert row["ids"] == [id_of[tuple(each)] for each in segments] and row["labels"] == row["input_ids"]


@pytest.mark.parametrize(
    ("name", "sources"),
    [("web", ["web"] * 3), ("{folder}", ["news", "b", "c"]), ("x-{folder}/{file}", ["x-news/v1.5", "x-b/m", "x-c/n"])],
)
def test_source_name(name, sources, build, tmp_path):
    row = {"text": "a", "meta": {"pile_set_name": "Books3"}}
    write_jsonl(tmp_path / "news/v1.5.jsonl", [row, 7])
    (tmp_path / "b.tar").write_bytes(tar({"./m.jsonl": jsonl([row]), "c/n.json": jsonl([row])}))
    store = build([tmp_path / "news", tmp_path / "b.tar"], corpus="pile", source_name=name, max_bad_rows=1)
    assert [store.origin(index).source for index in range(3)] == sources
    assert store.statistics["rows_by_source"].keys() == set(sources)


def test_a_source_name_is_no_format_string(build):
    with pytest.raises(tokenmill.UsageError, match="--source-name"):
        build(ROWS, source_name="{file.__class__}")


class TestRowsFromPython:
    def check(self, rows, tmp_path, gpt2, encode):
        store = tokenmill.build(rows, tmp_path / "out", gpt2, id_key="id", where="score > 0", quiet=True)
        numbers = [number for number, row in enumerate(ROWS) if row["score"]]
        assert tokens(store) == [encode(TEXTS[number]) for number in numbers]
        assert [(store.origin(i).row, store.id(i)) for i in range(len(store))] == [(n + 1, f"é-{n}") for n in numbers]
        tokenmill.verify(store.path)

    @pytest.mark.parametrize("kind", [list, iter, pd.DataFrame])
    def test_any_iterable(self, kind, tmp_path, gpt2, encode):
        self.check(kind(ROWS), tmp_path, gpt2, encode)

    @pytest.mark.heavy
    @pytest.mark.parametrize("kind", ["plain", "reordered", "iterable", "transformed"])
    def test_a_dataset(self, kind, tmp_path, gpt2, encode):
        from datasets import Dataset

        backwards = Dataset.from_list(ROWS[::-1]).select(range(len(ROWS))[::-1])
        shouted = Dataset.from_list([{**row, "text": "!" + row["text"]} for row in ROWS])
        datasets = {
            "plain": Dataset.from_list(ROWS),
            "reordered": backwards,
            "iterable": backwards.to_iterable_dataset(),
            "transformed": shouted.with_transform(lambda rows: {**rows, "text": [text[1:] for text in rows["text"]]}),
        }
        self.check(datasets[kind], tmp_path, gpt2, encode)

    @pytest.mark.heavy
    def test_they_can_be_tried_and_appended_but_do_not_resume(self, build, tmp_path, gpt2):
        assert tokenmill.build(ROWS, tokenizer=gpt2, dry_run=True, quiet=True)["covers"] == "all"
        out = build(ROWS[:10]).path
        store = build(iter(ROWS[10:]), output=out, append=True)
        assert tokens(store) == tokens(build(ROWS)) and store.origin(10)[1:3] == ("the stream", 1)
        with pytest.raises(tokenmill.TokenmillError, match="bad"):
            build(iter([*ROWS, 7]), output=tmp_path / "failed")
        with pytest.raises(tokenmill.TokenmillError, match="cannot resume"):
            build(iter(ROWS), output=tmp_path / "failed")

    def test_a_frame_that_arrow_cannot_hold_is_refused_with_a_cure(self, build):
        frame = pd.DataFrame({"text": ["a"], "id": [2**70]})
        with pytest.raises(tokenmill.UsageError, match="pass its rows as dicts"):
            build(frame, id_key="id")
        assert ids(build(iter(frame.to_dict("records")), id_key="id")) == [str(2**70)]

    def test_an_iterable_of_paths_is_still_that(self, build, tmp_path):
        write_jsonl(tmp_path / "in/a.jsonl", documents(TEXTS))
        assert len(build((tmp_path / "in").glob("*"))) == len(build(map(str, (tmp_path / "in").glob("*")))) == 60
