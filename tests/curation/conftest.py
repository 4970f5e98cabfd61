import pytest
from helpers import write_jsonl
from selections import Answers, random_rows

import tokenmill
from tokenmill.curation import passes, spill, stock


@pytest.fixture
def small_steps(monkeypatch):
    """Many steps, buckets and spills from few samples."""
    monkeypatch.setattr(stock, "TOKENS_PER_STEP", 1000)
    monkeypatch.setattr(spill, "HELD_RECORDS", 20)
    monkeypatch.setattr(passes, "KEYS_PER_BUCKET", 70)


@pytest.fixture
def select(tmp_path):
    def select(stores, name="selected", **settings):
        return tokenmill.select(stores, tmp_path / name, **{"quiet": True, "workers": 2, **settings})

    return select


@pytest.fixture
def stores(build, tmp_path, small_pieces):
    files = [write_jsonl(tmp_path / f"{seed}.jsonl", [*random_rows(seed), "bad"]) for seed in range(2)]
    settings = {"corpus": Answers, "id_key": "id", "max_bad_rows": 1}
    return [build(files[0], shards=3, dtype="uint16", **settings), build(files[1], **settings)]
