"""A selection in shards, or after a stop, is the one that a single run makes."""

import itertools
import json
import os
import signal
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from helpers import contents, disturbed, documents, litter_in, mostly_heavy, run, started, wait_until
from selections import assert_adds_up, everything, prose

import tokenmill
from tokenmill.curation.passes import Passes
from tokenmill.writers.disk import publishing
from tokenmill.writers.store import copying


@pytest.fixture
def settings(stores, build, tmp_path):
    (tmp_path / "ids").write_text("0-7\n1-9\nnone")
    old = tokenmill.select(stores[1], tmp_path / "old", keep=np.arange(len(stores[1])) < 5, quiet=True)
    return {"dedup": True, "near_dedup": 0.8, "drop_ids": tmp_path / "ids", "against": old, "workers": 0}


@pytest.fixture
def in_shards(select, monkeypatch):
    """Runs each shard in turn until the store is finished."""
    monkeypatch.setattr(publishing, "PATIENCE_S", 0)

    def in_shards(stores, count, name="sharded", **settings):
        runs = (select(stores, name, shard=(shard, count), **settings) for _ in range(4) for shard in range(count))
        return next(store for store in runs if store is not None)

    return in_shards


@pytest.mark.parametrize("count", mostly_heavy([3, 1, 7]))
def test_any_number_of_shards(count, stores, settings, select, in_shards, small_steps, tmp_path):
    whole, store = select(stores, **settings), in_shards(stores, count, **settings)
    assert everything(store) == everything(whole) and store.statistics == whole.statistics
    assert_adds_up(store)
    assert (
        contents(tokenmill.merge(store, tmp_path / "merged", quiet=True).path)[1]["inputs"] == whole.manifest["inputs"]
    )
    for name in ("text", "origins", "removed.jsonl", "rejects.jsonl"):
        assert (tmp_path / "merged" / name).read_bytes() == (whole.path / name).read_bytes()
    assert [path.name for path in store.path.iterdir()] == ["parts"]
    assert len(list(store.path.glob("parts/*/text.len.pkl"))) == count
    assert everything(select(store, "again", dedup=True)) == everything(whole)


@pytest.mark.parametrize("keep", mostly_heavy([[False, False, True], [True, True, True], [True, False, False]]))
def test_more_shards_than_samples(keep, build, select, in_shards):
    source = build(documents([prose(500, 0), "b", "c"]))
    whole, store = select(source, keep=keep), in_shards(source, 5, keep=keep, workers=0)
    assert everything(store) == everything(whole) and store.manifest["selections"] == whole.manifest["selections"]
    assert tokenmill.verify(store.path, deep=True) and store.statistics == whole.statistics


def test_a_store_stays_until_all_shards_have_made_its_successor(build, select, in_shards, tmp_path):
    source, settings = build(documents("aabc")), {"keep": [True, False, False, False], "workers": 0}
    before = everything(in_shards(source, 2, "selected", dedup=True, workers=0))
    with pytest.raises(tokenmill.TokenmillError, match="--overwrite"):
        select(source, shard="0/3", **settings)
    assert select(source, shard="0/3", overwrite=True, **settings) is None
    assert everything(tokenmill.load(tmp_path / "selected")) == before
    with pytest.raises(tokenmill.TokenmillError, match="begun in 3 shards"):
        select(source, shard="0/2", **settings)
    with pytest.raises(tokenmill.TokenmillError, match="Shards 1-2 of 3 have not finished the pass check"):
        select(source, shard="0/3", only_pass="judge", **settings)
    assert len(in_shards(source, 3, "selected", overwrite=True, **settings)) == 1
    assert len(select(source, shard="0/3", overwrite=True, **settings)) == 1
    with pytest.raises(tokenmill.TokenmillError, match="No sample would be left"):
        in_shards(source, 2, "selected", keep=[False] * 4, overwrite=True, workers=0)
    assert len(tokenmill.load(tmp_path / "selected")) == 1 and not litter_in(tmp_path)


@pytest.mark.heavy
def test_shards_that_run_together_wait_for_each_other(build, select, tmp_path):
    source = build(documents(prose(50, seed % 700) for seed in range(1000)))
    with ExitStack() as stack:
        command = ["select", source.path, "-o", tmp_path / "out", "--near-dedup", 0.8, "--shard"]
        assert [each.wait() for each in [stack.enter_context(started(*command, f"{n}/3")) for n in range(3)]] == [0] * 3
    assert everything(tokenmill.load(tmp_path / "out")) == everything(select(source, near_dedup=0.8))


@pytest.mark.heavy
@pytest.mark.parametrize("count", [None, 2])
@pytest.mark.parametrize("replaces", [False, True])
def test_a_kill_at_any_checkpoint(count, replaces, stores, settings, select, in_shards, small_steps, monkeypatch):
    monkeypatch.setattr(copying, "CHECKPOINT_INTERVAL_S", 0)
    expected = select(stores, **settings)

    def work(name):
        own = settings | {"overwrite": replaces}
        return in_shards(stores, count, name, **own) if count else select(stores, name, **own)

    for rename in itertools.count(step=1 + 2 * replaces):  # a swap has many
        name = f"killed-{rename}"
        if replaces:
            select(stores, name, dedup=True, workers=0)
        status = disturbed(lambda: work(name), rename, lambda: os.kill(os.getpid(), signal.SIGKILL))  # noqa: B023
        store = work(name)
        assert everything(store) == everything(expected) and store.statistics == expected.statistics
        tokenmill.verify(store.path)
        if status == 0:
            assert rename > 5
            break


def test_finished_work_is_not_done_again(stores, settings, select, small_steps, monkeypatch):
    expected, calls = contents(select(stores, "whole", **settings).path), []
    monkeypatch.setattr(copying, "CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr("tokenmill.curation.passes._WORK_PER_CHECKPOINT", 0)

    def failing_at_times(name, method):
        def call(self, task, **more):
            calls.append((name, (task if name == "judge" else task[0]).start))
            if len(calls) % 9 == 0:
                calls.pop()
                calls.append(None)
                raise KeyboardInterrupt
            return method(self, task, **more)

        return call

    for name in ("judge", "copy"):
        monkeypatch.setattr(Passes, name, failing_at_times(name, getattr(Passes, name)))
    store = None
    while store is None:
        with suppress(KeyboardInterrupt):
            store = select(stores, **settings)
    done = list(filter(None, calls))
    assert contents(store.path) == expected and len(set(done)) == len(done) < len(calls) - 3


@pytest.mark.heavy
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_leaves_nothing_that_opens_and_the_same_command_finishes(number, build, select, tmp_path):
    (tmp_path / "rows.txt").write_text("".join(f"{n % 200_000}\n" for n in range(400_000)))
    source, out = build(tmp_path / "rows.txt", tokenize=False), tmp_path / "out"
    command = ["select", source.path, "-o", out, "--dedup", "--workers", 1]
    with started(*command) as process:
        wait_until((out / "removed.jsonl").exists)
        os.killpg(process.pid, number)
        process.wait()
    with pytest.raises(tokenmill.TokenmillError, match="not finished"):
        tokenmill.load(out)
    assert [(each["state"], each["current_pass"]) for each in json.loads(run("status", out, "--json").stdout)] == [
        ("stopped", "copy")
    ]
    assert "in its pass copy" in run(*command).stderr
    assert contents(out) == contents(select(source, dedup=True).path)
