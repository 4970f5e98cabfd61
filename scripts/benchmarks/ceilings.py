"""How fast the two serial stages could go if the workers cost nothing."""

import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from backports import zstd
from isal import igzip
from measure import build, seconds
from tabulate import tabulate

import tokenmill

PLAIN_BYTES = 3 << 30
SHARD_BYTES, SHARDS = 32 << 20, 64
RAM_DISK = Path("/dev/shm")


def measure_ceilings(folder: Path, rounds: int) -> str:
    with tempfile.TemporaryDirectory(dir=folder) as on_disk, tempfile.TemporaryDirectory(dir=RAM_DISK) as in_memory:
        rows = list(_rows(folder, Path(on_disk), Path(in_memory), rounds))
    return tabulate(rows, ["Stage", "Input", "GB/s of JSONL (range)", "The whole run"], tablefmt="github")


def _rows(corpora: Path, disk: Path, memory: Path, rounds: int) -> Iterator[list[str]]:
    for corpus in ("mixed", "short"):
        # Only the first pieces are read, so the rest can be a hole.
        source = Path(shutil.copy(corpora / f"{corpus}.jsonl", disk))
        os.truncate(source, PLAIN_BYTES)
        yield ["Producer", corpus, *_rates("reading", source, PLAIN_BYTES, memory, rounds)]
        yield ["Consumer, RAM disk", corpus, *_rates("writing", source, PLAIN_BYTES, memory, rounds)]
        yield ["Consumer, disk", corpus, *_rates("writing", source, PLAIN_BYTES, disk, rounds)]

    with (corpora / "mixed.jsonl").open("rb") as file:
        shard = b"".join(file.readlines(SHARD_BYTES))
    for suffix, compress in {"zst": zstd.compress, "gz": igzip.compress}.items():
        (files := disk / suffix).mkdir()
        data = compress(shard)
        for number in range(SHARDS):
            (files / f"{number}.jsonl.{suffix}").write_bytes(data)
        for threads in (1, 2):
            rates = _rates("reading", files, SHARDS * len(shard), memory, rounds, workers=threads)
            yield [f"Producer, {threads} thread{'s' * (threads > 1)}", f"{SHARDS} .{suffix} files", *rates]
    _copy_row_groups(corpora / "mixed.parquet", disk / "one.parquet", copies := 8)
    for threads in (1, 2):
        size = copies * (corpora / "mixed.jsonl").stat().st_size
        rates = _rates("reading", disk / "one.parquet", size, memory, rounds, workers=threads)
        yield [f"Producer, {threads} thread{'s' * (threads > 1)}", "1 Parquet file", *rates]


def _rates(stage: str, source: Path, size: int, output: Path, rounds: int, workers: int = 1) -> list[str]:
    """Over the time in which the stage was busy, and over the run's, in which all stages share the two cores."""
    program = [sys.executable, Path(__file__).with_name("idle_workers.py"), "full" if stage == "writing" else "empty"]
    alone, whole = [], []
    for _ in range(rounds):
        seconds([*program, *build(source, output / "store", "--workers", str(workers))[1:]])
        run = tokenmill.load(output / "store").manifest["run"]
        whole.append(size / 1e9 / run["seconds"])
        alone.append(whole[-1] / run["busy"][stage])
    shutil.rmtree(output / "store")
    return [f"{statistics.median(alone):.2f} ({min(alone):.2f} to {max(alone):.2f})", f"{statistics.median(whole):.2f}"]


def _copy_row_groups(source: Path, target: Path, copies: int) -> None:
    table = pq.read_table(source)
    pq.write_table(pa.concat_tables([table] * copies), target, row_group_size=1000)
