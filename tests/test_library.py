"""tokenmill within someone's program: its signatures, its messages, and `workers=0`."""

import inspect
import os
import random
import subprocess
import sys

import pytest
from helpers import contents, documents, files_in, mounted, random_texts, run, write_jsonl

import tokenmill
from tokenmill.cli import cli
from tokenmill.corpora import DocumentReader
from tokenmill.workers import consumer

TEXTS = random_texts(300)


@pytest.mark.parametrize("name", ["build", "select", "export", "merge"])
def test_each_flag_is_a_keyword(name):
    keywords = inspect.signature(getattr(tokenmill, name)).parameters
    assert {flag.name for flag in cli.commands[name].params} - {"as_json"} <= keywords.keys()
    assert all(each.kind is not each.VAR_KEYWORD for each in keywords.values())


@pytest.mark.parametrize(
    ("setup", "on_stderr", "in_log"),
    [
        ("pass", [1, 1], [0, 0]),
        ("logging.getLogger('tokenmill').setLevel('WARNING')", [0, 1], [0, 0]),
        ("logging.getLogger('tokenmill').setLevel('ERROR')", [0, 0], [0, 0]),
        ("logging.basicConfig(level='INFO')", [1, 1], [0, 0]),
        ("logging.basicConfig(level='INFO', filename='log')", [0, 0], [1, 1]),
        ("logging.getLogger('tokenmill').addHandler(logging.FileHandler('log'))", [0, 0], [0, 1]),
    ],
)
def test_messages_go_through_logging_once(setup, on_stderr, in_log, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [*documents(TEXTS), 7])
    (tmp_path / "log").touch()
    build = "tokenmill.build('rows.jsonl', 'out', tokenize=False, max_bad_rows=1, shards=2)"
    command = [sys.executable, "-c", f"import logging, tokenmill; {setup}; {build}"]
    said = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    for text, counts in [(said, on_stderr), ((tmp_path / "log").read_text(), in_log)]:
        assert [text.count(phrase) for phrase in ("301 read", "1 bad row left out")] == counts
        assert any(counts) or not text


class Drawing(DocumentReader):
    def setup(self):
        os.chdir("/")

    def document(self, row):
        SEEN.append(row["text"])
        return f"{row['text']} {random.random()}"


SEEN = []


@pytest.mark.parametrize("shards", [None, 2])
def test_no_workers_give_the_same_bytes_in_this_process(shards, build, tmp_path, small_pieces, monkeypatch):
    def results(name, workers):
        store = build(documents(TEXTS), corpus=Drawing, output=f"{name}/in", workers=workers, shards=shards)
        selection = tokenmill.select([store, store], f"{name}/once", dedup=True, workers=workers)
        tokenmill.export(selection, f"{name}/files/out", "megatron", shards=2, workers=workers)
        return contents(selection.path), files_in(tmp_path / name / "files")["out_000001.bin"]

    monkeypatch.chdir(tmp_path)
    expected, state = results("two", 2), random.getstate()
    SEEN.clear()
    monkeypatch.setattr(os, "fork", None)
    assert results("none", 0) == expected and SEEN == TEXTS
    assert random.getstate() == state and os.getcwd() == str(tmp_path)


def test_a_breakpoint_works_in_a_reader(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", documents(["mill"]))
    (tmp_path / "mine.py").write_text(
        "from tokenmill.corpora import DocumentReader\n"
        "class Mine(DocumentReader):\n"
        "    def document(self, row):\n"
        "        breakpoint()\n"
        "        return row['text']\n"
    )
    arguments = ["build", "rows.jsonl", "-o", "out", "--no-tokenize", "--corpus", "mine.py:Mine", "--workers", 0]
    assert "MILL" in run(*arguments, stdin=b"p row['text'].upper()\nc\n", cwd=tmp_path).stdout


def test_a_generators_own_error_reaches_its_caller(tmp_path):
    def rows():
        yield {"text": "mill"}
        open(tmp_path / "absent")  # noqa: SIM115

    with pytest.raises(FileNotFoundError, match="absent"):
        tokenmill.build(rows(), tmp_path / "out", tokenize=False)


def test_rows_from_python_meet_the_limit_on_size(tmp_path):
    store = tokenmill.build(documents(["a", "b" * 2000]), tmp_path, tokenize=False, max_row_mb=0.001, max_bad_rows=1)
    assert store.statistics["rows"]["bad"] == {"too_large": 1}


def test_shards_meet_the_limit_on_sources_together(build, tmp_path, monkeypatch):
    monkeypatch.setattr(consumer, "MAX_SOURCES", 3)
    files = [write_jsonl(tmp_path / name, [{"text": "a", "from": name + n} for n in "12"]) for name in "ab"]
    with pytest.raises(tokenmill.TokenmillError, match="more than 3 sources"):
        build(files, output=tmp_path / "out", source_key="from", shards=2)
    with pytest.raises(tokenmill.TokenmillError, match="not finished"):
        tokenmill.load(tmp_path / "out")


def test_a_full_dev_shm_is_named(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", documents(["mill"]))
    with mounted(tmp_path / "shm", "-t", "tmpfs", "-o", "size=4k", "tmpfs") as shm:
        (shm / "full").write_bytes(bytes(4096))
        build = f"{sys.executable} -m tokenmill build rows.jsonl -o out --no-tokenize"
        script = f"mount --bind shm /dev/shm && {{ {build}; {build} --workers 0; }}"
        process = subprocess.run(["unshare", "-m", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "Cannot make a semaphore in /dev/shm" in process.stderr and process.returncode == 0
