"""Resuming and appending, after failures and after kills."""

import errno
import gzip
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
import types

import numpy as np
import pytest
from helpers import (
    assert_looks_unfinished,
    contents,
    documents,
    jsonl,
    mostly_heavy,
    mounted,
    random_texts,
    run,
    started,
    tokens,
    wait_until,
    write_jsonl,
)
from input_formats import FORMATS

import tokenmill
from tokenmill.building import builder
from tokenmill.building.identifying import hash_reader_code
from tokenmill.corpora import PromptReader
from tokenmill.workers.inputs.input_file import InputFile
from tokenmill.writers import LazyLoader
from tokenmill.writers.disk import growing

TEXTS = random_texts(600)


class Fragile(PromptReader):
    """Dies at the row that the environment names, and logs the rows that it sees."""

    def process_line(self, data, tokenizer, tokenize):
        number = data["text"].split()[0]
        if number == os.environ.get("DIE_AT"):
            time.sleep(0.2)  # for the batches ahead of this one to arrive
            os._exit(1)
        with open(os.environ["SEEN"], "a") as log:
            print(number, file=log)
        text = self.process_sample(f"{data['text']} {random.random()}", tokenizer, tokenize)
        return [text[:0]], [text], f"s{int(number) % 3}"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def interrupt(build, out, monkeypatch, tmp_path, small_pieces):
    """Builds into `out` up to a row."""
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))

    def interrupt(source, row, **settings):
        with monkeypatch.context() as patch, pytest.raises(tokenmill.TokenmillError, match="worker"):
            patch.setenv("DIE_AT", str(row))
            build(source, **{"corpus": Fragile, "output": out, **settings})
        (tmp_path / "seen").write_text("")

    return interrupt


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.heavy
@pytest.mark.parametrize("compress", [bytes, pytest.param(gzip.compress, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("name", mostly_heavy(FORMATS))
def test_it_goes_on_in_the_middle_of_any_file(name, compress, interrupt, build, out, tmp_path):
    write_jsonl(tmp_path / "in/0.jsonl", documents(TEXTS[:50]))
    (tmp_path / "in" / name).write_bytes(compress(FORMATS[name](documents(TEXTS[50:]))))
    for row in (200, 500):
        interrupt(tmp_path / "in", row)
    resumed = build(tmp_path / "in", corpus=Fragile, output=out, workers=3)
    assert 400 < min(map(int, (tmp_path / "seen").read_text().split())) <= 500
    assert contents(resumed.path) == contents(build(tmp_path / "in", corpus=Fragile).path)


@pytest.mark.heavy
def test_what_is_done_is_not_read_again(interrupt, build, out, tmp_path, monkeypatch):
    texts = random_texts(6000)
    finished = tmp_path / "a.gz"
    finished.write_bytes(gzip.compress(jsonl(documents(texts[:2000])), compresslevel=0))
    plain = write_jsonl(tmp_path / "b.jsonl", documents(texts[2000:]))
    interrupt([finished, plain], 5000)
    monkeypatch.setattr(InputFile, "span", lambda *_: pytest.fail("an untouched file is hashed again"))
    assert len(build([finished, plain], corpus=Fragile, output=out)) == len(texts)
    assert min(map(int, (tmp_path / "seen").read_text().split())) > 4000


def test_a_copy_elsewhere_resumes(interrupt, build, out, tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", documents(TEXTS))
    interrupt(tmp_path / "in", 300)
    shutil.move(tmp_path / "in", tmp_path / "mounted")
    resumed = build(tmp_path / "mounted", corpus=Fragile, output=out)
    assert contents(resumed.path) == contents(build(tmp_path / "mounted", corpus=Fragile).path)


class TestRefusals:
    @pytest.fixture(params=["unfinished", "finished"])
    def folder(self, request, interrupt, build, out, tmp_path):
        write_jsonl(tmp_path / "in/a.jsonl", documents(TEXTS))
        interrupt(tmp_path / "in", 300)
        if request.param == "finished":
            build(tmp_path / "in", corpus=Fragile, output=out)
        before = snapshot(out)
        yield tmp_path / "in"
        assert snapshot(out) == before

    def test_changed_settings(self, folder, build, out, sentencepiece_model):
        changes = {"seed": 1, "min_tokens": 2, "dtype": "uint16", "special_tokens": "parse", "encoding": "latin-1"}
        for name, value in {**changes, "tokenizer": sentencepiece_model, "sample": {"s0": 0.5}}.items():
            with pytest.raises(tokenmill.TokenmillError, match=f"{name.replace('_', '-')} was"):
                build(folder, corpus=Fragile, output=out, force_resume=True, **{name: value})

    def test_changed_inputs(self, folder, build, out):
        (folder / "a.jsonl").write_bytes((folder / "a.jsonl").read_bytes().replace(b"599 ", b"999 "))
        write_jsonl(folder / "b.jsonl", documents(["new"]))
        with pytest.raises(tokenmill.TokenmillError, match=r"(?s)a\.jsonl has changed.*b\.jsonl is new"):
            build(folder, corpus=Fragile, output=out)

    def test_changed_code(self, folder, build, out):
        with pytest.raises(tokenmill.TokenmillError, match=r"code has changed.*--force-resume"):
            build(folder, corpus=type("Fragile", (Fragile,), {"reserve_punct": True}), output=out)


def test_inputs_in_another_order_are_refused(build, out, tmp_path):
    files = [write_jsonl(tmp_path / name, documents([name])) for name in "ab"]
    build(files, output=out)
    with pytest.raises(tokenmill.TokenmillError, match="another order"):
        build(files[::-1], output=out)


def test_another_language_model_is_refused(build, out, language_model, tmp_path):
    model, rows = shutil.copy(language_model, tmp_path / "lid.ftz"), documents(["The wheel of the old mill turns."])
    build(rows, output=out, lang="en", lang_model=model)
    build(rows, output=out, lang="en", lang_model=language_model)
    model.write_bytes(model.read_bytes() + b"\0")
    with pytest.raises(tokenmill.TokenmillError, match="a model of --lang-model"):
        build(rows, output=out, lang="en", lang_model=model)


def test_data_that_was_lost_after_the_checkpoint_is_noticed(interrupt, build, out):
    interrupt(documents(TEXTS), 300)
    os.truncate(out / "text", 100)
    with pytest.raises(tokenmill.TokenmillError, match="text has lost data"):
        build(documents(TEXTS), corpus=Fragile, output=out)


def test_force_resume_records_where_the_code_changed(interrupt, build, out):
    class Mended(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return [""], ["mended"]

    Mended.__name__ = "Fragile"
    interrupt(documents(TEXTS), 300, tokenize=False)
    store = build(documents(TEXTS), corpus=Mended, output=out, tokenize=False, force_resume=True)
    (forced,) = store.manifest["forced_resumes"]
    assert forced["sample"] == forced["row"] - 1 == tokens(store).index("mended") > 0


READER_SOURCE = """
import functools, re, time, types
from tokenmill.corpora import PromptReader
import words

STOP_WORDS, SETTINGS, clean = {"a", "b"}, types.SimpleNamespace(limit=5), re.compile("x").sub

def helper(text, *, step=2):
    return [clean("", word) for word in words.split(text) if word not in STOP_WORDS][: SETTINGS.limit : step]

class Mine(PromptReader):
    PATH = "here"
    shorten = functools.partial(helper)  # a note

    def process_line(self, data, tokenizer, tokenize):
        return super().process_line(self.shorten(data))
"""


@pytest.mark.parametrize("module_name", ["mine", "__main__"])
def test_the_codes_hash_follows_helpers_but_not_comments_or_paths(module_name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def hash_of(old="", new=""):
        files = {"mine": READER_SOURCE, "words": "from deeper import split  # note", "deeper": "split = str.split"}
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
        module = types.ModuleType(module_name)
        module.__file__ = str(tmp_path / "mine.py")
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, module_name, module)
            exec(READER_SOURCE.replace(old, new), vars(module))
            return hash_reader_code(module.Mine)

    assert hash_of() == hash_of("note", "remark") == hash_of('"here"', '"there"')
    for edit in [('"b"', '"c"'), ("=5", "=6"), ("=2", "=3"), ('"x"', '"x", re.I'), ("str.split", "str.rsplit")]:
        assert hash_of(*edit) != hash_of(), edit


@pytest.mark.parametrize("change", [{"version": 2}, {"revision": 4}, {"cut_rule": {"version": 3}}])
def test_a_later_releases_checkpoint_is_refused(change, interrupt, build, out):
    interrupt(documents(TEXTS), 300)
    path = out / "UNFINISHED/checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(tokenmill.TokenmillError, match=r"A later tokenmill began|begun under other rules"):
        build(documents(TEXTS), corpus=Fragile, output=out)


def test_a_setting_that_the_store_does_not_record_has_its_default(interrupt, build, out):
    interrupt(documents(TEXTS), 300)
    identity = json.loads((out / "UNFINISHED/recipe.json").read_text())
    del identity["settings"]["seed"], identity["settings"]["max_row_mb"]  # as if they were newer than the store
    (out / "UNFINISHED/recipe.json").write_text(json.dumps(identity))
    with pytest.raises(tokenmill.TokenmillError, match="--seed was 0"):
        build(documents(TEXTS), corpus=Fragile, output=out, seed=1)
    assert len(build(documents(TEXTS), corpus=Fragile, output=out)) == len(TEXTS)


def test_odd_names_and_numbers_survive_being_saved(build, out, tmp_path):
    (folder := tmp_path / "in").mkdir()
    write_jsonl(folder / os.fsdecode(b"caf\xe9.jsonl"), [*documents(TEXTS), 7])
    (folder / os.fsdecode(b".\xff")).touch()
    settings = {"output": out, "min_tokens": True, "max_tokens": 1e6, "lang": False, "sample": {"text": np.float64(1)}}
    for _ in range(2):
        assert len(build(folder, max_bad_rows=1, **settings)) == len(TEXTS)


def test_a_finished_store_is_left_alone(build, out, capsys):
    build(documents(TEXTS), output=out)
    before = snapshot(out)
    assert len(build(documents(TEXTS), output=out, quiet=False, workers=1)) == len(TEXTS)
    assert "Nothing to do" in capsys.readouterr().err and snapshot(out) == before


def test_a_run_that_found_no_sample_may_be_corrected(build, out):
    with pytest.raises(tokenmill.TokenmillError, match="--text-key"):
        build([{"body": "a"}], output=out)
    assert len(build([{"body": "a"}], output=out, text_key="body")) == 1


@pytest.mark.heavy
def test_stdin_cannot_resume(out):
    arguments, rows = ["build", "-", "-o", out, "--no-tokenize"], jsonl(documents(TEXTS))
    assert "cannot resume" in run(*arguments, stdin=rows + b"{", status=1).stderr
    assert "Cannot resume" in run(*arguments, stdin=rows, status=1).stderr
    run(*arguments, "--overwrite", stdin=rows)


class TestAppend:
    @pytest.fixture
    def folder(self, tmp_path, build, out, interrupt):
        write_jsonl(tmp_path / "in/a.jsonl", documents(TEXTS[:200]))
        build(tmp_path / "in", corpus=Fragile, output=out)
        write_jsonl(tmp_path / "in/b.jsonl", documents(TEXTS[200:]))
        return tmp_path / "in"

    def test_it_equals_one_build_and_skips_what_it_holds(self, folder, build, out):
        with pytest.raises(tokenmill.TokenmillError, match="--append"):
            build(folder, corpus=Fragile, output=out)
        for source in (folder, folder / "b.jsonl"):
            build(source, corpus=Fragile, output=out, append=True)
            assert contents(out) == contents(build(folder, corpus=Fragile).path)

    def test_the_old_samples_outlive_its_death(self, folder, interrupt, build, out):
        before = list(tokenmill.load(out))
        shutil.move(out, out := out.with_suffix(".lazy"))
        interrupt(folder, 500, append=True, output=out)
        assert list(tokenmill.load(out)) == before and len(tokenmill.load(out).lengths) == 200
        assert len(LazyLoader(out, "text", is_array=True)) == 200
        tokenmill.verify(out)
        build(folder, corpus=Fragile, output=out, append=True)
        assert min(map(int, (folder.parent / "seen").read_text().split())) > 400
        assert contents(out) == contents(build(folder, corpus=Fragile).path)

    @pytest.mark.heavy
    def test_another_append_takes_the_place_of_an_interrupted_one(self, folder, interrupt, build, out):
        interrupt(folder, 500, append=True)
        write_jsonl(folder / "b.jsonl", documents(TEXTS[550:]))
        build(folder, corpus=Fragile, output=out, append=True)
        assert contents(out) == contents(build(folder, corpus=Fragile).path)

    def test_a_namesake_in_another_folder_is_new(self, folder, build, out, tmp_path):
        other = write_jsonl(tmp_path / "other/a.jsonl", documents(TEXTS[200:210]))
        assert len(build(other.parent, corpus=Fragile, output=out, append=True)) == 210

    def test_a_grown_file_and_other_settings_are_refused(self, folder, build, out):
        with pytest.raises(tokenmill.TokenmillError, match="--seed was 0"):
            build(folder, corpus=Fragile, output=out, append=True, seed=1)
        write_jsonl(folder / "a.jsonl", documents(TEXTS[:201]))
        with pytest.raises(tokenmill.TokenmillError, match=r"a\.jsonl has changed"):
            build(folder, corpus=Fragile, output=out, append=True)
        with pytest.raises(tokenmill.TokenmillError, match=r"a\.jsonl has changed"):
            build(folder.rename(folder.with_name("moved")), corpus=Fragile, output=out, append=True)


@pytest.mark.heavy
def test_a_second_build_is_refused(out, tmp_path):
    with started("build", "-", "-o", out, "--no-tokenize", stdin=subprocess.PIPE) as first:
        wait_until(first.children)
        rows = write_jsonl(tmp_path / "rows.jsonl", documents(["second"]))
        assert "Another build" in run("build", rows, "-o", out, "--no-tokenize", "--overwrite", status=1).stderr
        first.communicate('{"text": "first"}', timeout=60)
    assert tokens(tokenmill.load(out)) == ["first"]


@pytest.mark.heavy
@pytest.mark.parametrize("free_kb", [40, 200, 330])
def test_a_full_disk(free_kb, build, tmp_path, monkeypatch, small_pieces):
    monkeypatch.setattr(builder, "CHECKPOINT_INTERVAL_S", 0)
    rows = documents(random_texts(1200))
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", f"size={free_kb}k", "tmpfs") as disk:
        with pytest.raises(tokenmill.TokenmillError, match="is full"):
            build(rows, output=disk / "out")
        assert not (disk / "out/manifest.json").exists()
        subprocess.run(["mount", "-o", "remount,size=20m", disk], check=True)
        assert contents(build(rows, output=disk / "out").path) == contents(build(rows).path)


@pytest.mark.heavy
@pytest.mark.parametrize("interval_s", [0, 1000])
@pytest.mark.parametrize(("code", "message"), [(errno.EIO, "Input/output error"), (errno.ENOSPC, "is full")])
def test_one_failed_write_in_a_thread(code, message, interval_s, build, out, monkeypatch, small_pieces):
    writes, real = itertools.count(), os.pwrite

    def pwrite(*arguments):
        if threading.current_thread() is not threading.main_thread() and next(writes) == 9:
            raise OSError(code, os.strerror(code))
        return real(*arguments)

    rows = documents(random_texts(1200))
    monkeypatch.setattr(builder, "CHECKPOINT_INTERVAL_S", interval_s)
    monkeypatch.setattr(os, "pwrite", pwrite)
    with pytest.raises(tokenmill.TokenmillError, match=f"{message}.*the same command to resume"):
        build(rows, output=out)
    assert_looks_unfinished(out)
    assert contents(build(rows, output=out).path) == contents(build(rows).path)


def test_a_slow_disk_gets_the_tokens_that_it_was_given(build, encode, monkeypatch, small_pieces):
    real = growing.BlockWriter._write_block
    monkeypatch.setattr(growing.BlockWriter, "_write_block", lambda *arguments: time.sleep(0.01) or real(*arguments))
    assert tokens(build(documents(TEXTS))) == list(map(encode, TEXTS))
