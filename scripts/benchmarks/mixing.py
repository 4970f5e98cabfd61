"""How fast a mix gives rows beside megatron-core's blended dataset, and what its plan costs to make and to open."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from make_stores import write_store
from measure import build, seconds
from tabulate import tabulate

import tokenmill

WEIGHTS = (0.5, 0.3, 0.2)
SAMPLE_COUNTS = (10**6, 10**7, 10**8)
TINY_SEQ_LEN = 32  # so that a row has a few of the tiny samples, as one of 4,096 has of documents


def measure_mixing(folder: Path, megatron_python: Path, rounds: int) -> str:
    with tempfile.TemporaryDirectory(dir=folder.absolute()) as name:
        rates = [
            _rates(folder / f"{corpus}.jsonl", Path(name), megatron_python, rounds) for corpus in ("mixed", "short")
        ]
        plans = [_planning(count, Path(name), megatron_python) for count in SAMPLE_COUNTS]
    return "\n\n".join(
        [
            tabulate(rates, ["Random rows a second", "mix", "megatron-core", "Ratio (range); target: 2.5"], "github"),
            tabulate(
                plans, ["Samples", "Plan", "megatron-core's indices", "Opening", "Own memory", "On disk"], "github"
            ),
        ]
    )


def _rates(source: Path, scratch: Path, megatron_python: Path, rounds: int) -> list[str]:
    """Mix the three thirds of a corpus. Megatron reads them as exported, with their end tokens."""
    seconds(build(source, scratch / "thirds", "--shards", "3"))
    stores = sorted((scratch / "thirds/parts").iterdir())
    prefixes = [_exported(store, scratch) for store in stores]
    job = {"weights": WEIGHTS, "seq_len": 4096, "rows": 20_000, "reads": 20_000, "plans": str(scratch / source.stem)}
    pairs = [
        (
            _run(sys.executable, "mix", stores, job)["rows_per_s"],
            _run(megatron_python, "megatron", prefixes, job)["rows_per_s"],
        )
        for _ in range(rounds)
    ]
    ratios = [ours / theirs for ours, theirs in pairs]
    spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    return [source.stem, *(f"{statistics.median(each):,.0f}" for each in zip(*pairs, strict=True)), spread]


def _planning(count: int, scratch: Path, megatron_python: Path) -> list[str]:
    shutil.rmtree(scratch)
    scratch.mkdir()
    stores = [scratch / f"{weight}.lazy" for weight in WEIGHTS]
    for store, weight in zip(stores, WEIGHTS, strict=True):
        write_store(store, round(count * weight))
    job = {"weights": WEIGHTS, "seq_len": TINY_SEQ_LEN, "rows": count * 9 // TINY_SEQ_LEN * 99 // 100, "reads": 10_000}
    made, opened = (_run(sys.executable, "mix", stores, job | {"plans": str(scratch / "plans")}) for _ in range(2))
    size = sum(path.stat().st_size for path in scratch.glob("plans/*/*"))
    prefixes = [_exported(store, scratch) for store in stores]
    theirs = _run(megatron_python, "megatron", prefixes, job | {"plans": str(scratch / "indices")})
    times = [f"{made['open_s']:.1f} s", f"{theirs['open_s']:.1f} s", f"{opened['open_s']:.2f} s"]
    return [f"{count:,}", *times, f"{opened['own_bytes'] / 1e6:.0f} MB", f"{size / 1e6:,.0f} MB"]


def _exported(store: Path, scratch: Path) -> Path:
    prefix = scratch / f"megatron-{store.stem}"
    tokenmill.export(store, prefix, "megatron", eos_token=50256, quiet=True)
    return prefix


def _run(python: str | Path, side: str, paths: list[Path], job: dict[str, object]) -> dict[str, float]:
    command = [python, Path(__file__).with_name("mix_reader.py"), side, json.dumps(job), *paths]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"Reading with {side} failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])
