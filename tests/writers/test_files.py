"""The syncing of folders."""

import errno
import os
import stat

import pytest
from helpers import documents

import tokenmill
from tokenmill.writers.disk.files import replacing


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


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
