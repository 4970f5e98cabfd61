"""File systems that read short, fail for a moment, or cannot list a folder."""

import errno
import gzip
import os
import shutil
import subprocess
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from helpers import documents, jsonl, mostly_heavy, random_texts, run, tokens, write_jsonl
from input_formats import parquet

import tokenmill
from tokenmill.writers.disk.growing import is_local_disk

TEXTS = random_texts(9000)
COUNTING = """
import atexit, psutil
from tokenmill.corpora import Stories

class Counting(Stories):
    def setup(self):
        before = psutil.Process().io_counters().read_chars
        atexit.register(lambda: print(psutil.Process().io_counters().read_chars - before))
"""
WRITERS = {"a.jsonl": jsonl, "a.gz": lambda rows: gzip.compress(jsonl(rows), 1), "a.parquet": parquet}


@pytest.fixture
def on_cluster(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    shim = tmp_path / "shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("cluster_disk.c")], check=True)
    variables = {"LD_PRELOAD": shim, "CLUSTER_DISK": tmp_path, "FAULT": tmp_path / "fault", "FAULT_AT": "150000"}
    return lambda *arguments, **options: run(*arguments, cwd=tmp_path, env=os.environ | variables, **options)


def test_short_reads_lose_nothing(on_cluster, tmp_path):
    write_jsonl(tmp_path / "in/large.jsonl", documents(TEXTS))
    write_jsonl(tmp_path / "in/small.jsonl", documents(TEXTS[:100]))
    on_cluster("build", "in", "-o", "all", "--no-tokenize")
    assert tokens(tokenmill.load(tmp_path / "all")) == TEXTS + TEXTS[:100]
    on_cluster("select", "all", "all", "-o", "once", "--dedup")
    assert tokens(tokenmill.load(tmp_path / "once")) == TEXTS


def test_large_blocks_are_not_read_over_and_over(on_cluster, tmp_path):
    size = write_jsonl(tmp_path / "a.jsonl", documents(TEXTS * 8)).stat().st_size
    (tmp_path / "counting.py").write_text(COUNTING)
    said = on_cluster(
        "build", "a.jsonl", "-o", "out", "--no-tokenize", "--workers", 0, "--corpus", "counting.py:Counting"
    )
    assert size <= int(said.stdout) < 1.5 * size


def test_direct_writes_are_for_local_disks(tmp_path):
    kinds = ["ext4", "xfs", "lustre", "nfs4", "fuse.gcsfuse"]
    (tmp_path / "mounts").write_text("".join(f"1 1 0:{n} / /{n} rw - {kind} x rw\n" for n, kind in enumerate(kinds)))
    assert [is_local_disk(os.makedev(0, n), tmp_path / "mounts") for n in range(6)] == [True] * 2 + [False] * 4


@pytest.mark.parametrize("name", mostly_heavy(WRITERS))
def test_a_passing_error_is_no_damage(name, on_cluster, tmp_path):
    (tmp_path / name).write_bytes(WRITERS[name](documents(TEXTS)))
    (tmp_path / "fault").touch()
    arguments = ["build", name, "-o", "out", "--no-tokenize", "--skip-bad-files"]
    assert f"{name}: Input/output error" in on_cluster(*arguments, status=1).stderr
    on_cluster(*arguments)
    assert tokens(tokenmill.load(tmp_path / "out")) == TEXTS


class Guarded(fsspec.AbstractFileSystem):
    protocol = "guarded"

    def ls(self, path, detail=True, **options):
        if path.endswith("closed"):
            raise PermissionError("no entry")
        return LocalFileSystem().ls(path, detail=True)


@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl"])
def test_a_remote_folder_that_cannot_be_listed_is_an_error(pattern, build, tmp_path):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    for name in ("open", "closed"):
        write_jsonl(tmp_path / f"in/deep/{name}/a.jsonl", documents([name]))
    with pytest.raises(tokenmill.TokenmillError, match="closed cannot be listed"):
        build(f"guarded://{tmp_path}/in{pattern}")


def test_nor_does_a_local_glob_pass_over_one(build, tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if "closed" in str(path):  # which root could list whatever its mode
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    for name in ("open", "closed"):
        write_jsonl(tmp_path / f"in/{name}/a.jsonl", documents([name]))
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(tokenmill.TokenmillError, match="closed"):
        build(f"{tmp_path}/in/*/*.jsonl")


@pytest.mark.parametrize("read_as", ["files", None])
def test_a_pipe_in_a_folder_is_skipped_and_listed(read_as, build, tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", documents(["mill"]))
    os.mkfifo(tmp_path / "in/pipe")
    assert build(tmp_path / "in", read_as=read_as).manifest["skipped"] == {f"{tmp_path}/in/pipe": "a pipe or a device"}
