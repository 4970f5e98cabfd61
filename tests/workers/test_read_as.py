"""`--read-as` and `--records-key`, and the errors that name them."""

import gzip
import io
import json
import lzma
import re
import zipfile

import pyarrow as pa
import pytest
from helpers import documents, jsonl, random_texts, rejects, tar, tokens
from hypothesis import given, settings
from hypothesis import strategies as st
from input_formats import delimited, parquet, warc

import tokenmill
from tokenmill.workers.inputs.formats.lines import PARAGRAPHS, lines_under_key, paragraph_lines
from tokenmill.workers.inputs.formats.row_format import BLANK

TEXTS = random_texts(300)
ROWS = documents(TEXTS)
TREE = {
    "README.md": "# A mill\r\n\r\nIt grinds.\r\n",
    "data.json": '{"text": "not a row"}\n',
    "mill/__init__.py": "\n",
    "mill/_stone.py": "def grind():\n\n    pass",
    "notes/long.txt": "grain\n" * 30_000,
}


@pytest.fixture
def read(build, tmp_path):
    def read(name, contents, **settings):
        (tmp_path / name).write_bytes(contents)
        return build(tmp_path / name, **{"tokenize": False, **settings})

    return read


def zipped(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return sink.getvalue()


def in_chunks(data, size):
    return (data[start : start + size] for start in range(0, len(data), size))


@pytest.mark.parametrize("packaging", ["folder", "a.tar.gz", "a.zip"])
def test_each_file_is_a_document(packaging, build, read, tmp_path):
    files = {name: text.encode() for name, text in TREE.items()} | {"z.png": b"\x89PNG\0", ".git/HEAD": b"main"}
    if packaging == "folder":
        for name, data in files.items():
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / name).write_bytes(data)
        store = build(tmp_path / "in", tokenize=False, read_as="files", max_bad_rows=1)
    else:
        archive = zipped(files) if packaging == "a.zip" else gzip.compress(tar(files))
        store = read(packaging, archive, read_as="files", max_bad_rows=1)
    assert tokens(store) == list(TREE.values())
    assert [reject["reason"] for reject in rejects(store)] == ["binary_file"]
    assert tokenmill.verify(store.path, deep=True) == len(TREE)


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        (gzip.compress("é\n\nb".encode(), mtime=0), {}),
        ("é\n\nb".encode("utf-8-sig"), {}),
        ("é\n\nb".encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_a_document_may_be_compressed_or_encoded(contents, options, build, tmp_path):
    (tmp_path / "in").mkdir()
    for name in "abcdefgh":  # enough for the workers to read some
        (tmp_path / "in" / name).write_bytes(contents)
    assert tokens(build(tmp_path / "in", tokenize=False, read_as="files", **options)) == ["é\n\nb"] * 8


def test_a_document_over_the_limit_is_bad(read):
    with pytest.raises(tokenmill.TokenmillError, match="--max-row-mb"):
        read("a", b"a\n" * 1000, read_as="files", max_row_mb=0.001)


def test_a_paragraph_is_numbered_by_its_first_line(read, small_pieces):
    store = read("book", b"\n" + b"One\r\n  two\r\n \r\n\r\nThree\n\n" * 200, read_as="paragraphs")
    assert tokens(store) == ["One\n  two", "Three"] * 200
    assert [store.origin(index).row for index in (0, 1, 399)] == [2, 6, 1200]


@settings(max_examples=300)
@given(st.text("ab \t\n\r", max_size=30), st.integers(1, 8))
def test_paragraphs_end_at_blank_lines_wherever_the_chunks_do(text, chunk_bytes):
    lines = [line if line.strip() else "" for line in re.split(r"\r\n?|\n", text)]
    expected = [each.strip("\n") for each in re.split(r"\n\n+", "\n".join(lines)) if each.strip()]
    rows = PARAGRAPHS.split(b"".join(paragraph_lines(in_chunks(text.encode(), chunk_bytes))), 100)
    assert [row for row in map(PARAGRAPHS.parse, rows) if row is not BLANK] == expected


@pytest.mark.parametrize(
    ("name", "text"), [("wiki.raw", " = Title = \n words\n"), ("a.txt", '["So", said he] to her.\nThe end.\n')]
)
def test_the_error_names_the_flag_that_reads_lines(name, text, read):
    with pytest.raises(tokenmill.TokenmillError, match="--read-as lines"):
        read(name, text.encode())
    assert tokens(read(name, text.encode(), read_as="lines")) == text.splitlines()


@pytest.mark.parametrize(
    ("read_as", "contents"),
    [
        ("jsonl", jsonl(ROWS)),
        ("json", json.dumps(ROWS).encode()),
        ("csv", delimited(ROWS)),
        ("tsv", delimited(ROWS, delimiter="\t")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_flag_overrides_the_name(read_as, contents, read):
    assert tokens(read("a.txt", contents, read_as=read_as)) == TEXTS


@pytest.mark.heavy
@pytest.mark.parametrize("indent", [None, 1])
def test_the_error_names_the_records_key(indent, read, small_pieces):
    contents = json.dumps({"other": [{"a": 1}], "page": {"data": ROWS, "next": None}}, indent=indent).encode()
    with pytest.raises(tokenmill.TokenmillError, match=r"--records-key page\.data\."):
        read("a.json", contents)
    with pytest.raises(
        tokenmill.TokenmillError, match=r"no list under the --records-key 'data'.*other, page \(an object"
    ):
        read("a.json", contents, records_key="data")
    assert tokens(read("a.json", contents, records_key="page.data")) == TEXTS


VALUES = st.recursive(
    st.text('a"\\[]{},:', max_size=4) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b", '"a":']), inner),
    max_leaves=6,
)


@pytest.mark.heavy
@given(st.lists(st.tuples(VALUES, st.lists(VALUES, max_size=3)), min_size=1, max_size=2), st.integers(1, 20))
def test_the_records_are_found_beside_any_other_values(pages, chunk_bytes):
    text = "\n".join(
        json.dumps({"b": other, "a": {"a": other, "b": rows}, "c": other}, indent=1) for other, rows in pages
    )
    lines = b"".join(lines_under_key(in_chunks(text.encode(), chunk_bytes), "a.b")).splitlines()
    assert [json.loads(line) for line in lines if line.strip()] == [row for _, rows in pages for row in rows]


def test_a_flag_that_means_nothing_for_the_format_changes_nothing(read):
    assert tokens(read("a.parquet", parquet(ROWS), read_as="lines")) == TEXTS


FILES = [{"repo": n, "files": [{"content": text, "stars": n} for text in TEXTS[n * 3 : n * 3 + 3]]} for n in range(5)]


@pytest.mark.parametrize("as_bytes", [jsonl, parquet])
def test_rows_within_a_row(read, as_bytes):
    data = as_bytes([*FILES, {"repo": 9, "files": []}])
    store = read("a", data, records_key="files", text_key="content", where="stars > 0")
    assert tokens(store) == TEXTS[3:15] and tokenmill.verify(store.path, deep=True)
    with pytest.raises(tokenmill.TokenmillError, match="no list under the --records-key 'repo'"):
        read("a", data, records_key="repo")


@pytest.mark.parametrize("name", ["a.warc.wet.gz", "a.txt"])
def test_a_wet_file_has_a_row_for_each_page(read, name):
    pages = ["Mühle\n\nWARC/1.0\r\n", "Wheel"]
    data = warc(("warcinfo", b"a: b"), *(("conversion", page.encode()) for page in pages), ("conversion", b"\xff"))
    pack = gzip.compress if name.endswith(".gz") else bytes
    store = read(name, pack(data), id_key="id", source_key="url", max_bad_rows=1)
    assert tokens(store) == pages and store.statistics["rows"]["bad"] == {"invalid_utf8": 1}
    assert (store.id(1), store.origin(1).source) == ("<urn:2>", "https://example.org/2")
    for damaged, message in [(data[:-6], "cut short"), (data[:-40], "cut short"), (warc(("response", b"a")), "WET")]:
        with pytest.raises(tokenmill.TokenmillError, match=message):
            read(name, pack(damaged))


def lz4(data):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "lz4") as stream:
        stream.write(data)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "pack",
    [
        lambda data: lz4(data[:1000]) + lz4(data[1000:]),
        lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
        lambda data: zipped({"README.md": b"?", "in/a.jsonl": data}),
    ],
    ids=["lz4", "lzma", "zip"],
)
def test_other_packagings_are_read_and_their_damage_is_seen(pack, read):
    assert tokens(read("a", pack(jsonl(ROWS)))) == TEXTS
    with pytest.raises(tokenmill.TokenmillError, match="--skip-bad-files"):
        read("a", pack(jsonl(ROWS))[:-40])


@pytest.mark.parametrize(("head", "name"), [(b"7z\xbc\xaf\x27\x1c", "7z"), (b"Obj\x01", "Avro"), (b"%PDF-1.7", "PDF")])
def test_a_format_that_is_not_read_is_named(head, name, read):
    with pytest.raises(tokenmill.TokenmillError, match=f"it is .*{name}.*which is not read"):
        read("a", head + b"\0\xff" * 20)


def test_a_header_below_title_lines_is_pointed_out(read):
    with pytest.raises(tokenmill.TokenmillError, match="header seems to be on line 3"):
        read("a.csv", b"Report of the mill,,\n,,\nid,Text,year\n1,grain,2024\n")
