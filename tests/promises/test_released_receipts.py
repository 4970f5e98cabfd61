"""A store, a selection and receipts that 3d5db05 wrote, with these commands:

tokenmill build rows.jsonl -o store -t tokenizer.json --id-key id --source-key from
tokenmill select store -o selection --dedup --drop-ids takedown.txt
tokenmill export selection -o first --format flat --eos-token 0 --shuffle --tokens 12 --shards 2

It wrote one.json and then two.json as mixes of `MIX`, and their rows are in mixed_rows.json.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, run, tokens, write_jsonl

import tokenmill

IDS = [[1 + row % 3, 1 + row % 9 // 3] for row in range(12)]
MIX = {"seq_len": 4, "pack": "concat", "shuffle": True, "eos_token": 0, "tokens": 12}
SELECTED = [0, *range(2, 9), 10]  # row 1 is taken down, so its copy in row 10 is no duplicate


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stores/3d5db05", tmp_path / "copy"))


def exported_rows(prefix):
    files = sorted(Path().glob(f"{prefix}_*.bin"))
    return np.concatenate([np.fromfile(path, np.uint16) for path in files]).reshape(-1, 3).tolist()


@pytest.mark.parametrize(("name", "rows"), [("store", range(12)), ("selection", SELECTED)])
def test_a_store_opens_whole(name, rows):
    store = tokenmill.load(name)
    assert tokens(store) == [IDS[row] for row in rows]
    found = [(store.id(index), *store.origin(index)[:3]) for index in range(len(store))]
    assert found == [(f"doc-{row}", "ab"[row % 2], "rows.jsonl", row + 1) for row in rows]
    assert tokenmill.verify(name, deep=True)


def test_the_store_takes_an_append():
    more = write_jsonl(Path("more.jsonl"), [{"id": "new", "from": "c", "text": "flour"}])
    settings = {"id_key": "id", "source_key": "from", "append": True}
    assert tokens(tokenmill.build(["rows.jsonl", more], "store", "tokenizer.json", **settings)) == [*IDS, [3]]


def test_the_receipt_shows_its_rows_and_serves_as_a_phase():
    first = exported_rows("first")
    assert [
        row["tokens"] for row in json.loads(run("show", "first.tokenmill.json", *range(4), "--json").stdout)
    ] == first
    tokenmill.export("selection", "second", "flat", eos_token=0, shards=1, after="first.tokenmill.json")
    assert sorted(first + exported_rows("second")) == sorted([*IDS[row], 0] for row in SELECTED)


def joined(rows):
    return [int(token) for row in rows for token in row]


def test_a_run_that_was_begun_is_refused_and_goes_on_with_the_cure():
    written = json.loads(Path("mixed_rows.json").read_text())
    for receipt, rows in written.items():
        assert [row["tokens"] for row in json.loads(run("show", receipt, 0, 1, 2, "--json").stdout)] == rows
    with pytest.raises(tokenmill.TokenmillError, match=r"go on with after='two.json', after_row="):
        tokenmill.mix("selection", **MIX, after="one.json", receipt="two.json")
    rest = tokenmill.mix("selection", eos_token=0, after="two.json", after_row=1)
    seen = [*written["one.json"], written["two.json"][0], *(row["input_ids"] for row in rest)]
    assert sorted(joined(seen)) == sorted(joined([*IDS[row], 0] for row in SELECTED))


def test_a_receipt_of_version_2_serves_without_its_store():
    """It is of the selection, packed in its own order into rows of 4 with the end token 0."""
    rest = tokenmill.mix("selection", eos_token=0, after=ROOT / "tests/stores/receipt-version-2/mix.json", after_row=2)
    assert joined(row["input_ids"] for row in rest) == joined([*IDS[row], 0] for row in SELECTED)[8:]
