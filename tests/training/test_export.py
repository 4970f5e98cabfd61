"""Choosing, packing and accounting, against the rules written out in plain Python."""

import itertools
import json
import os
import re
import resource
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
from helpers import (
    BOS,
    EOT,
    ROOT,
    SMOL,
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


def marked(store, bos, eos, cut_to=None):
    """Each sample as pairs of an id and its label, and its length before any cut."""
    for sample in store:
        ids, mask = sample["tokens"], sample["loss_masks"]
        pairs = [(token, token if trained else -100) for token, trained in zip(ids, mask, strict=True)]
        ends_trained = store.path.name == "Prompts" or mask[-1:] == [1]
        before = [(BOS, -100)] if bos and ids[:1] != [BOS] else []
        has_end = ids[-1:] == [EOT] or (store.path.name == "Runs" and ids[-2:-1] == [EOT] and not mask[-1])
        after = [(EOT, EOT if ends_trained else -100)] if eos and not has_end else []
        if eos and len(before + pairs + after) > (cut_to or 99):
            is_trained = ends_trained and mask[:1] != [0]
            yield [*(before + pairs)[: cut_to - 1], (EOT, EOT if is_trained else -100)], len(before + pairs) + 1
        else:
            yield (before + pairs + after)[:cut_to], len(before + pairs + after)


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


@pytest.mark.heavy
@settings(max_examples=60)
@given(**LAYOUTS, shards=st.integers(1, 4))
def test_every_token_and_label_arrives(
    stores, small_steps, tmp_path, bos, eos, seq_len, pack, overflow, shuffle, shards
):
    pack, overflow = (pack, overflow) if seq_len else (None, "split")
    flags = {"seq_len": seq_len, "pack": pack, "overflow": overflow, "shuffle": shuffle, "shards": shards}
    try:
        report = tokenmill.export(stores, tmp_path / "out", "parquet", bos_token=BOS if bos else None, eos=eos, **flags)
    except tokenmill.UsageError as error:
        assert pack == "concat" and overflow != "split" and "at the end of a row" in str(error)
        return
    found = parquet_rows(tmp_path / "out")
    pairs = [list(zip(row["input_ids"], row["labels"], strict=True)) for row in found]
    pieces = [
        row[end - length : end]
        for row, lengths in zip(pairs, (row["seq_lengths"] for row in found), strict=True)
        for end, length in zip(itertools.accumulate(lengths), lengths, strict=True)
    ]
    assert [sum(row["seq_lengths"]) for row in found] == list(map(len, pairs))
    for row in found if pack else ():
        assert row["position_ids"] == [position for length in row["seq_lengths"] for position in range(length)]

    cut_to = seq_len if overflow == "truncate" else None
    whole, lengths = zip(*(each for store in stores for each in marked(store, bos, eos, cut_to)), strict=True)
    kept = [sample for sample in whole if overflow != "drop" or len(sample) <= seq_len]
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

    stored, with_marks = sum(store.statistics["tokens"] for store in stores), sum(lengths)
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
    assert sorted(packed) == sorted(chunks(list(itertools.chain(*shuffled)), 12)) and shuffled != sorted(shuffled)


@pytest.mark.parametrize("pack", [None, "concat", "best-fit"])
def test_a_long_document_is_spread_over_the_batches(build, pack):
    store = build(documents(["mill " * 3200, *random_texts(400, max_words=20)]))
    rows = tokenmill.mix(store, seq_len=32, pack=pack, shuffle=True, quiet=True)
    is_book = np.array([rows.origins(row)[0]["index"] == 0 for row in range(len(rows))])
    assert all(0.5 < quarter.mean() / is_book.mean() < 1.5 for quarter in np.array_split(is_book, 4))


def test_segments_stay_together_where_the_trainer_joins_them(build, tmp_path):
    store = build(documents(random_texts(20)))
    tokenmill.export(store, tmp_path / "out.bin", "flat", seq_len=8, shuffle=True)
    stream = np.fromfile(tmp_path / "out.bin", np.uint16)
    found = [each[:-1].tolist() for each in np.split(stream, np.flatnonzero(stream == EOT) + 1)[:-1]]
    assert sorted(found) == sorted(tokens(store)) and found != tokens(store)


def test_a_weighted_mix_is_shuffled_unless_told_not_to(two_sources, export, encode):
    a, b, both = two_sources.values()
    for flags in [{"stores": {a: 1, b: 1}}, {"stores": both, "source": {"a": 1, "b": 1}}]:
        mixed, in_turn = ([row[:1] == encode("a") for row in export(**flags, shuffle=s)[0]] for s in (None, False))
        assert 0.3 < np.mean(mixed[:100]) < 0.7 and in_turn == sorted(mixed, reverse=True)
    assert export([a, b])[0] == tokens(a) + tokens(b)


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        *(({"format": name}, 3) for name in ("megatron", "nanotron", "flat", "llmc")),
        ({"format": "parquet", "seq_len": 64, "pack": "best-fit"}, 3),
        ({"seq_len": 64, "pack": "best-fit"}, 3),
        ({"format": "flat", "seq_len": 16, "overflow": "truncate"}, 3),
        ({"format": "megatron", "eos": False}, 0),
        ({"format": "parquet"}, 0),
        ({}, 0),
    ],
)
def test_documents_that_are_joined_get_the_end_token(build, flags, count):
    rows = tokenmill.mix(build(documents(["mill " * 30, "a b", "c d"])), quiet=True, separate_documents=False, **flags)
    ids = [row["input_ids"][: sum(each["length"] for each in rows.origins(n))] for n, row in enumerate(rows)]
    assert np.count_nonzero(np.concatenate(ids) == EOT) == count


def test_a_tokenizer_with_no_end_token_is_refused(build, tmp_path):
    store = build(documents(["mill"]), tokenizer=ROOT / "tests/stores/3d5db05/tokenizer.json")
    with pytest.raises(tokenmill.UsageError, match="--eos-token, or add --no-eos"):
        tokenmill.export(store, tmp_path / "out", "megatron")


@pytest.mark.parametrize("eos", [None, True])
def test_a_document_does_not_end_as_a_turn_does(build, tmp_path, eos):
    store = build(documents(["mill"]), tokenizer=SMOL)
    with pytest.raises(tokenmill.UsageError, match=re.escape("--eos-token '<|endoftext|>'")):
        tokenmill.export(store, tmp_path / "out", "megatron", eos=eos)
    assert tokenmill.export(store, tmp_path / "out", "megatron", eos_token="<|endoftext|>")["eos"] == 0


def test_a_store_that_is_rebuilt_during_the_export_stops_it(build, tmp_path, monkeypatch):
    store = build(documents(["the mill"]))

    def rebuild_and_read(*arguments, read=export_files._read_ahead):
        build(documents(["the wheel"]), output=store.path, overwrite=True)
        return read(*arguments)

    monkeypatch.setattr(export_files, "_read_ahead", rebuild_and_read)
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


def test_only_the_largest_split_repeats_samples(two_sources, export):
    a, b, _ = two_sources.values()
    held_out = [
        store[i]["tokens"] for store in (a, b) for i in range(len(store)) if store.origin(i).hash >= 0.9 * 2**64
    ]
    parts, _ = export({a: 1, b: 1}, tokens=400_000, split={"val": 1, "train": 9})
    assert sorted(parts["val"]) == sorted(held_out)
    assert not set(map(tuple, parts["train"])) & set(map(tuple, held_out))
    assert sum(map(len, parts["train"])) == pytest.approx(360_000, rel=0.01)


@pytest.mark.parametrize("size", [None, 100_000])
def test_a_small_store_may_miss_a_split(two_sources, build, export, tmp_path, size):
    texts = [text for text in random_texts(20, seed=5) if xxh3_64_intdigest(text.encode()) < 0.99 * 2**64][:12]
    small = build(documents(texts), output=tmp_path / "small.lazy")
    parts, _ = export({two_sources["a"]: 1, small: 1}, tokens=size, split={"train": 99, "val": 1})
    assert all(sample in parts["train"] for sample in tokens(small))
    assert parts["val"] and set(map(tuple, parts["val"])) <= set(map(tuple, tokens(two_sources["a"])))


def test_a_store_with_nothing_for_any_split_cannot_be_mixed(two_sources, build, export):
    long = build(documents(["mill " * 500]))
    with pytest.raises(tokenmill.TokenmillError, match="has no tokens, so it cannot be mixed"):
        export({two_sources["a"]: 1, long: 1}, seq_len=100, overflow="drop", split={"train": 9, "val": 1})


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [
        ({"format": "megatron", "tokens": 50_000}, True),
        ({"format": "scatter", "tokens": 50_000}, True),
        ({"format": "megatron"}, False),
        ({"format": "megatron", "tokens": 50_000, "split": {"train": 9, "val": 1}}, False),
        ({"format": "parquet", "tokens": 50_000}, False),
    ],
)
def test_repeats_are_refused_for_a_trainer_that_splits(two_sources, tmp_path, flags, is_refused):
    with pytest.raises(tokenmill.UsageError, match=r"b\.lazy are repeated.* --split") if is_refused else nullcontext():
        tokenmill.export({two_sources["a"]: 1, two_sources["b"]: 1}, tmp_path / "out", quiet=True, **flags)
    assert bool(os.listdir(tmp_path)) != is_refused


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
    assert outputs_in(tmp_path / "new") == ["mix_train.bin", "mix_val.bin"]


@pytest.mark.parametrize(
    ("name", "flags", "ends"),
    [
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
        ({"after_row": 3}, "Name its receipt with --after"),
        ({"split_by": "id"}, "needs --split"),
        ({"split": {"a": 1, "b": 1}, "split_by": "id"}, "Build it again with --id-key"),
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
        export(store, ignore_masks=True)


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
    arguments += ["--split", "train=1"]
    run(*arguments)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    assert "Cannot write" in run(*arguments, "--tokens", "5M", status=1, preexec_fn=limit_files).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    with started(*arguments, "--tokens", "300M") as process:
        wait_until(lambda: list(tmp_path.glob(".*/new/out_train.bin")))
        process.suspend()
        assert "Another export is writing" in run(*arguments, "--shuffle", status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.glob("*out*") if path in before} == before
    run(*arguments)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
