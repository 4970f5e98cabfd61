"""Tables as today's libraries write them."""

import datetime
import json
import os

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, SMOL, documents, jsonl, random_texts, rejects, run, stock_template, tar, tokens
from input_formats import delimited, parquet

import tokenmill
from tokenmill.corpora import DocumentReader

TEXTS = random_texts(50)


class Whole(DocumentReader):
    def document(self, row):
        return json.dumps(row)


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return path


def ipc(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def json_cells(values):
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.json_())


@pytest.mark.parametrize("as_bytes", [parquet, ipc])
def test_a_cell_of_json_is_its_value_at_any_depth(as_bytes, build, tmp_path):
    values = ["a text", {"b": [1, None]}, None, 4]
    nested = pa.ListArray.from_arrays(range(5), pa.StructArray.from_arrays([json_cells(values)], ["inner"]))
    path = write(tmp_path / "table", as_bytes(pa.table({"top": json_cells(values), "nested": nested})))
    rows = tokens(build(path, corpus=Whole, tokenize=False))
    assert list(map(json.loads, rows)) == [{"top": value, "nested": [{"inner": value}]} for value in values]


def test_a_conversation_in_cells_of_json(build, tmp_path):
    turns = [{"role": "user", "content": "Is it “so”?"}, {"role": "assistant", "content": "It is."}]
    path = write(
        tmp_path / "a.parquet", parquet(pa.table({"messages": pa.ListArray.from_arrays([0, 2], json_cells(turns))}))
    )
    settings = {"corpus": "chat", "chat_template": stock_template("qwen2_5"), "tokenizer": SMOL}
    assert list(build(path, **settings)) == list(build([{"messages": turns}], **settings))


def test_a_built_in_corpus_reads_bytes_as_text(build, tmp_path):
    table = pa.table({"text": [*map(str.encode, TEXTS), b"\xff"], "set": [b"web"] * (len(TEXTS) + 1)})
    store = build(write(tmp_path / "a.parquet", parquet(table)), tokenize=False, source_key="set", max_bad_rows=1)
    assert tokens(store) == TEXTS and store.origin(0).source == "web" and rejects(store)[0]["reason"] == "invalid_utf8"


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical])
@pytest.mark.parametrize("writer", ["write_ipc", "write_ipc_stream", "write_parquet"])
def test_a_row_is_not_as_large_as_the_buffers_that_it_shares(kind, writer, build, tmp_path):
    texts = [f"{number:04}" * 250 for number in range(3000)]
    getattr(pl.DataFrame({"text": texts}, {"text": kind}), writer)(tmp_path / "table")
    store = build(tmp_path / "table", tokenize=False, max_row_mb=0.5)
    assert tokens(store) == texts and store.manifest["inputs"][0]["pieces"] < 10


@pytest.mark.parametrize(("name", "as_bytes"), [("a.parquet", parquet), ("a.jsonl", jsonl), ("a.csv", delimited)])
def test_a_folder_of_a_key_and_a_value_is_a_column(name, as_bytes, build, tmp_path):
    for value in ("en", "pt%2FBR", "__HIVE_DEFAULT_PARTITION__"):
        write(tmp_path / f"run=1/in/lang={value}/year=2024/{name}", as_bytes(documents(["a"])))
    folder = tmp_path / "run=1/in"
    assert list(build(folder, source_key="lang").statistics["sources"]) == ["en", "pt/BR", "unknown"]
    assert build(folder / "lang=en", source_key="lang").origin(0).source == "en"
    # Where the input lies must not change the rows of a reader that takes all their keys.
    row = json.loads(tokens(build(folder, corpus=Whole, tokenize=False))[1])
    assert row == {"text": "a", "lang": "en", "year": "2024"}


def test_a_rows_own_key_comes_before_a_folders(build, tmp_path):
    members = {"lang=en/a.jsonl": jsonl([{"text": "a"}, {"text": "b", "lang": "de"}])}
    assert list(build(write(tmp_path / "a.tar", tar(members)), source_key="lang").statistics["sources"]) == ["de", "en"]


@pytest.mark.parametrize("frame_of", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_a_frame_streams_its_rows(frame_of, gpt2, encode):
    frame = frame_of({"read": range(len(TEXTS) + 1), "text": [None, *TEXTS]})
    assert tokens(tokenmill.stream(frame, gpt2, workers=1)) == list(map(encode, TEXTS))


@pytest.mark.parametrize("series_of", [pd.Series, pl.Series])
def test_a_series_streams_its_texts(series_of):
    assert tokens(tokenmill.stream(series_of(TEXTS), tokenize=False, workers=1)) == TEXTS


@pytest.mark.parametrize("odd", [[1, "b"], [object(), None], [2**70, 1]])
def test_a_frames_column_of_odd_objects_matters_only_if_it_is_read(odd, build, capsys):
    frame = pd.DataFrame({"text": ["a", "b"], "odd": odd, "body": ["Many words. " * 100, 7]})
    assert tokens(build(frame, tokenize=False, quiet=False)) == ["a", "b"] and "body, odd" in capsys.readouterr().err
    with pytest.raises(tokenmill.TokenmillError, match="as dicts"):
        build(frame, tokenize=False, source_key="odd")


def test_frames_in_chunks_stream_their_rows(tmp_path):
    with pd.read_csv(write(tmp_path / "a.csv", delimited(documents(TEXTS))), chunksize=7) as chunks:
        assert tokens(tokenmill.stream(chunks, tokenize=False, workers=1)) == TEXTS


def test_what_only_describes_a_table_is_refused(tmp_path):
    path = write(tmp_path / "a.parquet", parquet(documents(TEXTS)))
    for source in (pq.ParquetFile(path), ds.dataset(path), pd.read_parquet(path).itertuples()):
        with pytest.raises(tokenmill.UsageError, match="dicts"):
            list(tokenmill.stream(source, tokenize=False, workers=1))


def test_nanoseconds_need_no_pandas_and_sparks_last_day_stays_the_last(tmp_path):
    import pyarrow.parquet as pq

    times = pa.array([1, 10**18 + 1], pa.timestamp("ns"))
    pq.write_table(pa.table({"text": ["a", "b"], "at": times}), tmp_path / "a.parquet")
    last = pa.table({"text": ["c"], "at": pa.array([datetime.datetime(9999, 12, 31)], pa.timestamp("us"))})
    pq.write_table(last, tmp_path / "b.parquet", use_deprecated_int96_timestamps=True)
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/pandas.py").write_text("raise ImportError")
    flags = ["-o", "out", "--no-tokenize", "--where", "at > 2000-01-01"]
    run("build", "a.parquet", "b.parquet", *flags, cwd=tmp_path, env={**os.environ, "PYTHONPATH": f"hidden:{ROOT}"})
    assert tokens(tokenmill.load(tmp_path / "out")) == ["b", "c"]
