"""The one way in which an output replaces another: it is made beside its place, and swapped in under a lock.

The locks are leases, since a cluster's `flock` may be missing or local to a node.
"""

import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError, writing
from tokenmill.core.resources import signals_put_off
from tokenmill.writers.disk.files import make_folder, read_json, sync_folder, write_json

if TYPE_CHECKING:
    from filelock import SoftFileLease

LEASE_S, HEARTBEAT_S = 30.0, 1.0
PATIENCE_S = 3.0  # a killed run's shards die a moment after it
_POLL_S = 0.02

_held: dict[Path, tuple[int, "SoftFileLease"]] = {}  # with the process that holds it, since a fork copies this

WORK, LOCK = ".partial", ".lock"
# What a reader opens first goes first and comes last: records, and before them indexes.
_LAST = ((".idx", ".db", ".len.pkl"), (".usage",), (".json",))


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


def is_held(path: Path) -> bool:
    """Tell whether a live process has a lock, without taking it."""
    from filelock import SoftFileLease

    lease, beat = SoftFileLease(path, lease_duration=LEASE_S, heartbeat_interval=HEARTBEAT_S), _last_beat(path)
    if beat is None or time.time() - beat / 1e9 > LEASE_S:
        return False
    owner = lease.owner
    return not (owner and owner.hostname == socket.gethostname()) or _state_of_owner(lease) not in (None, "Z")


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


class Publisher:
    """Publishes files in the folder `home`. An output that shares that folder with others has a `name`."""

    def __init__(self, home: Path, name: str = "") -> None:
        self.home = home
        self.work, self._lock = (home / f"{name and '.'}{name}{suffix}" for suffix in (WORK, LOCK))
        self.stage, self._old, self._journal = self.work / "new", self.work / "old", self.work / "swap.json"

    @contextmanager
    def claimed(self, refusal: str | None = None, gives_up: Callable[[], bool] = bool) -> Iterator[None]:
        """Hold the output's lock, and finish any swap that a kill has cut short. With no `refusal`, wait for it."""
        make_folder(self.home)
        with locked(self._lock, refusal, gives_up):
            if self._journal.exists():
                self._swap(*read_json(self._journal, tuple[list[str], list[str]]), can_undo=False)
            yield

    def settle(self) -> None:
        """See any swap to its end, before the output is read."""
        if os.path.exists(self._journal):
            with writing(self.home, "run the command that was replacing it again"), self.claimed():
                pass

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield an empty folder to write in, which is gone afterwards."""
        self.clear()
        try:
            self.stage.mkdir(parents=True)
            yield self.stage
        finally:
            if not self._journal.exists():
                self.clear()

    def clear(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    def publish(self, new: Collection[str], old: Iterable[str]) -> None:
        """Move the `new` files, which are synced, from the stage. `old` are those that the old output's record lists.

        Old and new files are never there together. After a failure the old are back, and after a kill the next
        command finishes the swap. Ctrl-C, SIGTERM and SIGHUP wait until then.
        """
        require_locks()
        going = {name for name in {*old, *new} if _is_below(name) and _is_file(self.home / name)}
        data = {name for name in going | {*new} if not _rank(name)}
        # A lone file of data replaces its namesake in one step, so that its place is never empty.
        going -= data if len(data) == 1 and all(_rank(name) != 1 for name in new) and data <= {*new} else set()
        with signals_put_off(signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            write_json(self._journal, [sorted(going), sorted(new)])
            self._swap(sorted(going), sorted(new), can_undo=True)

    def _swap(self, going: list[str], coming: list[str], can_undo: bool) -> None:
        """Make whichever moves are still to make, and clear up."""
        stages = [([name for name in going if _rank(name) == rank], self.home, self._old) for rank in (3, 2, 1, 0)]
        stages += [([name for name in coming if _rank(name) == rank], self.stage, self.home) for rank in range(4)]
        done: list[tuple[Path, Path]] = []
        try:
            for names, source, target in stages:
                for name in names:
                    if _is_file(source / name) and not (target == self._old and _is_file(target / name)):
                        is_final = _is_file(target / name)
                        move(source / name, target / name)
                        done.append((source / name, target / name))
                        can_undo &= not is_final
                for folder in {(self.home / name).parent for name in names}:
                    sync_folder(folder)
                    if source == self.home:
                        self._remove_if_empty(folder)
        except OSError:
            if can_undo:
                for source, target in reversed(done):
                    move(target, source)
                self._journal.unlink()
            raise
        self._journal.unlink()
        sync_folder(self.work)  # or a power cut could bring the journal back without the old files
        self.clear()

    def _remove_if_empty(self, folder: Path) -> None:
        with suppress(OSError):
            while folder != self.home:
                folder.rmdir()
                folder = folder.parent


def move(source: Path, target: Path) -> None:
    make_folder(target.parent)
    source.replace(target)


def _rank(name: str) -> int:
    return next((rank for rank, suffixes in enumerate(_LAST, 1) if name.endswith(suffixes)), 0)


def _is_below(name: str) -> bool:
    """Tell whether a name stays within its folder. A record may have come from anywhere."""
    return not (os.path.isabs(name) or ".." in name.split("/"))


def _is_file(path: Path) -> bool:
    return path.is_symlink() or path.is_file()
