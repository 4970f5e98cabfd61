"""Locks, and the syncing of folders."""

import errno
import fcntl
import os
import stat
import subprocess
import sys

import pytest
from helpers import documents

import tokenmill
from tokenmill.writers.disk import files
from tokenmill.writers.disk.files import LOCK, locked, replacing


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("number", [524, errno.ENOSYS, errno.EINVAL])
def test_a_file_system_without_locks_is_no_obstacle(build, tmp_path, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    merged = tokenmill.merge(build(documents(["mill", "wheel"])), tmp_path / "merged", quiet=True)
    assert tokenmill.export(merged, tmp_path / "out", "megatron", quiet=True)["splits"][0]["samples"] == 2
    assert not list(tmp_path.rglob(LOCK))


def test_a_lock_that_was_given_up_meanwhile_is_taken_and_then_held(tmp_path, monkeypatch):
    def flock_after_its_holder_left(*arguments):
        monkeypatch.undo()
        (tmp_path / LOCK).unlink()
        tmp_path.rmdir()
        fcntl.flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", flock_after_its_holder_left)
    with locked(tmp_path, "first"):
        monkeypatch.setattr(files, "_LOCK_PATIENCE_S", 0.1)
        with pytest.raises(tokenmill.TokenmillError, match="second"), locked(tmp_path, "second"):
            pass
        assert (tmp_path / LOCK).exists()


KILLED_HOLDER = """
import os, pathlib, sys, time
from tokenmill.writers.disk.files import locked

with locked(pathlib.Path(sys.argv[1]), "first"):
    if os.fork():
        os.kill(os.getpid(), 9)
    time.sleep(0.3)
    os._exit(0)
"""


def test_a_killed_holders_child_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_PATIENCE_S", 60)
    assert subprocess.run([sys.executable, "-c", KILLED_HOLDER, tmp_path]).returncode == -9
    with locked(tmp_path, "second"):
        assert (tmp_path / LOCK).exists()


def test_every_name_is_on_the_disk_when_a_command_ends(build, tmp_path, monkeypatch):
    synced = {}  # for each folder, what its names stood for when it was last synced

    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            names = os.listdir(descriptor)
            synced[os.fstat(descriptor).st_ino] = {name: os.stat(name, dir_fd=descriptor).st_ino for name in names}
        real(descriptor)

    def unsynced():
        paths = [home, *home.rglob("*")]
        return [
            path for path in paths if synced.get(path.parent.stat().st_ino, {}).get(path.name) != path.stat().st_ino
        ]

    monkeypatch.setattr(os, "fsync", fsync)
    home = tmp_path / "home"
    store = build(documents(["mill", "wheel"]), output=home / "stores/a.lazy")
    assert not unsynced()
    tokenmill.merge(store, home / "merged/b.lazy", quiet=True)
    assert not unsynced()
    for name in ["megatron", "pickle", "scatter"] * 2:
        tokenmill.export(store, home / "exports" / name, name, quiet=True)
        assert not unsynced()


def test_only_a_lost_write_fails_the_sync_of_a_folder(tmp_path, monkeypatch):
    def write(number):
        def fsync(descriptor):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                failing(number)()

        monkeypatch.setattr(os, "fsync", fsync)
        with replacing(tmp_path / "file") as file:
            file.write(b"whole")

    write(errno.EINVAL)
    assert (tmp_path / "file").read_bytes() == b"whole"
    with pytest.raises(OSError, match="Input/output"):
        write(errno.EIO)
