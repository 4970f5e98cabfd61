"""Builds inputs of extreme shapes, each process under a memory cap."""

import gzip
import json
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from measure import peak_memory_bytes
from tabulate import tabulate

import tokenmill

# On each process's private memory, which counts address space that libraries reserve and never touch.
CAP_BYTES = 1500 * 10**6


def one_document(path: Path, lines: list[bytes]) -> int:
    path.write_text(json.dumps({"text": "".join(json.loads(line)["text"] for line in lines)[:50_000_000]}))
    return 1


def tiny_rows(path: Path, lines: list[bytes]) -> int:
    path.write_bytes(b"".join(b'{"text": "%07d"}\n' % number for number in range(5_000_000)))
    return 5_000_000


def tiny_files(path: Path, lines: list[bytes]) -> int:
    path.mkdir()
    for number in range(100_000):
        (path / f"{number:06}.jsonl").write_bytes(b'{"text": "This is file number %d."}\n' % number)
    return 100_000


def one_line_array(path: Path, lines: list[bytes]) -> int:
    with path.open("wb") as file:
        for count, line in enumerate(cycle(lines), 1):
            file.write((b"," if count > 1 else b"[") + line.rstrip())
            if file.tell() > 2 * 10**9:
                break
        file.write(b"]")
    return count


def one_row_group(path: Path, lines: list[bytes]) -> int:
    texts = pa.array(islice(cycle([json.loads(line)["text"] for line in lines]), 250_000), pa.large_string())
    pq.write_table(pa.table({"text": texts}), path, row_group_size=len(texts))
    return len(texts)


def row_over_the_limit(path: Path, lines: list[bytes]) -> int:
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.writelines([lines[0], b'{"text": "', *[b"x" * 10**6] * 2000, b'"}\n', lines[1]])
    return 2


SHAPES: dict[str, Callable[[Path, list[bytes]], int]] = {
    "One document of 50 million characters": one_document,
    "5 million rows of 20 bytes": tiny_rows,
    "100,000 files of one row": tiny_files,
    "A 2 GB JSON array on one line": one_line_array,
    "1 GB of text in one Parquet row group": one_row_group,
    "A 2 GB row in a gzip file, set aside as bad": row_over_the_limit,
}


def measure_limits(folder: Path) -> str:
    lines = (folder / "mixed.jsonl").read_bytes().splitlines(keepends=True)
    table = []
    for name, make in SHAPES.items():
        with tempfile.TemporaryDirectory(dir=folder) as work:
            source, store = Path(work, "input"), Path(work, "out.lazy")
            samples = make(source, lines)
            program = ["prlimit", f"--data={CAP_BYTES}", Path(sys.executable).with_name("tokenmill")]
            started = time.perf_counter()
            peak = peak_memory_bytes([*program, "build", source, "-o", store, "-t", "gpt2", "--max-bad-rows", "1"], 0.1)
            table.append([name, f"{time.perf_counter() - started:.1f} s", f"{peak / 1e6:,.0f} MB"])
            if len(tokenmill.load(store)) != samples:
                raise SystemExit(f"{name}: the store does not have {samples:,} samples.")
    return tabulate(table, ["Input", "Time", "Memory (PSS)"], tablefmt="github")
