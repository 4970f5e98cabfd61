"""Shards, read as one store or merged, against a single run."""

import gzip
import json
import os
import pickle
import random
import resource
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    SLOW_READER,
    contents,
    documents,
    jsonl,
    random_texts,
    rejects,
    run,
    started,
    tar,
    tokens,
    wait_until,
    write_jsonl,
)

import tokenmill
from tokenmill.core.resources import default_worker_count
from tokenmill.corpora import PromptReader
from tokenmill.workers.inputs import file_reading, pieces
from tokenmill.writers import LazyLoader
from tokenmill.writers.store import copying


class Drawing(PromptReader):
    def process_line(self, data, tokenizer, tokenize):
        if random.random() < 0.2:
            return self.drop("unlucky")
        return [[1]], [self.process_sample(data["text"], tokenizer, tokenize)], data["text"][0]


@pytest.fixture
def corpus(tmp_path, small_pieces, monkeypatch):
    """Files of every kind, with blank lines and bad rows."""
    monkeypatch.setattr(file_reading, "HEAD_BYTES", 3000)
    (folder := tmp_path / "corpus").mkdir()
    rows = documents(random_texts(400))
    lines = [b"\n" * (n % 7 == 0) + (b'{"broken\n' if n % 50 == 9 else jsonl([row])) for n, row in enumerate(rows)]
    (folder / "a.jsonl").write_bytes(b"".join(lines))
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(b"".join(lines[:150])))
    table = pa.Table.from_pylist([*rows, {"text": "x" * 9000}])
    pq.write_table(table, folder / "c.parquet", row_group_size=150, compression="none")
    (folder / "d.json").write_text(json.dumps(rows[:60]))
    (folder / "e.tar").write_bytes(tar({"one.jsonl": b"".join(lines[:20]), "README": b"no"}))
    write_jsonl(folder / "f.jsonl", rows[:2])
    return folder


def in_shards(build, source, output, count, **settings):
    for shard in random.Random(0).sample(range(count), count):
        build(source, output=output, shard=(shard, count), workers=1, **settings)
    return tokenmill.load(output)


@pytest.mark.parametrize("count", [7, *(pytest.param(count, marks=pytest.mark.heavy) for count in (1, 2, 23))])
def test_shards_are_a_single_run(build, corpus, tmp_path, count):
    settings = {"corpus": Drawing, "max_bad_rows": "all"}
    single, sharded = build(corpus, **settings), in_shards(build, corpus, tmp_path / "sharded", count, **settings)
    assert list(sharded) == list(pickle.loads(pickle.dumps(sharded))) == list(single)
    assert list(map(sharded.origin, range(len(sharded)))) == list(map(single.origin, range(len(single))))
    assert (sharded.statistics, sharded.lengths.tolist()) == (single.statistics, single.lengths.tolist())
    assert tokenmill.verify(sharded.path, deep=True, corpus=Drawing)
    assert contents(tokenmill.merge(sharded, tmp_path / "merged").path) == contents(single.path)
    for store in (single, sharded):
        flags = {
            "shuffle": True,
            "source": {"1": 1, "2": 2},
            "split": {"a": 1, "b": 1},
            "split_by": "text",
            "ignore_masks": True,
        }
        tokenmill.export(store, tmp_path / f"{store.path.name}.pkl", "pickle", **flags)
    assert (tmp_path / "sharded_b.pkl").read_bytes() == (tmp_path / f"{single.path.name}_b.pkl").read_bytes()


@pytest.mark.parametrize("name", ["a.jsonl", "c.parquet"])
def test_one_file_is_divided_evenly(build, corpus, tmp_path, name):
    store = in_shards(build, corpus / name, tmp_path / "out", 4, max_bad_rows="all")
    sizes = [tokenmill.load(part).statistics["text_bytes"] for part in (store.path / "parts").iterdir()]
    assert max(sizes) < 1.6 * min(sizes)


def test_a_stream_stays_whole_and_says_so(build, corpus, tmp_path, capsys):
    store = in_shards(build, corpus / "b.jsonl.gz", tmp_path / "out", 3, max_bad_rows="all", quiet=False)
    assert capsys.readouterr().err.count("b.jsonl.gz is read as a stream, and stays whole") == 2
    assert len(store) == 147 and tokenmill.verify(store.path) == 0
    assert "parts/*/rejects.jsonl" in run("stats", store.path).stdout


def test_a_bad_row_is_named_by_its_true_number_and_the_shard_resumes(build, corpus, tmp_path):
    single = build(corpus / "a.jsonl", max_bad_rows="all")
    with pytest.raises(tokenmill.TokenmillError) as failure:
        build(corpus / "a.jsonl", output=tmp_path / "out", shard="1/2")
    assert any(f"row {row['row']} is bad" in str(failure.value) for row in rejects(single)[4:])
    assert "is bad (invalid_json)" in run("status", tmp_path / "out").stdout
    sharded = in_shards(build, corpus / "a.jsonl", tmp_path / "out", 2, max_bad_rows="all")
    assert contents(tokenmill.merge(sharded, tmp_path / "merged").path) == contents(single.path)


@pytest.mark.heavy
def test_parts_that_do_not_make_a_whole_are_named(build, corpus, tmp_path):
    source, out = corpus / "c.parquet", tmp_path / "out.lazy"

    def refusal():
        with pytest.raises(tokenmill.TokenmillError) as failure:
            tokenmill.load(out)
        return str(failure.value)

    build(source, output=out, shard="0/3")
    assert "1-of-3 is missing" in refusal()
    with pytest.raises(tokenmill.TokenmillError):
        build(source, output=out, shard="1/3", text_key="absent")
    assert "1-of-3 is unfinished" in refusal()
    build(source, output=out, shard="1/3")
    build(source, output=out, shard="2/3", min_tokens=3)
    assert "1-of-3 and 2-of-3" in refusal() and "--min-tokens" in refusal()
    build([source, corpus / "f.jsonl"], output=out, shard="2/3", overwrite=True)
    assert "the inputs have changed" in refusal()
    build(source, output=out, shard="2/3", overwrite=True)
    assert len(tokenmill.load(out)) == 401
    with pytest.raises(tokenmill.TokenmillError, match="tokenmill merge"):
        LazyLoader(out, "text", is_array=True)


@pytest.mark.parametrize("difference", ["tokenizer", "reader's code", "input"])
def test_parts_of_different_builds_are_refused(difference, build, corpus, tmp_path, sentencepiece_model):
    source, settings = corpus / "a.jsonl", {"output": tmp_path / "out", "corpus": Drawing, "max_bad_rows": "all"}
    build(source, shard="0/2", **settings)
    if difference == "tokenizer":
        settings["tokenizer"] = sentencepiece_model
    elif difference == "reader's code":
        settings["corpus"] = type("Drawing", (Drawing,), {"reserve_punct": True})
    else:
        source.write_bytes(source.read_bytes().replace(b"mill", b"hill"))
    build(source, shard="1/2", **settings)
    with pytest.raises(tokenmill.TokenmillError, match=f"(?s)do not match.*{difference}"):
        tokenmill.load(tmp_path / "out")


@pytest.mark.heavy
def test_shards_that_cut_the_input_in_different_ways_do_not_join(build, corpus, tmp_path, monkeypatch):
    source, settings = corpus / "a.jsonl", {"corpus": Drawing, "max_bad_rows": "all"}
    build(source, output=tmp_path / "out", shard="0/2", **settings)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 7000)  # as a later release might
    with pytest.raises(tokenmill.TokenmillError, match="begun under other rules"):
        build(source, output=tmp_path / "out", shard="1/2", **settings)

    elsewhere = build(source, output=tmp_path / "elsewhere", shard="1/2", **settings)
    shutil.copytree(elsewhere.path, tmp_path / "out/parts/1-of-2")
    with pytest.raises(tokenmill.TokenmillError, match="cut into pieces by another rule"):
        tokenmill.load(tmp_path / "out")


def test_a_shard_whose_range_has_moved_does_not_resume(build, corpus, tmp_path):
    inputs = [corpus / "f.jsonl", corpus / "a.jsonl"]
    with pytest.raises(tokenmill.TokenmillError, match="is bad"):
        build(inputs, output=tmp_path / "out", shard="1/2")
    write_jsonl(inputs[0], documents(random_texts(60)))
    with pytest.raises(tokenmill.TokenmillError, match="Cannot resume"):
        build(inputs, output=tmp_path / "out", shard="1/2", max_bad_rows="all")


def test_a_forced_resume_in_a_later_shard_is_placed_in_the_whole_store(build, tmp_path, small_pieces, monkeypatch):
    class Reader(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return [""], [data["text"] if data["n"] != 350 else None]

    monkeypatch.setattr(file_reading, "HEAD_BYTES", 3000)
    rows = [{"text": text, "n": n} for n, text in enumerate(random_texts(400))]
    settings = {"output": tmp_path / "out", "tokenize": False}
    build(rows, shard="0/2", corpus=Reader, **settings)
    with pytest.raises(tokenmill.TokenmillError, match="row 351 is bad"):
        build(rows, shard="1/2", corpus=Reader, **settings)
    mended = type("Reader", (PromptReader,), {"process_line": lambda *_: ([""], ["mended"])})
    build(rows, shard="1/2", corpus=mended, force_resume=True, **settings)
    store = tokenmill.load(tmp_path / "out")
    (forced,) = store.manifest["forced_resumes"]
    assert forced["sample"] == forced["row"] - 1 == tokens(store).index("mended") > 300


@pytest.mark.heavy
def test_one_layout_replaces_another_only_when_told_to(build, corpus, tmp_path):
    source, out = corpus / "f.jsonl", tmp_path / "out"
    for earlier, later in [(None, 2), (2, 3), (3, None)]:
        for shard in range(earlier or 1):
            build(source, output=out, shard=earlier and (shard, earlier))
        with pytest.raises(tokenmill.TokenmillError, match="--overwrite"):
            build(source, output=out, shard=later and (0, later))
        for shard in range(later or 1):
            build(source, output=out, shard=later and (shard, later), overwrite=True)
        assert len(tokenmill.load(out)) == 2 and (out / "parts").exists() == bool(later) != (out / "text").exists()
    write_jsonl(tmp_path / "mine/parts/0-of-2/text", documents(["a"]))
    (tmp_path / "mine/parts/1-of-2").mkdir()
    with pytest.raises(tokenmill.TokenmillError, match="other things"):
        build(source, output=tmp_path / "mine", shard="0/2", overwrite=True)


@pytest.mark.heavy
def test_shards_may_all_overwrite_at_once(build, corpus, tmp_path):
    source, out = corpus / "f.jsonl", tmp_path / "out"
    for count in (12, 11, None, 12, 10, None, 12):
        flags = {"output": out, "overwrite": True, "tokenizer": None, "tokenize": False, "workers": 1}
        children = []
        for shard in range(count or 1):
            if not (child := os.fork()):
                try:
                    build(source, shard=count and (shard, count), **flags)
                    os._exit(0)
                finally:
                    os._exit(1)
            children.append(child)
        assert not any([os.waitpid(child, 0)[1] for child in children])  # noqa: C419
        assert len(tokenmill.load(out)) == 2


@pytest.mark.heavy
def test_a_mended_reader_and_an_idle_shard_do_not_spoil_the_whole(build, corpus, tmp_path):
    Mended = type("Drawing", (Drawing,), {"reserve_punct": True})

    build(corpus / "c.parquet", output=tmp_path / "out", shard="0/2", corpus=Drawing)
    assert len(build(corpus / "c.parquet", output=tmp_path / "out", shard="1/2", corpus=Mended, force_resume=True))
    assert tokenmill.load(tmp_path / "out").statistics["rows"]["read"] == 401

    assert not len(build(corpus / "f.jsonl", output=tmp_path / "idle", shard="0/3", text_key="absent"))
    for shard in (1, 2):
        build(corpus / "f.jsonl", output=tmp_path / "idle", shard=(shard, 3))
    assert contents(tokenmill.merge(tmp_path / "idle", tmp_path / "merged").path) == contents(
        build(corpus / "f.jsonl").path
    )


@pytest.mark.parametrize("shard", ["2/2", "1", "-1/2", "0/0"])
def test_wrong_shards(build, shard):
    with pytest.raises(ValueError, match="I from 0 to N - 1"):
        build(documents(["a"]), shard=shard)


def test_shards_that_keep_nothing_are_no_success(build, corpus, tmp_path):
    with pytest.raises(tokenmill.TokenmillError, match=r"No shard .* kept a sample"):
        in_shards(build, corpus / "f.jsonl", tmp_path / "out", 2, min_tokens=10_000)


@pytest.mark.heavy
def test_more_parts_than_descriptors(build, corpus, tmp_path):
    store = in_shards(build, corpus / "c.parquet", tmp_path / "out", 16)
    program = f"import tokenmill; print(sum(len(sample['tokens']) for sample in tokenmill.load({str(store.path)!r})))"

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))

    assert int(subprocess.check_output([sys.executable, "-c", program], preexec_fn=limit)) == store.statistics["tokens"]


def test_unrelated_stores_are_joined(build, corpus, tmp_path, sentencepiece_model):
    first, second = (
        build(corpus / "f.jsonl", dtype="uint16"),
        build(corpus / "a.jsonl", corpus=Drawing, max_bad_rows="all"),
    )
    run("merge", first.path, second.path, "-o", tmp_path / "both")
    both = tokenmill.load(tmp_path / "both")
    assert list(both) == [*first, *second] and both.origin(-1) == second.origin(-1)
    assert rejects(both) == [{**row, "input": 1} for row in rejects(second)]
    assert both.statistics["sources"] == {**first.statistics["sources"], **second.statistics["sources"]}
    assert tokenmill.verify(both.path) == 0
    with pytest.raises(tokenmill.TokenmillError, match="--corpus was 'several corpora'"):
        build(corpus / "d.json", output=both.path, append=True)

    keyed = build([{"key": ["a"], "content": ["b"]}], corpus="wikipedia-key")
    for stores, output, message in [
        ([first, build(corpus / "f.jsonl", tokenizer=sentencepiece_model)], "new", "different tokenizers"),
        ([first, keyed], "new", "one has prompts"),
        ([first], "both", "with --overwrite"),
        ([both], "both", "which is to be read"),
    ]:
        with pytest.raises(tokenmill.TokenmillError, match=message):
            tokenmill.merge(stores, tmp_path / output)
    with (second.path / "text").open("r+b") as file:
        file.write(b"\xff")
    with pytest.raises(tokenmill.TokenmillError, match="does not match its checksum"):
        tokenmill.merge(second, tmp_path / "new")


@pytest.mark.heavy
def test_a_merge_survives_a_kill_at_any_step(build, corpus, tmp_path, monkeypatch):
    sharded = in_shards(build, corpus, tmp_path / "out", 3, max_bad_rows="all")
    expected = contents(tokenmill.merge(sharded, tmp_path / "clean").path)
    monkeypatch.setattr(copying, "CHECKPOINT_INTERVAL_S", 0)
    for steps in range(1, 60, 5):
        shutil.rmtree(tmp_path / "merged", ignore_errors=True)
        if not (child := os.fork()):
            left, fsync = iter(range(steps)), os.fsync
            os.fsync = lambda file, left=left, fsync=fsync: fsync(file) if next(left, None) is not None else os._exit(9)
            try:
                tokenmill.merge(sharded, tmp_path / "merged", quiet=True)
            finally:
                os._exit(0)
        was_killed = os.waitpid(child, 0)[1] != 0
        assert was_killed != (tmp_path / "merged/manifest.json").exists()
        assert contents(tokenmill.merge(sharded, tmp_path / "merged", quiet=True).path) == expected
    assert not was_killed


@pytest.mark.heavy
def test_the_status_of_a_local_build(tmp_path, gpt2):
    (tmp_path / "reader.py").write_text(SLOW_READER)
    write_jsonl(tmp_path / "rows.jsonl", documents(["a"]))
    arguments = ["build", "rows.jsonl", "-o", "out", "-t", "gpt2", "--corpus", "reader.py:Slow"]

    def state():
        (status,) = json.loads(run("status", tmp_path / "out", "--json").stdout)
        return status["state"]

    (tmp_path / "hold").touch()
    with started(*arguments, cwd=tmp_path):
        wait_until(lambda: list(tmp_path.glob("held-*")))
        assert state() == "running"
    assert state() == "stopped"
    (tmp_path / "hold").unlink()
    run(*arguments, cwd=tmp_path)
    assert state() == "finished" and tokens(tokenmill.load(tmp_path / "out")) == [[64]]


def test_workers_follow_the_allocation(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert default_worker_count() == 1
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "64")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "600")
    assert default_worker_count() == 1


@pytest.mark.heavy
def test_a_dry_run_needs_no_slurm_and_writes_nothing(tmp_path, gpt2):
    write_jsonl(tmp_path / "it's.jsonl", documents(["a"]))
    flags = [
        "--tasks",
        1500,
        "-p",
        "build",
        "--max-running",
        9,
        "--dry-run",
        "build",
        "it's.jsonl",
        "-o",
        "out",
        "-t",
        "gpt2",
        "--text-key",
        "$(a) b",
    ]
    script = run("submit", *flags, cwd=tmp_path, env={**os.environ, "PATH": ""}).stdout
    assert (
        "'--text-key=$(a) b'" in script
        and "sbatch -p build --array=0-1000%9 " in script
        and "--array=0-498%9 " in script
    )
    assert os.listdir(tmp_path) == ["it's.jsonl"]
    assert "does not exist" in run("submit", *flags, "absent.jsonl", cwd=tmp_path, status=1).stderr
