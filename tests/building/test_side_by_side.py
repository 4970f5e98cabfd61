"""`build --shards`, against a single run."""

import gzip
import os
import signal

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    SLOW_READER,
    contents,
    documents,
    is_gone,
    jsonl,
    mostly_heavy,
    random_texts,
    run,
    started,
    tokens,
    wait_until,
    write_jsonl,
)

import tokenmill
from tokenmill.workers.inputs import file_reading

TEXTS = random_texts(900)
pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def corpus(tmp_path):
    """Nine files, with two bad rows in the first and two in the last: 0.44% of all rows."""
    (folder := tmp_path / "in").mkdir()
    for number in range(9):
        rows = documents(TEXTS[100 * number : 100 * number + 100])
        if number == 4:
            pq.write_table(pa.Table.from_pylist(rows), folder / "4.parquet", row_group_size=10)
        else:
            (folder / f"{number}.gz").write_bytes(gzip.compress(jsonl(rows) + b"{\n{\n" * (number in (0, 8))))
    return folder


def workers_of(store):
    return [tokenmill.load(part).manifest["run"]["workers"] for part in sorted((store.path / "parts").iterdir())]


def test_it_is_a_single_run_with_one_summary(build, corpus, out, encode, capfd):
    store = build(corpus, output=out, shards=3, workers=5, max_bad_rows=4, quiet=False, exclude=["absent"])
    said = capfd.readouterr().err
    for phrase in ("with 5 workers in 3 shards", "904 read = 900 kept", "4 bad rows left out", "Busy:", "'absent'"):
        assert said.count(phrase) == 1, phrase
    assert tokens(store) == list(map(encode, TEXTS)) and workers_of(store) == [2, 2, 1]
    single = build(corpus, max_bad_rows=4, exclude=["absent"])
    assert contents(tokenmill.merge(store, out.with_name("flat")).path) == contents(single.path)
    build(corpus, output=out, shards=3, max_bad_rows=4, quiet=False, exclude=["absent"])
    assert "Nothing to do" in capfd.readouterr().err and not psutil.Process().children()


def test_idle_shards_get_no_share_of_the_workers(build, corpus, capfd):
    assert max(workers_of(build(corpus / "1.gz", shards=3, workers=4, quiet=False))) == 4
    assert "2 of the shards will be idle" in capfd.readouterr().err


@pytest.mark.heavy
@pytest.mark.parametrize(("too_few", "enough"), [(3, 4), ("0.4%", "0.5%")])
def test_the_limit_on_bad_rows_is_for_all_shards_together(too_few, enough, build, corpus, out):
    for _ in range(2):
        with pytest.raises(tokenmill.TokenmillError, match="4 of 904 rows are bad"):
            build(corpus, output=out, shards=3, max_bad_rows=too_few)
        with pytest.raises(tokenmill.TokenmillError, match="not finished"):
            tokenmill.load(out)
    assert len(build(corpus, output=out, shards=3, max_bad_rows=enough)) == 900


def test_a_shard_without_rows_does_not_lift_that_limit(build, tmp_path, out, monkeypatch):
    monkeypatch.setattr(file_reading, "HEAD_BYTES", 3000)
    (tmp_path / "rows.jsonl").write_bytes(jsonl(documents(["a", "b " * 9000, "c"])) + b"{\n")
    build(tmp_path / "rows.jsonl", output=out, shard=(1, 3))
    for _ in range(2):
        with pytest.raises(tokenmill.TokenmillError, match="1 of 4 rows are bad"):
            build(tmp_path / "rows.jsonl", output=out, shards=3, max_bad_rows="1%")


def test_a_wrong_key_may_be_corrected(build, out):
    rows = [{"body": text} for text in TEXTS]
    with pytest.raises(tokenmill.TokenmillError, match="--text-key"):
        build(rows, output=out, shards=4)
    assert not psutil.Process().children()
    assert len(build(rows, output=out, shards=4, text_key="body")) == 900


def test_other_settings_are_refused_before_any_shard_begins(build, corpus, out):
    build(corpus, output=out, shard=(1, 3))
    with pytest.raises(tokenmill.TokenmillError, match="--min-tokens was 0"):
        build(corpus, output=out, shards=3, min_tokens=5, max_bad_rows=4)
    assert os.listdir(out / "parts") == ["1-of-3"]
    with pytest.raises(tokenmill.TokenmillError, match="parts of 3 shards"):
        build(corpus, output=out, shards=2)
    assert len(build(corpus, output=out, shards=3, max_bad_rows=4)) == 900
    assert len(build(corpus, output=out, shards=2, min_tokens=5, max_bad_rows=4, overwrite=True)) < 900


@pytest.mark.parametrize("wrong", [{"shards": 0}, {"shards": 1000}, {"shard": "0/2"}, {"append": True}])
def test_wrong_usage(wrong, build, corpus):
    with pytest.raises(tokenmill.UsageError, match="shard"):
        build(corpus, **{"shards": 2, **wrong})


@pytest.mark.parametrize(
    "case",
    mostly_heavy(
        [
            ("group", signal.SIGINT, "Interrupted. A build resumes"),
            ("group", signal.SIGTERM, "resumes"),
            ("shard", signal.SIGKILL, "was killed by SIGKILL"),
            ("parent", signal.SIGKILL, ""),
            ("parent", signal.SIGTERM, "Interrupted. A build resumes"),
            ("shard", signal.SIGTERM, "A shard was interrupted"),
        ]
    ),
)
def test_a_signal_ends_every_process_and_the_same_command_resumes(case, tmp_path, out):
    victim, number, message = case
    texts = random_texts(7000, max_words=160)
    write_jsonl(tmp_path / "rows.jsonl", documents(texts))
    (tmp_path / "slow.py").write_text(SLOW_READER.replace("[[]]", "['']"))
    (tmp_path / "hold").touch()
    arguments = ["build", "rows.jsonl", "-o", out, "--no-tokenize", "--corpus", "slow.py:Slow", "--shards", 2]
    with started(*arguments, cwd=tmp_path) as parent:
        wait_until(lambda: len(list(tmp_path.glob("held-*"))) == 2)
        family = parent.children(recursive=True)
        os.kill({"group": -parent.pid, "parent": parent.pid, "shard": parent.children()[0].pid}[victim], number)
        assert parent.wait(timeout=20) != 0
        wait_until(lambda: all(map(is_gone, family)), timeout_s=10)
        said = parent.stderr.read()
    assert message in said and "Traceback" not in said
    (tmp_path / "hold").unlink()
    assert "Resuming" in run(*arguments, cwd=tmp_path).stderr or number == signal.SIGKILL
    assert tokens(tokenmill.load(out)) == texts
