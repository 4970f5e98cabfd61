"""The store on disk, and GLM's classes over it."""

import json
import os
import pickle
import subprocess
import sys
import zlib
from itertools import accumulate

import numpy as np
import pytest
from helpers import BERT, ROOT, documents, random_texts, rejects, tokens
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

import tokenmill
from tokenmill.writers import (
    KeyDataset,
    LazyLoader,
    LazyWriter,
    PromptDataset,
    exists_lazy,
    exists_scatter,
    get_lazy_path,
    get_scatter_path,
)

ROWS = [{"prompt": text[:9] if number % 2 else "", "text": text} for number, text in enumerate(random_texts(50))]
ROWS = [{key: value.replace("“", "").replace("”", "") for key, value in row.items()} for row in ROWS]
MODES = [{}, {"mem_map": True}, {"load_memory": True}]


def write_as_glm(folder, name, items):
    """The layout that GLM's writer leaves."""
    folder.mkdir(exist_ok=True)
    encoded = [item.encode() if isinstance(item, str) else np.array(item, np.int32) for item in items]
    (folder / name).write_bytes(b"".join(encoded))
    (folder / f"{name}.len.pkl").write_bytes(pickle.dumps(list(map(len, encoded))))


def read_as_glm(folder, name):
    lengths = pickle.loads((folder / f"{name}.len.pkl").read_bytes())
    assert type(lengths) is list and all(type(length) is int for length in lengths)
    data = np.fromfile(folder / name, np.int32).tolist()
    assert sum(lengths) == len(data)
    return [data[end - length : end] for end, length in zip(accumulate(lengths), lengths, strict=True)]


def test_a_built_store_has_glms_layout_and_our_books(build, encode):
    store = build(ROWS, corpus="test")
    prompts, texts = ([encode(row[name]) for row in ROWS] for name in ("prompt", "text"))
    assert read_as_glm(store.path, "prompt") == prompts and read_as_glm(store.path, "text") == texts
    assert store.lengths.tolist() == [len(prompt + text) for prompt, text in zip(prompts, texts, strict=True)]
    assert store.tokens(1).tolist() == prompts[1] + texts[1] and store.tokens(-2).tolist() == texts[-2]
    assert not store.tokens(0).flags.owndata and not store.lengths.flags.owndata
    assert store.origin(1).hash == xxh3_64_intdigest((ROWS[1]["prompt"] + ROWS[1]["text"]).encode())
    assert store.statistics["tokens"] == sum(map(len, prompts + texts))
    assert store.statistics["trained_tokens"] == sum(map(len, texts))
    for name, checksum in store.manifest["checksums"].items():
        assert int(checksum["crc32"], 16) == zlib.crc32((store.path / name).read_bytes())
    assert tokenmill.load_tokenizer(store.tokenizer_path).DecodeIds(store.tokens(0)) == ROWS[0]["text"]
    assert pickle.loads(pickle.dumps(store))[3] == store[3]
    with pytest.raises(IndexError):
        store[len(ROWS)]


def test_a_samples_hash_does_not_depend_on_the_tokenizer(build, sentencepiece_model):
    rows = [{"prompt": "“q”", "text": "a – b"}, *ROWS]
    stores = [
        build(rows, corpus="test", **how) for how in ({}, {"tokenizer": sentencepiece_model}, {"tokenize": False})
    ]
    assert len({tuple(store.origin(index).hash for index in range(len(rows))) for store in stores}) == 1


def test_a_prompt_of_no_tokens_counts_in_the_hash(build):
    store = build([{"prompt": " ", "text": "mill"}], corpus="test", tokenizer=BERT)
    assert store.origin(0).hash == xxh3_64_intdigest(b" mill")


def test_no_tokenize_stores_text(build, gpt2, encode):
    store = build([{"prompt": "é", "text": "“中”"}], corpus="test", tokenize=False)
    assert store.lengths.tolist() == [11]
    loaders = [LazyLoader(store.path, name) for name in ("prompt", "text")]
    assert PromptDataset(*loaders, tokenizer=gpt2, to_tokenize=True)[0]["tokens"] == encode("é") + encode("“中”")


def test_uint16_leaves_nothing_that_glm_would_misread(build, tmp_path):
    store = build(ROWS, corpus="test", dtype="uint16")
    assert list(store) == list(build(ROWS, corpus="test")) and store.tokens(0).dtype == np.uint16
    assert not exists_lazy(store.path, "text")
    assert LazyLoader(store.path, "text", is_array=True, array_data_type=np.uint16)[0].tolist() == store[0]["tokens"]
    with pytest.raises(tokenmill.TokenmillError, match="array_data_type"):
        LazyLoader(store.path, "text", is_array=True)


def test_uint16_refuses_larger_ids(build, tmp_path):
    class Large:
        def EncodeAsIds(self, text):
            self.tokenization = [65_536]
            return self

    with pytest.raises(tokenmill.TokenmillError, match="65,536 does not fit"):
        build(ROWS, tokenizer=Large(), dtype="uint16")
    Large.num_tokens = 65_537
    with pytest.raises(tokenmill.TokenmillError, match="--dtype int32"):
        build(ROWS, tokenizer=Large(), dtype="uint16", output=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_output_paths_are_literal_and_guarded(build, tmp_path):
    for name in ("v1.6", "v1.7"):
        build(documents([name]), output=tmp_path / name, tokenize=False)
    assert tokens(tokenmill.load(tmp_path / "v1.6")) == ["v1.6"]
    with pytest.raises(tokenmill.TokenmillError, match="--overwrite"):
        build(documents(["other"]), output=tmp_path / "v1.6")
    (tmp_path / "v1.6/notes").write_text("mine")
    build([{"key": ["a"], "content": ["b"]}], corpus="wikipedia-key", output=tmp_path / "v1.6", overwrite=True)
    assert (tmp_path / "v1.6/notes").exists() and not list((tmp_path / "v1.6").glob("prompt.*"))

    (tmp_path / "theirs/UNFINISHED").mkdir(parents=True)
    (tmp_path / "theirs/UNFINISHED/draft").touch()
    (tmp_path / "theirs/manifest.json").write_text("{}")
    with pytest.raises(tokenmill.TokenmillError, match="other things"):
        build(ROWS, output=tmp_path / "theirs", overwrite=True)
    assert sorted(path.name for path in (tmp_path / "theirs").rglob("*")) == ["UNFINISHED", "draft", "manifest.json"]


def test_a_damaged_or_newer_store_is_refused(build):
    store = build(ROWS)
    os.truncate(store.path / "origins", 24)
    with pytest.raises(tokenmill.TokenmillError, match="origins"):
        tokenmill.load(store.path)
    (store.path / "manifest.json").write_text(json.dumps({**store.manifest, "format_version": 99}))
    with pytest.raises(tokenmill.TokenmillError, match="Upgrade"):
        tokenmill.load(store.path)


def test_format_version_1_opens():
    store = tokenmill.load(ROOT / "tests/stores/version-1")
    assert list(store) == [
        {"tokens": [1, 2, 3], "loss_masks": [0, 1, 1]},
        {"tokens": [3, 1], "loss_masks": [1, 1]},
    ]
    assert store.origin(1) == ("test", "rows.jsonl", 3, xxh3_64_intdigest(b"flour grain"))
    assert store.statistics["rows"] == {"read": 3, "kept": 2, "dropped": {"empty": 1}, "bad": {}}
    assert tokenmill.load_tokenizer(store.tokenizer_path).DecodeIds(store.tokens(1)) == "flour grain"


def test_format_version_1_opens_in_parts(tmp_path):
    store = tokenmill.load(ROOT / "tests/stores/version-1-sharded")
    found = [(sample["tokens"], store.origin(index).row) for index, sample in enumerate(store)]
    assert found == [(f"row {n}", n) for n in (1, 2, 3, 4, 6)]
    assert [row["row"] for row in rejects(tokenmill.merge(store, tmp_path / "flat"))] == [5]


@given(st.lists(st.lists(st.integers(0, 2**31 - 1), max_size=5), max_size=8), st.sampled_from(MODES), st.slices(10))
def test_arrays_round_trip(tmp_path, items, mode, part):
    with LazyWriter(tmp_path / "a.json", "text", is_array=True) as writer:
        for item in items:
            writer.write(item)
    assert read_as_glm(tmp_path / "a.lazy", "text") == items
    loader = LazyLoader(tmp_path / "a", "text", is_array=True, map_fn=np.ndarray.tolist, **mode)
    assert list(loader) == items and loader[part] == items[part]
    assert [loader[np.int64(-index)] for index in range(1, len(items) + 1)] == items[::-1]
    assert loader.lens == list(map(len, items)) and loader.ends == list(accumulate(map(len, items)))
    assert np.array(loader.lens).tolist() == list(loader.lens)
    with pytest.raises(IndexError):
        loader[-len(items) - 1]


@pytest.mark.parametrize("mode", MODES)
def test_a_store_that_glm_wrote(mode, tmp_path):
    with LazyWriter(tmp_path / "g", "text") as earlier:  # whose offsets GLM leaves behind
        earlier.write({"text": "seven.."})
    write_as_glm(tmp_path / "g.lazy", "text", ["é中a", "", "z"])
    loader = LazyLoader(tmp_path / "g.jsonl", "text", **mode)
    assert loader[:] == ["é中a", "", "z"] and loader.lens == [6, 0, 1] and loader.is_lazy
    assert list(LazyLoader(tmp_path / "g", "text", half_load=True, **mode)) == ["é中a", ""]

    write_as_glm(tmp_path / "k.lazy", "text", [[5, 6, 7], []])
    write_as_glm(tmp_path / "k.lazy", "mask", [[0, 1, 1, 1], []])
    texts, masks = (LazyLoader(tmp_path / "k", name, is_array=True, **mode) for name in ("text", "mask"))
    assert texts[0].flags.writeable == bool(mode)
    dataset = KeyDataset(texts, masks, anything=1)
    assert list(dataset) == [{"tokens": [5, 6, 7], "loss_masks": [1, 0, 1]}, {"tokens": [], "loss_masks": []}]
    assert (dataset.is_lazy, dataset.text_lens, dataset.get_text_len(0)) == (True, [3, 0], 3)
    assert list(tokenmill.load(tmp_path / "k.lazy")) == list(dataset)


def test_prompt_dataset(tmp_path):
    write_as_glm(tmp_path / "p.lazy", "prompt", [[1, 2], []])
    write_as_glm(tmp_path / "p.lazy", "text", [[3, 4], [5]])
    dataset = PromptDataset(*(LazyLoader(tmp_path / "p", name, is_array=True) for name in ("prompt", "text")), x=1)
    assert dataset[0] == {"tokens": [1, 2, 3, 4], "loss_masks": [0, 0, 1, 1]}
    assert (len(dataset), dataset.prompt_lens, dataset.text_lens, dataset.get_text_len(0)) == (2, [2, 0], [2, 1], 4)
    assert pickle.loads(pickle.dumps(dataset))[1] == {"tokens": [5], "loss_masks": [1]}
    assert tokenmill.load(tmp_path / "p.lazy").lengths.tolist() == [4, 1]


def test_set_tokenizer(tmp_path, gpt2):
    write_as_glm(tmp_path / "t.lazy", "data", ["hello"])
    loader = LazyLoader(tmp_path / "t", map_fn=str.title)
    loader.SetTokenizer(gpt2)
    assert loader.GetTokenizer() is gpt2 and loader[0].tokenization == [15496]
    loader.SetTokenizer(None)
    assert loader[0] == "Hello"


def test_a_length_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_as_glm(tmp_path / "x.lazy", "data", [])
    for contents in (pickle.dumps([Payload()]), pickle.dumps({"a": 1}), pickle.dumps([-1]), b"junk", b""):
        (tmp_path / "x.lazy/data.len.pkl").write_bytes(contents)
        with pytest.raises(tokenmill.TokenmillError, match="not a pickled list"):
            LazyLoader(tmp_path / "x")
    assert not (tmp_path / "ran").exists()


def test_more_lengths_than_one_chunk_of_the_pickle(build):
    store = build(documents("a" * (number % 3 + 1) for number in range(70_000)), tokenize=False)
    assert pickle.loads((store.path / "text.len.pkl").read_bytes()) == [number % 3 + 1 for number in range(70_000)]


def test_path_helpers(tmp_path):
    paths = ["b.json", "b", "b.lazy", "b.jsonl.zst", "v1.5", "b/"]
    assert list(map(get_lazy_path, paths)) == ["b.lazy", "b.lazy", "b.lazy", "b.jsonl.lazy", "v1.lazy", "b/.lazy"]
    assert get_scatter_path("d/b.json", 12) == "d/b.scatter/12"
    assert LazyWriter.get_len_path("b.json", "text") == "b.lazy/text.len.pkl"
    for rank in range(2):
        writer = LazyWriter(get_scatter_path(tmp_path / "b", rank), "data")
        assert not exists_scatter(tmp_path / "b", rank + 1)
        writer.close()
    assert exists_scatter(tmp_path / "b", 2) and (tmp_path / "b.scatter/1.lazy/data").exists()


DATA_LOADER = """
import sys, numpy, tokenmill
from tokenmill.corpora import PromptReader
from tokenmill.writers import LazyLoader, PromptDataset
assert "torch" not in sys.modules
import torch

class UsesTorch(PromptReader):
    def process_line(self, data, tokenizer, tokenize):
        return [[]], [[int((torch.ones(300, 300) @ torch.ones(300, 300)).sum()) + data]]

if __name__ == "__main__":
    torch.ones(500, 500) @ torch.ones(500, 500)  # starts the thread pool that a forked child would wait on
    assert next(tokenmill.stream([1], "gpt2", UsesTorch))["tokens"] == [27_000_001]
    store = tokenmill.load(sys.argv[1])
    loaders = [LazyLoader(sys.argv[1], name, is_array=True, map_fn=numpy.ndarray.tolist) for name in ("prompt", "text")]
    for dataset in (store, PromptDataset(*loaders)):
        for context in ("fork", "spawn"):
            loader = torch.utils.data.DataLoader(dataset, None, num_workers=2, multiprocessing_context=context)
            assert list(loader) == list(store)
"""


@pytest.mark.heavy
def test_with_torch(build, tmp_path):
    (tmp_path / "train.py").write_text(DATA_LOADER)
    subprocess.run([sys.executable, tmp_path / "train.py", build(ROWS, corpus="test").path], check=True, timeout=200)
