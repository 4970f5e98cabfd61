"""`--where` and `--source-key` on finished stores: a cut is a plan, and a selection has the same samples."""

import json
import random
import re
from collections import Counter

import pytest
from helpers import random_texts, run, tokens, write_jsonl

import tokenmill

DRAW = random.Random(0)
ROWS = [
    {
        "text": text,
        "score": DRAW.choice([None, *range(10)]),
        "lang": DRAW.choice("aab"),
        "set": f"s{n % 2}",
        "odd": n % 2 > 0,
    }
    for n, text in enumerate(random_texts(600))
]
CUTS = {
    ("score >= 5",): lambda row, length: (row["score"] or 0) >= 5,
    ("score != 3", "lang == b"): lambda row, length: row["score"] not in (3, None) and row["lang"] == "b",
    ("length > 60", 'source in ["s1"]'): lambda row, length: length > 60 and row["set"] == "s1",
}


@pytest.fixture(scope="module")
def store(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("scored")
    files = [write_jsonl(folder / f"{n}.jsonl", ROWS[n : n + 300]) for n in (0, 300)]
    flags = {"store_column": ["score", "lang", "odd"], "source_key": "set", "shards": 2}
    return tokenmill.build(files, folder / "scored.lazy", gpt2, quiet=True, **flags).path


@pytest.fixture
def rows_in(tmp_path):
    """The numbers of the rows that a mix has, in its order."""

    def rows_in(store, **flags):
        mix = tokenmill.mix(store, plan_folder=tmp_path / "plans", quiet=True, **flags)
        return [origin["index"] for row in range(len(mix)) for origin in mix.origins(row)]

    return rows_in


@pytest.mark.parametrize("where", CUTS)
def test_mix_export_and_select_agree_with_the_rule(where, store, rows_in, export, encode, tmp_path):
    expected = [n for n, row in enumerate(ROWS) if CUTS[where](row, len(encode(row["text"])))]
    ids = [encode(ROWS[n]["text"]) for n in expected]
    assert len(expected) > 20 and rows_in(store, where=where) == expected
    assert export(store, where=where, eos=False)[0] == ids
    selection = tokenmill.select(store, tmp_path / "some", where=where, quiet=True)
    assert tokens(selection) == ids and selection.statistics["rows"]["dropped"] == {"where": 600 - len(ids)}


def test_a_bucket_of_a_score_is_upsampled(store, rows_in, encode):
    sizes = Counter()
    for n in rows_in(store, source_key="score:8", source={"..8": 1, "8..": 3}, tokens=40_000, eos=False):
        sizes[ROWS[n]["score"] >= 8] += len(encode(ROWS[n]["text"]))
    assert [sizes[False], sizes[True]] == pytest.approx([10_000, 30_000], abs=150)


def test_a_mix_by_a_string_leaves_out_the_other_values(store, rows_in):
    found = rows_in(store, source_key="lang", source={"b": 1}, where="score < 5")
    assert sorted(found) == [n for n, row in enumerate(ROWS) if row["lang"] == "b" and row["score"] in range(5)]


def test_a_mix_by_a_boolean(store, rows_in):
    for name in (True, "true"):
        assert sorted(rows_in(store, source_key="odd", source={name: 1})) == list(range(1, 600, 2))


def test_a_later_phase_with_another_cut_repeats_nothing(store, rows_in, tmp_path):
    first = rows_in(store, where="score >= 7", shuffle=True, receipt=tmp_path / "one.json")
    assert json.loads((tmp_path / "one.json").read_text())["settings"]["where"] == ["score >= 7"]
    rest = rows_in(store, where="score >= 4", shuffle=True, after=tmp_path / "one.json", after_row=50)
    assert sorted(first[:50] + rest) == [n for n, row in enumerate(ROWS) if (row["score"] or 0) >= 4]
    with pytest.raises(tokenmill.TokenmillError, match="the receipt of another mix"):
        rows_in(store, where="score >= 8", shuffle=True, receipt=tmp_path / "one.json")


@pytest.mark.parametrize("cut", [{"where": "lang == a"}, {"source_key": "lang", "source": {"a": 1}}])
def test_a_cut_changes_nothing_in_what_is_held_out(cut, store, tmp_path):
    def rows_of(split, **flags):
        mix = tokenmill.mix(store, split={"train": 8, "val": 2}, plan_folder=tmp_path, quiet=True, **flags)[split]
        return {origin["index"] for row in range(len(mix)) for origin in mix.origins(row)}

    held_out, first = rows_of("val"), tmp_path / "one.json"
    assert rows_of("val", receipt=first, **cut) == {n for n in held_out if ROWS[n]["lang"] == "a"}
    assert rows_of("train", after=first) == {n for n, row in enumerate(ROWS) if row["lang"] == "b"} - held_out


def test_the_summary_counts_the_samples_that_have_no_value(store, tmp_path):
    where = ["--where", "score > 2", "--where", "score < 7", "--where", "lang == a"]
    said = run("export", store, "-o", tmp_path / "out", "--format", "megatron", *where)
    counts = re.findall(r"no value for (\w+): (\d+) samples", said.stdout + said.stderr)
    assert counts == [("score", str(sum(row["score"] is None for row in ROWS)))]


def test_a_later_cut_accounts_for_all_that_is_evaluated(store, tmp_path):
    first, flags = tmp_path / "one.json", {"format": "megatron", "quiet": True}
    tokenmill.mix(store, split={"train": 8, "val": 2}, where="lang == a", receipt=first, quiet=True)
    accounts = tokenmill.export(store, tmp_path / "two", after=first, where="score < 5", tokens=500, **flags)
    val = next(each for each in accounts["splits"] if each["split"] == "val")
    assert sum(each["taken"] for each in val["mix"]) == val["tokens"]["out"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"where": "scor > 1"}, "no column 'scor'. It has: lang, odd, score, source, length"),
        ({"where": "lang > 1"}, "holds '[ab]', which is no number"),
        ({"where": "score > 99"}, "No sample meets --where score > 99"),
        ({"source_key": "lang"}, "needs --source .* The sources are: a, b"),
        ({"source_key": "odd:1", "source": {"a": 1}}, "Leave out the edges"),
        ({"where": "score == a"}, "the column holds numbers"),
        ({"source": {"s0": 1, "s1": 1}, "where": "source == s0"}, "s1 has no tokens that meet --where"),
    ],
)
def test_refusals(flags, message, store, rows_in):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        rows_in(store, **flags)


def test_the_commands(store, tmp_path):
    count = sum(row["lang"] == "b" for row in ROWS)
    run("select", store, "-o", tmp_path / "some", "--where", "lang == b")
    said = run("export", store, "-o", tmp_path / "out.bin", "--format", "flat", "--where", "lang == b").stderr
    assert len(tokenmill.load(tmp_path / "some")) == count and f"{count} samples" in said
