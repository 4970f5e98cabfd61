"""Files that threads write, with direct I/O and without."""

import errno
import fcntl
import os
import random
import zlib
from contextlib import closing, nullcontext

import numpy as np
import pytest
from helpers import mounted

from tokenmill.core.lease import Lease
from tokenmill.writers.disk.growing import Checksum, GrowingFile

SIZES = [0, 1, 4095, 4096, 4097, 1 << 17, (1 << 20) - 1, 3 << 20, (9 << 20) + 5]


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def spoiling_lease(data):
    """A lease whose lender overwrites the data as soon as it may."""
    lease = Lease(lambda: lease.is_over and data.fill(0))
    return lease


@pytest.fixture(params=["the disk", "tmpfs", "ramfs", "refusing direct writes"])
def path(request, tmp_path, monkeypatch):
    """ramfs refuses the flag, as tmpfs does before Linux 6.6."""

    def pwrite(descriptor, *rest, real=os.pwrite):
        if is_direct(descriptor):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, *rest)

    if request.param == "refusing direct writes":
        monkeypatch.setattr(os, "pwrite", pwrite)
    is_mounted = request.param.endswith("fs")
    with mounted(tmp_path / "disk", "-t", request.param, "none") if is_mounted else nullcontext(tmp_path) as folder:
        yield folder / "file"


def test_any_appends_syncs_and_resumes_give_the_same_bytes(path):
    draw, file, expected, saved = random.Random(0), GrowingFile(path), bytearray(), Checksum(0, "00000000")
    for step in range(60):
        data = np.frombuffer(draw.randbytes(draw.choice(SIZES)), np.uint8).copy()
        expected += data.data
        if step % 2:
            file.append(data)
            data[:] = 0
        else:
            lease = spoiling_lease(data)
            file.append(data, zlib.crc32(data), lease)
            lease.release()
        if draw.random() < 0.2:
            file.sync()
            saved = file.checksum
            assert path.read_bytes() == expected and saved == Checksum(len(expected), f"{zlib.crc32(expected):08x}")
        elif draw.random() < 0.2:
            file.close()
            assert path.read_bytes() == expected
            file, expected = GrowingFile(path, saved), expected[: saved.bytes]
    file.close()
    assert path.read_bytes() == expected


def test_the_bulk_is_written_directly(tmp_path, monkeypatch):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct I/O")
    written, real = {True: [], False: []}, os.pwrite
    monkeypatch.setattr(
        os, "pwrite", lambda fd, data, at: written[is_direct(fd)].append(len(data)) or real(fd, data, at)
    )
    with closing(GrowingFile(tmp_path / "file")) as file:
        file.append(bytes((5 << 20) + 7))
    assert (sum(written[True]), sum(written[False])) == (5 << 20, 7)


def test_reserved_space_leaves_room_for_other_files(tmp_path):
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=33m", "none") as disk:
        with closing(GrowingFile(disk / "first", threads=1)) as first, closing(GrowingFile(disk / "second")) as second:
            for file, megabytes in [(first, 24), (first, 1), (second, 7)]:
                file.append(bytes(megabytes << 20))
            second.sync()
        assert [(disk / name).stat().st_size >> 20 for name in ("first", "second")] == [25, 7]


def test_a_failed_sync_is_not_forgotten(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    file = GrowingFile(tmp_path / "file")
    file.append(b"lost")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, "fsync", fail)
        file.sync()
    for call in (file.sync, file.close):
        with pytest.raises(OSError, match="Input/output"):
            call()
