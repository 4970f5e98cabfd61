"""Tables, archives and encodings."""

import bz2
import gzip
import json
import lzma
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import documents, jsonl, mostly_heavy, random_texts, rejects, run, sample_file, tar, tokens
from hypothesis import given, settings
from hypothesis import strategies as st
from input_formats import FORMATS, arrow, delimited, parquet

import tokenmill
from tokenmill.corpora import PromptReader
from tokenmill.workers.inputs import pieces
from tokenmill.workers.inputs.chunks import zstd

TEXTS = random_texts(400)
ROWS = documents(TEXTS)


COMPRESSIONS = [bytes, gzip.compress, zstd.compress, bz2.compress, lzma.compress]


@pytest.fixture
def read(build, tmp_path):
    def read(name, contents, **settings):
        (tmp_path / name).write_bytes(contents)
        return build(tmp_path / name, **{"tokenize": False, **settings})

    return read


@pytest.mark.heavy
@pytest.mark.parametrize("name", mostly_heavy(FORMATS))
def test_any_rows_in_any_format_cut_anywhere_give_the_same_tokens(name, read, encode, monkeypatch):
    characters = st.sampled_from('",;\t\r\n\\[{ a') | st.characters(exclude_categories=["Cs"], exclude_characters="\0")

    @settings(max_examples=8)
    @given(st.lists(st.text(characters), max_size=30), st.sampled_from(COMPRESSIONS), st.integers(1, 300))
    def check(texts, compress, piece_bytes):
        monkeypatch.setattr(pieces, "PIECE_BYTES", piece_bytes)
        rows = [{"title": "t", "content": text} for text in ["first", *texts]]
        store = read(name, compress(FORMATS[name](rows)), corpus="baike", tokenize=True)
        assert tokens(store) == [encode("t" + row["content"]) for row in rows]

    check()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.heavy
def test_glms_hooks_get_lines_of_json_from_any_format(name, read, small_pieces):
    class Hooked(PromptReader):
        def tokenize_worker(self, input, output, info, tokenizer, tokenize):
            for line in iter(input.get, "STOP"):
                output.put(("", json.loads(line)["text"]))

    assert tokens(read(name, FORMATS[name](ROWS), corpus=Hooked)) == TEXTS


def test_zstd_with_a_long_window_and_no_content_size(read):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert tokens(read("long", compressor.compress(jsonl(ROWS)) + compressor.flush())) == TEXTS


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_another_encoding_is_read_only_when_named(encoding, name, read):
    contents = FORMATS[name](ROWS).decode().encode(encoding)
    assert tokens(read(name, contents, encoding=encoding)) == TEXTS
    with pytest.raises(tokenmill.TokenmillError, match="--encoding"):
        read(name, contents)


def test_a_bad_byte_in_another_encoding_costs_one_row(read):
    store = read("a.txt", "甲\n".encode("gbk") + b"a\xff\n" + "乙\n".encode("gbk"), encoding="gbk", max_bad_rows=1)
    assert tokens(store) == ["甲", "乙"]


class TestTables:
    def test_a_built_in_corpus_reads_only_its_columns(self, read):
        unreadable = pa.array([b"\xff"]).view(pa.string())
        contents = parquet(pa.table({"text": ["a"], "meta": [{"pile_set_name": "Books3"}], "other": unreadable}))
        assert read("a.parquet", contents, corpus="pile").origin(0).source == "Books3"

    def test_a_missing_column_lists_those_that_there_are(self, read):
        with pytest.raises(tokenmill.TokenmillError, match="'body', 'id'"):
            read("a.parquet", parquet([{"body": "a", "id": 1}]))

    def test_rows_are_numbered_and_fail_alone(self, read):
        texts = pa.array([b"a", None, b"\xff", b"b" * 3000, b"c"]).view(pa.string())
        store = read(
            "a.parquet", parquet(pa.table({"text": texts}), row_group_size=4), max_bad_rows=2, max_row_mb=0.001
        )
        assert [(store[i]["tokens"], store.origin(i).row) for i in range(2)] == [("a", 1), ("c", 5)]
        assert [(reject["row"], reject["reason"]) for reject in rejects(store)] == [
            (3, "invalid_utf8"),
            (4, "too_large"),
        ]

    def test_arrow_streams_that_are_joined_or_cut(self, read):
        assert tokens(read("joined", arrow(ROWS[:9]) + arrow(ROWS[9:]))) == TEXTS
        with pytest.raises(tokenmill.TokenmillError, match="cut short"):
            read("cut", arrow(ROWS[:150])[:-8])

    def test_a_folder_saved_by_datasets(self, build, tmp_path):
        (tmp_path / "saved").mkdir()
        for name in ("data-00000-of-00001.arrow", "cache-1f2e.arrow"):
            (tmp_path / "saved" / name).write_bytes(arrow(ROWS))
        for name in ("state.json", "dataset_info.json"):
            (tmp_path / "saved" / name).write_text('{\n"_split": null\n}')
        assert tokens(build(tmp_path / "saved", tokenize=False)) == TEXTS

    def test_from_stdin(self, tmp_path):
        run("build", "-", "-o", tmp_path / "out", "--no-tokenize", stdin=parquet(ROWS))
        assert tokens(tokenmill.load(tmp_path / "out")) == TEXTS


class TestCsv:
    @pytest.mark.heavy
    def test_a_cell_of_megabytes(self, read):
        texts = ["a", 'a "line"\n' * 400_000, "b"]
        store = read("a.csv", delimited(documents(texts)))
        assert tokens(store) == texts
        assert [store.origin(index).row for index in range(3)] == [2, 3, 400_004]

    def test_bad_rows_cost_only_themselves(self, read):
        lines = [b"id,text", b'1,"open', b"2,a", b"3", b"4,\xff", b'5,"b"', b"6,c,d", b'7,5" disk', b'8,"never']
        store = read("a.csv", b"\n".join(lines), max_bad_rows="all")
        assert tokens(store) == ["a", "b", '5" disk']
        assert [reject["row"] for reject in rejects(store)] == [2, 4, 5, 7, 9]

    @pytest.mark.parametrize("cell", ["line\n" * 1000, "x" * 5000, "x" * 5000 + "\nmore\nend"], ids=range(3))
    def test_a_cell_over_the_limit_is_one_bad_row(self, cell, read):
        store = read("a.csv", delimited(documents(["a", cell, "b"])), max_row_mb=0.001, max_bad_rows=1)
        assert store.origin(1).row == 4 + cell.count("\n")
        assert tokens(store) == ["a", "b"] and store.statistics["rows"]["bad"] == {"too_large": 1}

    def test_tsv_without_quoting(self, read):
        texts = ['"Hello," she said', '"Unbalanced', "plain", 'and "so" on']
        assert tokens(read("a.tsv", "".join(f"{cell}\t1\n" for cell in ["text", *texts]).encode())) == texts

    def test_tsv_that_reads_both_ways_is_not_guessed(self, read):
        with pytest.raises(tokenmill.TokenmillError, match=r"row 2 is bad.*stray quotes"):
            read("a.tsv", b'id\ttext\n1\t"It was late\n2\tplain\n3\tended."\n')

    def test_as_people_type_it(self, read):
        assert tokens(read("a.csv", b'Id, Text\n1, one\n2, "two, too"\n')) == ["one", "two, too"]
        assert tokens(read("b.csv", b"sep=|\r\nid|text\r\n1| one\r\n")) == [" one"]
        assert tokens(read("c.csv", b'text,"two\nlines"\none,1\n')) == ["one"]

    def test_a_repeated_column_is_refused(self, read):
        with pytest.raises(tokenmill.TokenmillError, match="'text' twice"):
            read("a.csv", b"text,text\na,b\n")


class TestTar:
    MEMBERS = {"a.jsonl": jsonl(ROWS[:2]), "._a.jsonl": b"\0", "b.jsonl.gz": gzip.compress(b"\n{\n" + jsonl(ROWS[2:4]))}

    def test_a_bad_row_is_named_within_its_member(self, read):
        with pytest.raises(tokenmill.TokenmillError, match=r"a.tar, member b.jsonl.gz, row 2 is bad"):
            read("a.tar", tar(self.MEMBERS))
        store = read("a.tar", tar(self.MEMBERS), max_bad_rows=1)
        assert [(reject["member"], reject["row"]) for reject in rejects(store)] == [("b.jsonl.gz", 2)]
        assert store.manifest["inputs"][0]["skipped_members"] == ["._a.jsonl (hidden)"]

    def test_two_archives_joined(self, read):
        assert tokens(read("a.tar", tar({"a": jsonl(ROWS[:9])}) + tar({"b": jsonl(ROWS[9:])}))) == TEXTS

    @pytest.mark.parametrize("keep_bytes", [600, 1024, 1100])
    def test_a_truncated_archive_is_never_taken_for_whole(self, keep_bytes, read):
        contents = tar({name: jsonl(documents([name * 200])) for name in "ab"}, format=tarfile.USTAR_FORMAT)
        with pytest.raises(tokenmill.TokenmillError, match=r"Cannot read .*a\.tar"):
            read("a.tar", contents[:keep_bytes])

    def test_a_damaged_member_does_not_cost_the_next(self, read):
        store = read("a.tar", tar({"a.gz": gzip.compress(b"x")[:12], "b": jsonl(ROWS)}), skip_bad_files=True)
        assert tokens(store) == TEXTS and store.manifest["inputs"][0]["damage"][0].startswith("a.gz: ")


class TestRealFiles:
    def test_fineweb(self, build, encode):
        path = sample_file("fineweb/test1.parquet")
        assert tokens(build(path)) == list(map(encode, pq.read_table(path)["text"].to_pylist()))

    def test_news(self, build):
        folder = sample_file("news-please")
        store = build(folder, corpus="cc-news", tokenize=False)
        article = json.loads((folder / "cc_news_article.json").read_bytes())
        assert store.statistics["rows"]["read"] == 3
        assert store[0]["tokens"].startswith(article["title"]) and store[0]["tokens"].endswith(article["maintext"])
