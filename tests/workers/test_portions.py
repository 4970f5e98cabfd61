"""Small files and row groups, which the workers read for themselves."""

import gzip
import os
import random

import multiprocess
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, documents, jsonl, random_texts, rejects, tokens
from input_formats import FORMATS

import tokenmill
from tokenmill.corpora import DocumentReader
from tokenmill.workers import producer
from tokenmill.workers.inputs import file_reading
from tokenmill.workers.inputs.chunks import zstd
from tokenmill.workers.pool import shared_memory

TEXTS = random_texts(1200)
pytestmark = pytest.mark.usefixtures("small_pieces")


class Drawing(DocumentReader):
    """Its draws show any change in how a file is cut."""

    def document(self, row):
        return f"{row['text']} {random.random()}"


@pytest.fixture
def readers(monkeypatch, tmp_path):
    """Gives, for the number of each input, the kinds of process that have read it."""
    real = file_reading.FileReader._read_file

    def read_file(reader):
        with (tmp_path / "readers").open("a") as log:
            print(reader._index, multiprocess.current_process().name.split()[-1], file=log)
        return real(reader)

    def readers():
        lines = [line.split() for line in (tmp_path / "readers").read_text().splitlines()]
        return {int(index): {who for other, who in lines if other == index} for index, _ in lines}

    monkeypatch.setattr(file_reading.FileReader, "_read_file", read_file)
    return readers


def by_the_producer(build, monkeypatch, source, **settings):
    with monkeypatch.context() as patch:
        patch.setattr(producer, "MIN_PORTIONS_PER_WORKER", 10**12)
        return build(source, **settings)


def write_parquet(path, texts, row_group_size=40):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"text": texts}), path, row_group_size=row_group_size, write_page_checksum=True)
    return path


def damage(path, row_group):
    at = pq.read_metadata(path).row_group(row_group).column(0).dictionary_page_offset + 100
    path.write_bytes(path.read_bytes()[:at] + bytes(20) + path.read_bytes()[at + 20 :])


@pytest.mark.heavy
def test_who_reads_a_file_changes_no_byte(build, readers, monkeypatch, tmp_path):
    (folder := tmp_path / "in").mkdir()
    rows = documents(TEXTS[:60])
    for name, write in FORMATS.items():
        (folder / name).write_bytes(write(rows))
        (folder / f"b-{name}.zst").write_bytes(zstd.compress(write(rows)))
    (folder / "c.gz").write_bytes(gzip.compress(jsonl(rows) + b"\n{torn\n" + jsonl(rows))[:-100])
    write_parquet(folder / "d.parquet", TEXTS, 7)
    (folder / "z.jsonl").write_bytes(jsonl(documents(TEXTS)))
    settings = {"corpus": Drawing, "max_bad_rows": 1, "skip_bad_files": True}
    store = build(folder, **settings)
    assert [readers()[index] for index in range(2 * len(FORMATS) + 2)] == [{"worker"}] * (2 * len(FORMATS) + 2)
    assert [reject["row"] for reject in rejects(store)] == [62]
    assert contents(store.path) == contents(by_the_producer(build, monkeypatch, folder, **settings).path)


@pytest.mark.heavy
@pytest.mark.parametrize("row_group_size", [3, 40])
@pytest.mark.parametrize("damaged", [0, 5])
def test_a_damaged_row_group_costs_only_its_own_rows(row_group_size, damaged, build, readers, monkeypatch, tmp_path):
    path = write_parquet(tmp_path / "in/a.parquet", TEXTS, row_group_size)
    damage(path, damaged)
    write_parquet(tmp_path / "in/b.parquet", TEXTS[:3])
    settings = {"tokenize": False, "skip_bad_files": True, "workers": 4}
    store = build(path.parent, **settings)
    assert readers()[0] == {"worker"}
    lost = range(damaged * row_group_size, (damaged + 1) * row_group_size)
    kept = [row for row in range(len(TEXTS)) if row not in lost]
    assert tokens(store) == [TEXTS[row] for row in kept] + TEXTS[:3]
    assert [store.origin(index).row - 1 for index in range(len(kept))] == kept
    assert contents(store.path) == contents(by_the_producer(build, monkeypatch, path.parent, **settings).path)


@pytest.mark.heavy
@pytest.mark.parametrize(("damaged", "workers"), [(1, 1), (3, 16), (4, 1), (4, 16)])
def test_shards_keep_the_rows_of_a_damaged_table_that_one_run_does(damaged, workers, build, tmp_path):
    texts = [f"{number:04}" * 25 for number in range(320)]
    damage(path := write_parquet(tmp_path / "a.parquet", texts), damaged)
    for shard in (0, 1):
        build(path, output=tmp_path / "out", shard=(shard, 2), tokenize=False, skip_bad_files=True, workers=workers)
    store = tokenmill.load(tmp_path / "out")
    assert tokens(store) == texts[: 40 * damaged] + texts[40 * (damaged + 1) :]
    whole = build(path, tokenize=False, skip_bad_files=True)
    assert contents(tokenmill.merge(store, tmp_path / "merged").path) == contents(whole.path)


def test_a_reader_may_change_its_folder(build, readers, monkeypatch, tmp_path):
    class Wandering(DocumentReader):
        def setup(self):
            os.chdir("in")

        def document(self, row):
            return row["text"]

    monkeypatch.chdir(tmp_path)
    write_parquet(tmp_path / "in/a.parquet", TEXTS)
    assert tokens(build("in", corpus=Wandering, tokenize=False)) == TEXTS and readers()[0] == {"worker"}


def test_large_things_and_the_last_few_stay_with_the_producer(build, readers, monkeypatch, tmp_path):
    monkeypatch.setattr(producer, "SMALL_FILE_BYTES", 100)
    monkeypatch.setattr(producer, "MAX_PORTION_BYTES", 30_000)
    write_parquet(tmp_path / "in/0.parquet", TEXTS[:400], 400)
    for name, texts in {"1": TEXTS[:300], **dict.fromkeys("23456789", TEXTS[:100])}.items():
        (tmp_path / f"in/{name}.gz").write_bytes(gzip.compress(jsonl(documents(texts))))
    build(tmp_path / "in", tokenize=False)
    assert [readers()[index] for index in range(10)] == [{"producer"}] * 2 + [{"worker"}] * 5 + [{"producer"}] * 3


def test_a_small_file_may_give_far_more_than_a_worker_can_hold(build, readers, monkeypatch, tmp_path):
    monkeypatch.setattr(shared_memory, "ARENA_BYTES", 30_000)
    monkeypatch.setattr(shared_memory, "WAITING_BYTES", 15_000)
    (folder := tmp_path / "in").mkdir()
    for number in range(8):
        (folder / f"{number}.gz").write_bytes(gzip.compress(jsonl(documents(TEXTS[number : number + 2] * 300))))
    expected = [text for number in range(8) for text in TEXTS[number : number + 2] * 300]
    assert tokens(build(folder, tokenize=False)) == expected and readers()[0] == {"worker"}


def test_a_parquet_file_that_is_replaced_meanwhile(build, tmp_path):
    class Replacing(DocumentReader):
        def document(self, row):
            if row["text"] == TEXTS[0]:
                os.replace(tmp_path / "new.parquet", path)
            return row["text"]

    path = write_parquet(tmp_path / "a.parquet", TEXTS)
    write_parquet(tmp_path / "new.parquet", TEXTS[::2])
    with pytest.raises(tokenmill.TokenmillError, match="changed while it was read"):
        build(path, corpus=Replacing, workers=1)
