"""Receipts, and exports that are written by several shards or processes."""

import json
import os
import shutil
import zlib

import numpy as np
import psutil
import pytest
from helpers import (
    documents,
    files_in,
    is_gone,
    litter_in,
    mostly_heavy,
    random_texts,
    run,
    started,
    wait_until,
    write_jsonl,
)

import tokenmill

SPLIT = {"train": 9, "val": 1}
EXPORTS = [
    {"format": "parquet", "seq_len": 50, "pack": "best-fit", "shuffle": True, "split": SPLIT},
    {"format": "flat", "tokens": 30_000},
    {"format": "scatter", "shuffle": True, "split": SPLIT},
    {"format": "megatron", "shuffle": True, "split": SPLIT},
    {"format": "nanotron", "seq_len": 50, "pack": "concat"},
    {"format": "llmc", "seq_len": 50, "pack": "best-fit"},
    {"format": "jsonl"},
]


@pytest.mark.heavy
@pytest.mark.parametrize("flags", mostly_heavy(EXPORTS))
def test_shards_and_workers_write_the_bytes_of_a_single_run(two_sources, tmp_path, small_steps, flags):
    def export(folder, **more):
        arguments = {"eos": True, "shards": 5, "workers": 1, "quiet": True, **flags, **more}
        return tokenmill.export(two_sources["b"], tmp_path / folder / "out", **arguments)

    export("single")
    expected = files_in(tmp_path / "single")
    (name,) = (name for name in expected if name.endswith("out.tokenmill.json"))
    receipt, usage = json.loads(expected[name]), ".out.tokenmill.json.usage"
    checksums = {name: {"bytes": len(data), "crc32": f"{zlib.crc32(data):08x}"} for name, data in expected.items()}
    assert {**receipt["outputs"], name: checksums[name], usage: receipt["usage"]["checksum"]} == checksums
    export("workers", workers=3)
    assert files_in(tmp_path / "workers") == expected

    export("shards", shards=8, seed=5, eos=False)  # an earlier export, of which nothing may stay
    earlier = files_in(tmp_path / "shards")
    for index in (2, 0, 0):
        assert export("shards", shard=(index, 3), workers=2)["receipt"] is None
    so_far = {name: data for name, data in files_in(tmp_path / "shards").items() if ".partial/" not in name}
    assert so_far == earlier
    for _ in range(2):
        assert export("shards", shard="1/3")["receipt"] == str(tmp_path / "shards" / name)
        assert sorted(path.relative_to(tmp_path / "shards") for path in (tmp_path / "shards").rglob("*")) == sorted(
            path.relative_to(tmp_path / "single") for path in (tmp_path / "single").rglob("*")
        )
        assert files_in(tmp_path / "shards") == expected


def test_shards_at_once_of_which_one_is_idle(two_sources, tmp_path):
    arguments = ["export", two_sources["a"].path, "--format", "megatron", "--shuffle", "--shards", 2]
    run(*arguments, "-o", tmp_path / "single/out")
    shards = [started(*arguments, "-o", tmp_path / "shards/out", "--shard", f"{index}/3") for index in range(3)]
    with shards[0] as first, shards[1] as second, shards[2] as third:
        assert [process.wait() for process in (first, second, third)] == [0, 0, 0]
    assert files_in(tmp_path / "shards") == files_in(tmp_path / "single")


def test_shards_of_two_exports_do_not_mix(two_sources, tmp_path):
    def export(**flags):
        return tokenmill.export(two_sources["b"], tmp_path / "out", "megatron", shuffle=True, quiet=True, **flags)

    assert export(shard="0/2")["paths"] == [str(tmp_path / f"out_000000.{end}") for end in ("bin", "idx")]
    for flags in [{"shard": "1/2", "seed": 1}, {"shard": "1/3", "shards": 2}]:
        with pytest.raises(tokenmill.TokenmillError, match="Give every shard the same command"):
            export(**flags)
    export(shards=2, seed=1)
    assert not litter_in(tmp_path)


def test_a_shard_checks_the_parts_that_it_reads(build, tmp_path):
    stores = [build(documents(random_texts(count))).path for count in (100, 20)]
    (stores[1] / "text").write_bytes(bytes((stores[1] / "text").stat().st_size))
    tokenmill.export(stores, tmp_path / "out", "megatron", shard="0/2", quiet=True)
    with pytest.raises(tokenmill.TokenmillError, match="text is damaged"):
        tokenmill.export(stores, tmp_path / "out", "megatron", shard="1/2", quiet=True)


@pytest.mark.parametrize("victim", ["worker", "parent"])
@pytest.mark.heavy
def test_a_kill_among_the_workers(two_sources, tmp_path, victim):
    flags = ["--format", "parquet", "--shards", 2, "--workers", 2, "--tokens", "300M"]
    with started("export", two_sources["a"].path, "-o", tmp_path / "out", *flags) as process:
        wait_until(lambda: len(list(tmp_path.glob(".*/new/out/*"))) == 2)
        workers = psutil.Process(process.pid).children()
        (workers[0] if victim == "worker" else process).kill()
        wait_until(lambda: all(map(is_gone, workers)))
        assert victim == "parent" or "was killed by SIGKILL" in process.communicate()[1]
    assert not list(tmp_path.glob("out*"))


def test_a_receipt_says_how_an_export_was_made(two_sources, tmp_path):
    a, b, _ = two_sources.values()
    flags = {"eos": True, "seed": 3, "tokens": "20k", "quiet": True}
    report = tokenmill.export({a: np.float32(0.7), b: 0.3}, tmp_path / "set", "nanotron", **flags)
    assert sorted(os.listdir(tmp_path)) == [".set.tokenmill.json.usage", "set", "set.tokenmill.json"]
    receipt = json.loads((tmp_path / "set.tokenmill.json").read_text())
    assert (receipt["tokenmill"], receipt["output_format"]) == (tokenmill.__version__, "nanotron")
    assert (receipt["dtype"], receipt["tokenizer"]["name"], receipt["splits"]) == ("uint16", "gpt2", report["splits"])
    assert (receipt["settings"]["seed"], receipt["settings"]["tokens"]) == (3, 20_000)
    assert [(store["path"], store["weight"]) for store in receipt["stores"]] == [(str(a.path), 0.7), (str(b.path), 0.3)]
    assert len({store["checksum"] for store in receipt["stores"]}) == 2


def test_a_receipt_in_a_folder_of_inputs_is_no_data(build, tmp_path):
    store = build([write_jsonl(tmp_path / "data/rows.jsonl", documents(["mill"]))])
    tokenmill.mix(store, receipt=tmp_path / "data/run.tokenmill.json", quiet=True)
    assert len(build(tmp_path / "data")) == 1


@pytest.mark.heavy
def test_show_traces_a_row_of_a_later_phase_after_a_move(build, tmp_path):
    rows = [{"text": text, "id": f"doc-{number}"} for number, text in enumerate(random_texts(300))]
    store = build(rows, id_key="id", output=tmp_path / "here/a.lazy")
    flags = {"eos": True, "seq_len": 100, "pack": "concat", "shuffle": True, "split": SPLIT, "tokens": 6000}
    first = tokenmill.export(store, tmp_path / "here/first", "flat", quiet=True, **flags)["receipt"]
    tokenmill.export(store, tmp_path / "here/out", "flat", after=first, quiet=True, **flags)
    os.remove(first)
    folder = shutil.move(tmp_path / "here", tmp_path / "there")
    for split, more in [("train", []), ("val", ["--split", "val"])]:
        (row,) = json.loads(run("show", "out.tokenmill.json", 2, "--json", *more, cwd=folder).stdout)
        assert row["tokens"] == np.fromfile(folder / f"out_{split}", np.uint16)[200:300].tolist()
        for origin in row["origins"]:
            assert origin["id"] == rows[origin["row"] - 1]["id"] and origin["store"] == str(folder / "a.lazy")
        whole = row["origins"][1:-1]
        assert all(origin["text"] == rows[origin["index"]]["text"] + "<|endoftext|>" for origin in whole)
    printed = run("show", "out.tokenmill.json", 2, "--split", "val", cwd=folder).stdout
    assert "Row 2: 100 tokens from" in printed and f"id {row['origins'][0]['id']}" in printed
    assert "There is no row 999" in run("show", "out.tokenmill.json", 999, cwd=folder, status=2).stderr
