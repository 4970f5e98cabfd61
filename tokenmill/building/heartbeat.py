"""What a running build tells `tokenmill status`: how far it is, where it runs, and why it failed."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, to_builtins

from tokenmill.writers.disk.files import PARTIAL_SUFFIX, read_json
from tokenmill.writers.store.folder import HEARTBEAT, UNFINISHED

# Another machine's processes cannot be seen, so its build counts as running for this long after a beat.
MAX_SILENCE_S = 180


class Heartbeat(Struct):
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
            return _identity(int(self.process.partition("@")[0])) == self.process
        return self.error is None and time.time() - self.at < MAX_SILENCE_S


def beat(store: Path, done_bytes: int, total_bytes: int | None, bytes_per_s: float, error: str | None = None) -> None:
    state = Heartbeat(
        done_bytes,
        total_bytes,
        bytes_per_s,
        error,
        socket.gethostname(),
        _identity(os.getpid()),
        "SLURM_JOB_ID" in os.environ,
        time.time(),
    )
    path = store / UNFINISHED / HEARTBEAT
    with suppress(OSError):  # it is not worth a build, nor a wait for the disk
        (partial := path.with_name(path.name + PARTIAL_SUFFIX)).write_text(json.dumps(to_builtins(state)))
        partial.replace(path)


def read_heartbeat(store: Path) -> Heartbeat | None:
    with suppress(OSError, ValueError):
        return read_json(store / UNFINISHED / HEARTBEAT, Heartbeat)
    return None


def _identity(pid: int) -> str:
    """With the time of its start, since ids are used again. Empty if the process has ended."""
    with suppress(OSError):
        state, *others = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "" if state == b"Z" else f"{pid}@{int(others[18])}"
    return ""
