"""How fast the two serial stages could go if the workers cost nothing."""

import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from backports import zstd
from isal import igzip
from measure import build, seconds
from tabulate import tabulate

import tokenmill

PLAIN_BYTES = 2 << 30
SHARD_BYTES, SHARDS = 32 << 20, 32
COMPRESSORS = {"zst": zstd.compress, "gz": igzip.compress}
RAM_DISK = Path("/dev/shm")


def measure_ceilings(folder: Path, rounds: int) -> str:
    with tempfile.TemporaryDirectory(dir=folder) as on_disk, tempfile.TemporaryDirectory(dir=RAM_DISK) as in_memory:
        places = folder, Path(on_disk), Path(in_memory)
        plain, compressed = list(_plain(*places, rounds)), list(_compressed(*places, rounds))
    return "\n\n".join(
        [
            tabulate(plain, ["Stage", "Rows", "GB/s of input (range)", "Bare writes"], tablefmt="github"),
            tabulate(compressed, ["Input", "GB/s of JSONL, 1 thread", "2 threads"], tablefmt="github"),
        ]
    )


def _plain(corpora: Path, disk: Path, memory: Path, rounds: int) -> Iterator[list[str]]:
    """A stage's rate is over the time in which it was busy."""
    stages = [
        ("Producer", "reading", memory),
        ("Consumer, RAM disk", "writing", memory),
        ("Consumer, disk", "writing", disk),
    ]
    for corpus in ("mixed", "short"):
        source = Path(shutil.copy(corpora / f"{corpus}.jsonl", disk))
        os.truncate(source, PLAIN_BYTES)  # only the first piece is read, so the rest can be a hole
        for name, stage, output in stages:
            ours, bare = [], []
            if stage == "writing":  # a virtual machine's first use of a page is slow, and would count against one side
                _bare_writes_s(output / "bare", 2 * PLAIN_BYTES)
            for _ in range(rounds):
                run, written = _run("full" if stage == "writing" else "empty", source, output, workers=1)
                ours.append(PLAIN_BYTES / (run["seconds"] * run["busy"][stage]))
                bare += [PLAIN_BYTES / _bare_writes_s(output / "bare", written)] if stage == "writing" else []
            yield [name, corpus, _in_gigabytes(ours), _in_gigabytes(bare) if bare else ""]


def _compressed(corpora: Path, disk: Path, memory: Path, rounds: int) -> Iterator[list[str]]:
    """These rates are the whole run's, in which the producer's threads share two cores with all else."""
    with (corpora / "mixed.jsonl").open("rb") as file:
        shard = b"".join(file.readlines(SHARD_BYTES))
    inputs = {f"{SHARDS} .{suffix} files": disk / suffix for suffix in COMPRESSORS}
    for suffix, compress in COMPRESSORS.items():
        (disk / suffix).mkdir()
        data = compress(shard)
        for number in range(SHARDS):
            (disk / suffix / f"{number}.jsonl.{suffix}").write_bytes(data)
    table = pa.Table.from_pylist(list(map(json.loads, shard.splitlines())))
    inputs["1 Parquet file"] = disk / "one.parquet"
    pq.write_table(pa.concat_tables([table] * SHARDS), disk / "one.parquet", row_group_size=1000)
    for name, source in inputs.items():
        turns = [[_run("empty", source, memory, workers)[0]["seconds"] for workers in (1, 2)] for _ in range(rounds)]
        yield [name, *(_in_gigabytes([SHARDS * len(shard) / s for s in side]) for side in zip(*turns, strict=True))]


def _run(results: str, source: Path, output: Path, workers: int) -> tuple[dict, int]:
    """The manifest's notes on the run, and the bytes that it wrote."""
    arguments = build(source, output / "store", "--workers", str(workers))[1:]
    seconds([sys.executable, Path(__file__).with_name("idle_workers.py"), results, *arguments])
    manifest = tokenmill.load(output / "store").manifest
    shutil.rmtree(output / "store")
    return manifest["run"], sum(checksum["bytes"] for checksum in manifest["checksums"].values())


def _bare_writes_s(path: Path, size: int) -> float:
    """What the machine itself takes to have that many bytes written by one process."""
    block, started = os.urandom(1 << 20), time.perf_counter()
    with path.open("wb", buffering=0) as file:
        for _ in range(size >> 20):
            file.write(block)
        os.fsync(file.fileno())
    elapsed_s = time.perf_counter() - started
    path.unlink()
    return elapsed_s


def _in_gigabytes(rates: list[float]) -> str:
    return f"{statistics.median(rates) / 1e9:.2f} ({min(rates) / 1e9:.2f} to {max(rates) / 1e9:.2f})"
