"""The same bytes for any number of workers, and after any kill."""

import gzip
import json
import random
import shutil
import signal
import time

import psutil
import pytest
from helpers import (
    contents,
    documents,
    is_gone,
    jsonl,
    mostly_heavy,
    random_texts,
    run,
    started,
    tar,
    tokens,
    wait_until,
    write_jsonl,
)
from input_formats import FORMATS

import tokenmill

TEXTS = random_texts(1500)
KILLABLE_READER = """
import os, random, threading, time
from tokenmill.building import builder
from tokenmill.corpora import PromptReader
from tokenmill.workers.inputs import pieces
from tokenmill.writers.disk import growing

builder.CHECKPOINT_INTERVAL_S = 0.005
pieces.PIECE_BYTES = 3000
growing.HELD_BYTES = growing.MIN_LENT_BYTES = 4096

def slow_pwrite(*arguments, pwrite=os.pwrite):  # so that most kills strike while writes are in flight
    time.sleep(0 if threading.current_thread() is threading.main_thread() else 0.01)
    return pwrite(*arguments)

os.pwrite = slow_pwrite

class Slow(PromptReader):
    def process_line(self, data, tokenizer, tokenize):
        time.sleep(0.0002)
        if random.random() < 0.1:
            return self.drop("unlucky")
        return [[]], [self.process_sample(data["text"], tokenizer, tokenize)], f"s{len(data['text']) % 5}"
"""


def test_any_worker_count_gives_the_same_bytes(build, tmp_path, encode, small_pieces):
    rows = [{"text": text, "source": f"s{len(text) % 7}"} for text in TEXTS]
    write_jsonl(tmp_path / "in/a.jsonl", rows[:700])
    (tmp_path / "in/b.gz").write_bytes(gzip.compress(jsonl(rows[700:1400])))
    for number, row in enumerate(rows[1400:]):
        write_jsonl(tmp_path / f"in/c{number:03}.jsonl", [row])
    stores = [build(tmp_path / "in", source_key="source", workers=workers) for workers in (1, 2, 7)]
    assert contents(stores[0].path) == contents(stores[1].path) == contents(stores[2].path)
    assert tokens(stores[0]) == list(map(encode, TEXTS))
    origins = [stores[0].origin(index) for index in range(len(TEXTS))]
    assert [origin.row for origin in origins] == [*range(1, 701), *range(1, 701), *[1] * 100]
    assert [origin.source for origin in origins] == [row["source"] for row in rows]
    assert origins[-1].file == str(tmp_path / "in/c099.jsonl")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(1, 10))])
def test_kills_at_random_moments(seed, tmp_path, sentencepiece_model):
    """Twelve kills a seed, of each kind of process in turn. Odd seeds kill appends too."""
    rows = documents(random_texts(2000))
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_bytes(jsonl(rows[:500]).replace(b'"77 ', b'77"') + b"\xff\n")
    (tmp_path / "in/b.gz").write_bytes(gzip.compress(jsonl(rows[500:1000]) + b"{\n"))
    (tmp_path / "in/c.parquet").write_bytes(FORMATS["a.parquet"](rows[1000:1400]))
    (tmp_path / "in/d.tar").write_bytes(tar({str(i): jsonl(rows[i : i + 20]) for i in range(1400, 2000, 20)}))
    (tmp_path / "slow.py").write_text(KILLABLE_READER)
    flags = ["-t", sentencepiece_model, "--corpus", "slow.py:Slow", "--max-bad-rows", "all"]
    run("build", "in", "-o", "clean", *flags, cwd=tmp_path)

    generator, out = random.Random(seed), tmp_path / "out"
    victims = [(None, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGKILL), (None, signal.SIGINT)] * 2
    victims += [(None, signal.SIGKILL), (None, signal.SIGTERM), (0, signal.SIGSEGV), (1, signal.SIGTERM)]
    arguments = ["build", "in", "-o", "out", *flags, *(["--append"] if seed % 2 else [])]
    while victims:
        if seed % 2 and not out.exists():
            run("build", "in/a.jsonl", "-o", "out", *flags, cwd=tmp_path)
        with started(*arguments, "--workers", generator.randint(1, 3), cwd=tmp_path) as parent:
            children = kill(parent, *victims[-1], after_s=generator.uniform(0, 0.2))
            if parent.wait(timeout=20) != 0:
                victims.pop()
            assert "Traceback" not in parent.stderr.read()
        wait_until(lambda children=children: all(map(is_gone, children)), timeout_s=10)
        if (out / "manifest.json").exists():
            tokenmill.verify(out)
            if len(json.loads((out / "manifest.json").read_bytes())["inputs"]) == 4:
                run(*arguments, cwd=tmp_path)
                assert contents(out) == contents(tmp_path / "clean")
                shutil.rmtree(out)
    run(*arguments, cwd=tmp_path)
    assert contents(out) == contents(tmp_path / "clean")


STUCK_WRITE = """
import itertools, os, pathlib, threading, time
from tokenmill.building import builder
from tokenmill.corpora import DocumentReader
from tokenmill.workers.inputs import pieces
from tokenmill.writers.disk import growing

builder.CHECKPOINT_INTERVAL_S = float(os.environ["INTERVAL_S"])
pieces.PIECE_BYTES = 3000
growing.HELD_BYTES = growing.MIN_LENT_BYTES = 4096
writes = itertools.count()

def pwrite(*arguments, real=os.pwrite):
    if threading.current_thread() is not threading.main_thread() and next(writes) == 9 and os.path.exists("hold"):
        pathlib.Path("stuck").touch()
        while os.path.exists("hold"):
            time.sleep(0.01)
    return real(*arguments)

os.pwrite = pwrite

class Plain(DocumentReader):
    def document(self, row):
        return row["text"]
"""


@pytest.mark.parametrize("case", mostly_heavy([(signal.SIGKILL, 0), (signal.SIGKILL, 9), (signal.SIGINT, 9)]))
def test_a_kill_while_one_write_lags_behind_the_others(case, tmp_path, monkeypatch):
    number, interval_s = case
    monkeypatch.setenv("INTERVAL_S", str(interval_s))
    write_jsonl(tmp_path / "rows.jsonl", documents(TEXTS))
    (tmp_path / "stuck.py").write_text(STUCK_WRITE)
    (tmp_path / "hold").touch()
    arguments = ["build", "rows.jsonl", "-o", "out", "--no-tokenize", "--corpus", "stuck.py:Plain"]
    with started(*arguments, cwd=tmp_path) as parent:
        wait_until((tmp_path / "stuck").exists)
        time.sleep(0.3)  # for later writes, and for a checkpoint that did not wait
        parent.send_signal(number)
        time.sleep(0.1)
        (tmp_path / "hold").unlink()
        assert parent.wait(timeout=20) != 0 and "Traceback" not in parent.stderr.read()
    run(*arguments, cwd=tmp_path)
    tokenmill.verify(tmp_path / "out")
    assert tokens(tokenmill.load(tmp_path / "out")) == TEXTS


def kill(parent, child_position, number, after_s):
    """Signal the parent, or its child in order of birth, a while after the children have started."""
    children = []
    try:
        wait_until(lambda: len(parent.children()) > 1 or parent.poll() is not None)
        time.sleep(after_s)
        children = sorted(parent.children(), key=lambda child: (child.create_time(), child.pid))
        (parent if child_position is None else children[child_position]).send_signal(number)
    except (psutil.NoSuchProcess, IndexError):
        pass  # it finished first
    return children
