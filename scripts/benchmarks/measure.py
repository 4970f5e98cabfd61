"""Times and weighs whole processes."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

Command = Sequence[str | Path]


def seconds(command: Command) -> float:
    os.sync()  # or one program would pay for flushing what the last one wrote
    started = time.perf_counter()
    _run(command, subprocess.Popen.wait)
    return time.perf_counter() - started


def peak_memory_bytes(command: Command, interval_s: float = 0.05) -> int:
    """The peak of the summed PSS of a process and its children. Sampling slows them, so this run is not timed."""
    samples = [0]

    def sample(process: subprocess.Popen[bytes]) -> None:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                samples.append(sum(member.memory_full_info().pss for member in [root, *root.children(recursive=True)]))
            time.sleep(interval_s)

    _run(command, sample)
    return max(samples)


def _run(command: Command, watch: Callable[[subprocess.Popen[bytes]], object]) -> None:
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        watch(process)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{log.read().decode()}")
