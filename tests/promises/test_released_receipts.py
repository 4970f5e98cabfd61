"""A store, a selection and a receipt that 3d5db05 wrote, with these commands:

tokenmill build rows.jsonl -o store -t tokenizer.json --id-key id --source-key from
tokenmill select store -o selection --dedup --drop-ids takedown.txt
tokenmill export selection -o first --format flat --eos-token 0 --shuffle --tokens 12 --shards 2
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, run, tokens, write_jsonl

import tokenmill

IDS = [[1 + row % 3, 1 + row % 9 // 3] for row in range(12)]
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
