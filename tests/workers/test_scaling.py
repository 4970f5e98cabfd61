"""What a large machine needs: reading on threads, many workers, and a word on which stage was slowest."""

import gzip
import itertools
import threading
import time
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, documents, jsonl, random_texts, rejects, wait_until

import tokenmill
from tokenmill.workers.inputs import file_reading, read_ahead
from tokenmill.workers.inputs.read_ahead import ReadAhead
from tokenmill.workers.pool.supervisor import Load
from tokenmill.workers.worker import Worker
from tokenmill.writers.store.writer import StoreWriter

LARGE = read_ahead.MIN_BYTES_FOR_A_THREAD


class Item(NamedTuple):
    name: tuple
    size: int = 10


class TestReadAhead:
    @pytest.fixture(autouse=True)
    def small_budget(self, monkeypatch):
        monkeypatch.setattr(read_ahead, "WAITING_BYTES", 100)

    def test_sources_run_at_once_and_come_in_order(self):
        all_running = threading.Barrier(4, timeout=30)

        def items(source):
            all_running.wait()
            yield from (Item((source, n)) for n in range(100))

        found = ReadAhead(4).chain((items(source), LARGE) for source in range(4))
        assert [item.name for item in found] == list(itertools.product(range(4), range(100)))

    def test_a_series_within_a_series(self):
        ahead = ReadAhead(3)

        def groups(file):
            return ahead.chain((iter([Item((file, g, n)) for n in range(9)]), LARGE * (g % 3)) for g in range(9))

        found = ahead.chain((groups(file), LARGE * (file % 4)) for file in range(9))
        assert [item.name for item in found] == list(itertools.product(range(9), repeat=3))

    def test_the_budget_holds_and_threads_end_with_the_reader(self):
        made, threads_before = [], set(threading.enumerate())

        def endless():
            while True:
                made.append(None)
                yield Item(())

        found = ReadAhead(4).chain((endless(), LARGE) for _ in range(100))
        next(found)
        wait_until(lambda: len(made) >= 40)
        time.sleep(0.2)
        assert len(made) <= 40 + 4 * 3 + 1  # the budget, each lane's two items and one in hand, and the one taken
        found.close()
        wait_until(lambda: set(threading.enumerate()) <= threads_before)

    def test_an_error_comes_in_its_turn(self):
        def failing():
            yield Item(("b",))
            raise OSError("torn")

        found = ReadAhead(2).chain([(iter([Item(("a",))] * 50), LARGE), (failing(), LARGE)])
        assert [next(found).name for _ in range(51)] == [("a",)] * 50 + [("b",)]
        with pytest.raises(OSError, match="torn"):
            next(found)


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [5, pytest.param(64, marks=pytest.mark.heavy)])
def test_threads_and_workers_change_no_byte(workers, build, encode, small_pieces, monkeypatch, tmp_path):
    monkeypatch.setattr(read_ahead, "MIN_BYTES_FOR_A_THREAD", 1)
    monkeypatch.setattr(read_ahead, "WAITING_BYTES", 4000)
    (folder := tmp_path / "in").mkdir()
    texts = [random_texts(300, seed) for seed in range(8)]
    for number, some in enumerate(texts):
        if number % 2:
            table = pa.table({"text": some})
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=40, write_page_checksum=True)
        else:
            (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(jsonl(documents(some)) + b"{torn\n"))
    damaged = folder / "3.parquet"
    at = pq.read_metadata(damaged).row_group(2).column(0).dictionary_page_offset + 200
    damaged.write_bytes(damaged.read_bytes()[:at] + bytes(20) + damaged.read_bytes()[at + 20 :])
    del texts[3][80:120]

    one, many = (build(folder, workers=n, max_bad_rows=4, skip_bad_files=True) for n in (1, workers))
    assert [sample["tokens"] for sample in many] == [encode(text) for some in texts for text in some]
    assert [reject["row"] for reject in rejects(many)] == [301] * 4
    assert contents(one.path) == contents(many.path)


@pytest.mark.heavy
def test_threads_share_one_parquet_file(build, monkeypatch, tmp_path):
    monkeypatch.setattr(read_ahead, "MIN_BYTES_FOR_A_THREAD", 1)
    texts = random_texts(6000)
    pq.write_table(pa.table({"text": texts}), path := tmp_path / "~é.parquet", row_group_size=3)
    assert [sample["tokens"] for sample in build(path, tokenize=False, workers=16)] == texts


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("stage", "owner", "method"),
    [
        ("reading", file_reading.FileReader, "_place"),
        ("workers", Worker, "process"),
        ("writing", StoreWriter, "append"),
    ],
)
def test_a_stage_that_is_made_slow_is_the_busiest(stage, owner, method, build, small_pieces, monkeypatch, capfd):
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: time.sleep(0.1) or real(*arguments))
    shares = build(documents(random_texts(150)), tokenize=False, workers=1, quiet=False).manifest["run"]["busy"]
    assert max(shares, key=shares.get) == stage  # no verdict is expected, as a slow start shrinks every share
    assert Load(**shares).describe(workers=1, shards=1) in capfd.readouterr().err


def test_one_batch_keeps_one_worker_busy_at_most(build):
    assert build(documents(["a"]), workers=4).manifest["run"]["busy"]["workers"] <= 1 / 4


@pytest.mark.parametrize(
    ("load", "shards", "verdict"),
    [
        (Load(0.9, 0.25, 0.1), 1, "Reading held the run back: try a build with --shards 4."),
        (Load(0.1, 0.9, 0.6), 1, "The workers held the run back: more cores would help."),
        (Load(0.1, 0.8, 0.9), 1, "Writing held the run back: try a build with --shards 2,"),
        (Load(0.1, 0.5, 0.9), 3, "Writing held the run back: try 6 shards next time,"),
        (Load(0.1, 0.0, 0.9), 1, "Writing held the run back: try a build with --shards 16,"),
        (Load(0.5, 0.25, 0.5), 1, "No stage held the run back"),
    ],
)
def test_the_summary_names_the_slowest_stage(load, shards, verdict):
    assert verdict in load.describe(workers=16, shards=shards)


def test_opening_a_store_leaves_its_list_of_inputs_unread(build, encode):
    path = build([{"text": "a mill"}]).path
    head, mark, _ = (path / "manifest.json").read_bytes().partition(b' "inputs": [\n')
    (path / "manifest.json").write_bytes(head + mark + b"unreadable")
    store = tokenmill.load(path)
    assert store.tokens(0).tolist() == encode("a mill") and store.statistics["samples"] == 1
    with pytest.raises(tokenmill.TokenmillError, match="damaged"):
        store.origin(0)
