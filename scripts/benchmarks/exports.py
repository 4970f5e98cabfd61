"""How fast an export and a merge are beside `cp`, how full best-fit gets, and what a sample costs."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from measure import Command, build, peak_memory_bytes, seconds
from tabulate import tabulate

import tokenmill
from tokenmill.core.export_settings import ExportSettings
from tokenmill.training.plan.packing import pack

SAMPLES = 10_000_000
SEQ_LEN = 4096
HEADERS = ["Corpus", "cp, s", "Megatron / cp; target: 3", "Megatron / (cp and sync)", "Shuffled / cp"]
BEST_FIT = ("--seq-len", str(SEQ_LEN), "--pack", "best-fit")


def measure_exports(folder: Path, rounds: int) -> str:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        store, output = Path(scratch, "store"), Path(scratch, "out")
        copies = [_beside_cp(folder / f"{name}.jsonl", store, output, rounds) for name in ("big", "short", "mixed")]
        report = subprocess.run(_export(store, output, *BEST_FIT, "--json", "-q"), check=True, capture_output=True)
        tokens = json.loads(report.stdout)["splits"][0]["tokens"]
        lines = [
            tabulate(copies, HEADERS, tablefmt="github"),
            f"\nBest-fit fills {1 - tokens['padded'] / tokens['out']:.3%} of mixed's rows; target: 99%.",
            _with_workers(store, output, rounds),
            _planning(tokenmill.load(store).lengths),
            _memory(store, output),
        ]
    return "\n".join(lines)


def measure_merge(folder: Path, rounds: int) -> str:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        store, output = Path(scratch, "store"), Path(scratch, "out")
        command = build(folder / "big.jsonl", store)
        for shard in range(8):
            seconds([*command, "--shard", f"{shard}/8"])
        ratios = []
        for _ in range(rounds + 1):
            copy_s = seconds(["cp", "-r", "--reflink=never", store, output]) + _seconds_of(os.sync)
            shutil.rmtree(output)
            ratios.append(seconds([command[0], "merge", store, "-o", output]) / copy_s)
            shutil.rmtree(output)
    return f"Merging big's 8 parts takes {_spread(ratios[1:])} times as long as cp and sync."


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def _export(store: Path, output: Path, *flags: str) -> Command:
    shutil.rmtree(output, ignore_errors=True)
    command = Path(sys.executable).with_name("tokenmill")
    return [command, "export", store, "-o", output / "data", "--format", "megatron", "--eos", *flags]


def _beside_cp(source: Path, store: Path, output: Path, rounds: int) -> list[str]:
    seconds(build(source, store))
    times = []
    for _ in range(rounds + 1):  # the first brings the store into the page cache
        shutil.rmtree(output, ignore_errors=True)
        copy_s = seconds(["cp", "-r", "--reflink=never", store, output])
        synced_s = copy_s + _seconds_of(os.sync)
        plain_s, shuffled_s = (seconds(_export(store, output, *flags)) for flags in ([], ["--shuffle"]))
        times.append([copy_s, plain_s / copy_s, plain_s / synced_s, shuffled_s / copy_s])
    return [source.stem, *map(_spread, zip(*times[1:], strict=True))]


def _with_workers(store: Path, output: Path, rounds: int) -> str:
    flags = ("--format", "parquet", "--shuffle", "--shards", "8")
    times = [
        [seconds(_export(store, output, *flags, *more)) for more in (["--workers", "1"], [])] for _ in range(rounds)
    ]
    ratios = [one / every for one, every in times]
    return f"Eight Parquet files of mixed take {_spread(ratios)} times as long on one worker."


def _planning(lengths: np.ndarray) -> str:
    samples, drawn = np.arange(SAMPLES, dtype=np.int32), np.random.default_rng(0).choice(lengths, SAMPLES)
    elapsed_s = _seconds_of(lambda: pack((samples, 0 * drawn, drawn), ExportSettings(seq_len=SEQ_LEN, pack="best-fit")))
    return f"It plans {SAMPLES:,} samples of those lengths in {elapsed_s:.1f} s; target: 60."


def _seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _memory(store: Path, output: Path) -> str:
    """All that a large export takes over one of a single sample."""
    source, peaks = store.with_name("rows.txt"), []
    for count in (1, SAMPLES):
        with source.open("w") as file:
            file.writelines(f"{n}{' mill' * (n % 23)}\n" for n in range(count))
        seconds(build(source, store))
        first, concat = (
            store.with_name("first"),
            ("--shuffle", "--pack", "concat", "--seq-len", str(min(count, SEQ_LEN))),
        )
        seconds(_export(store, first, *concat))
        later = (*concat, "--after", str(first / "data.tokenmill.json"), "--after-row", str(count // 1000))
        variants = [(), ("--shuffle",), ("--shuffle", *BEST_FIT), later]
        peaks.append([peak_memory_bytes(_export(store, output, *flags), interval_s=0.01) for flags in variants])
    plain, shuffled, packed, phase = (np.subtract(peaks[1], peaks[0]) / SAMPLES).round()
    return f"Bytes of memory a sample: {plain:.0f}; shuffled {shuffled:.0f}; best-fit {packed:.0f}; after {phase:.0f}."
