"""How time grows with ten times the stores, sources or output files. Start-up is left out, or it would hide that."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measure import build, peak_memory_bytes, seconds
from tabulate import tabulate

import tokenmill

SAMPLES_EACH = 2000  # of a store or a source
LISTED_IDS = 2_000_000
Work = Callable[[Path], object]  # which is given a new place for its output


def measure_growth(folder: Path, rounds: int) -> str:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch, table = Path(name), []
        small, large = (_cases(scratch / f"times-{scale}", scale) for scale in (1, 10))
        for case, works in zip(large, zip(small.values(), large.values(), strict=True), strict=True):
            times = [[_seconds(work, scratch) for work in works] for _ in range(rounds)]
            ratio = statistics.median(large_s / small_s for small_s, large_s in times)
            table.append([case, f"{statistics.median(each[1] for each in times):.2f} s", f"{ratio:.1f}×"])
        growth = tabulate(table, ["Work", "Time", "Against a tenth of it; target: 12×"], tablefmt="github")
        return f"{growth}\n\n{_takedown(scratch)}"


def _cases(folder: Path, scale: int) -> dict[str, Work]:
    tokenizer, files = tokenmill.load_tokenizer("gpt2"), 40 * scale

    def store(name: str, sources: int) -> Path:
        rows = ({"text": f"{name} {n}", "source": f"s{n % sources}"} for n in range(sources * SAMPLES_EACH))
        return tokenmill.build(rows, folder / name, tokenizer=tokenizer, source_key="source", quiet=True).path

    stores, sources = (
        [store(f"store-{n}", 1) for n in range(20 * scale)],
        {f"s{n}": 1 + n % 3 for n in range(50 * scale)},
    )
    of_sources, flags = store("sources", len(sources)), {"shuffle": True, "tokens": 60_000 * scale, "quiet": True}
    weighted = dict.fromkeys(stores, 1)

    def in_shards(count: int) -> Work:
        return lambda out: [
            tokenmill.export(stores[0], out, "megatron", shards=files, shard=(n, count), quiet=True)
            for n in range(count)
        ]

    return {
        f"mix of {len(stores)} stores": lambda out: tokenmill.mix(weighted, plan_folder=out, **flags),
        f"export of {len(stores)} stores": lambda out: tokenmill.export(weighted, out, "megatron", **flags),
        f"merge of {len(stores)} stores": lambda out: tokenmill.merge(stores, out, quiet=True),
        f"select from {len(stores)} stores": lambda out: tokenmill.select(stores, out, dedup=True, quiet=True),
        f"mix of {len(sources)} sources": lambda out: tokenmill.mix(
            of_sources, source=sources, plan_folder=out, **flags
        ),
        f"export of {files} files in 4 shards": in_shards(4),
        f"export of {files} files in {files} shards": in_shards(files),
    }


def _seconds(work: Work, scratch: Path) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as home:
        started = time.perf_counter()
        work(Path(home, "out"))
        return time.perf_counter() - started


def _takedown(scratch: Path) -> str:
    source, store, listed, peaks = scratch / "rows.jsonl", scratch / "ids.lazy", scratch / "ids.txt", []
    source.write_text("".join(json.dumps({"id": f"<urn:uuid:{n:036}>", "text": "mill"}) + "\n" for n in range(1000)))
    seconds(command := build(source, store, "--id-key", "id"))
    for count in (1, LISTED_IDS):
        listed.write_text("".join(f"<urn:uuid:{2 * n:036}>\n" for n in range(count)))
        select = [command[0], "select", store, "-o", scratch / f"kept-{count}", "--drop-ids", listed]
        peaks.append(peak_memory_bytes(select, interval_s=0.01))
    return f"--drop-ids takes {(peaks[1] - peaks[0]) / LISTED_IDS:.0f} bytes of memory for each listed id of 47 bytes."
