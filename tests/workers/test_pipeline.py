"""Order, bounds and failures, on real processes."""

import gzip
import itertools
import os
import signal
import sqlite3
import time

import psutil
import pytest
from helpers import (
    assert_looks_unfinished,
    documents,
    is_gone,
    jsonl,
    random_texts,
    started,
    tokens,
    wait_until,
    write_jsonl,
)
from threadpoolctl import threadpool_info

import tokenmill
from tokenmill.core.resources import default_worker_count
from tokenmill.corpora import PromptReader
from tokenmill.workers.pool import shared_memory, supervisor

TEXTS = random_texts(1500)


def reader_that(action):
    class Reader(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return [""], [action(data["text"]) or data["text"]]

    return Reader


@pytest.mark.heavy
def test_a_batch_that_outgrows_its_slot_still_works(build, encode, monkeypatch, tmp_path, gpt2):
    monkeypatch.setattr(shared_memory, "SLOT_BYTES", 4096)
    monkeypatch.setattr(shared_memory, "ARENA_BYTES", 4096)
    texts = [" ".join(TEXTS), "small"] * 4
    (tmp_path / "rows.gz").write_bytes(gzip.compress(jsonl(documents(texts))))
    expected = list(map(encode, texts[:2])) * 4
    assert tokens(build(tmp_path / "rows.gz")) == tokens(tokenmill.stream(documents(texts), gpt2)) == expected


@pytest.mark.parametrize(("limit", "most_batches"), [(10_000_000, 5), (2, 2)])
def test_a_slow_batch_holds_the_rest_back(limit, most_batches, build, tmp_path, small_pieces):
    def act(text):
        if text.startswith("0 "):
            time.sleep(0.5)
            return str(len(list((tmp_path / "seen").iterdir())))
        (tmp_path / "seen" / text.split()[0]).touch()

    (tmp_path / "seen").mkdir()
    reader = type("Limited", (reader_that(act),), {"TASK_QUEUE_LIMIT": limit, "DONE_QUEUE_LIMIT": limit})
    store = build(documents(f"{number} ".ljust(2000) for number in range(100)), corpus=reader, tokenize=False)
    assert int(store[0]["tokens"]) <= 4 * (most_batches - 1) and len(store) == 100


def test_workers_keep_to_one_thread(build, gpt2):
    def count_threads(text):
        gpt2.encode(text)
        return f"{psutil.Process().num_threads()} {max(pool['num_threads'] for pool in threadpool_info())}"

    assert tokens(build(documents(["word " * 100_000]), corpus=reader_that(count_threads), tokenize=False)) == ["1 1"]


@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: os._exit(3) if os.fork() else (time.sleep(5), os._exit(0)), "exited with status 3"),
    ],
)
def test_a_dying_worker_ends_the_run(die, message, build, tmp_path, small_pieces):
    reader = reader_that(lambda text: die() if text.startswith("700 ") else None)
    with pytest.raises(tokenmill.TokenmillError, match=f"worker .* {message} while it worked on .*rows.jsonl"):
        build(documents(TEXTS), corpus=reader, tokenize=False, output=tmp_path / "out")
    assert_looks_unfinished(tmp_path / "out")
    assert not psutil.Process().children()


def test_a_failing_setup_ends_the_run(build):
    class Reader(PromptReader):
        def setup(self):
            raise ConnectionError("no database")

    with pytest.raises(tokenmill.TokenmillError, match=r"(?s)setup\(\) failed.*no database"):
        build(documents(TEXTS), corpus=Reader)


@pytest.mark.heavy
def test_a_stalled_batch_is_named(build, monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "STALL_WARNING_S", 0.2)
    build(documents(["a"]), corpus=reader_that(lambda text: time.sleep(1.2)), tokenize=False)
    assert "rows.jsonl, piece 1 for" in capsys.readouterr().err


class TestSignals:
    READER = """
import pathlib, re
from tokenmill.corpora import PromptReader

class Stuck(PromptReader):
    def process_line(self, data, tokenizer, tokenize):
        pathlib.Path("working").touch()
        re.match("(a+)+b", "a" * 80)  # for ever, in C
"""

    @pytest.fixture
    def running(self, tmp_path):
        (tmp_path / "stuck.py").write_text(self.READER)
        write_jsonl(tmp_path / "rows.jsonl", documents(TEXTS))
        flags = ["-o", "out", "--no-tokenize", "--corpus", "stuck.py:Stuck", "--workers", 2]
        with started("build", "rows.jsonl", *flags, cwd=tmp_path) as parent:
            wait_until(lambda: (tmp_path / "working").exists() and len(parent.children()) == 3)
            children = sorted(parent.children(), key=lambda child: (child.create_time(), child.pid))
            yield parent, children
            wait_until(lambda: all(map(is_gone, children)), timeout_s=10)
        assert_looks_unfinished(tmp_path / "out")

    @pytest.mark.parametrize(("position", "role"), [(0, "producer"), (1, "worker"), (2, "worker")])
    def test_a_killed_child_is_named(self, running, position, role):
        parent, children = running
        children[position].send_signal(signal.SIGSEGV)
        assert parent.wait(timeout=10) == 1
        assert f"The {role} (pid {children[position].pid}) was killed by SIGSEGV" in parent.stderr.read()

    def test_a_killed_parent_leaves_no_children(self, running):
        running[0].kill()
        assert running[0].wait(timeout=10) == -signal.SIGKILL

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
    def test_an_interrupt_ends_the_run_without_a_traceback(self, running, number):
        parent, _ = running
        os.killpg(parent.pid, number)
        assert parent.wait(timeout=10) == 1
        errors = parent.stderr.read()
        assert "Interrupted" in errors and "Traceback" not in errors


class TestStream:
    @pytest.mark.heavy
    def test_it_gives_what_a_store_would(self, build, gpt2, tmp_path):
        rows = [{"prompt": text[:5], "text": text} for text in TEXTS]
        path = write_jsonl(tmp_path / "in.jsonl", rows)
        expected = list(build(path, corpus="test", min_tokens=30))
        with path.open() as file:
            for source in (path, [str(path)], rows, iter(rows), file):
                assert list(tokenmill.stream(source, gpt2, "test", min_tokens=30)) == expected
        assert list(tokenmill.stream([], gpt2)) == []

    def test_it_pulls_an_endless_source_only_as_samples_are_taken(self, gpt2, encode):
        counter = itertools.count()
        samples = tokenmill.stream((f"row {number}" for number in counter), gpt2, workers=2)
        assert tokens(itertools.islice(samples, 3000)) == [encode(f"row {number}") for number in range(3000)]
        time.sleep(0.2)
        assert next(counter) < 3000 + 7 * 256
        assert len(psutil.Process().children()) == 3  # the workers, and the one that makes spot checks
        samples.close()
        assert not psutil.Process().children()

    def test_a_source_may_yield_one_object_again_and_again(self):
        row = {}
        rows = (row.update(text=text) or row for text in TEXTS)
        assert tokens(tokenmill.stream(rows, tokenize=False)) == TEXTS

    @pytest.mark.heavy
    def test_an_open_file_is_read_as_its_path_would_be(self, tmp_path):
        for name, text in {"a.txt": "a\nb", "a.json": '[{"text": "a"}, {"text": "b"}]', "a.csv": "text\na\nb"}.items():
            (tmp_path / name).write_text(text)
            with (tmp_path / name).open() as file:
                assert tokens(tokenmill.stream(file, tokenize=False)) == ["a", "b"]

    def test_the_source_is_read_in_the_calling_thread(self, gpt2, encode):
        cursor = sqlite3.connect(":memory:").execute("select 'a' union select 'b'")
        assert tokens(tokenmill.stream(({"text": text} for (text,) in cursor), gpt2)) == [encode("a"), encode("b")]

    def test_the_samples_before_a_bad_row_arrive(self, gpt2):
        samples = tokenmill.stream(iter([*TEXTS[:9], "\ud83d", "after"]), gpt2)
        assert len(list(itertools.islice(samples, 9))) == 9
        with pytest.raises(tokenmill.TokenmillError, match=r"row 10 is bad .lone_surrogate"):
            next(samples)

    def test_the_sources_own_error_comes_through(self, gpt2):
        with pytest.raises(ZeroDivisionError):
            list(tokenmill.stream((str(1 / number) for number in (1, 0)), gpt2))
        assert not psutil.Process().children()


class TestWorkerCount:
    @pytest.fixture
    def count(self, tmp_path, monkeypatch):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))

        def count(membership, files):
            (tmp_path / "cgroup").write_text(membership)
            for name, text in files.items():
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)
            return default_worker_count(tmp_path / "cgroup", tmp_path)

        return count

    def test_affinity(self, count):
        assert count("0::/job", {"job/cpu.max": "max 100000", "job/memory.max": "max"}) == 8

    def test_cpu_quota_on_an_ancestor(self, count):
        assert count("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}) == 3

    def test_version_1(self, count):
        files = {"cpu,cpuacct/job/cpu.cfs_quota_us": "400000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}
        assert count("3:cpu,cpuacct:/job\n2:memory:/job", {**files, "cpu,cpuacct/cpu.cfs_quota_us": "-1"}) == 4
        assert count("2:memory:/job", {"memory/job/memory.limit_in_bytes": str(1 << 30)}) == 3

    def test_there_is_always_one(self, count):
        assert count("0::/", {"memory.max": "1000000"}) == 1
