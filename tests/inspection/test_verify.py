import json
import random
import zlib

import numpy as np
import pytest
from helpers import ROOT, documents, random_texts, run, write_jsonl
from input_formats import FORMATS

import tokenmill
from tokenmill.building import builder
from tokenmill.corpora import DocumentReader, PromptReader
from tokenmill.writers import LazyLoader
from tokenmill.writers.store.manifest import Manifest, write_manifest

ROWS = documents(random_texts(500))


def rewrite(store, name, dtype, change):
    """Change a file and its checksum, as if it had been written so."""
    values = np.fromfile(store.path / name, dtype)
    change(values)
    (store.path / name).write_bytes(values)
    store.manifest["checksums"][name]["crc32"] = f"{zlib.crc32(values):08x}"
    write_manifest(store.path, Manifest.from_json(store.manifest))


def test_a_flipped_byte_in_any_file_is_named(build):
    store = build([{"prompt": "p", **row} for row in ROWS] + [{}], corpus="test", max_bad_rows=1)
    tokenmill.verify(store.path)
    generator = random.Random(0)
    for path in [path for path in store.path.rglob("*") if path.is_file()] * 5:
        original = path.read_bytes()
        damaged = bytearray(original)
        damaged[generator.randrange(len(damaged))] ^= 1 << generator.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(tokenmill.TokenmillError, match=f"- {path.relative_to(store.path)} "):
            tokenmill.verify(store.path)
        path.write_bytes(original)
    (store.path / "text").write_bytes(b"")
    assert "text has 0 bytes" in run("verify", store.path, status=1).stderr


@pytest.mark.parametrize(
    ("name", "dtype", "value", "message"),
    [
        ("text", np.int32, 60_000, "text holds the id 60,000"),
        ("text", np.int32, -1, "text holds the id -1"),
        ("mask", np.int32, 99, "mask has runs"),
        ("lengths", np.int32, 99, "lengths does not agree"),
        ("text.offsets", np.int64, 10**6, "runs backwards"),
    ],
)
def test_what_was_written_wrong(name, dtype, value, message, build):
    store = build([{"key": ["a", "b"], "content": ["c", "d"]}], corpus="wikipedia-key")
    tokenmill.verify(store.path, deep=True)
    rewrite(store, name, dtype, lambda values: values.put(1, value))
    with pytest.raises(tokenmill.TokenmillError, match=message):
        tokenmill.verify(store.path)


def test_deep_finds_a_wrong_token(build):
    store = build(ROWS)
    assert "500 distinct samples" in run("verify", store.path, "--deep").stdout
    rewrite(store, "text", np.int32, lambda values: values.put(-1, 1))
    tokenmill.verify(store.path)
    with pytest.raises(tokenmill.TokenmillError, match=r"Sample 499 .*rows\.jsonl, row 500"):
        tokenmill.verify(store.path, deep=True)


def test_deep_finds_a_missing_sample(build):
    store = build(ROWS)
    rewrite(store, "origins", np.uint64, lambda values: values.put(0, 1))
    with pytest.raises(tokenmill.TokenmillError, match="lacks a sample"):
        tokenmill.verify(store.path, deep=True)


@pytest.mark.heavy
@pytest.mark.parametrize("shards", [None, 3])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.tar"])
def test_deep_compares_both_ways(name, shards, build, tmp_path, small_pieces):
    def reader(ending):
        class Choosy(DocumentReader):
            def document(self, row):
                return self.drop("unwanted") if row["text"].split()[0].endswith(ending) else row["text"]

        return Choosy

    (tmp_path / name).write_bytes(FORMATS[name](ROWS))
    store = build(tmp_path / name, corpus=reader("3"), shards=shards)
    assert tokenmill.verify(store.path, deep=True, corpus=reader("3"))
    for ending, problem in [(("3", "4"), "5 no longer gives"), ("", "no longer gives"), ("x", "lacks a sample")]:
        with pytest.raises(tokenmill.TokenmillError, match=problem):
            tokenmill.verify(store.path, deep=True, corpus=reader(ending))


def test_deep_takes_more_pieces_if_they_are_small(build, tmp_path):
    files = [write_jsonl(tmp_path / f"{number}.jsonl", [row]) for number, row in enumerate(ROWS[:100])]
    assert tokenmill.verify(build(files).path, deep=True) == 100


def test_deep_samples_many_files_and_needs_a_users_reader_named(build, tmp_path, small_pieces):
    class Drawing(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return [[random.randrange(100)]], [self.process_sample(data["text"], tokenizer, tokenize)]

    files = [write_jsonl(tmp_path / f"{start}.jsonl", ROWS[start : start + 100]) for start in range(0, 500, 100)]
    store = build(files, corpus=Drawing)
    assert 50 < tokenmill.verify(store.path, deep=True, corpus=Drawing) < 500
    with pytest.raises(tokenmill.TokenmillError, match="--corpus"):
        tokenmill.verify(store.path, deep=True)
    for file in files:
        file.write_text("{}")
    with pytest.raises(tokenmill.TokenmillError, match="has changed"):
        tokenmill.verify(store.path, deep=True, corpus=Drawing)


@pytest.mark.parametrize("settings", [{"tokenize": False}, {"dtype": "uint16"}, {"special_tokens": "parse"}])
def test_every_kind_of_store_is_sound(settings, build):
    assert tokenmill.verify(build([*ROWS, {"text": "<|endoftext|>"}], **settings).path, deep=True) == 501


def test_format_version_1_is_sound():
    assert "is sound" in run("verify", ROOT / "tests/stores/version-1").stdout


def test_offsets_past_32_bits(build, tmp_path, encode, monkeypatch):
    """A store of 2^32 tokens, nearly all a hole in a sparse file, is appended to and read."""
    monkeypatch.setattr(builder, "require_intact_store", lambda folder: None)  # which would read all 16 GB
    store = build(documents(["a", "b", "c"]), output=tmp_path / "huge.lazy")
    manifest, lengths = json.loads(json.dumps(store.manifest)), [2**31 - 1, 2**31 - 1, 5]
    with (store.path / "text").open("r+b") as file:
        file.truncate(4 * sum(lengths))
    manifest["checksums"]["text"]["bytes"] = 4 * sum(lengths)
    np.cumsum([0, *lengths]).tofile(store.path / "text.offsets")
    write_manifest(store.path, Manifest.from_json(manifest))

    store = build(write_jsonl(tmp_path / "more.jsonl", documents(["past the end"])), output=store.path, append=True)
    assert store[3]["tokens"] == encode("past the end")
    loader = LazyLoader(store.path, "text", is_array=True)
    assert loader.ends[-1] == sum(lengths) + 3 > 2**32 and loader[3].tolist() == encode("past the end")
