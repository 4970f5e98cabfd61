"""What a running build tells `tokenmill status`: how far it is, where it runs, and why it failed."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, to_builtins

from tokenmill.writers.disk.files import read_json, replacing
from tokenmill.writers.disk.locking import process_status
from tokenmill.writers.store.folder import HEARTBEAT, UNFINISHED

# Another machine's processes cannot be seen, so its build counts as running for this long after a beat.
MAX_HEARTBEAT_AGE_S = 180


class Heartbeat(Struct):
    """A build's last report of itself. `process` is its id and its start time, and `at` is the time of the report."""

    done_bytes: int
    total_bytes: int | None
    bytes_per_s: float
    error: str | None
    host: str
    process: str
    in_slurm: bool
    at: float

    @property
    def is_alive(self) -> bool:
        if self.error is None and self.host == socket.gethostname():
            return _process_name(int(self.process.partition("@")[0])) == self.process
        return self.error is None and time.time() - self.at < MAX_HEARTBEAT_AGE_S


def beat(store: Path, done_bytes: int, total_bytes: int | None, bytes_per_s: float, error: str | None = None) -> None:
    host, process, in_slurm = socket.gethostname(), _process_name(os.getpid()), "SLURM_JOB_ID" in os.environ
    state = Heartbeat(done_bytes, total_bytes, bytes_per_s, error, host, process, in_slurm, time.time())
    path = store / UNFINISHED / HEARTBEAT
    with suppress(OSError), replacing(path, is_durable=False) as file:  # a lost heartbeat must not fail the build
        file.write(json.dumps(to_builtins(state)).encode())


def read_heartbeat(store: Path) -> Heartbeat | None:
    with suppress(OSError, ValueError):
        return read_json(store / UNFINISHED / HEARTBEAT, Heartbeat)
    return None


def _process_name(pid: int) -> str:
    """Return a process's id with its start time, since ids are used again. It is empty if the process has ended."""
    status = process_status(pid)
    return f"{pid}@{status[19]}" if status and status[0] != "Z" else ""
