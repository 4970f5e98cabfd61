"""The CPU seconds that each serial stage spends on a gigabyte. One over that is the stage's ceiling in GB/s."""

import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip
from measure import build, seconds
from tabulate import tabulate

from tokenmill.core.lease import Lease
from tokenmill.workers.inputs.chunks import zstd
from tokenmill.writers.disk.growing import GrowingFile

TARGET_S_PER_GB = 0.3
LARGE_COPIES = 7
DISK_TEST_BYTES = 4 << 30

Maker = Callable[[Path, Path, int], None]  # writes, from the corpora, that many copies of one into a new folder


def plain(corpus: str, corpora: Path, folder: Path, copies: int) -> None:
    (folder / "rows.jsonl").write_bytes((corpora / f"{corpus}.jsonl").read_bytes() * copies)


def parquet(rows_per_group: int, corpora: Path, folder: Path, copies: int) -> None:
    pq.write_table(
        pa.concat_tables([pq.read_table(corpora / "mixed.fineweb")] * copies), folder / "rows.parquet", rows_per_group
    )


def compressed(compress: Callable[[bytes], bytes], file_bytes: int, corpora: Path, folder: Path, copies: int) -> None:
    with (corpora / "mixed.jsonl").open("rb") as rows:
        files = [compress(b"".join(lines)) for lines in iter(partial(rows.readlines, file_bytes), [])]
    for number, data in enumerate(files * copies):
        (folder / f"{number:05}").write_bytes(data)


def one_stream(corpora: Path, folder: Path, copies: int) -> None:
    (folder / "rows.zst").write_bytes((corpora / "mixed.jsonl.zst").read_bytes() * copies)


INPUTS: dict[str, tuple[str, Maker]] = {
    "JSONL, long rows": ("mixed", partial(plain, "mixed")),
    "JSONL, short rows": ("short", partial(plain, "short")),
    "Parquet, row groups of 4 MB": ("mixed", partial(parquet, 1000)),
    "gzip files of 0.25 MB": ("mixed", partial(compressed, igzip.compress, 1 << 18)),
    "zstd files of 16 MB": ("mixed", partial(compressed, zstd.compress, 16 << 20)),
    "Parquet, row groups of 120 MB": ("mixed", partial(parquet, 30_000)),
    "One zstd file": ("mixed", one_stream),
}


def measure_ceilings(corpora: Path, rounds: int) -> str:
    lines = []
    for name, (corpus, make) in INPUTS.items():
        gigabytes = (LARGE_COPIES - 1) * (corpora / f"{corpus}.jsonl").stat().st_size / 1e9
        slopes = [
            {stage: (large[stage] - small[stage]) / gigabytes for stage in small}
            for small, large in _pairs(corpora, make, rounds)
        ]
        for each in slopes:
            each["consumer"] = each["deciding"] + each["gil"]
        lines.append(
            [name, *(_spread([each[stage] for each in slopes]) for stage in ("producer", "consumer", "gil", "writing"))]
        )
        print(*lines[-1], sep=" | ", file=sys.stderr)
    headers = ["Input", "Producer", "Consumer", "Of that, other threads' GIL", "Writing threads, without the GIL"]
    rates = [_disk_bytes_per_s(corpora / "bare") / 1e9 for _ in range(rounds)]
    return (
        f"CPU seconds for a GB of JSONL (target for the producer and the consumer: {TARGET_S_PER_GB}):\n\n"
        f"{tabulate(lines, headers, tablefmt='github')}\n\nThis disk takes {_spread(rates)} GB/s."
    )


def _pairs(corpora: Path, make: Maker, rounds: int) -> list[list[dict[str, float]]]:
    """The stages' seconds on a small and a large input, in turns. Start-up drops out of their difference."""
    with tempfile.TemporaryDirectory(dir=corpora) as scratch:
        sources = [Path(scratch, "small"), Path(scratch, "large")]
        for source, copies in zip(sources, (1, LARGE_COPIES), strict=True):
            source.mkdir()
            make(corpora, source, copies)
        return [[_stage_seconds(source) for source in sources] for _ in range(rounds)]


def _stage_seconds(source: Path) -> dict[str, float]:
    report, store = source.with_name("report.json"), source.with_name("store")
    seconds([sys.executable, Path(__file__).with_name("timed_stages.py"), report, *build(source, store)[1:]])
    shutil.rmtree(store)
    return json.loads(report.read_bytes())


def _disk_bytes_per_s(path: Path) -> float:
    """The rate of a build's writing threads when nothing else runs."""
    block, lease = np.random.default_rng(0).integers(1 << 16, size=1 << 20, dtype=np.int32), Lease(lambda: None)
    started = time.perf_counter()
    with closing(GrowingFile(path, threads=8)) as file:
        while file.size < DISK_TEST_BYTES:
            file.append(block, 0, lease)
        file.sync()
    elapsed_s = time.perf_counter() - started
    path.unlink()
    return DISK_TEST_BYTES / elapsed_s


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
