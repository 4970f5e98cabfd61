"""Bad rows and damaged files: counted, set aside, and never overlooked."""

import gzip
import json
import os

import pytest
from helpers import assert_looks_unfinished, contents, documents, jsonl, random_texts, rejects, run, tokens, write_jsonl

import tokenmill
from tokenmill.corpora import PromptReader

TEXTS = random_texts(1000)
BAD = {
    b'{"text": "cut': "invalid_json",
    b'{"text": "\xff"}': "invalid_utf8",
    b'{"text": "\\ud83d"}': "lone_surrogate",
    b'{"contents": "a"}': "missing_key",
    b'{"text": 7}': "wrong_type",
    b'{"text": ' + b"[" * 999 + b"]" * 999 + b"}": "too_deep",
    b'{"text": "' + b"x" * 300_000 + b'"}': "too_large",
}
LIMITS = {"max_row_mb": 0.01, "tokenize": False}


def mixed():
    """Each kind of bad row, after every hundred good ones and an empty one."""
    parts = [jsonl(documents([*TEXTS[i * 100 : (i + 1) * 100], ""])) + line + b"\n" for i, line in enumerate(BAD)]
    return b"".join(parts) + jsonl(documents(TEXTS[700:]))


@pytest.fixture
def path(tmp_path, small_pieces):
    (tmp_path / "mixed.jsonl").write_bytes(mixed())
    return tmp_path / "mixed.jsonl"


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_every_good_row_is_kept_and_every_bad_one_set_aside(compress, path, build):
    path.write_bytes(compress(mixed()))
    store = build(path, max_bad_rows=7, **LIMITS)
    assert tokens(store) == TEXTS
    rows = {"read": 1014, "kept": 1000, "dropped": {"empty": 7}, "bad": dict.fromkeys(BAD.values(), 1)}
    assert store.statistics["rows"] == store.statistics["rows_by_source"]["text"] == rows
    assert store.manifest["inputs"][0]["rows"] == rows
    found = [(reject["file"], reject["row"], reject["reason"]) for reject in rejects(store)]
    assert found == [("mixed.jsonl", 102 * number, reason) for number, reason in enumerate(BAD.values(), 1)]
    assert rejects(store)[0]["content"] == '{"text": "cut' and len(rejects(store)[-1]["content"]) == 1000
    assert store.origin(-1).row == 1014


def test_raising_the_limit_resumes_the_stopped_run(path, build, tmp_path):
    for limit, message in [(0, "row 102 is bad"), (3, "row 408 is bad"), ("0.5%", "7 of 1,014 rows are bad")]:
        with pytest.raises(tokenmill.TokenmillError, match=f"(?s){message}.*--max-bad-rows"):
            build(path, max_bad_rows=limit, output=tmp_path / "out", **LIMITS)
        assert_looks_unfinished(tmp_path / "out")
    resumed = build(path, max_bad_rows="1%", output=tmp_path / "out", **LIMITS)
    assert contents(resumed.path) == contents(build(path, max_bad_rows="all", workers=1, **LIMITS).path)


def test_a_row_limit_that_nothing_has_met_may_be_raised(build, tmp_path, small_pieces):
    rows = documents([*TEXTS, "x" * 20_000])
    with pytest.raises(tokenmill.TokenmillError, match="--max-row-mb"):
        build(rows, output=tmp_path / "out", **LIMITS)
    assert len(build(rows, output=tmp_path / "out", tokenize=False)) == 1001


def test_a_row_limit_that_has_set_a_row_aside_may_not_be_raised(build, tmp_path, small_pieces):
    rows = [*documents(["x" * 20_000, *TEXTS]), 7]
    with pytest.raises(tokenmill.TokenmillError, match="row 1002 is bad"):
        build(rows, output=tmp_path / "out", max_bad_rows=1, **LIMITS)
    with pytest.raises(tokenmill.TokenmillError, match="--max-row-mb was"):
        build(rows, output=tmp_path / "out", max_bad_rows=2, tokenize=False)


@pytest.mark.heavy
def test_the_limit_on_sources(build):
    rows = [{"text": "a", "from": n} for n in range(65_537)]
    with pytest.raises(tokenmill.TokenmillError, match="more than 65,536 sources"):
        build(rows, source_key="from", tokenize=False)


def test_a_file_that_grows_while_it_is_read_stops_the_run(build, tmp_path, small_pieces):
    path = write_jsonl(tmp_path / "growing.jsonl", documents(TEXTS))

    class Appending(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            os.truncate(path, path.stat().st_size + 1)
            return [""], [data["text"]]

    with pytest.raises(tokenmill.TokenmillError, match="changed while it was read"):
        build(path, corpus=Appending, tokenize=False)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_readers_error_is_a_bad_row_with_its_traceback(hooked, build):
    class Dividing(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return [""], [str(6 // data)]

    class Hooked(Dividing):
        def print_info(self, info):
            pass

    store = build([1, 0, 0, 3], corpus=Hooked if hooked else Dividing, tokenize=False, max_bad_rows=2)
    assert tokens(store) == ["6", "2"]
    assert all("6 // data" in reject["problem"] for reject in rejects(store)) and len(rejects(store)) == 2


def test_one_bad_record_of_an_array(build, tmp_path):
    (tmp_path / "a.json").write_bytes(b'[{"text": "a"},\n{"text": "\xff"}, {"text": oops},\n{"text": "b"}]')
    store = build(tmp_path / "a.json", tokenize=False, max_bad_rows=2)
    assert tokens(store) == ["a", "b"] and [reject["row"] for reject in rejects(store)] == [2, 3]


def test_the_summary_ends_with_the_bad_rows_even_when_quiet(path, tmp_path):
    flags = ["-o", tmp_path / "out", "--no-tokenize", "--max-bad-rows", "all"]
    for output in (
        run("build", path, *flags, "-q").stderr,
        run("build", path, *flags).stderr,
        run("stats", flags[1]).stdout,
    ):
        assert "WARNING: 6 bad rows" in output and "rejects.jsonl" in output.splitlines()[-2]
    assert json.loads(run("stats", flags[1], "--json").stdout)["files"][0]["rows"]["read"] == 1014


def test_a_stream_warns_of_each_bad_row(capsys):
    assert tokens(tokenmill.stream(iter(["a", 7, "b"]), tokenize=False, max_bad_rows=1)) == ["a", "b"]
    assert "row 2 is bad" in capsys.readouterr().err


class TestDamagedFiles:
    @pytest.fixture
    def folder(self, tmp_path, small_pieces):
        (tmp_path / "in").mkdir()
        compressed = gzip.compress(jsonl(documents(TEXTS)))
        (tmp_path / "in/a.gz").write_bytes(compressed[: len(compressed) // 2])
        (tmp_path / "in/b.parquet").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:1\nsize 9\n")
        (tmp_path / "in/c.parquet").write_bytes(b"PAR1\x15\x00" + bytes(100))
        (tmp_path / "in/d.jsonl").symlink_to("nowhere")
        (tmp_path / "in/e.jsonl").write_bytes(jsonl(documents(["last"])))
        return tmp_path / "in"

    @pytest.mark.parametrize(
        ("name", "message"), [("a.gz", "cut short"), ("b.parquet", "Git LFS"), ("c.parquet", "Parquet")]
    )
    def test_they_fail_the_run_whatever_rows_are_allowed(self, folder, name, message, build):
        with pytest.raises(tokenmill.TokenmillError, match=f"(?s){name}.*{message}.*--skip-bad-files"):
            build(folder / name, max_bad_rows="all")

    def test_the_file_may_be_replaced(self, folder, build, tmp_path):
        inputs = [write_jsonl(folder / "0.jsonl", documents(TEXTS)), folder / "b.parquet"]
        with pytest.raises(tokenmill.TokenmillError, match="Replace the file"):
            build(inputs, output=tmp_path / "out")
        write_jsonl(inputs[1], documents(["fetched"]))
        assert contents(build(inputs, output=tmp_path / "out").path) == contents(build(inputs).path)

    def test_a_resume_does_not_inherit_the_consent_to_skip_them(self, folder, build, tmp_path):
        inputs = [folder / "a.gz", write_jsonl(folder / "f.jsonl", [*documents(TEXTS), 7])]
        with pytest.raises(tokenmill.TokenmillError, match="row 1001 is bad"):
            build(inputs, output=tmp_path / "out", skip_bad_files=True)
        with pytest.raises(tokenmill.TokenmillError, match=r"a\.gz is damaged.*--skip-bad-files"):
            build(inputs, output=tmp_path / "out", max_bad_rows=1)

    def test_skipping_them_keeps_what_can_be_read_and_says_so(self, folder, build, capsys, tmp_path):
        store = build(folder, skip_bad_files=True, tokenize=False)
        read = store.manifest["inputs"][0]["rows"]["read"]
        assert read > 400 and tokens(store) == [*TEXTS[:read], "last"]
        assert ["damage" in file for file in store.manifest["inputs"]] == [True, True, True, True, False]
        assert f"a.gz: {read} rows read" in capsys.readouterr().err

        with pytest.raises(tokenmill.TokenmillError):
            build(folder, tokenize=False, output=tmp_path / "out")
        assert contents(build(folder, skip_bad_files=True, tokenize=False, output=tmp_path / "out").path) == contents(
            store.path
        )
