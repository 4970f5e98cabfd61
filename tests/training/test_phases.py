"""Mixes that an ablation can rely on: independent draws, phases, and capped repeats."""

import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import EOT, documents, random_texts, run, tokens, write_jsonl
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
    assert list(phase(store)) == [tuple(store[0]["tokens"]), tuple(store[3]["tokens"][1:]), tuple(store[4]["tokens"])]


def test_phases_follow_samples_from_sources_to_stores_and_through_a_merge(tmp_path, gpt2, phase, small_pieces):
    rows = [{"text": text, "from": "xy"[n % 2]} for n, text in enumerate(random_texts(200))]
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    parts = tokenmill.build(source, tmp_path / "parts", gpt2, source_key="from", shards=2, quiet=True)
    uses, merged = phase(parts, source={"x": 1}, tokens=2000), tokenmill.merge(parts, tmp_path / "flat", quiet=True)
    shutil.rmtree(parts.path)
    assert uses + phase(merged) == Counter(map(tuple, tokens(merged)))


def test_every_phase_has_the_first_ones_split(two_sources, export, tmp_path):
    a, b, _ = two_sources.values()
    flags, receipt = {"split": {"train": 9, "val": 1}, "tokens": 10_000}, tmp_path / "first.tokenmill.json"
    tokenmill.export(a, tmp_path / "first", "pickle", quiet=True, **flags)
    first, second = export(a, **flags)[0], export({a: 1, b: 2}, after=receipt, seed=1, overwrite=True)[0]
    assert first["val"] == second["val"] and not set(map(tuple, first["train"])) & set(map(tuple, second["train"]))
    for other in [{"split": {"train": 8, "val": 2}}, {"split_by": "id"}]:
        with pytest.raises(tokenmill.UsageError, match="has --split train=9,val=1 --split-by prompt"):
            export(a, after=receipt, **other)
    with pytest.raises(tokenmill.TokenmillError, match="with the weight 0"):
        export(b, after=receipt)
    assert export({a: 0, b: 1}, after=receipt)[0]["val"] == first["val"]


def trained(rows, count=None):
    """How often the first rows have each token, as its document's id and its position there."""
    origins = (each for row in range(len(rows) if count is None else count) for each in rows.origins(row))
    return Counter((each["id"], at) for each in origins for at in range(each["start"], each["start"] + each["length"]))


PHASES = st.tuples(st.integers(4, 40), st.sampled_from([None, "concat", "best-fit"]), st.floats(0, 0.6))


@pytest.mark.heavy
@settings(max_examples=10)
@given(phases=st.lists(PHASES, min_size=2, max_size=3), seed=st.integers(0, 99))
def test_a_run_changes_course_at_any_row(build, tmp_path_factory, phases, seed):
    """Between two phases, documents are taken down, a crawl is added, and the old stores are deleted."""
    folder, split = tmp_path_factory.mktemp("course"), {"train": 8, "val": 2}

    def crawl(number):
        texts = random_texts(50, seed + number, max_words=30)
        return build([{"id": f"{number}.{n}", "text": text} for n, text in enumerate(texts + texts[:9])], id_key="id")

    store, uses, earlier, val = crawl(0), Counter(), {"split": split}, None
    for number, (seq_len, pack, share) in enumerate(phases, 1):
        flags = {"seq_len": seq_len, "pack": pack, "eos": True, "shuffle": True, "seed": seed, "quiet": True}
        rows = tokenmill.mix(store, receipt=folder / f"{number}.json", **flags, **earlier)
        stop = int(share * len(rows["train"]))
        uses += trained(rows["train"], stop)
        val = val or {row_id for row_id, _ in trained(rows["val"])}
        assert {row_id for row_id, _ in trained(rows["val"])} <= val
        earlier, old = {"after": folder / f"{number}.json", "after_row": stop}, [crawl(number), store]
        (folder / "takedown").write_text(f"0.{10 + number}\n0.{20 + number}\n")
        merged = tokenmill.merge(old, folder / f"merged{number}", quiet=True)
        store = tokenmill.select(merged, folder / f"kept{number}", drop_ids=folder / "takedown", workers=0, quiet=True)
        for each in [*old, merged]:
            shutil.rmtree(each.path)
    rest = tokenmill.mix(store, eos=True, quiet=True, **earlier)
    uses += trained(rest["train"])
    ids = [store.id(index) for index in range(len(store))]
    assert {row_id for row_id, _ in trained(rest["val"])} == val & set(ids)
    held_out = {store.origin(index).hash for index, each in enumerate(ids) if each.startswith("0.")}
    held_out = {each for each in held_out if each >= 0.8 * 2**64}
    for index, row_id in enumerate(ids):
        expected = store.origin(index).hash not in held_out
        assert {uses[row_id, at] for at in range(store.lengths[index] + 1)} == {expected}


def test_a_sample_is_known_after_an_append_a_new_build_and_a_dedup(build, phase, tmp_path):
    texts = random_texts(60)
    store = build(documents(texts[:40] + texts[:10]))
    first = phase(store, shuffle=True, tokens=1000)
    build([write_jsonl(tmp_path / "more.jsonl", documents(texts[40:]))], output=store.path, append=True)
    unique = tokenmill.select(store, tmp_path / "unique", dedup=True, quiet=True)
    rebuilt = build(documents(texts[::-1] * 2))
    expected = {tuple(sample) for sample in tokens(unique)} - set(first)
    for stores in [unique, rebuilt, [unique, unique]]:
        rows = tokenmill.mix(stores, after=tmp_path / "1.pkl.tokenmill.json", quiet=True)
        assert {tuple(row["input_ids"].tolist()) for row in rows} == expected


def test_a_phase_goes_on_with_other_boundary_tokens_and_past_a_cut(build, tmp_path):
    store, receipt = build(documents(["a b c d e f g"])), tmp_path / "one.json"
    ids, flags = store[0]["tokens"], {"seq_len": 4, "overflow": "truncate", "bos": True, "eos": True}
    assert tokenmill.mix(store, receipt=receipt, **flags)[0]["input_ids"].tolist() == [EOT, *ids[:2], EOT]
    assert tokenmill.mix(store, after=receipt)[0]["input_ids"].tolist() == ids[2:]
    assert tokenmill.mix(store, after=receipt, after_row=0)[0]["input_ids"].tolist() == ids
    for more, message in [(flags, "used every sample"), ({"after_row": 2}, "has 1 row, so --after-row 2 is past")]:
        with pytest.raises(tokenmill.TokenmillError, match=message):
            tokenmill.mix(store, after=receipt, **more)


def test_a_later_phase_shows_its_rows_without_the_earlier_stores(build, tmp_path):
    old, flags = build(documents(random_texts(30))), {"seq_len": 16, "pack": "concat", "shuffle": True}
    tokenmill.mix(old, receipt=tmp_path / "one.json", **flags)
    new = tokenmill.select(old, tmp_path / "new", keep=np.arange(30) > 3)
    shutil.rmtree(old.path)
    rows = tokenmill.mix(new, after=tmp_path / "one.json", after_row=20, receipt=tmp_path / "two.json", **flags)
    assert (
        json.loads(run("show", tmp_path / "two.json", 5, "--json").stdout)[0]["tokens"] == rows[5]["input_ids"].tolist()
    )
    with (tmp_path / ".one.json.usage").open("r+b") as file:
        file.write(b"x")
    with pytest.raises(tokenmill.TokenmillError, match="usage is damaged"):
        tokenmill.mix(new, after=tmp_path / "one.json")


@pytest.mark.heavy
def test_a_receipt_without_its_usage_file_needs_its_stores_as_they_were(build, export, tmp_path, sentencepiece_model):
    (tmp_path / "here").mkdir()
    store = build(documents(random_texts(50)), output=tmp_path / "here/a.lazy")
    other = build(documents(["mill"]))
    tokenmill.export(store, tmp_path / "here/first", "pickle", tokens=500, quiet=True)
    (tmp_path / "here/.first.tokenmill.json.usage").unlink()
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


def test_a_cap_on_repeats_is_made_up_by_the_others(two_sources, export, encode):
    a, b, _ = two_sources.values()
    size = int(b.lengths.sum())
    rows, account = export({a: 1, b: 1}, tokens=8 * size, max_repeats=2)
    assert of_source(rows, "b", encode) == sorted(tokens(b) * 2)
    assert account["tokens"]["out"] == pytest.approx(8 * size, rel=0.001)
    assert [each["capped"] for each in account["mix"]] == [False, True]
    rows, _ = export({a: 1, b: 1}, tokens="1B", max_repeats=1)
    assert sorted(rows) == sorted(tokens(a) + tokens(b))


def test_repeats_count_over_all_phases(two_sources, phase):
    b = two_sources["b"]
    size = int(b.lengths.sum())
    uses = phase(b, tokens=size * 5 // 2) + phase(b, tokens=9 * size, max_repeats=4)
    assert set(uses.values()) == {4}
    with pytest.raises(tokenmill.TokenmillError, match="as often as --max-repeats allows"):
        phase(b, tokens=size, max_repeats=4)
    assert set(phase(b, tokens=size).values()) == {1}


def test_a_store_that_is_given_twice_is_a_repeat(two_sources, export, tmp_path):
    a, b, _ = two_sources.values()
    assert export([a, b, a])[0] == tokens(a) + tokens(b) + tokens(a)
    for flags in [{"format": "pickle", "max_repeats": 1}, {"format": "megatron"}]:
        with pytest.raises(tokenmill.UsageError, match=r"a\.lazy (is given twice|are repeated)"):
            tokenmill.export([a, b, a], tmp_path / "twice", **flags)


def test_a_dry_run_gives_the_table_and_writes_nothing(two_sources, export, tmp_path):
    a, b, _ = two_sources.values()
    flags = ["--format", "pickle", "--tokens", "200k", "--dry-run", "--json"]
    process = run("export", f"{a.path}=1", f"{b.path}=3", *flags, cwd=tmp_path)
    assert not list(tmp_path.iterdir()) and "75.0%" in process.stderr and "8.40×" in process.stderr
    assert json.loads(process.stdout)["splits"] == [export({a: 1, b: 3}, tokens="200k")[1]]


def test_a_sample_in_several_segments_is_used_once(build, phase):
    store = build(documents(["a b c d e f", "g h"]))
    phase(store, seq_len=2)
    assert phase(store, tokens=16, max_repeats=2) == Counter(map(tuple, tokens(store)))
