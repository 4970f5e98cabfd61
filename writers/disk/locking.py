"""Locks that hold across machines. They are leases, since a cluster's `flock` may be missing or local to a node."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError

if TYPE_CHECKING:
    from filelock import SoftFileLease

LEASE_S, HEARTBEAT_S = 30.0, 1.0
PATIENCE_S = 3.0  # a killed run's shards die a moment after it
_POLL_S = 0.02

_held: dict[Path, tuple[int, "SoftFileLease"]] = {}  # with the process that holds it, since a fork copies this


class LockLost(TokenmillError):
    """An error for a process that has lost a lock to another."""


@contextmanager
def locked(path: Path, refusal: str | None = None, gives_up: Callable[[], bool] = bool) -> Iterator[None]:
    """Hold a lock file. If a live process has it, raise the `refusal`, or else wait unless it `gives_up`."""
    from filelock import SoftFileLease

    path = path.absolute()
    lease = SoftFileLease(path, lease_duration=LEASE_S, heartbeat_interval=HEARTBEAT_S)
    started, first_beat = time.monotonic(), _last_beat(path)
    while not _try_to_take(lease):
        if gives_up():
            raise LockLost(f"Another process has {path}.")
        if (waited_s := time.monotonic() - started) > PATIENCE_S:
            owner, has_beaten = lease.owner, _last_beat(path) != first_beat
            if not (owner or has_beaten):  # it died before it could write its name
                path.unlink(missing_ok=True)
            elif refusal and (has_beaten or _state_of_owner(lease)):
                raise TokenmillError(refusal)
            elif owner:
                say(f"Waiting for process {owner.pid} on {owner.hostname}, which has the lock {path}.", once=True)
        time.sleep(min(_POLL_S + waited_s / 10, HEARTBEAT_S))
    _held[path] = os.getpid(), lease
    try:
        yield
    finally:
        _held.pop(path, None)
        lease.release()


def require_locks() -> None:
    """Require that this process still has its locks, before it declares anything written."""
    for path, (holder, lease) in list(_held.items()):
        if holder == os.getpid() and not lease.is_lock_held_by_us:
            raise LockLost(f"This run stood still for so long that another has taken its lock, {path}. Run again.")


def process_status(pid: int) -> list[str]:
    """Return the fields of a process's /proc/PID/stat from its state on, or none if it is gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return []


def _try_to_take(lease: "SoftFileLease") -> bool:
    state = _state_of_owner(lease)
    if state == "Z":  # filelock takes it for alive, and a container may have no process that reaps it
        lease.break_lock()
    with suppress(TimeoutError):
        return state != "T" and bool(lease.acquire(blocking=False))  # one that is suspended keeps its lock
    return False


def _state_of_owner(lease: "SoftFileLease") -> str | None:
    owner = lease.owner
    return next(iter(process_status(owner.pid)), None) if owner and owner.hostname == socket.gethostname() else None


def _last_beat(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None
