"""Mixes that an ablation can rely on: independent draws, phases, and capped repeats."""

import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import documents, random_texts, run, tokens, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenmill


@pytest.fixture
def phase(tmp_path):
    """Exports each call after the one before, and gives its samples."""
    receipts = [None]

    def phase(stores, first=False, **flags):
        path, after = tmp_path / f"{len(receipts)}.pkl", None if first else receipts[-1]
        receipts.append(tokenmill.export(stores, path, "pickle", after=after, quiet=True, **flags)["receipt"])
        return Counter(map(tuple, pickle.loads(path.read_bytes())))

    return phase


def of_source(rows, name, encode):
    return sorted(row for row in rows if row[:1] == encode(name))


def test_a_draw_depends_on_its_store_alone(two_sources, build, export, encode):
    a, b, both = two_sources.values()
    other = build(documents(f"c {text}" for text in random_texts(400, seed=9)))
    alone = of_source(export(a, tokens=5000)[0], "a", encode)
    assert 0 < len(alone) < len(a) / 5 and alone != of_source(export(a, tokens=5000, seed=1)[0], "a", encode)
    for flags in [
        {"stores": {a: 1, b: 1}, "tokens": 10_000},
        {"stores": {b: 1, a: 1}, "tokens": 10_000, "shuffle": True},
        {"stores": {other: 2, b: 1, a: 1}, "tokens": 20_000},
        {"stores": both, "source": {"b": 1, "a": 1}, "tokens": 10_000},
    ]:
        assert of_source(export(**flags)[0], "a", encode) == alone


def test_a_source_in_two_stores_is_drawn_alike_in_either_order(build, export):
    stores = [build(documents(random_texts(200, seed))) for seed in (1, 2)]
    one, other = (sorted(export(order, source={"text": 1}, tokens=3000)[0]) for order in (stores, stores[::-1]))
    assert one == other


def test_one_store_is_drawn_as_the_first_release_drew_it(build, export):
    """That release permuted the samples with this generator, took the first that fit, and shuffled with it again."""
    store = build(documents(f"{letter} {other} mill" for letter in "abcdefghij" for other in "abcdefghij"))
    assert set(store.lengths) == {3}
    random = np.random.RandomState((0, 7))
    order = np.concatenate([np.arange(100), np.sort(random.permutation(100)[:20])])
    random.shuffle(order)
    assert export(store, tokens=360, shuffle=True, seed=7)[0] == [store[index]["tokens"] for index in order]


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(500, 30_000), st.integers(0, 2)), min_size=2, max_size=4))
def test_no_sample_is_repeated_before_its_store_has_run_out(two_sources, phase, phases):
    a, b, _ = two_sources.values()
    uses = Counter()
    for number, (size, seed) in enumerate(phases):
        taken = phase(
            [{b: 1}, {a: 1, b: 3}, {b: 1, a: 1}][seed], first=not number, tokens=size, seed=seed, shuffle=True
        )
        assert sum(len(sample) * count for sample, count in taken.items()) == pytest.approx(size, abs=200)
        uses += taken
        for store in (a, b):
            counts = [uses[tuple(sample)] for sample in tokens(store)]
            assert max(counts) - min(counts) <= 1


def test_with_no_size_a_phase_takes_what_is_left(two_sources, phase):
    a, b, _ = two_sources.values()
    uses = phase({a: 1, b: 1}, tokens=8000) + phase([b, a])
    assert uses == Counter(map(tuple, tokens(a) + tokens(b)))
    for stores, message in [([a, b], "used every sample"), ({a: 1, b: 1}, "used all of a.lazy")]:
        with pytest.raises(tokenmill.TokenmillError, match=message):
            phase(stores)


def test_what_was_dropped_or_left_over_was_not_used(build, phase):
    store = build(documents(["a b c d e f", "g h", "i j", "k l", "m n"]))
    phase(store, seq_len=5, overflow="drop", pack="concat", eos=False)
    assert list(phase(store)) == [tuple(store[index]["tokens"]) for index in (0, 4)]


def test_phases_follow_samples_from_sources_to_stores_and_through_a_merge(tmp_path, gpt2, phase, small_pieces):
    rows = [{"text": text, "from": "xy"[n % 2]} for n, text in enumerate(random_texts(200))]
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    parts = tokenmill.build(source, tmp_path / "parts", gpt2, source_key="from", shards=2, quiet=True)
    uses, merged = phase(parts, source={"x": 1}, tokens=2000), tokenmill.merge(parts, tmp_path / "flat", quiet=True)
    shutil.rmtree(parts.path)
    assert uses + phase(merged) == Counter(map(tuple, tokens(merged)))


def test_a_new_store_with_an_earlier_ones_rows_draws_a_warning(build, phase, tmp_path, capsys):
    kept, dropped, added = (build(documents(random_texts(20, seed))) for seed in range(3))
    phase([kept, dropped])
    phase([kept, added])
    assert not capsys.readouterr().err
    phase([kept, tokenmill.merge([dropped, added], tmp_path / "joined", quiet=True)])
    assert f"shares input files with {dropped.path}" in capsys.readouterr().err


def test_every_phase_is_evaluated_on_the_same_samples(two_sources, export, tmp_path, capsys):
    flags, receipt = {"split": {"train": 9, "val": 1}, "tokens": 10_000}, tmp_path / "first.tokenmill.json"
    tokenmill.export(two_sources["a"], tmp_path / "first", "pickle", quiet=True, **flags)
    first, second = (export(two_sources["a"], after=after, overwrite=True, **flags)[0] for after in (None, receipt))
    assert first["val"] == second["val"] and not set(map(tuple, first["train"])) & set(map(tuple, second["train"]))
    assert not capsys.readouterr().err
    export(two_sources["b"], after=receipt)
    said = capsys.readouterr().err
    assert "had none of these stores" in said and "had another --split" in said


@pytest.mark.heavy
def test_a_receipt_needs_its_stores_as_they_were(build, export, tmp_path, sentencepiece_model):
    (tmp_path / "here").mkdir()
    store = build(documents(random_texts(50)), output=tmp_path / "here/a.lazy")
    other = build(documents(["mill"]))
    tokenmill.export(store, tmp_path / "here/first", "pickle", tokens=500, quiet=True)
    receipt = (tmp_path / "here").rename(tmp_path / "there") / "first.tokenmill.json"
    assert export(other, after=receipt)[0] == tokens(other)

    def refused(message, stores=other, after=receipt):
        with pytest.raises(tokenmill.TokenmillError, match=message):
            export(stores, after=after, overwrite=True)

    refused("Name .*first.tokenmill.json", after=tmp_path / "there/first")
    refused("is not a receipt", after=other.path / "manifest.json")
    refused("Build them again with that tokenizer", build(documents(["mill"]), tokenizer=sentencepiece_model))
    receipt.write_text(receipt.read_text().replace('"seed": 0', '"seed": 1'))
    refused("no longer give the rows")
    build(documents(random_texts(51)), output=tmp_path / "there/a.lazy", overwrite=True)
    refused("there/a.lazy has changed")
    shutil.rmtree(tmp_path / "there/a.lazy")
    refused("here/a.lazy is gone")


def test_a_cap_on_repeats_is_made_up_by_the_others(two_sources, export, encode, capsys):
    a, b, _ = two_sources.values()
    size = int(b.lengths.sum())
    rows, account = export({a: 1, b: 1}, tokens=8 * size, max_repeats=2)
    assert of_source(rows, "b", encode) == sorted(tokens(b) * 2)
    assert account["tokens"]["out"] == pytest.approx(8 * size, rel=0.001)
    assert "so it is 25.0% of the mix and not 50.0%" in capsys.readouterr().err
    rows, _ = export({a: 1, b: 1}, tokens="1B", max_repeats=1)
    assert rows == tokens(a) + tokens(b) and "the mix has only" in capsys.readouterr().err


def test_repeats_count_over_all_phases(two_sources, phase, capsys):
    b = two_sources["b"]
    size = int(b.lengths.sum())
    uses = phase(b, tokens=size * 5 // 2) + phase(b, tokens=9 * size, max_repeats=4)
    assert set(uses.values()) == {4} and "is repeated" not in capsys.readouterr().err
    with pytest.raises(tokenmill.TokenmillError, match="as often as --max-repeats allows"):
        phase(b, tokens=size, max_repeats=4)
    phase(b, tokens=size)
    assert "Warning: b.lazy is repeated 5.00 times, with the earlier phases" in capsys.readouterr().err


def test_a_store_that_is_given_twice_draws_a_warning(two_sources, export, capsys):
    a, b, _ = two_sources.values()
    assert export([a, b])[0] == tokens(a) + tokens(b) and "Warning" not in capsys.readouterr().err
    assert export([a, b, a])[0] == tokens(a) + tokens(b) + tokens(a)
    assert f"the samples of {a.path} are given more than once" in capsys.readouterr().err


def test_a_dry_run_gives_the_table_and_writes_nothing(two_sources, export, tmp_path):
    a, b, _ = two_sources.values()
    flags = ["--format", "pickle", "--tokens", "200k", "--dry-run", "--json"]
    process = run("export", f"{a.path}=1", f"{b.path}=3", *flags, cwd=tmp_path)
    assert not list(tmp_path.iterdir()) and "75.0%" in process.stderr and "b.lazy is repeated" in process.stderr
    assert json.loads(process.stdout)["splits"] == [export({a: 1, b: 3}, tokens="200k")[1]]


def test_a_sample_in_several_segments_is_used_once(build, phase):
    store = build(documents(["a b c d e f", "g h"]))
    phase(store, seq_len=2)
    assert phase(store, tokens=16, max_repeats=2) == Counter(map(tuple, tokens(store)))
