"""Choosing, packing and accounting, against the rules written out in plain Python."""

import itertools
import json
import os
import resource
from collections import Counter

import numpy as np
import pytest
from helpers import (
    BOS,
    EOT,
    Prompts,
    documents,
    outputs_in,
    parquet_rows,
    random_texts,
    run,
    started,
    tokens,
    wait_until,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS
from xxhash import xxh3_64_intdigest

import tokenmill
from tokenmill.training import export_files
from tokenmill.training.plan.packing import best_fit
from tokenmill.workers.candidates import Candidates


def marked(store, bos, eos):
    """Each sample as pairs of an id and its label."""
    for sample in store:
        ids, mask = sample["tokens"], sample["loss_masks"]
        pairs = [(token, token if trained else -100) for token, trained in zip(ids, mask, strict=True)]
        ends_trained = store.path.name == "Prompts" or mask[-1:] == [1]
        before = [(BOS, -100)] if bos and ids[:1] != [BOS] else []
        has_end = ids[-1:] == [EOT] or (store.path.name == "Runs" and ids[-2:-1] == [EOT] and not mask[-1])
        after = [(EOT, EOT if ends_trained else -100)] if eos and not has_end else []
        yield before + pairs + after


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


@settings(max_examples=60)
@given(**LAYOUTS, shards=st.integers(1, 4))
def test_every_token_and_label_arrives(
    stores, small_steps, tmp_path, bos, eos, seq_len, pack, overflow, shuffle, shards
):
    pack, overflow = (pack, overflow) if seq_len else (None, "split")
    flags = {"seq_len": seq_len, "pack": pack, "overflow": overflow, "shuffle": shuffle, "shards": shards}
    report = tokenmill.export(
        stores, tmp_path / "out", "parquet", bos_token=BOS if bos else None, eos=eos, quiet=True, **flags
    )
    found = parquet_rows(tmp_path / "out")
    pairs = [list(zip(row["input_ids"], row["labels"], strict=True)) for row in found]
    pieces = [
        row[end - length : end]
        for row, lengths in zip(pairs, (row["seq_lengths"] for row in found), strict=True)
        for end, length in zip(itertools.accumulate(lengths), lengths, strict=True)
    ]
    assert [sum(row["seq_lengths"]) for row in found] == list(map(len, pairs))

    whole = [sample for store in stores for sample in marked(store, bos, eos)]
    kept = {
        "split": whole,
        "truncate": [sample[:seq_len] for sample in whole],
        "drop": [sample for sample in whole if len(sample) <= (seq_len or 99)],
    }[overflow]
    stream = list(itertools.chain(*kept))
    left_over = len(stream) % seq_len if pack == "concat" else 0

    def useful(pieces):
        return [piece for piece in pieces if any(label != -100 for _, label in piece)]

    if pack == "concat":
        assert useful(pairs) == pairs and {len(row) for row in pairs} == {seq_len}
        assert not Counter(itertools.chain(*pairs)) - Counter(stream)
        assert shuffle or pairs == useful(chunks(stream[: len(stream) - left_over], seq_len))
    else:
        expected = useful(piece for sample in kept for piece in chunks(sample, seq_len)) if seq_len else kept
        assert sorted(pieces) == sorted(expected)
        assert shuffle or pack or pairs == expected
        assert max(map(len, pairs)) <= (seq_len or 99)

    stored, with_marks = sum(store.statistics["tokens"] for store in stores), sum(map(len, whole))
    assert report["splits"][0]["rows"] == len(found)
    assert report["splits"][0]["tokens"] == {
        "in": stored,
        "added": with_marks - stored,
        "padded": 0,
        "cut": with_marks - left_over - sum(map(len, pairs)),
        "left_over": left_over,
        "out": sum(map(len, pairs)),
    }


@given(st.lists(st.integers(1, 30), min_size=1, max_size=80), st.integers(30, 70))
def test_best_fit_is_best_fit_decreasing(lengths, seq_len):
    rooms = []
    for length in sorted(lengths, reverse=True):
        fitting = [room for room in rooms if room >= length]
        rooms.append((rooms.pop(rooms.index(min(fitting))) if fitting else seq_len) - length)
    filled = np.bincount(best_fit(np.array(lengths, np.int32), seq_len), lengths)
    assert sorted(seq_len - filled) == sorted(rooms)


@pytest.mark.heavy
def test_a_shuffle_is_seeded_and_far_reaching_whatever_the_buckets(two_sources, export, request):
    original = tokens(two_sources["a"])
    shuffled, _ = export(two_sources["a"], shuffle=True)
    assert sorted(shuffled) == sorted(original)
    place = {tuple(sample): index for index, sample in enumerate(original)}
    places = [place[tuple(sample)] for sample in shuffled]
    assert abs(np.corrcoef(places, range(len(places)))[0, 1]) < 0.1
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.1
    assert export(two_sources["a"], shuffle=True, seed=-1)[0] != shuffled
    request.getfixturevalue("small_steps")
    assert export(two_sources["a"], shuffle=True)[0] == shuffled


@pytest.mark.parametrize("pack", ["concat", "best-fit"])
def test_packing_keeps_the_shuffle(build, export, pack):
    store = build([{"prompt": [], "text": [n] * 4} for n in range(120)], corpus=Prompts)
    shuffled, _ = export(store, shuffle=True)
    packed, _ = export(store, shuffle=True, seq_len=12, pack=pack, eos=False)
    assert packed == chunks(list(itertools.chain(*shuffled)), 12) and shuffled != sorted(shuffled)


def test_a_store_that_is_rebuilt_during_the_export_stops_it(build, tmp_path, monkeypatch):
    store = build(documents(["the mill"]))

    def rebuild_and_read(*arguments, read=export_files.output_files):
        build(documents(["the wheel"]), output=store.path, overwrite=True)
        return read(*arguments)

    monkeypatch.setattr(export_files, "output_files", rebuild_and_read)
    with pytest.raises(tokenmill.TokenmillError, match="has changed since it was opened"):
        tokenmill.export(store, tmp_path / "out.pkl", "pickle")
    assert not (tmp_path / "out.pkl").exists()


def test_down_sampling_does_not_bias_a_split(build, export):
    parts, _ = export(build(documents(random_texts(800, max_words=3)), sample={"text": 0.5}), split={"a": 1, "b": 1})
    assert 150 < len(parts["a"]) < 250 and 150 < len(parts["b"]) < 250  # four standard deviations


def test_a_split_goes_by_the_text(build, export, sentencepiece_model, gpt2):
    texts = random_texts(400) * 2
    in_val = [text for text in texts if xxh3_64_intdigest(text.encode()) >= 0.9 * 2**64]
    cases = [(gpt2, {"train": 90, "val": 10}), (sentencepiece_model, {"val": 0.1, "train": 0.9})]
    for seed, (tokenizer, split) in enumerate(cases):
        store = build(documents(texts), tokenizer=tokenizer)
        ids = dict(zip(texts, tokens(store), strict=True))
        parts, _ = export(store, split=split, seed=seed)
        assert parts["val"] == [ids[text] for text in in_val]
        assert parts["train"] == [ids[text] for text in texts if text not in in_val]


@pytest.mark.parametrize("by", ["stores", "sources"])
def test_a_mix_is_by_tokens(two_sources, export, encode, by):
    a, b, both = two_sources.values()
    what = {"stores": {a: 0.3, b: 0.7}} if by == "stores" else {"stores": both, "source": {"a": 3, "b": 7}}
    for total, flags in [(100_000, {"tokens": "0.1M"}), ((b.lengths + 1).sum() / 0.7, {})]:
        mixed, account = export(**what, eos=True, shuffle=True, **flags)
        for name, share, reported in zip("ab", [0.3, 0.7], account["mix"], strict=True):
            own = [tuple(row) for row in mixed if row[:1] == encode(name)]
            assert sum(map(len, own)) == reported["taken"] == pytest.approx(total * share, rel=0.001)
            repeats = total * share / (two_sources[name].lengths + 1).sum()
            assert reported["repeats"] == pytest.approx(repeats, rel=0.001)
            assert set(Counter(own).values()) <= {np.floor(repeats), np.ceil(repeats)}


def test_only_the_largest_split_repeats_samples(two_sources, export, capsys):
    a, b, _ = two_sources.values()
    held_out = [
        store[i]["tokens"] for store in (a, b) for i in range(len(store)) if store.origin(i).hash >= 0.9 * 2**64
    ]
    parts, _ = export({a: 1, b: 1}, tokens=400_000, split={"val": 1, "train": 9})
    assert parts["val"] == held_out
    assert not set(map(tuple, parts["train"])) & set(map(tuple, held_out))
    assert sum(map(len, parts["train"])) == pytest.approx(360_000, rel=0.01)
    assert capsys.readouterr().err.count("of 20,000 tokens in val: it has no more there, and only the largest") == 2


@pytest.mark.parametrize("size", [None, 100_000])
def test_a_small_store_may_miss_a_split(two_sources, build, export, tmp_path, capsys, size):
    texts = [text for text in random_texts(20, seed=5) if xxh3_64_intdigest(text.encode()) < 0.99 * 2**64][:12]
    small = build(documents(texts), output=tmp_path / "small.lazy")
    parts, _ = export({two_sources["a"]: 1, small: 1}, tokens=size, split={"train": 99, "val": 1})
    assert all(sample in parts["train"] for sample in tokens(small))
    assert parts["val"] and set(map(tuple, parts["val"])) <= set(map(tuple, tokens(two_sources["a"])))
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "small.lazy gives" in line]
    assert warning.startswith("Warning: small.lazy gives 0 of") and "in val: none of its samples" in warning


def test_a_store_with_nothing_for_any_split_cannot_be_mixed(two_sources, build, export):
    long = build(documents(["mill " * 500]))
    with pytest.raises(tokenmill.TokenmillError, match="has no tokens, so it cannot be mixed"):
        export({two_sources["a"]: 1, long: 1}, seq_len=100, overflow="drop", split={"train": 9, "val": 1})


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ({"format": "megatron", "tokens": 50_000}, True),
        ({"format": "scatter", "tokens": 50_000}, True),
        ({"format": "megatron"}, False),
        ({"format": "megatron", "tokens": 50_000, "split": {"train": 9, "val": 1}}, False),
        ({"format": "parquet", "tokens": 50_000}, False),
    ],
)
def test_repeats_for_a_trainer_that_splits_draw_a_warning(two_sources, tmp_path, capsys, flags, warns):
    tokenmill.export({two_sources["a"]: 1, two_sources["b"]: 1}, tmp_path / "out", quiet=True, **flags)
    said = capsys.readouterr().err
    assert ("Warning: samples of b.lazy are repeated" in said) == ("Add --split" in said) == warns


def test_the_command_line_reports_marks_and_repeats(two_sources, tmp_path):
    a, b = two_sources["a"].path, two_sources["b"].path
    flags = [
        "-o",
        tmp_path / "new/mix.bin",
        "--format",
        "flat",
        "--eos",
        "--tokens",
        "200k",
        "--split",
        "train=9,val=1",
    ]
    process = run("export", f"{a}=0.5", f"{b}=0.5", *flags, "--json")
    train = json.loads(process.stdout)["splits"][0]
    assert "<|endoftext|> (id 50256)" in process.stderr and f"{train['mix'][1]['repeats']:.2f}×" in process.stderr
    assert (tmp_path / "new/mix_train.bin").stat().st_size == 2 * train["tokens"]["out"]
    assert sorted(os.listdir(tmp_path / "new")) == ["mix.bin.tokenmill.json", "mix_train.bin", "mix_val.bin"]


@pytest.mark.parametrize(
    ("name", "flags", "ends"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {}, ("<|im_start|>", "<|im_end|>")),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"eos_token": "<|endoftext|>"}, ("<|im_start|>", "<|endoftext|>")),
        ("google-bert/bert-base-uncased", {}, ("[CLS]", "[SEP]")),
        ("gpt2", {"eos_token": "\n"}, ("<|endoftext|>", "Ċ")),
    ],
)
@pytest.mark.heavy
def test_whose_marks(build, export, auto_tokenizer, name, flags, ends):
    (row,), _ = export(build(documents(["mill"]), tokenizer=name), bos=True, eos=True, **flags)
    assert [row[0], row[-1]] == auto_tokenizer(name).convert_tokens_to_ids(ends)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"format": "flat"}, "--eos .* or --no-eos"),
        ({"format": "llmc", "bos": True}, "--eos .* or --no-eos"),
        ({"seq_len": 8, "pack": "concat"}, "between packed documents"),
        ({"format": "npz"}, "Choose one of: megatron"),
        ({"pack": "concat"}, "needs --seq-len"),
        ({"eos_token": "<|im_end|>"}, "is not one token of gpt2"),
        ({"source": {"c": 1}}, "The sources are: a"),
        ({"source": {"a": float("nan")}}, "A weight is a number"),
        ({"split": {"../up": 1}}, "they name files"),
        ({"split": {"train": 1e9, "val": 1}}, "The split val would be empty"),
        ({"eos": "\n"}, "use bos_token or eos_token"),
        ({"tokens": "lots"}, "such as 500000"),
        ({"tokens": "900T"}, "its plan needs"),
        ({"seq_len": 10**8, "pack": "concat", "eos": True}, "do not fill one row"),
        ({"seq_len": 1, "overflow": "drop"}, "every sample is longer"),
        ({"format": "scatter", "seq_len": 8, "pack": "concat"}, "Leave out --pack"),
    ],
)
def test_refusals_write_nothing(two_sources, tmp_path, flags, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        tokenmill.export(two_sources["a"], tmp_path / "out", **{"format": "megatron", **flags})
    assert not os.listdir(tmp_path)


def test_stores_that_cannot_be_exported(build, export, two_sources, sentencepiece_model):
    with pytest.raises(tokenmill.TokenmillError, match="different tokenizers"):
        export([two_sources["a"], build(documents(["mill"]), tokenizer=sentencepiece_model)])
    with pytest.raises(tokenmill.TokenmillError, match="holds text"):
        export(build(documents(["mill"]), tokenize=False))


def test_a_negative_id_is_not_exported(build, export, monkeypatch):
    monkeypatch.setattr(Candidates, "lowest_id", 0)  # as in the first release, whose builds let one pass
    store = build([{"prompt": [-100], "text": [1]}], corpus=Prompts)
    with pytest.raises(tokenmill.TokenmillError, match="prompt has the id -100, which no tokenizer gives"):
        export(store)


def test_only_an_earlier_export_is_replaced(two_sources, tmp_path):
    store = two_sources["a"]
    for shards in (3, 2):
        tokenmill.export(store, tmp_path / "out", "flat", eos=True, shards=shards)
        tokenmill.export(store, tmp_path / "folder", "parquet", shards=shards)
    assert outputs_in(tmp_path) == ["folder", "out_000000.bin", "out_000001.bin"]
    assert len(os.listdir(tmp_path / "folder")) == 2
    for output, name in [
        (tmp_path, "nanotron"),
        (tmp_path, "pickle"),
        (store.path, "scatter"),
        (store.path / "text", "pickle"),
    ]:
        with pytest.raises(tokenmill.TokenmillError, match="-o"):
            tokenmill.export(store, output, name)
    assert len(outputs_in(tmp_path)) == 3
    tokenmill.verify(store.path)


def test_neighbouring_exports_are_left_alone(two_sources, tmp_path):
    for name in ("web_000002.bin", "web_000001.bin", "web_000001.bin"):
        tokenmill.export(two_sources["b"], tmp_path / name, "flat", eos=True)
    (tmp_path / "link").symlink_to(tmp_path / "sets/web")
    tokenmill.export(two_sources["b"], tmp_path / "link", "nanotron")
    with pytest.raises(tokenmill.TokenmillError, match=r"No export to .* wrote"):
        tokenmill.export(two_sources["b"], tmp_path / "sets", "nanotron")
    with pytest.raises(tokenmill.TokenmillError, match="writes files"):
        tokenmill.export(two_sources["b"], f"{tmp_path}/sets/", "megatron")
    assert outputs_in(tmp_path) == ["link", "sets", "web_000001.bin", "web_000002.bin"]
    assert list(tmp_path.glob("sets/web/*.ds"))


@pytest.mark.heavy
def test_an_export_that_fails_or_is_killed_leaves_the_last_one(two_sources, tmp_path):
    arguments = ["export", two_sources["a"].path, "-o", tmp_path / "out", "--format", "megatron"]
    run(*arguments)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    assert "Cannot write" in run(*arguments, "--tokens", "5M", status=1, preexec_fn=limit_files).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    with started(*arguments, "--tokens", "300M") as process:
        wait_until(lambda: list(tmp_path.glob(".*/new/out.bin")))
        process.suspend()
        assert "Another export is writing" in run(*arguments, "--shuffle", status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.glob("out*")} == before
    run(*arguments)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
