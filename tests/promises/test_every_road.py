"""A corpus gives the same store on every road: with or without a hook, a subclass or a filter that changes nothing."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    ENGLISH,
    GERMAN,
    answer,
    call,
    contents,
    documents,
    jsonl,
    pile_row,
    question,
    random_texts,
    record,
    rejects,
    stock_template,
    tokens,
)

import tokenmill
from tokenmill.corpora import NAMED_CORPORA, DocumentReader, PromptReader

TEXTS = [ENGLISH + " “so”", "", "short", GERMAN, None]
CHATS = [
    {"messages": [question("a"), call({"grain": "rye"})], "set": "one"},
    {"messages": [question("b"), call({"sacks": 2})], "set": "two"},  # a table pads each with the other's argument
    {"messages": [question("c")], "set": "three"},
    {"messages": [question("d <|endoftext|>"), answer("e")], "set": None},
]
ROWS = {
    "text": [{"text": text, "set": f"s{n % 2}"} for n, text in enumerate(TEXTS)],
    "test": [{"prompt": "Say", "text": text} for text in TEXTS],
    "wikipedia-key": [{"key": ["a", "b"], "content": ["c", "d"]}, {"key": ["a"], "content": []}],
    "cc-news": [{"title": "t", "description": "d", "maintext": text} for text in TEXTS],
    "pile": [
        pile_row(text, source) for text in TEXTS + random_texts(5) for source in ("Books3", "Github", "ArXiv", "")
    ],
    "zhihu": [{"q_title": "题", "ans-content": text} for text in TEXTS],
    "zhidao": [
        {"title": "题", "best_answer": {"content": text}, "other_answers": [{"content": text}]} for text in TEXTS
    ],
    "baike": [{"title": "", "content": text} for text in TEXTS],
    "wudao": [{"title": "题", "content": text} for text in TEXTS],
    "advertisegen": [{"content": text, "summary": ""} for text in TEXTS],
    "wikiextractor": [{"title": "short", "text": text} for text in TEXTS],
    "p3": [{"input": "Say", "output": text} for text in TEXTS],
    "chat": CHATS,
    "alpaca": [{"instruction": "Say", "output": text, "set": "one"} for text in TEXTS],
    "completion": [{"prompt": "Say", "completion": text, "set": "one"} for text in TEXTS],
    "nemo-chat": [record(("User", "a"), ("Bot", "b"), set="one"), record(("User", "a"), set="two")],
}
ROADS = {
    "an empty subclass": lambda base: {},
    "print_info": lambda base: {"print_info": lambda self, info: None},
    "write_result": lambda base: {"write_result": staticmethod(lambda *given: base.write_result(*given))},
    "tokenize_worker": lambda base: {"tokenize_worker": lambda *given: base.tokenize_worker(*given)},
    "process_line": lambda base: {"process_line": lambda *given: base.process_line(*given)},
}


def write_in_every_format(folder, rows):
    """The files are named for P3's tasks, since that corpus takes its sources from their names."""
    folder.mkdir()
    (folder / "imdb.jsonl").write_bytes(jsonl(rows) + b'\n{"cut\n\xff\n"\\ud83d"\n7\n')
    (folder / "piqa.json").write_text(json.dumps(rows, indent=1))
    pq.write_table(pa.Table.from_pylist(rows), folder / "quail.parquet")
    (folder / "trec.txt").write_text("plain\nSTOP\n")
    return folder


def outcome(store):
    files, manifest = contents(store.path)
    for file in manifest["inputs"]:
        file.pop("notices", None)  # which keys a reader with methods of its own reads is not known
    return files, manifest["source_names"], manifest["statistics"], manifest["inputs"]


@pytest.mark.heavy
@pytest.mark.parametrize("corpus", NAMED_CORPORA)
def test_a_built_in_corpus(corpus, build, tmp_path, language_model):
    base, folder = NAMED_CORPORA[corpus], write_in_every_format(tmp_path / "in", ROWS.get(corpus, documents(TEXTS)))
    settings = {"max_bad_rows": "all", "workers": 1}
    if corpus in ("chat", "alpaca"):
        settings |= {"chat_template": stock_template("qwen2_5"), "add_token": ["<|im_start|>", "<|im_end|>"]}
    if corpus in ("text", "chat", "alpaca", "completion", "nemo-chat"):
        settings["source_key"] = "set"
    if corpus == "openwebtext":
        settings["lang_model"] = language_model
    if corpus == "store":
        folder = build(ROWS["test"], corpus="test", max_bad_rows="all").path
    expected = outcome(build(folder, corpus=base, **settings))

    for road, members in ROADS.items():
        assert outcome(build(folder, corpus=type(corpus, (base,), members(base)), **settings)) == expected, road
    # Only `wikipedia` keeps a sample of no tokens.
    source = "Books3" if corpus == "pile" else expected[1][0]
    no_op_filters = {"sample": {source: 1}, "max_tokens": 10**6, "min_tokens": corpus != "wikipedia"}
    assert outcome(build(folder, corpus=base, **settings, **no_op_filters)) == expected


class Documents(DocumentReader):
    def document(self, row):
        return row["text"]


class Lines(PromptReader):
    reserve_punct = True

    def process_line(self, data, tokenizer, tokenize):
        return [self.process_sample("", tokenizer, tokenize)], [self.process_sample(data["text"], tokenizer, tokenize)]


class Looking(Lines):
    def process_line(self, data, tokenizer, tokenize):
        prompts, texts = super().process_line(data, tokenizer, tokenize)
        return (prompts, texts) if len(texts[0]) else self.drop("empty")


class Hooked(Lines):
    def print_info(self, info):
        pass


READERS = [NAMED_CORPORA["text"], Documents, Lines, Looking, Hooked]


@pytest.mark.parametrize("settings", [{}, {"min_tokens": 1}, {"engine": "reference"}, {"tokenize": False}], ids=str)
def test_a_lone_surrogate_has_one_reason(settings, gpt2, capsys):
    for reader in READERS:
        rows = documents(["a", "b\ud83d", "c"])
        assert len(list(tokenmill.stream(rows, gpt2, reader, workers=1, max_bad_rows=1, **settings))) == 2
        assert "row 2 is bad (lone_surrogate)" in capsys.readouterr().err


def test_a_text_that_the_tokenizer_refuses_costs_only_its_row(build, tmp_path):
    from tokenizers import Tokenizer, models

    Tokenizer(models.WordLevel({"a": 0, "c": 1}, "absent")).save(str(tmp_path / "tokenizer.json"))
    for reader in READERS:
        store = build(documents("abc"), corpus=reader, tokenizer=tmp_path / "tokenizer.json", max_bad_rows=1, workers=1)
        assert tokens(store) == [[0], [1]]
        assert [(reject["row"], reject["reason"]) for reject in rejects(store)] == [(2, "reader_error")]
