"""`tokenmill.mix` against the export that it stands for, and its plan on the disk."""

import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import BOS, EOT, documents, files_in, mounted, parquet_rows, random_texts, run, write_jsonl
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS

import tokenmill

PACKED = {"eos": True, "seq_len": 64, "pack": "concat", "shuffle": True, "quiet": True}


def ids_of(rows):
    return [row["input_ids"].tolist() for row in rows]


@settings(max_examples=25)
@given(**LAYOUTS, tokens=st.none() | st.integers(500, 5000))
def test_each_row_is_the_exports(stores, tmp_path, bos, eos, seq_len, pack, overflow, shuffle, tokens):
    pack, overflow = (pack, overflow) if seq_len else (None, "split")
    flags = {"seq_len": seq_len, "pack": pack, "overflow": overflow, "shuffle": shuffle, "tokens": tokens}
    flags |= {"bos_token": BOS if bos else None, "eos": eos, "format": "parquet", "quiet": True}
    assume(pack != "concat" or overflow == "split")
    report = tokenmill.export(stores, tmp_path / "out.parquet", **flags)
    exported = parquet_rows(tmp_path / "out.parquet")
    joined, apart = (tokenmill.mix(stores, separate_documents=each, **flags) for each in (False, True))
    assert len(joined) == len(exported) and joined.account == report["splits"][0]
    for index, (expected, one, other) in enumerate(zip(exported, joined, apart, strict=True)):
        assert one["input_ids"].tolist() == other["input_ids"].tolist() == expected["input_ids"]
        assert one["labels"].tolist() == expected["labels"]
        assert one["position_ids"].tolist() == list(range(len(expected["labels"])))
        positions = [position for length in expected["seq_lengths"] for position in range(length)]
        assert other["position_ids"].tolist() == positions
        assert other["labels"].tolist() == np.where(positions, expected["labels"], -100).tolist()
        assert [origin["length"] for origin in apart.origins(index)] == expected["seq_lengths"]


@pytest.mark.parametrize(("format", "header"), [("flat", 0), ("llmc", 512)])
def test_padding_and_a_leading_end_token(stores, tmp_path, format, header):
    flags = {"eos": True, "seq_len": 50, "pack": "best-fit", "overflow": "split", "shuffle": True, "quiet": True}
    tokenmill.export(stores, tmp_path / "out.bin", format, ignore_masks=True, **flags)
    rows = tokenmill.mix(stores, format=format, **flags)
    assert ids_of(rows) == np.fromfile(tmp_path / "out.bin", np.uint16)[header:].reshape(-1, 50).tolist()
    sizes = [sum(origin["length"] for origin in rows.origins(index)) for index in range(len(rows))]
    assert min(sizes) < 50 and {len(row["labels"]) for row in tokenmill.mix(stores, **flags)} == {50}
    for row, size in zip(rows, sizes, strict=True):
        assert set(row["labels"][size:]) <= {-100} and row["position_ids"][size:].tolist() == list(range(50 - size))


def test_origins_lead_to_the_rows_of_the_input(tmp_path, gpt2, encode, small_pieces):
    texts = {name: random_texts(80, seed) for seed, name in enumerate("ab")}
    for name, own in texts.items():
        path = write_jsonl(tmp_path / f"{name}.jsonl", [{"text": t, "id": f"{name}{n}"} for n, t in enumerate(own)])
        tokenmill.build(path, tmp_path / name, gpt2, id_key="id", source_name=name, shards=2, quiet=True)
    rows = tokenmill.mix({tmp_path / "a": 1, tmp_path / "b": 2}, **PACKED)
    for index in range(-len(rows), 0):
        found = []
        for origin in rows.origins(index):
            name, number = origin["source"], origin["row"] - 1
            assert (origin["store"], origin["file"]) == (str(tmp_path / name), str(tmp_path / f"{name}.jsonl"))
            assert (origin["index"], origin["id"]) == (number, f"{name}{number}")
            found += [*encode(texts[name][number]), EOT][origin["start"] :][: origin["length"]]
        assert rows[np.int64(index)]["input_ids"].tolist() == found
    with pytest.raises(IndexError):
        rows[len(rows)]


def test_each_split_is_a_mix(two_sources, export):
    flags = {"split": {"train": 9, "val": 1}, "shuffle": True}
    splits = tokenmill.mix(two_sources["a"], quiet=True, **flags)
    copies = pickle.loads(pickle.dumps(splits))
    assert {name: ids_of(rows) for name, rows in copies.items()} == export(two_sources["a"], **flags)[0]


@given(size=st.sampled_from([4, 12]), stop=st.integers(0, 20), ranks=st.tuples(*[st.sampled_from([1, 2, 4])] * 2))
def test_a_step_has_the_same_rows_on_any_number_of_ranks(two_sources, size, stop, ranks):
    rows = tokenmill.mix(two_sources["b"], quiet=True)

    def global_batches(step, world_size):
        own = [rows.batches(size, step, rank, world_size) for rank in range(world_size)]
        assert {len(batches) for batches in own} == {300 // size - step}
        return [[index for batch in batches for index in batch] for batches in zip(*own, strict=True)]

    found = global_batches(0, ranks[0])[:stop] + global_batches(stop, ranks[1])
    assert found == np.arange(300).reshape(-1, size).tolist()


@pytest.mark.parametrize("arguments", [(6, 0, 0, 4), (4, 0, 2, 2), (0,), (4, 76), (4, -1), (301,)])
def test_batches_that_cannot_be(two_sources, arguments):
    with pytest.raises(tokenmill.UsageError):
        tokenmill.mix(two_sources["b"], quiet=True).batches(*arguments)


def test_ranks_that_start_together_make_one_plan(two_sources, tmp_path):
    flags = {**PACKED, "quiet": False, "tokens": "20M", "max_repeats": 999}
    script = f"""if True:
        import sys, tokenmill.api
        print(flush=True), sys.stdin.read()
        rows = tokenmill.mix({str(two_sources["a"].path)!r}, plan_folder="plans", receipt="run/r.json", **{flags})
        print(len(rows), rows[-1]["input_ids"].tolist())"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    ranks = [subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, text=True, **pipes) for _ in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.close()
    printed, said = ([getattr(rank, pipe).read() for rank in ranks] for pipe in ("stdout", "stderr"))
    assert [rank.wait() for rank in ranks] == [0, 0, 0], said
    assert len(set(printed)) == 1 and sum("The plan is kept in" in each for each in said) == 1
    assert os.listdir(tmp_path / "run") == [".r.json.usage", "r.json"]


def test_a_maker_that_is_killed_leaves_no_plan_and_no_litter(two_sources, tmp_path):
    def killed_before_the_move():
        sys.addaudithook(lambda event, paths: event == "os.rename" and "starts" in str(paths[0]) and os._exit(9))
        tokenmill.mix(two_sources["a"], plan_folder=tmp_path, **PACKED)

    (maker := multiprocessing.get_context("fork").Process(target=killed_before_the_move)).start()
    maker.join()
    assert maker.exitcode == 9 and len(list(tmp_path.glob("*/.partial"))) == 1
    rows = tokenmill.mix(two_sources["a"], plan_folder=tmp_path, **PACKED)
    assert list(tmp_path.iterdir()) == [rows.plan_path] and not list(tmp_path.rglob(".*"))


def test_a_changed_store_is_noticed(build, tmp_path, encode):
    path, receipt = build(documents(["the mill"])).path, tmp_path / "run.json"
    unread, in_use = (tokenmill.mix(path, receipt=receipt, quiet=True) for _ in range(2))
    assert ids_of(in_use) == [encode("the mill")]
    build(documents(["the wheel"]), output=path, overwrite=True)
    assert ids_of(tokenmill.mix(path, quiet=True)) == [encode("the wheel")]
    assert ids_of(in_use) == [encode("the mill")]
    for attempt in [
        lambda: unread[0],
        lambda: in_use.origins(0),
        lambda: pickle.loads(pickle.dumps(in_use)),
        lambda: tokenmill.mix(path, receipt=receipt, quiet=True),
    ]:
        with pytest.raises(tokenmill.TokenmillError, match="changed"):
            attempt()


def test_a_receipt_holds_a_run_to_its_settings(two_sources, tmp_path):
    rows = tokenmill.mix(two_sources["b"], receipt=tmp_path / "run.json", **PACKED)
    (shown,) = json.loads(run("show", tmp_path / "run.json", 5, "--json").stdout)
    assert shown["tokens"] == rows[5]["input_ids"].tolist()
    with pytest.raises(tokenmill.TokenmillError, match="it had other settings"):
        tokenmill.mix(two_sources["b"], receipt=tmp_path / "run.json", seed=1, **PACKED)
    with pytest.raises(tokenmill.TokenmillError, match="it had separate_documents=True"):
        tokenmill.mix(two_sources["b"], receipt=tmp_path / "run.json", separate_documents=False, **PACKED)


def test_a_damaged_store_gets_no_plan(build):
    path = build(documents(["the mill"])).path
    (path / "text").write_bytes(bytes(8))
    with pytest.raises(tokenmill.TokenmillError, match="text does not match its checksum"):
        tokenmill.mix(path)


def test_a_read_only_store(two_sources, tmp_path):
    shutil.copytree(two_sources["b"].path, tmp_path / "stores/b.lazy")
    before = files_in(tmp_path / "stores")
    expected = ids_of(tokenmill.mix(tmp_path / "stores/b.lazy", **PACKED))
    assert files_in(tmp_path / "stores") == before
    with mounted(tmp_path / "read-only", "-o", "bind,ro", tmp_path / "stores") as folder:
        assert ids_of(tokenmill.mix(folder / "b.lazy", **PACKED)) == expected
        with pytest.raises(tokenmill.TokenmillError, match="name another plan_folder"):
            tokenmill.mix(folder / "b.lazy", plan_folder=folder, **PACKED)


@pytest.mark.heavy
def test_more_parts_than_file_descriptors(two_sources, tmp_path):
    paths = [shutil.copytree(two_sources["b"].path, tmp_path / str(n), copy_function=os.link) for n in range(60)]
    expected = [row["input_ids"].tolist() for row in tokenmill.mix(paths, tokens=20_000, **PACKED)]
    program = f"""
import resource, sys, tokenmill
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
print([row["input_ids"].tolist() for row in tokenmill.mix(sys.argv[1:], tokens=20_000, **{PACKED})])
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", program, *paths])) == expected


def test_other_weights_get_another_plan(two_sources, encode):
    a, b, both = two_sources.values()
    for share in (0.9, 0.1):
        by_store = tokenmill.mix({a: share, b: 1 - share}, tokens=9000, quiet=True)
        by_source = tokenmill.mix(both, source={"a": share, "b": 1 - share}, tokens=9000, quiet=True)
        for rows in (by_store, by_source):
            of_a = sum(len(ids) for ids in ids_of(rows) if ids[:1] == encode("a"))
            assert of_a == pytest.approx(9000 * share, rel=0.02)


def test_another_earlier_phase_gets_another_plan(two_sources, tmp_path):
    store = two_sources["b"]
    assert len(tokenmill.mix(store, quiet=True)) == len(store)
    for seed in (1, 2):
        first = tokenmill.mix(store, tokens=5000, seed=seed, receipt=tmp_path / "first.json", quiet=True)
        rest = tokenmill.mix(store, after=tmp_path / "first.json", quiet=True)
        assert sorted(ids_of(first) + ids_of(rest)) == sorted(sample["tokens"] for sample in store)
        (tmp_path / "first.json").unlink()


def test_a_run_resumes_from_any_row_with_any_batch_size(two_sources):
    rows = tokenmill.mix(two_sources["b"], **PACKED)
    ranks = [rows.batches(6, first_row=20, rank=rank, world_size=2) for rank in range(2)]
    seen = [row for step in zip(*ranks, strict=True) for share in step for row in share]
    assert seen == list(range(20, len(rows) - (len(rows) - 20) % 6)) and ranks[0].batch_size == 3
    with pytest.raises(tokenmill.UsageError, match="not both"):
        rows.batches(6, 1, first_row=6)
