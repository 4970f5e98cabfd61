"""What copies a store's samples refuses a store that has changed since it was written."""

import random
import re
from contextlib import contextmanager

import pytest
from helpers import documents, random_texts, write_jsonl

import tokenmill
from tokenmill.writers.store import integrity


@contextmanager
def flipped(path, bit):
    original = path.read_bytes()
    damaged = bytearray(original)
    damaged[bit // 8] ^= 1 << bit % 8
    path.write_bytes(damaged)
    yield
    path.write_bytes(original)


@pytest.fixture(params=["prompts", "masks", "parts"])
def store(request, build, tmp_path, sentencepiece_model, small_pieces, monkeypatch):
    monkeypatch.setattr(integrity, "_SPAN_BYTES", 3000)
    monkeypatch.setattr(integrity, "_READ_BYTES", 700)
    texts = random_texts(60)
    if request.param == "masks":
        return build([{"key": [text[:9]], "content": [text]} for text in texts], corpus="wikipedia-key").path
    rows = [
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name, "text": text} for text in texts]) for name in "ab"
    ]
    for shard in ["0/2", "1/2"] if request.param == "parts" else [None]:
        build(rows, corpus="test", output=tmp_path / "store", shard=shard, tokenizer=sentencepiece_model)
    return tmp_path / "store"


@pytest.mark.heavy
def test_a_flipped_bit_stops_an_export_and_a_merge(store, tmp_path):
    tokenmill.export(store, tmp_path / "out/data", "megatron", ignore_masks=True, quiet=True)
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    unread = re.compile(r"\.len\.pkl$|1-of-2/tokenizer/")
    files = [path for path in sorted(store.rglob("*")) if path.is_file() and not unread.search(str(path))]
    assert {"text", "text.offsets", "lengths", "origins", "manifest.json"} < {path.name for path in files}
    for path in files:
        is_manifest = path.name == "manifest.json"
        bits = 8 * path.stat().st_size
        for bit in (
            [8 * path.read_bytes().index(b"largest_id")]
            if is_manifest
            else [random.Random(0).randrange(bits), bits - 1]
        ):
            with flipped(path, bit):
                with pytest.raises(tokenmill.TokenmillError, match=f"^{re.escape(str(path))} is damaged"):
                    tokenmill.export(
                        store, tmp_path / "out/data", "megatron", ignore_masks=True, shuffle=True, quiet=True
                    )
                with pytest.raises(tokenmill.TokenmillError, match=f"^{re.escape(str(path))} is damaged"):
                    tokenmill.merge(store, tmp_path / "merged", quiet=True)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
    assert not (tmp_path / "merged/manifest.json").exists()


def test_a_flipped_bit_in_a_length_pickles_header_never_changes_an_export(build, tmp_path):
    store = build(documents(random_texts(20))).path
    tokenmill.export(store, tmp_path / "right.pkl", "pickle", quiet=True)
    for bit in range(24):
        with flipped(store / "text.len.pkl", bit):
            tokenmill.export(store, tmp_path / "out.pkl", "pickle", quiet=True)
        assert (tmp_path / "out.pkl").read_bytes() == (tmp_path / "right.pkl").read_bytes()


@pytest.mark.parametrize("name", ["text", "text.offsets"])
def test_a_damaged_store_is_not_appended_to(build, tmp_path, name):
    store = build(documents(["the mill", "the wheel"])).path
    more = write_jsonl(tmp_path / "more.jsonl", documents(["flour"]))
    with flipped(store / name, 65), pytest.raises(tokenmill.TokenmillError, match=f"/{name} is damaged"):
        build(more, output=store, append=True)
    assert not (store / "UNFINISHED").exists()
    assert len(build(more, output=store, append=True)) == 3
