"""Times and weighs whole processes."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

Command = Sequence[str | Path]


def build(source: Path | str, store: Path, *flags: str | Path) -> Command:
    """The command for a new store, with GPT-2 unless `flags` name another tokenizer."""
    shutil.rmtree(store, ignore_errors=True)
    tokenizer = () if "-t" in flags else ("-t", "gpt2")
    return [Path(sys.executable).with_name("tokenmill"), "build", source, "-o", store, *tokenizer, *flags]


def seconds(command: Command) -> float:
    os.sync()  # or one program would pay for flushing what the last one wrote
    started = time.perf_counter()
    _run(command, subprocess.Popen.wait)
    return time.perf_counter() - started


def peak_memory_bytes(command: Command, interval_s: float = 0.05) -> int:
    return max(memory_bytes(command, interval_s))


def memory_bytes(command: Command, interval_s: float) -> list[int]:
    """The summed PSS of a process and its children over time. Sampling slows them, so this run is not timed."""
    samples: list[int] = []

    def sample(process: subprocess.Popen[bytes]) -> None:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                samples.append(sum(member.memory_full_info().pss for member in [root, *root.children(recursive=True)]))
            time.sleep(interval_s)

    _run(command, sample)
    return samples


def _run(command: Command, watch: Callable[[subprocess.Popen[bytes]], object]) -> None:
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        watch(process)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{log.read().decode()}")
