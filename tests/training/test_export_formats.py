"""Each format's bytes, by its layout and, in the heavy tests, by its trainer's own reader."""

import itertools
import json
import struct
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import EOT, documents, mindrecord_rows, parquet_rows, random_texts, write_jsonl

import tokenmill
from tokenmill.training import export_files
from tokenmill.writers import KeyDataset, LazyLoader, PromptDataset, exists_scatter, get_scatter_path
from tokenmill.writers.formats import streams

TEXTS = random_texts(41)


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(export_files, "TOKENS_PER_STEP", 150)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("plain")
    return tokenmill.build(write_jsonl(folder / "rows", documents(TEXTS)), folder / "store", gpt2, dtype="uint16")


@pytest.fixture
def prompted(build):
    return build([{"prompt": "Say " * (n % 3), "text": text} for n, text in enumerate(TEXTS)], corpus="test")


@pytest.fixture(scope="module")
def ended(encode):
    return [[*encode(text), EOT] for text in TEXTS]


def joined(lists):
    return list(itertools.chain(*lists))


def labelled(store):
    """Each sample's ids and labels, with an end token."""
    return [([*s["tokens"], EOT], [*np.where(s["loss_masks"], s["tokens"], -100).tolist(), EOT]) for s in store]


def numbers_tokenizer(size):
    return SimpleNamespace(num_tokens=size, EncodeAsIds=lambda text: list(map(int, text.split())))


def test_megatrons_layout(build, tmp_path):
    store = build(documents(["1 2 3", "4 5"]), tokenizer=numbers_tokenizer(6))
    tokenmill.export(store, tmp_path / "v1.5", "megatron", eos=False)
    assert (tmp_path / "v1.5.bin").read_bytes() == struct.pack("<5H", 1, 2, 3, 4, 5)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 2, 3)
    assert (tmp_path / "v1.5.idx").read_bytes() == header + struct.pack("<2i2q3q", 3, 2, 0, 6, 0, 1, 2)


@pytest.mark.parametrize(
    ("size", "megatron", "others"), [(65_499, 2, 2), (65_500, 4, 2), (65_536, 4, 2), (65_537, 4, 4)]
)
def test_each_format_has_its_own_rule_for_the_type(build, tmp_path, size, megatron, others):
    store = build(documents([str(size - 1)]), tokenizer=numbers_tokenizer(size))
    for name in ("megatron", "flat", "llmc", "nanotron"):
        tokenmill.export(store, tmp_path / name, name, eos=False)
    token = (size - 1).to_bytes(4, "little")
    assert (tmp_path / "megatron.bin").read_bytes() == token[:megatron]
    assert (tmp_path / "flat").read_bytes() == next(tmp_path.glob("nanotron/*.ds")).read_bytes() == token[:others]
    header = {2: (20240520, 1), 4: (20240801, 7)}[others]
    assert (tmp_path / "llmc").read_bytes() == struct.pack("<256i", *header, 1, *[0] * 253) + token[:others]


def test_added_tokens_count_towards_the_type(build, tmp_path):
    from tokenizers import Tokenizer, models

    backend = Tokenizer(models.WordLevel({str(n): n for n in range(65_536)}, "0"))
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenmill.export(build(documents(["5"]), tokenizer=tmp_path / "tokenizer.json"), tmp_path / "out", "flat", eos=True)
    assert np.fromfile(tmp_path / "out", np.uint32).tolist() == [5, 65_536]


def test_flat_shards_hold_whole_documents(plain, ended, tmp_path):
    tokenmill.export(plain, tmp_path / "part.npy", "flat", eos=True, shards=3)
    shards = [np.fromfile(tmp_path / f"part_00000{n}.npy", np.uint16).tolist() for n in range(3)]
    assert joined(shards) == joined(ended) and {shard[-1] for shard in shards} == {EOT}
    assert max(map(len, shards)) - min(map(len, shards)) < 2 * max(map(len, ended))


def test_best_fit_rows_are_padded_in_a_stream(plain, ended, tmp_path):
    report = tokenmill.export(plain, tmp_path / "out", "flat", eos_token=0, seq_len=200, pack="best-fit")
    grid = np.fromfile(tmp_path / "out", np.uint16).reshape(-1, 200)
    found = [part.tolist() for row in grid for part in np.split(row, np.flatnonzero(row == 0) + 1) if len(part) > 1]
    assert sorted(found) == sorted([*ids[:-1], 0] for ids in ended)
    assert report["splits"][0]["tokens"]["padded"] == grid.size - len(joined(ended)) > 0


def test_llmc_has_the_end_token_first_and_once(build, encode, tmp_path, monkeypatch):
    store = build(documents(["a", "b<|endoftext|>", "<|endoftext|>c", "d"]), special_tokens="parse")
    tokenmill.export(store, tmp_path / "out.bin", "llmc", eos=True)
    assert np.fromfile(tmp_path / "out.bin", np.uint16, offset=1024).tolist() == joined(
        [EOT, *encode(c)] for c in "abcd"
    )
    monkeypatch.setattr(streams, "MAX_LLMC_TOKENS", 7)
    with pytest.raises(tokenmill.TokenmillError, match="--shards"):
        tokenmill.export(store, tmp_path / "large.bin", "llmc", eos=True)


@pytest.mark.parametrize("pack", [None, "concat", "best-fit"])
def test_nanotrons_index_losses_and_metadata(prompted, tmp_path, pack):
    tokenmill.export(
        prompted, tmp_path / "out", "nanotron", ignore_masks=True, pack=pack, seq_len=pack and 200, overflow="split"
    )
    (path,) = (tmp_path / "out").glob("*.ds")
    ids, ends, losses = np.fromfile(path, "<u2"), np.fromfile(f"{path}.index", "<i8"), np.fromfile(f"{path}.loss", bool)
    found = list(
        zip(np.split(ids, ends[:-1]), np.split(np.where(losses, ids.astype(int), -100), ends[:-1]), strict=True)
    )
    expected = labelled(prompted)
    if pack == "best-fit":
        lengths = [ids.tolist().index(EOT) + 1 for ids, _ in found]
        assert all((labels[length:] == -100).all() for (_, labels), length in zip(found, lengths, strict=True))
        found = sorted((ids[:n].tolist(), labels[:n].tolist()) for (ids, labels), n in zip(found, lengths, strict=True))
        assert found == sorted(expected)
    else:
        whole = len(found) - 1 if pack else len(expected)
        assert [(ids.tolist(), labels.tolist()) for ids, labels in found[:whole]] == expected[:whole]
    assert ends[-1] == len(ids)
    assert path.with_suffix(".ds.metadata").read_text() == f"gpt2|2\n{len(ids)}\n{len(ids) / 1000:.2f} kT"


def test_scatter_keeps_prompts_and_runs(prompted, build, tmp_path):
    keyed = build([{"key": ["", text], "content": [text, ""]} for text in TEXTS[:20]], corpus="wikipedia-key")
    for store, dataset, names in [(prompted, PromptDataset, ("prompt", "text")), (keyed, KeyDataset, ("text", "mask"))]:
        tokenmill.export(store, tmp_path / "data.scatter", "scatter", shards=3, shuffle=True)
        assert all(exists_scatter(tmp_path / "data.lazy", 3, name) for name in names)
        paths = [get_scatter_path(tmp_path / "data.lazy", rank) for rank in range(3)]
        ranks = [dataset(*(LazyLoader(path, name, is_array=True) for name in names)) for path in paths]
        assert list(map(len, ranks)) == ([14, 14, 13] if store is prompted else [14, 13, 13])
        assert sorted(map(str, joined(ranks))) == sorted(map(str, store))


@pytest.mark.parametrize("name", ["megatron", "flat", "llmc", "pickle", "nanotron", "parquet"])
def test_masks_are_never_lost_in_silence(prompted, plain, tmp_path, name):
    tokenmill.export(plain, tmp_path / "out", name)
    if name != "parquet":
        with pytest.raises(tokenmill.UsageError, match="--ignore-masks"):
            tokenmill.export(prompted, tmp_path / "out", name)
    assert tokenmill.export(prompted, tmp_path / "out", name, ignore_masks=name != "parquet")["paths"]


def test_a_missing_extra_is_named(plain, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "tokenmill.writers.formats.mindrecord", raising=False)
    monkeypatch.setitem(sys.modules, "mindspore.mindrecord", None)
    with pytest.raises(tokenmill.TokenmillError, match=r"pip .*install .*'mindspore>="):
        tokenmill.export(plain, tmp_path / "out", "mindrecord")


@pytest.mark.heavy
def test_megatron_reads_it(plain, ended, build, tmp_path):
    """In a process of its own: megatron imports setuptools, which fails after some other tests' imports."""
    tokenmill.export(plain, tmp_path / "out", "megatron", eos=True)
    wide = build(documents(["70000 1", "2 3 4"]), tokenizer=numbers_tokenizer(70_001))
    tokenmill.export(wide, tmp_path / "wide", "megatron", eos_token=0, seq_len=3, pack="concat", shards=2)
    script = """if True:
        from megatron.core.datasets.indexed_dataset import IndexedDataset
        datasets = list(map(IndexedDataset, ["out", "wide_000000", "wide_000001"]))
        print([[[each[i].tolist() for i in range(len(each))], each.document_indices.tolist()] for each in datasets])"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    whole, *shards = json.loads(printed.splitlines()[-1])
    assert whole == [ended, list(range(len(ended) + 1))]
    assert shards == [[[[70000, 1, 0]], [0, 1]], [[[2, 3, 4]], [0, 1]]]


@pytest.mark.heavy
def test_datatrove_reads_it(plain, ended, tmp_path):
    from datatrove.utils.dataset import DatatroveFolderDataset

    tokenmill.export(plain, tmp_path / "out", "nanotron", eos=True, seq_len=65, pack="concat", shards=2)
    dataset = DatatroveFolderDataset(str(tmp_path / "out"), seq_len=64, token_size=2, return_positions=True)
    windows, stream = [dataset[i] for i in range(len(dataset))], joined(ended)
    assert joined(window["input_ids"].tolist() for window in windows) == stream[: len(stream) // 65 * 65]
    for window in windows:
        starts = [0, *(at + 1 for at, token in enumerate(window["input_ids"][:-1]) if token == EOT)]
        assert np.flatnonzero(window["positions"] == 0).tolist() == starts


@pytest.mark.heavy
def test_a_model_trains_on_the_parquet(prompted, tmp_path):
    import datasets
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    flags = {"eos": True, "seq_len": 200, "pack": "best-fit", "shards": 2, "split": {"train": 3, "validation": 1}}
    tokenmill.export(prompted, tmp_path / "out", "parquet", **flags)
    splits = datasets.load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")
    assert splits["validation"].to_list() == parquet_rows(tmp_path / "out/validation")
    assert sum(len(row["seq_lengths"]) for split in splits.values() for row in split) == len(prompted)

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)).eval()
    batch = splits["train"].with_format("torch", columns=["input_ids", "labels"])[:1]
    before = model(**batch).loss
    before.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert model(**batch).loss < before


@pytest.mark.heavy
@pytest.mark.parametrize(("shards", "first"), [(None, "out"), (11, "out00")])
def test_mindspore_reads_every_row(prompted, tmp_path, shards, first):
    for count in (shards and shards + 2, shards):
        tokenmill.export(prompted, tmp_path / "out", "mindrecord", eos=True, shards=count)
    assert len(list(tmp_path.glob("out*"))) == 2 * (shards or 1) + 1  # with the receipt
    assert sorted((row["input_ids"], row["labels"]) for row in mindrecord_rows(tmp_path / first)) == sorted(
        labelled(prompted)
    )
