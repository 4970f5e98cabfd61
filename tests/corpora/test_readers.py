"""Readers that users write, in GLM's style and ours."""

import json
import os
import queue
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from helpers import assert_looks_unfinished, contents, documents, random_texts, run, tokens, write_jsonl

import tokenmill
from tokenmill.corpora import DataReader, KeyReader, Pile, PromptReader, punctuation_standardization
from tokenmill.writers import LazyLoader, LazyWriter, exists_lazy

TEXTS = random_texts(300)


class Plain(PromptReader):
    reserve_punct = True

    def process_line(self, data, tokenizer, tokenize):
        return [self.process_sample("", tokenizer, tokenize)], [self.process_sample(data["text"], tokenizer, tokenize)]


class Hooked(DataReader):
    reserve_punct = True

    def tokenize_worker(self, input, output, info, tokenizer, tokenize):
        seen = 0
        for row in iter(input.get, "STOP"):
            output.put({"ids": self.process_sample(json.loads(row)["text"], tokenizer, tokenize)})
            seen += 1
        output.put("COMPLETE")
        info.put(seen)

    @staticmethod
    def write_result(data, writers):
        assert type(data["ids"]) in (list, str)
        writers["prompt"].write(data["ids"][:0])
        writers["text"].write(data["ids"])

    def print_info(self, info):
        self.seen = 0
        while True:
            try:
                self.seen += info.get(block=False)
            except queue.Empty:
                return


def process(reader_class, path, tokenizer, fields=("prompt", "text"), **settings):
    """Runs a reader as GLM's `get_dataset` does."""
    writers = {name: LazyWriter(path, name, is_array=tokenizer is not None) for name in fields}
    try:
        reader = reader_class(
            writers=writers, tokenizer=tokenizer, tokenize=tokenizer is not None, path=path, **settings
        )
        reader.process()
    finally:
        for writer in writers.values():
            writer.close()
    return reader, tokenmill.load(path.with_suffix(".lazy"))


@pytest.fixture
def corpus(tmp_path, small_pieces):
    return write_jsonl(tmp_path / "corpus.jsonl", documents(TEXTS))


@pytest.mark.parametrize("reader_class", [Plain, Hooked])
def test_process_fills_the_callers_writers(reader_class, corpus, gpt2, encode):
    assert tokens(process(reader_class, corpus, gpt2, workers=3)[1]) == list(map(encode, TEXTS))
    assert tokens(process(reader_class, corpus, None)[1]) == TEXTS


def test_process_with_the_key_reader(tmp_path, gpt2, build):
    path = write_jsonl(tmp_path / "keys.jsonl", [{"key": ["a", "b"], "content": ["c d", "e"]}])

    class Subclass(KeyReader):
        def print_info(self, info):
            pass

    expected = list(build(path, corpus=KeyReader))
    assert list(process(KeyReader, path, gpt2, fields=("text", "mask"))[1]) == expected
    assert list(process(Subclass, path, gpt2, fields=("text", "mask"))[1]) == expected
    assert list(build(path, corpus=Subclass)) == expected


def test_process_with_writers_of_any_kind(corpus, gpt2, encode):
    class Collecting(list):
        write = list.append

    writers = {"prompt": Collecting(), "text": Collecting()}
    Plain(writers, gpt2, True, path=corpus, something_else=1).process()
    assert writers["text"] == list(map(encode, TEXTS)) and type(writers["text"][0]) is list


def test_info_reaches_print_info(corpus, gpt2):
    assert process(Hooked, corpus, gpt2)[0].seen == len(TEXTS)


def test_hooks_build_the_same_store_as_process_line(corpus, build):
    settings = {"min_tokens": 20}
    hooked, plain = (contents(build(corpus, corpus=reader, **settings).path)[0] for reader in (Hooked, Plain))
    assert hooked == plain


def test_write_result_may_keep_state(build, small_pieces):
    class Distinct(Plain):
        seen = set()

        @staticmethod
        def write_result(data, writers):
            if data[1] not in Distinct.seen:
                Distinct.seen.add(data[1])
                PromptReader.write_result(data, writers)

    store = build(documents(TEXTS * 2), corpus=Distinct, tokenize=False, workers=3)
    assert tokens(store) == TEXTS
    assert store.statistics["rows"]["dropped"] == {"no_samples": len(TEXTS)}


def test_a_pile_subclass_with_its_own_worker_keeps_sources_and_reasons(build):
    class Mine(Pile):
        def tokenize_worker(self, input, output, info, tokenizer, tokenize):
            for row in iter(input.get, "STOP"):
                prompts, texts, _ = self.process_line(json.loads(row.rstrip()), tokenizer, tokenize)
                for sample in zip(prompts, texts, strict=True):
                    output.put(sample)
            output.put("COMPLETE")

    rows = [{"text": "t", "meta": {"pile_set_name": source}} for source in ("Books3", "Github")]
    assert build(rows, corpus=Mine).statistics == build(rows, corpus=Pile).statistics


def test_a_line_that_reads_stop_is_a_row(build, tmp_path):
    class Lines(Hooked):
        def tokenize_worker(self, input, output, info, tokenizer, tokenize):
            while (row := input.get()) != "STOP":
                output.put({"ids": row + ""})

    (tmp_path / "words.txt").write_text("GO\nSTOP\n\nCOMPLETE\n")
    assert tokens(build(tmp_path / "words.txt", corpus=Lines, tokenize=False)) == ["GO", "STOP", "COMPLETE"]


def test_a_worker_that_stops_early_is_an_error(corpus, build):
    class Lazy(Hooked):
        def tokenize_worker(self, input, output, info, tokenizer, tokenize):
            input.get()

    with pytest.raises(tokenmill.TokenmillError, match="rows unread"):
        build(corpus, corpus=Lazy)


@pytest.mark.parametrize("is_json", [True, False])
@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"RECORDS": rows}])
def test_records_arrive_parsed(is_json, wrap, build, tmp_path):
    class OwnWorker(Hooked):
        split_row = False

        def tokenize_worker(self, input, output, info, tokenizer, tokenize):
            for record in iter(input.get, "STOP"):
                output.put({"ids": record["text"]})

    (tmp_path / "records.json").write_text(json.dumps(wrap(documents(TEXTS))))
    for base in (Plain, OwnWorker):
        reader_class = type("Records", (base,), {"split_row": False, "is_json": is_json})
        assert tokens(build(tmp_path / "records.json", corpus=reader_class, tokenize=False)) == TEXTS


@pytest.mark.parametrize("reader_class", [Plain, Hooked])
def test_a_failed_process_leaves_nothing_that_looks_finished(reader_class, corpus, gpt2):
    process(reader_class, corpus, gpt2)
    with corpus.open("a") as file:
        file.write('{"text": "cut\n')
    with pytest.raises(tokenmill.TokenmillError, match="row 301"):
        process(reader_class, corpus, gpt2)
    assert not exists_lazy(corpus, "text")
    with pytest.raises(tokenmill.TokenmillError, match="not finished"):
        LazyLoader(corpus, "text", is_array=True)


def test_path_is_checked_and_the_input_overrides_it(corpus, build):
    class Elsewhere(Plain):
        PATH = "/nowhere/corpus.jsonl"
        assert_str = "mount the archive first"

        def __init__(self, writers, tokenizer=None, tokenize=False):
            super().__init__(writers, tokenizer, tokenize)

    with pytest.raises(tokenmill.TokenmillError, match="mount the archive first"):
        Elsewhere({})
    assert len(build(corpus, corpus=Elsewhere)) == len(TEXTS)
    Elsewhere.PATH = str(corpus)
    assert len(build(None, corpus=Elsewhere)) == len(TEXTS)


def test_helpers(gpt2, encode):
    assert punctuation_standardization("“a” ‘b’ – —") == "\"a\" 'b' - —"
    assert PromptReader.process_sample("“a”", gpt2, True) == encode('"a"')
    assert PromptReader.process_sample("“a”", gpt2, False) == "“a”"
    assert PromptReader.process_sample("", gpt2, True) == []
    assert PromptReader.process_sample([1, 2], gpt2, True) == [1, 2]
    assert [PromptReader.trim_field(text, 3) for text in ("abc", "abcd")] == ["abc", "abc......"]
    assert PromptReader.get_token_count([[1, 2], "abc"]) == 5


def test_parse_special_tokens_attribute(tmp_path, gpt2, build):
    class Parsing(PromptReader):
        parse_special_tokens = True

        def process_line(self, data, tokenizer, tokenize):
            return [tokenizer.EncodeAsIds(data).tokenization], [self.process_sample(data, tokenizer, tokenize)]

    path = write_jsonl(tmp_path / "special.jsonl", ["<|endoftext|>"])
    assert tokens(build(path, corpus=Parsing)) == tokens(process(Parsing, path, gpt2)[1]) == [[50256, 50256]]
    assert len(gpt2.encode("<|endoftext|>")) > 1


@pytest.mark.heavy
def test_a_readers_own_draws_are_repeatable(corpus, build):
    class Drawing(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return [[random.randrange(50_000)]], [np.random.randint(50_000, size=2)]

    draws = tokens(build(corpus, corpus=Drawing, workers=1))
    assert tokens(build(corpus, corpus=Drawing, workers=4)) == draws
    assert tokens(build(corpus, corpus=Drawing, seed=1)) != draws
    twice = tokens(build([corpus, write_jsonl(corpus.with_name("copy"), documents(TEXTS))], corpus=Drawing))
    assert len(set(map(tuple, twice))) == 2 * len(TEXTS)


def test_init_runs_once_and_setup_once_in_each_worker(corpus, build, tmp_path):
    def note(event):
        with (tmp_path / "events").open("a") as log:
            print(event, os.getpid(), file=log)

    class Noting(Plain):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            note("init")

        def setup(self):
            note("setup")
            self.ready = os.getpid()

        def process_line(self, data, tokenizer, tokenize):
            assert self.ready == os.getpid()
            return super().process_line(data, tokenizer, tokenize)

    build(corpus, corpus=Noting)
    events = Counter((tmp_path / "events").read_text().splitlines())
    assert set(events.values()) == {1}
    assert [event for event in events if "init" in event] == [f"init {os.getpid()}"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: ([[1]], [[1], [2]]), "1 prompts and 2 texts"),
        (lambda: None, "returned None"),
        (lambda: ("prompt", "text.."), "two lists"),
        (lambda: ([""], ["raw text"]), "process_sample"),
        (lambda: ([[]], [[1.5]]), "int32 ids"),
        (lambda: ([[]], [[2**31]]), "int32 ids"),
        (lambda: 1 / 0, r'(?s)File ".*test_readers.py".*ZeroDivisionError'),
    ],
)
def test_a_wrong_result_is_a_bad_row(result, message, build, tmp_path):
    class Wrong(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            return result() if data else ([[]], [[1]])

    with pytest.raises(tokenmill.TokenmillError, match=message) as raised:
        build([0, 0, 1], corpus=Wrong, output=tmp_path / "out")
    assert "row 3" in str(raised.value) and "rules.py" not in str(raised.value)
    assert_looks_unfinished(tmp_path / "out")


READER_SOURCE = """
from tokenmill.corpora import PromptReader
from neighbour import PREFIX

class Shout(PromptReader):
    PATH = "rows.jsonl"

    def process_line(self, data, tokenizer, tokenize):
        return [PREFIX], [data["text"].upper()], "loud"
"""


@pytest.mark.parametrize("where", ["file", "module", "script", "notebook"])
def test_a_reader_may_live_anywhere(where, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", documents(["a", "b"]))
    (tmp_path / "neighbour.py").write_text("PREFIX = '> '")
    program = READER_SOURCE + "import tokenmill; tokenmill.build(None, 'out', corpus=Shout, tokenize=False)"
    (tmp_path / "mine.py").write_text(program if where == "script" else READER_SOURCE)
    if where in ("file", "module"):
        name = "mine.py:Shout" if where == "file" else "mine:Shout"
        run("build", "-o", "out", "--corpus", name, "--no-tokenize", cwd=tmp_path)
    else:  # like a notebook's cell, -c defines the class in a __main__ that has no file
        subprocess.run(
            [sys.executable, *(["mine.py"] if where == "script" else ["-c", program])], cwd=tmp_path, check=True
        )
    store = tokenmill.load(tmp_path / "out")
    assert tokens(store) == ["> A", "> B"] and store.origin(0).source == "loud"


def test_a_reader_may_use_its_ids_again(build, encode):
    class Reusing(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            self.ids = getattr(self, "ids", None) or self.process_sample("a", tokenizer, tokenize)
            del self.ids[1:]
            self.ids += self.process_sample(data, tokenizer, tokenize)
            return [[]], [self.ids]

    assert tokens(build([" b", " c"], corpus=Reusing)) == [encode("a b"), encode("a c")]


def test_sample_draws_once_for_a_subclass_that_changes_the_sample(build):
    class Cutting(Pile):
        def process_line(self, data, tokenizer, tokenize):
            prompts, texts, source = super().process_line(data, tokenizer, tokenize)
            return prompts, [text[:-1] for text in texts], source

    rows = [{"text": text, "meta": {"pile_set_name": "ArXiv"}} for text in random_texts(2000)]
    assert 910 < len(build(rows, corpus=Cutting, sample={"ArXiv": 0.5}, tokenize=False)) < 1090


def test_a_readers_own_names_do_not_collide_with_ours(corpus, build):
    class Configured(Plain):
        options = ["a", "b"]

        @staticmethod
        def write_result(data, writers):
            for name, item in zip(writers, data, strict=True):
                writers[name].write(item)

    assert tokens(build(corpus, corpus=Configured, tokenize=False)) == TEXTS


def test_ids_are_not_written_to_a_writer_of_text(corpus):
    writers = {name: LazyWriter(corpus, name) for name in ("prompt", "text")}
    with pytest.raises(tokenmill.TokenmillError, match="is_array=True"):
        Plain(writers, "gpt2", True, path=corpus).process()
