"""Finding files, and reading each kind of them."""

import bz2
import gzip
import json
import lzma
import os
import threading
from functools import partial

import pytest
from helpers import documents, jsonl, random_texts, run, tokens, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenmill
from tokenmill.workers.inputs.chunks import zstd
from tokenmill.workers.inputs.file_state import FileState
from tokenmill.workers.inputs.formats.lines import as_json_lines
from tokenmill.workers.inputs.pieces import ByteRange, cut

TEXTS = random_texts(600)
CLEAN = jsonl(documents(TEXTS))
COMPRESSORS = [gzip.compress, zstd.compress, bz2.compress, lzma.compress]


def in_two(compress):
    return lambda data: compress(data[:999]) + compress(data[999:])


FORMS = {
    "plain": bytes,
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "no last newline": bytes.rstrip,
    "blank lines": lambda data: b"\n" + data.replace(b"\n", "\n \t\n\u3000\n".encode()),
    "odd numbers": lambda data: data.replace(
        b'{"text"', b'{"a": NaN, "b": -Infinity, "c": 1' + b"0" * 30 + b', "text"'
    ),
    "gzip": gzip.compress,
    "zstd": zstd.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "cat gzip": in_two(gzip.compress),
    "cat zstd": in_two(zstd.compress),
    "cat bz2": in_two(bz2.compress),
    "padded xz": in_two(lambda data: lzma.compress(data) + bytes(4)),
    "array": lambda data: json.dumps(documents(TEXTS)).encode(),
    "pretty array": lambda data: (
        b"\xef\xbb\xbf" + json.dumps(documents(TEXTS), indent=1).replace("\n", "\r\n").encode()
    ),
    "records": lambda data: gzip.compress(json.dumps({"a": [1], "RECORDS": documents(TEXTS), "z": {}}).encode()),
    "pretty objects": lambda data: "\n".join(map(partial(json.dumps, indent=2), documents(TEXTS))).encode(),
}


@pytest.fixture
def read(build):
    return lambda *inputs, **settings: tokens(build(list(inputs), tokenize=False, **settings))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows_whatever_its_name(form, read, tmp_path, small_pieces):
    (tmp_path / "rows.zst").write_bytes(FORMS[form](CLEAN))
    assert read(tmp_path / "rows.zst") == TEXTS


@given(st.lists(st.binary(max_size=30).map(lambda line: line + b"\n")), st.binary(max_size=5), st.data())
def test_a_stream_and_a_plain_file_are_cut_alike(tmp_path, lines, tail, data):
    contents, piece_bytes, chunk_bytes = (
        b"".join(lines) + tail,
        data.draw(st.integers(1, 50)),
        data.draw(st.integers(1, 70)),
    )
    expected, start = {}, 0
    for line in [line + b"\n" for line in contents.split(b"\n")[:-1]] + contents.split(b"\n")[-1:]:
        if line:
            expected[start // piece_bytes] = expected.get(start // piece_bytes, b"") + line
        start += len(line)

    chunks = (contents[start : start + chunk_bytes] for start in range(0, len(contents), chunk_bytes))
    assert {number: piece for number, piece in cut(chunks, piece_bytes, 100) if piece} == expected
    (tmp_path / "file").write_bytes(contents)
    starts = range(0, len(contents), piece_bytes)
    ranges = [
        ByteRange(str(tmp_path / "file"), FileState(len(contents)), start, start + piece_bytes) for start in starts
    ]
    assert {number: piece for number, piece in enumerate(piece.read(100)[0] for piece in ranges) if piece} == expected


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text('"\\[]{},\n:aé'),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text('"\\],'), values, max_size=3),
    max_leaves=8,
)


@pytest.mark.heavy
@settings(max_examples=300)
@given(st.lists(JSON_VALUES, max_size=5), st.booleans(), st.sampled_from([None, 0, 2]), st.integers(1, 40))
def test_any_array_becomes_its_elements(records, wrapped, indent, chunk_bytes):
    text = json.dumps({"x": {"RECORDS": [0]}, "RECORDS": records} if wrapped else records, indent=indent).encode()
    chunks, _ = as_json_lines(text[start : start + chunk_bytes] for start in range(0, len(text), chunk_bytes))
    assert [json.loads(line) for line in b"".join(chunks).splitlines() if line.strip()] == records


def test_jsonl_of_arrays_is_not_one_array(tmp_path, read):
    class Pairs(tokenmill.corpora.PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return data[:1], data[1:]

    rows = [["q" * 100_000, "a"], ["b", "c"]]
    assert read(write_jsonl(tmp_path / "pairs.json", rows), corpus=Pairs) == ["q" * 100_000 + "a", "bc"]
    assert read(write_jsonl(tmp_path / "one.jsonl", [["Why?", "So."]]), corpus=Pairs) == ["Why?So."]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (gzip.compress(CLEAN)[:-20], "Cannot read"),
        (zstd.compress(CLEAN)[:-20], "Cannot read"),
        (gzip.compress(CLEAN)[:50] + b"\xff" * 500, "Cannot read"),
        *[(compress(CLEAN) + b"?" + compress(CLEAN)[1:], "Cannot read") for compress in COMPRESSORS],
        *[(compress(CLEAN)[:-3], "Cannot read") for compress in COMPRESSORS],
        (lzma.compress(b'[{"text": "a"}]')[:-3], "Cannot read"),
        (b'[broken\n{"text": "a"}\n{"text": "b"}\n', "row 1 is bad"),
        (json.dumps(documents(TEXTS)).encode()[:-1], "never ends"),
        (b'[{"text": "a"}][{"text": "b"}]', "followed by"),
        (b'[{"text": "a\nb"}]', "row 1 is bad .invalid_json"),
        (b'{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "row 3 is bad .invalid_json"),
        (b'{"text": "a\n{"text": "c"}\n', "row 1 is bad .invalid_json"),
        (CLEAN + b'{"text": "\xff"}\n', "row 601 is bad .invalid_utf8"),
        (CLEAN + b'{"text": "\\ud83d"}\n', "row 601 is bad .lone_surrogate"),
        (b'{"text": "a", "b": ' + b"[" * 5000 + b"]" * 5000 + b"}", "row 1 is bad .too_deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_reported_with_its_place(contents, message, read, tmp_path, small_pieces):
    (tmp_path / "damaged").write_bytes(contents)
    with pytest.raises(tokenmill.TokenmillError, match=message) as raised:
        read(tmp_path / "damaged")
    assert "damaged" in str(raised.value)


def test_a_txt_file_is_one_document_a_line_unless_it_holds_json(read, tmp_path):
    (tmp_path / "a.txt").write_text('["Hello" she said]\n{"text": "second"}\n\nthird\n')
    write_jsonl(tmp_path / "b.txt", documents(["fourth"]))
    assert read(tmp_path / "a.txt", tmp_path / "b.txt") == [
        '["Hello" she said]',
        '{"text": "second"}',
        "third",
        "fourth",
    ]


@pytest.mark.heavy
def test_stdin_and_pipes(tmp_path, read):
    for number, data in enumerate([CLEAN, gzip.compress(CLEAN)]):
        run("build", "-", "-o", tmp_path / str(number), "--no-tokenize", stdin=data)
        assert tokens(tokenmill.load(tmp_path / str(number))) == TEXTS
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[b"plain\nlines\n"], daemon=True).start()
    run("build", tmp_path / "pipe", "-o", tmp_path / "piped", "--no-tokenize")
    assert tokens(tokenmill.load(tmp_path / "piped")) == ["plain", "lines"]


class TestDiscovery:
    @pytest.fixture
    def folder(self, tmp_path):
        for name in ("b.jsonl", "a/z.jsonl", "a/val/y.jsonl", "c [1].jsonl"):
            write_jsonl(tmp_path / "data" / name, documents([name]))
        return tmp_path / "data"

    def test_a_folder_is_read_in_sorted_order_and_what_is_not_data_is_listed(self, folder, build):
        build(folder / "b.jsonl", output=folder / "earlier")
        junk = ["README.md", "README_zh.md", "_SUCCESS", ".hidden", "b.jsonl.sha256", "SHA256SUMS", "LICENSE"]
        for name in junk:
            (folder / name).write_text("junk")
        (folder / "empty.jsonl").touch()
        (folder / "a/loop").symlink_to(folder)
        store = build(folder, tokenize=False)
        assert tokens(store) == ["a/val/y.jsonl", "a/z.jsonl", "b.jsonl", "c [1].jsonl"]
        assert store.origin(1).file == str(folder / "a/z.jsonl")
        assert set(store.manifest["skipped"]) == {
            str(folder / name) for name in [*junk, "empty.jsonl", "earlier", "a/loop"]
        }

    def test_a_named_file_is_never_skipped(self, folder, read):
        assert read(write_jsonl(folder / "README.md", documents(["read me"])), folder / "c [1].jsonl") == [
            "read me",
            "c [1].jsonl",
        ]

    @pytest.mark.heavy
    def test_globs(self, folder, read):
        assert read(folder / "*.jsonl") == ["b.jsonl", "c [1].jsonl"]
        assert read(folder / "**/?.jsonl") == ["a/val/y.jsonl", "a/z.jsonl", "b.jsonl"]
        assert read(folder / "**") == read(folder)

    def test_a_glob_does_not_reach_into_a_store(self, folder, read, build):
        build([{"text": "a"}, 7], output=folder / "store", max_bad_rows=1)
        assert read(folder / "*/*") == ["a/val/y.jsonl", "a/z.jsonl"]
        with pytest.raises(tokenmill.TokenmillError, match="another -o"):
            build(folder / "store/rejects.jsonl", output=folder / "store", overwrite=True)

    def test_arguments_keep_their_order_and_a_file_is_read_once(self, folder, read):
        assert read(folder / "b.jsonl", folder) == ["b.jsonl", "a/val/y.jsonl", "a/z.jsonl", "c [1].jsonl"]

    @pytest.mark.parametrize("pattern", ["val", "y.*", "a/val/*", "**/val/**", "val/"])
    def test_exclude(self, folder, read, pattern):
        assert read(folder, exclude=[pattern, "c*.jsonl"]) == ["a/z.jsonl", "b.jsonl"]

    def test_exclude_ignores_the_folders_above_the_input(self, folder, read):
        assert read(folder / "a", exclude=["test*", "dat*", "y*"]) == ["a/z.jsonl"]

    def test_files_from(self, folder, build, tmp_path):
        (tmp_path / "list").write_text(f"{folder / 'c [1].jsonl'}\r\n\r\n{folder / 'b.jsonl'}")
        assert tokens(build(None, files_from=tmp_path / "list", tokenize=False)) == ["c [1].jsonl", "b.jsonl"]

    def test_no_input_is_an_error(self, folder, read):
        for path, exclude in [(folder / "missing", []), (folder / "*.gz", []), (folder, ["*.jsonl"])]:
            with pytest.raises(tokenmill.TokenmillError, match="input"):
                read(path, exclude=exclude)
