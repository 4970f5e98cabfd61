"""`--store-column`: values stay what they were, beside their samples, whatever is done to the store."""

import json
import math
import random
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, random_texts, rejects, run, tokens, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenmill
from tokenmill.corpora import PromptReader
from tokenmill.inspection.breakdown import breakdown, overview
from tokenmill.writers import LazyLoader
from tokenmill.writers.store import stored_columns
from tokenmill.writers.store.names import column_files
from tokenmill.writers.store.parts import StoreParts

DRAW = random.Random(0)
ROWS = [
    {
        "text": text,
        "n": n,
        "meta": {"score": None if n % 7 == 0 else DRAW.random()},
        "lang": DRAW.choice(["en", "fr", "中文", "", None]),
        "url": f"https://example.org/{n}",
        **({"ok": n % 3 == 0} if n > 150 else {}),
    }
    for n, text in enumerate(random_texts(300))
]
KEYS = ["n", "meta.score", "lang", "url", "ok"]


def listed(store, key):
    return [None if value != value else value for value in store.column(key).tolist()]


def assert_holds(store, rows):
    for key in KEYS:
        assert listed(store, key) == [row["meta"]["score"] if "." in key else row.get(key) for row in rows], key


@pytest.fixture
def few_shared_strings(monkeypatch):
    monkeypatch.setattr(stored_columns, "SHARED_STRINGS", 40)


@settings(max_examples=15)
@given(
    st.one_of(
        st.lists(kind | st.none(), min_size=1, max_size=8)
        for kind in [st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False), st.booleans(), st.text()]
    )
)
def test_any_value_comes_back(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("values")
    path = write_jsonl(folder / "rows.jsonl", [{"text": "a", "v": value} for value in values])
    store = tokenmill.build(path, folder / "out", tokenize=False, store_column="v", workers=0, quiet=True)
    assert listed(store, "v") == values


def test_the_types_of_the_arrays(build):
    store = build(ROWS[200:], store_column=KEYS)
    assert [store.column(key).dtype for key in KEYS] == [np.int64, np.float64, object, object, bool]


def test_a_column_follows_its_sample(build, tmp_path, small_pieces, few_shared_strings):
    first, second = write_jsonl(tmp_path / "a.jsonl", ROWS[:160]), write_jsonl(tmp_path / "b.jsonl", ROWS[160:])
    whole = build([first, second], store_column=KEYS)
    sharded = build([first, second], store_column=KEYS, shards=3)
    merged = tokenmill.merge(sharded.path, tmp_path / "merged", quiet=True)
    build(first, store_column=KEYS, output=tmp_path / "grown")
    grown = build([first, second], store_column=KEYS, output=tmp_path / "grown", append=True)
    for store in (whole, sharded, merged, grown):
        assert_holds(store, ROWS)
        tokenmill.verify(store.path, deep=True)
    assert contents(whole.path)[0] == contents(merged.path)[0] == contents(grown.path)[0]
    keep = np.arange(len(ROWS)) % 3 > 0
    assert_holds(tokenmill.select(sharded.path, tmp_path / "some", keep=keep, quiet=True), np.array(ROWS)[keep])
    assert [LazyLoader(whole.path, "text", is_array=True)[n].tolist() for n in range(len(ROWS))] == tokens(whole)


@pytest.mark.parametrize("seed", range(3))
def test_strings_that_one_store_repeats_and_the_next_shares(seed, build, tmp_path, small_pieces, few_shared_strings):
    draw = random.Random(seed)
    strings = [None, "", *("".join(draw.choices("aé", k=draw.randrange(1, 30))) for _ in range(100))]
    rows = [{"text": text, "v": draw.choice(strings)} for text in random_texts(300)]
    keep = np.array([n > 100 and draw.random() < 0.7 for n in range(len(rows))])
    kept = np.array(rows)[keep].tolist()
    some = tokenmill.select(build(rows, store_column="v").path, tmp_path / "some", keep=keep, quiet=True)
    assert listed(some, "v") == [row["v"] for row in kept]
    selected, direct = contents(some.path)[0], contents(build(kept, store_column="v").path)[0]
    assert all(selected[name] == direct[name] for name in column_files("v"))


def test_a_resumed_build_has_the_same_bytes(build, tmp_path, small_pieces, few_shared_strings):
    path = write_jsonl(tmp_path / "rows.jsonl", [*ROWS[:200], {"text": "a", "n": "x"}, *ROWS[200:]])
    with pytest.raises(tokenmill.TokenmillError, match=r"row 201 .* 'n' is a string, and the earlier rows .* numbers"):
        build(path, store_column=KEYS, output=tmp_path / "out")
    resumed = build(path, store_column=KEYS, output=tmp_path / "out", max_bad_rows=1)
    assert_holds(resumed, ROWS)
    assert contents(resumed.path) == contents(build(path, store_column=KEYS, max_bad_rows=1, workers=0).path)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_the_first_value_decides_the_kind_for_any_workers(workers, build, small_pieces):
    rows = [
        {"text": text, "v": None if n < 30 else 1.5 if n == 30 else "a"} for n, text in enumerate(random_texts(200))
    ]
    store = build(rows, store_column="v", max_bad_rows="all", workers=workers)
    assert listed(store, "v") == [None] * 30 + [1.5] and store.statistics["rows"]["bad"] == {"wrong_type": 169}


def test_what_no_column_can_hold_is_a_bad_row(build):
    store = build([{"text": "a", "v": v} for v in [[1], {"a": 1}, 2**64, 1, True]], store_column="v", max_bad_rows=4)
    assert listed(store, "v") == [1] and [reject["row"] for reject in rejects(store)] == [1, 2, 3, 5]


def test_each_sample_of_a_row_has_its_value(build):
    class Twice(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return ([[]] * 2, [[1], [2]]) if data["n"] % 2 else self.drop("even")

    assert listed(build(ROWS[:6], corpus=Twice, store_column="n"), "n") == [1, 1, 3, 3, 5, 5]


def test_tables_and_csv(build, tmp_path):
    pq.write_table(pa.table({"text": ["a", "b"], "s": np.float32([0.7, 0.65])}), tmp_path / "a.parquet")
    store = build(tmp_path / "a.parquet", store_column="s")
    assert store.column("s").dtype == np.float32 and listed(store, "s") == np.float32([0.7, 0.65]).tolist()
    assert len(tokenmill.select(store.path, tmp_path / "some", where="s >= 0.7", quiet=True)) == 1


def test_cells_of_csv_stay_strings_and_are_compared_as_they_spell(build, tmp_path):
    (tmp_path / "a.csv").write_text("text,s,code\na,0.5,02134\nb,,nan\nc,2,A1\n")
    store = build(tmp_path / "a.csv", store_column=["s", "code"], tokenize=False)
    assert listed(store, "s") == ["0.5", "", "2"] and listed(store, "code") == ["02134", "nan", "A1"]
    with pytest.raises(tokenmill.UsageError, match="holds 'A1', which is no number"):
        tokenmill.select(store.path, tmp_path / "some", where="code > 1", quiet=True)
    assert tokens(tokenmill.select(store.path, tmp_path / "some", where="s < 1", quiet=True)) == ["a"]
    assert tokens(build(store.path, where="s < 1", tokenize=False)) == ["a"]
    groups = json.loads(run("stats", store.path, "--by", "s:1.00", "--json").stdout)["groups"]
    assert [group["values"]["s"] for group in groups] == ["..1.00", "1.00..", None]


@pytest.mark.parametrize(("where", "expected"), [("v == a", "015"), ("v != a", "346"), ('v == "[]"', "2")])
def test_a_list_in_a_string_is_judged_alike_before_and_after(where, expected, build, tmp_path):
    rows = [{"text": str(n), "v": v} for n, v in enumerate(['["a"]', '[ "b", "a" ]', "[]", "[1]", "[x]", "a", "b"])]
    store = build(rows, store_column="v", tokenize=False, workers=0)
    assert tokens(tokenmill.select(store.path, tmp_path / "some", where=where, quiet=True)) == list(expected)
    assert tokens(build(rows, where=where, tokenize=False, workers=0)) == list(expected)


@pytest.mark.parametrize("scale", [1e-320, 1e307, math.inf])
def test_an_overview_of_extreme_numbers(scale, build):
    store = build([{"text": "a", "v": (n - 15.5) * scale} for n in range(30)], store_column="v", workers=0)
    groups = overview(StoreParts(store.path), "v")
    assert sum(group["samples"] for group in groups) == 30 and json.dumps(groups, allow_nan=False)


def test_a_string_with_few_values_costs_four_bytes(build):
    sizes = [file.stat().st_size for file in build(ROWS, store_column="lang").path.glob("column.*")]
    assert sum(sizes) < 4 * len(ROWS) + 100


def test_stores_with_other_columns_are_joined_with_nulls_but_not_with_other_kinds(build, tmp_path):
    with_n, without = build(ROWS[:2], store_column="n"), build(ROWS[2:4])
    merged = tokenmill.merge([without.path, with_n.path, without.path], tmp_path / "m", quiet=True)
    assert listed(merged, "n") == [None, None, 0, 1, None, None]
    with pytest.raises(tokenmill.TokenmillError, match=r"holds numbers in .* and strings in"):
        tokenmill.merge([with_n.path, build([{"text": "a", "n": "b"}], store_column="n").path], tmp_path / "x")


def test_a_join_does_not_hide_one_stores_sources_behind_the_column_of_another(build, tmp_path):
    with_column = build([{"text": "a", "source": "web"}], store_column="source")
    without = build(ROWS[:1], source_name="b")
    for join in (tokenmill.merge, partial(tokenmill.select, dedup=True)):
        with pytest.raises(tokenmill.TokenmillError, match=r"column 'source' of .* would hide the source"):
            join([with_column.path, without.path], tmp_path / "x")
    assert len(tokenmill.select(with_column.path, tmp_path / "new", dedup=True, against=without.path, quiet=True)) == 1
    cured = build(without.path, store_column="source")
    assert listed(tokenmill.merge([with_column.path, cured.path], tmp_path / "m", quiet=True), "source") == ["web", "b"]


def test_large_integers_are_not_rounded_to_meet_a_float(build, tmp_path):
    store = build([{"text": "a", "ns": 17 * 10**17 + n} for n in range(-2, 3)], store_column="ns")
    assert len(tokenmill.select(store.path, tmp_path / "late", where="ns > 1.7e18", quiet=True)) == 2
    assert [group["samples"] for group in breakdown(StoreParts(store.path), ["ns:1.7e18"])] == [2, 3]


def test_long_strings_are_read_a_few_at_a_time(build, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.writers.store.parts._COLUMN_BYTES_PER_STEP", 10_000)
    rows = [{"text": "a", "v": f"{n:1000}"} for n in range(50)]
    store = build(rows, store_column="v")
    assert max(map(len, StoreParts(store.path).parts[0].column_steps())) <= 10
    assert listed(tokenmill.merge(store.path, tmp_path / "m", quiet=True), "v") == [row["v"] for row in rows]


def test_the_report_tells_apart_values_that_begin_alike(build, tmp_path):
    store = build([{"text": "a", "v": "x" * 80 + end} for end in "aaab"], store_column="v")
    run("report", store.path, "-o", tmp_path / "report.html")
    assert all(bar in (tmp_path / "report.html").read_text() for bar in ["3 · 75.0%", "1 · 25.0%"])


def test_a_key_that_only_bad_rows_have_is_not_taken_for_a_misspelling(build):
    store = build([{"text": "a"}, {"text": 1, "v": 2}, [3]], store_column="v", max_bad_rows=2)
    assert listed(store, "v") == [None]


def test_a_key_that_no_row_or_no_store_has_and_a_damaged_column(build):
    with pytest.raises(tokenmill.TokenmillError, match="No row has the key 'scor' of --store-column"):
        build(ROWS, store_column="scor")
    store = build(ROWS, store_column="n")
    with pytest.raises(tokenmill.UsageError, match=r"no column 'm'\. It has: n, source, length"):
        store.column("m")
    with (store.path / "column.n.cells").open("r+b") as file:
        file.write(b"\3")
    for reading in (lambda: store.column("n"), lambda: tokenmill.verify(store.path)):
        with pytest.raises(tokenmill.TokenmillError, match="match its checksum"):
            reading()


@pytest.mark.heavy
def test_stats_and_the_report_by_two_keys(build, encode, tmp_path, small_pieces):
    store, samples, sizes = build(ROWS, store_column=KEYS, shards=2), Counter(), Counter()
    for row in ROWS:
        score = row["meta"]["score"]
        group = row["lang"], score and ["..0.25", "0.25..0.5", "0.5..", "0.5.."][math.floor(score * 4)]
        samples[group] += 1
        sizes[group] += len(encode(row["text"]))
    by = ["--by", "lang", "--by", "meta.score:0.25,0.5"]
    groups = json.loads(run("stats", store.path, *by, "--json").stdout)["groups"]
    found = {tuple(group["values"].values()): (group["samples"], group["tokens"]) for group in groups}
    assert found == {group: (samples[group], sizes[group]) for group in samples}
    assert f"{sizes['中文', '0.5..']:,}" in run("stats", store.path, *by).stdout
    assert "each key once" in run("stats", store.path, "--by", "n:1", "--by", "n:2", status=2).stderr
    run("report", store.path, "-o", tmp_path / "report.html", *by)
    assert all(word in (tmp_path / "report.html").read_text() for word in ["中文", "0.25..0.5"])
