"""One job on 1, 2, 4 and so on up to all cores, as one build and as shards side by side."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from measure import build, seconds
from tabulate import tabulate

import tokenmill

CORES_PER_COPY = 8  # of the input, so that a run on many cores is not all start-up
CORES_PER_SHARD = 32
DISK_BYTES_PER_BYTE = 6  # of the input, which may be compressed


def measure_scaling(folder: Path, source: Path) -> str:
    cores = sorted(os.sched_getaffinity(0))
    counts = [*(1 << power for power in range((len(cores) - 1).bit_length())), len(cores)]
    size = sum(file.stat().st_size for file in [source, *source.rglob("*")] if file.is_file())
    max_copies = shutil.disk_usage(folder).free // (DISK_BYTES_PER_BYTE * size)
    lines, one_core_rate = [], None
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        inputs, store = Path(scratch, "inputs"), Path(scratch, "store")
        inputs.mkdir()
        for count in counts:
            copies = max(min(count // CORES_PER_COPY, max_copies), 1)
            for number in range(len(os.listdir(inputs)), copies):
                (inputs / f"{number:03}-{source.name}").symlink_to(source.absolute())
            if not lines:
                seconds([*build(inputs, store), "--dry-run"])  # downloads and caches the tokenizer
            os.sched_setaffinity(0, cores[:count])  # the build inherits this, and chooses its workers by it
            rate = copies * size / seconds(build(inputs, store))
            run, one_core_rate = tokenmill.load(store).manifest["run"], one_core_rate or rate
            shards = max(count // CORES_PER_SHARD, 2)
            sharded_rate = copies * size / seconds(build(inputs, store, "--shards", str(shards))) if count > 1 else 0
            lines.append(
                [
                    *(
                        count,
                        run["workers"],
                        f"{copies * size / 1e9:.1f}",
                        f"{rate / 1e6:.0f}",
                        f"{rate / one_core_rate:.2f}×",
                    ),
                    ", ".join(f"{stage} {share:.0%}" for stage, share in run["busy"].items()),
                    f"{sharded_rate / 1e6:.0f} in {shards} shards" if sharded_rate else "",
                ]
            )
            print(*lines[-1], sep=" | ", file=sys.stderr)
    headers = ["Cores", "Workers", "Input, GB", "MB/s", "Against 1 core", "Busy", "MB/s with --shards"]
    return tabulate(lines, headers, tablefmt="github")
