"""The small and the large: ten rows, 64 workers, 10 GB of new text, and a store of 100 million samples."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
from make_corpora import with_new_words
from measure import build, memory_bytes, peak_memory_bytes, seconds
from races import MAKERS_FILES, TOKENIZERS, makers_file

import tokenmill
from tokenmill.core.columns import Column
from tokenmill.core.counts import Statistics
from tokenmill.core.samples import ORIGIN, Samples
from tokenmill.core.settings import Settings
from tokenmill.writers.store.identity import BuildIdentity
from tokenmill.writers.store.manifest import Layout, Manifest
from tokenmill.writers.store.writer import StoreWriter

MANY_WORKERS = 64
NEW_TEXT_BYTES = {"GPT-2": 10e9, "BERT": 4e9}
MANY_SAMPLES = 100_000_000


def start_up(folder: Path, rounds: int) -> str:
    source, store = _ten_rows(folder), folder / "ours.lazy"
    times = {
        name: statistics.median([seconds(build(source, store, "-t", tokenizer)) for _ in range(rounds + 2)][2:])
        for name, tokenizer in (TOKENIZERS | {name: makers_file(name) for name in MAKERS_FILES}).items()
    }
    times["--help"] = statistics.median(seconds([build(source, store)[0], "--help"]) for _ in range(rounds))
    return "Ten rows: " + ", ".join(f"{name} {elapsed_s:.2f} s" for name, elapsed_s in times.items()) + "."


def many_workers(folder: Path) -> str:
    store, source, flags = folder / "ours.lazy", folder / "big.jsonl", ("--workers", str(MANY_WORKERS))
    start_s = seconds(build(_ten_rows(folder), store, *flags))
    few_bytes = peak_memory_bytes(build(source, store), interval_s=1)
    checksums = tokenmill.load(store).manifest["checksums"]
    many_bytes = peak_memory_bytes(build(source, store, *flags), interval_s=2)
    if tokenmill.load(store).manifest["checksums"] != checksums:
        raise SystemExit(f"{MANY_WORKERS} workers wrote other bytes than 2.")
    each = (many_bytes - few_bytes) / (MANY_WORKERS - 2)
    return (
        f"{MANY_WORKERS} workers: ten rows in {start_s:.1f} s; on big, the same checksums as 2 workers, "
        f"and {many_bytes / 1e6:.0f} MB against {few_bytes / 1e6:.0f}, or {each / 1e6:.0f} MB for each more."
    )


def long_runs(folder: Path) -> str:
    lines = []
    for name, size in NEW_TEXT_BYTES.items():
        (pipe := folder / "new.txt").unlink(missing_ok=True)
        os.mkfifo(pipe)
        threading.Thread(target=_write_new_text, args=(folder / "mixed.jsonl", pipe, size), daemon=True).start()
        samples = memory_bytes(build(pipe, folder / "ours.lazy", "-t", TOKENIZERS[name], "--dtype", "uint16"), 0.5)
        peaks = ", ".join(f"{max(part) / 1e6:.0f}" for part in np.array_split(samples, 5))
        lines.append(f"{name} on {size / 1e9:.0f} GB of new text, peak PSS in each fifth of the run: {peaks} MB.")
        pipe.unlink()
    return "\n".join(lines)


def _write_new_text(source: Path, pipe: Path, size: float) -> None:
    """The source's lines as plain text."""
    original = np.fromfile(source, np.uint8)
    with pipe.open("wb") as file:
        file.write(b"Plain text\n")
        for text in islice(with_new_words(original), int(np.ceil(size / len(original)))):
            text[text == ord("{")] = ord("(")  # or it would be taken for JSON
            file.write(text.data)


def reading_back(folder: Path) -> str:
    _write_many_samples(path := folder / "many.lazy")
    script = "import sys, time, tokenmill; load = tokenmill.load; t = time.perf_counter(); load(sys.argv[1]); "
    open_s = float(subprocess.check_output([sys.executable, "-c", script + "print(time.perf_counter() - t)", path]))
    store, costs = tokenmill.load(path), []
    indexes = random.Random(0).sample(range(len(store)), 20_000)

    def last_id(index: int) -> int:
        return store.tokens(index)[-1]  # a view alone would touch no token

    for read in (last_id, last_id, store.__getitem__):
        started = time.perf_counter()
        for index in indexes:
            read(index)
        costs.append((time.perf_counter() - started) / len(indexes) * 1e6)
    shutil.rmtree(path)
    return (
        f"{len(store):,} samples open in {open_s * 1e3:.1f} ms. A random tokens(i) takes {costs[0]:.0f} µs from the "
        f"disk and {costs[1]:.1f} µs from memory; store[i] takes {costs[2]:.1f} µs."
    )


def _write_many_samples(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    count, length, writer = 1_000_000, 8, StoreWriter(path, Layout())
    text = Column(np.arange(count * length, dtype=np.int32) % 50_000, np.full(count, length))
    fields = {"prompt": Column(text.data[:0], np.zeros(count, np.int64)), "text": text}
    batch = Samples(fields, text.lengths.astype(np.int32), np.zeros(count, ORIGIN), ["text"], 49_999)
    for _ in range(MANY_SAMPLES // count):
        writer.append(batch)
    identity = BuildIdentity(
        tokenizer=None, settings=Settings(), reader_code=None, lang_model_hash=None, forced_resumes=[], skipped={}
    )
    writer.finish(Manifest(writer.flush(), identity, Statistics(samples=MANY_SAMPLES, tokens=MANY_SAMPLES * length)))
    writer.close()


def _ten_rows(folder: Path) -> Path:
    with (folder / "mixed.jsonl").open("rb") as file:
        (folder / "ten.jsonl").write_bytes(b"".join(file.readline() for _ in range(10)))
    return folder / "ten.jsonl"
