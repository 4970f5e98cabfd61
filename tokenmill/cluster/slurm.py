"""The three commands that are needed of Slurm. `sacct` is not among them, since many clusters keep no accounts."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenmill.core.errors import TokenmillError

DEFAULT_MAX_ARRAY_SIZE = 1001
# The user's squeue filters would hide our tasks, and the tasks would inherit the limits of a Slurm job that we run in.
_NOT_INHERITED = re.compile(r"SQUEUE_.*|SBATCH_(ARRAY_INX|WAIT|NO_REQUEUE|SIGNAL)|SLURM_(CPUS_.*|MEM_PER_.*)")


class Task(NamedTuple):
    """One task of a job array, as `squeue` lists it."""

    array: int
    array_index: int
    state: str
    comment: str


def submit(arguments: Sequence[str]) -> int:
    """Submit a Slurm job, and return its id."""
    answer = _run("sbatch", "--parsable", *arguments)
    match = re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)
    if not match:
        raise TokenmillError(f"sbatch gave no job id, but: {answer.strip()!r}. Check its options.")
    return int(match[1])


def check_options(options: Sequence[str]) -> None:
    _run("sbatch", "--test-only", *options, "--wrap=true")


def queued_tasks(user_id: int) -> list[Task]:
    """Return the user's array tasks that wait, run or are being ended."""
    listing = _run("squeue", "--noheader", "--all", "--array", f"--user={user_id}", "--format=%F %K %T %k")
    found = re.findall(r"^(\d+) (\d+) (\S+) (.*)$", listing, re.MULTILINE)
    return [Task(int(array), int(index), state, comment) for array, index, state, comment in found]


def max_array_size() -> int:
    """Return the limit that every index of an array must be under, or the site's limit on its tasks if lower."""
    configuration = _run("scontrol", "show", "config")
    limits = re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", configuration, re.MULTILINE)
    limit = min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE)
    if limit == 0:
        raise TokenmillError("This cluster allows no job arrays. Submit a job for each `tokenmill build --shard I/N`.")
    return limit


def log_pattern(folder: Path) -> str:
    if "\\" in str(folder):
        raise TokenmillError(f"Slurm cannot write logs to {folder}, which has a backslash. Choose another -o.")
    return str(folder).replace("%", "%%") + "/%A_%a.log"


def _run(*command: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, stdin=subprocess.DEVNULL
        )
    except FileNotFoundError:
        raise TokenmillError(
            f"There is no {command[0]} here. Run this on a Slurm login node, or use `tokenmill build --shard I/N`."
        ) from None
    if done.returncode:
        raise TokenmillError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
