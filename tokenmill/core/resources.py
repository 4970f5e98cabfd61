"""This process as the system sees it: its memory and cores, its allocator, and its signals."""

import ctypes
import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

# For each worker, this much may wait for its turn: its own results, or what the producer has decoded ahead.
WAITING_BYTES = 64 << 20
# Measured: a worker with its engine's caches full and its batches in flight, and all that is shared.
WORKER_BYTES = (140 << 20) + WAITING_BYTES
CLASSIFIER_BYTES = 80 << 20  # more for each worker, since a fastText model has a word table of its own
SHARED_BYTES = 300 << 20
# That covers a small vocabulary. The workers share a tokenizer's tables, but these grow with each further token.
SMALL_VOCAB_SIZE = 1 << 16
BYTES_PER_TOKEN = 2 << 10
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def memory_limit(membership: Path = _MEMBERSHIP, root: Path = _CGROUPS) -> int:
    """Return the bytes past which this process would be killed: the machine's, or its cgroup's."""
    files = (group / name for group in _cgroups(membership, root) for name in ("memory.max", "memory.limit_in_bytes"))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *chain.from_iterable(map(_numbers, files))])


def default_worker_count(
    membership: Path = _MEMBERSHIP, root: Path = _CGROUPS, *, vocab_size: int = 0, classifiers: int = 0
) -> int:
    """Return the number of usable cores, or fewer where a container or a Slurm job limits CPU time or memory."""
    groups = list(_cgroups(membership, root))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in groups:
        if quota := _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    # Slurm enforces an allocation only where the site has set it up to.
    cores = min([cores, *_from_environment("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")])

    limits = [memory_limit(membership, root), *(n for group in groups for n in _numbers(group / "memory.high"))]
    limits += [megabytes << 20 for megabytes in _from_environment("SLURM_MEM_PER_NODE")]
    limits += [(megabytes << 20) * cores for megabytes in _from_environment("SLURM_MEM_PER_CPU")]
    shared_bytes = SHARED_BYTES + max(0, vocab_size - SMALL_VOCAB_SIZE) * BYTES_PER_TOKEN
    return max(1, min(cores, (min(limits) - shared_bytes) // (WORKER_BYTES + classifiers * CLASSIFIER_BYTES)))


def _from_environment(*names: str) -> list[int]:
    """Return the limits that these variables set. 0 stands for no limit."""
    values = (os.environ.get(name, "") for name in names)
    return [int(value) for value in values if value.isdigit() and int(value)]


def _cgroups(membership: Path, root: Path) -> Iterator[Path]:
    """Yield this process's groups, of version 1 or 2, and their ancestors: Slurm sets its limits on an ancestor."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        yield from (root / controllers / level for level in [group, *group.parents])


def _numbers(*files: Path) -> list[int]:
    """Return the numbers in these files, or none if one is missing or says "unlimited" (`max` or -1)."""
    try:
        words = [word for file in files for word in file.read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def keep_freed_memory() -> None:
    """Stop returning each batch's buffers to the system, which would clear the same pages for the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def release_freed_memory() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


@contextmanager
def signals_put_off(*numbers: int) -> Iterator[None]:
    """Handle these signals only after the block. Masking them would not do: any thread takes them."""
    caught: list[int] = []
    try:
        with ExitStack() as handlers:
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                if signal.getsignal(number) is not None:  # a handler that was not set from Python cannot be put back
                    earlier = signal.signal(number, lambda number, _: caught.append(number))
                    handlers.callback(signal.signal, number, earlier)
            yield
    finally:
        for received in caught:
            signal.raise_signal(received)
