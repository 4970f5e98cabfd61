"""`nemo-chat`, `p3`, and the two jobs that stand in for NeMo's scripts."""

import json

import pytest
import sentencepiece
from helpers import answer, question, rejects, run, sample_file, tokens, trained_runs, write_jsonl
from tokenizers import Tokenizer

MARKERS = ["<extra_id_0>", "<extra_id_1>", "<extra_id_2>"]
TURNS = [
    {"from": "User", "value": "Hi"},
    {"from": "Assistant", "value": "Hello", "label": "quality:4"},
    {"from": "User", "value": "2+2?"},
    {"from": "Assistant", "value": "4", "label": "quality:9"},
]
RECORD = {"system": "Be brief.", "conversations": TURNS}
OPENING = "<extra_id_0>System\nBe brief.\n<extra_id_1>User\nHi\n<extra_id_1>Assistant\n"
BETWEEN = "<extra_id_1>User\n2+2?\n<extra_id_1>Assistant\n"
RENDERED = {
    None: (f"{OPENING}Hello\n{BETWEEN}4\n<extra_id_1>", ["Hello", "4"]),
    "VALUE_TO_TEXT": (
        f"{OPENING}<extra_id_2>quality:4\nHello\n{BETWEEN}<extra_id_2>quality:9\n4\n<extra_id_1>",
        ["Hello", "4"],
    ),
    "TEXT_TO_VALUE": (
        f"{OPENING}Hello\n<extra_id_2>quality:4\n{BETWEEN}4\n<extra_id_2>quality:9\n<extra_id_1>",
        ["quality:4", "quality:9"],
    ),
}


@pytest.fixture
def marked(auto_tokenizer, tmp_path):
    backend = Tokenizer.from_str(auto_tokenizer("gpt2").backend_tokenizer.to_str())
    backend.add_special_tokens(MARKERS)
    backend.save(str(tmp_path / "tokenizer.json"))
    return backend, tmp_path / "tokenizer.json"


def said(backend, store):
    return [[backend.decode(ids, skip_special_tokens=False) for ids in trained_runs(sample)] for sample in store]


def record(*turns, **rest):
    return {"system": "", "conversations": [{"from": who, "value": what} for who, what in turns], **rest}


def test_the_three_types(build, marked):
    backend, path = marked
    store = build([{**RECORD, "type": kind} for kind in RENDERED], corpus="nemo-chat", tokenizer=path)
    assert tokens(store) == [backend.encode(text).ids for text, _ in RENDERED.values()]
    assert said(backend, store) == [[f"{part}\n<extra_id_1>" for part in parts] for _, parts in RENDERED.values()]
    assert said(backend, build([RECORD], corpus="nemo-chat", tokenizer=path, train_on="last")) == [["4\n<extra_id_1>"]]


def test_the_three_types_with_sentencepiece(build):
    model = sample_file("tokenizer/tokenizer.model")
    processor = sentencepiece.SentencePieceProcessor(str(model))
    store = build([{**RECORD, "type": kind} for kind in RENDERED], corpus="nemo-chat", tokenizer=model)
    assert tokens(store) == [processor.encode(text) for text, _ in RENDERED.values()]
    assert [list(map(processor.decode, trained_runs(sample))) for sample in store] == [
        [f"{part}\n<extra_id_1>" for part in parts] for _, parts in RENDERED.values()
    ]


def test_nemos_exceptions(build, marked):
    backend, path = marked
    bot_first = [("Bot", "a"), ("User", "b"), ("User", "c"), ("Bot", "d\n"), ("Bot", "e"), ("User", "f")]
    rows = [
        record(*bot_first),
        record(*bot_first[:2], type="TEXT_TO_VALUE"),
        record(("A", "a"), ("B", "b"), mask="A", system=None),
    ]
    store = build(rows, corpus="nemo-chat", tokenizer=path)
    assert said(backend, store) == [
        ["<extra_id_1>", "d\n\n", "e\n<extra_id_1>"],
        ["a\n<extra_id_1>"],
        ["b\n<extra_id_1>"],
    ]
    assert backend.decode(tokens(store)[2]).startswith("System\nNone\n")


def test_what_nemo_refuses(build, marked):
    rows = {
        "unknown_type": {**RECORD, "type": ""},
        "no_masked_speaker": {**RECORD, "mask": "user"},
        "missing_key": {"conversations": TURNS},
        "wrong_type": record(("User", None)),
        "marker_in_value": record(("User", "a"), ("Bot", "<extra_id_2>"), type="VALUE_TO_TEXT"),
    }
    typed = record(("User", "<extra_id_1>"), ("Bot", "b"))
    store = build(
        [*rows.values(), record(("User", "a")), typed], corpus="nemo-chat", tokenizer=marked[1], max_bad_rows="all"
    )
    assert [row["reason"] for row in rejects(store)] == list(rows)
    assert store.statistics["rows"]["dropped"] == {"nothing_to_train_on": 1}
    assert tokens(store)[0].count(marked[0].token_to_id("<extra_id_1>")) == 3


def test_clean_chat_at_the_very_limit(tmp_path, marked):
    def late(words):
        return record(("User", "é <extra_id_1>" + " a" * words), ("Assistant", "b"), id=words)

    opening = "<extra_id_0>System\n\n<extra_id_1>User\né <extra_id_1> a a\n<extra_id_1>Assistant\n"
    lines = [
        json.dumps(late(2)),
        "",
        json.dumps(late(3)),
        "{broken",
        json.dumps(record(("User", "a"))),
        json.dumps(late(1)),
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    flags = [
        "--dataset_file",
        tmp_path / "in.jsonl",
        "--output_file",
        tmp_path / "new/out.jsonl",
        "--model_name",
        "gpt2",
    ]
    process = run("clean-chat", *flags, "--seq_len", len(marked[0].encode(opening).ids))
    assert (tmp_path / "new/out.jsonl").read_text() == "".join(
        json.dumps(late(n), ensure_ascii=False) + "\n" for n in (2, 1)
    )
    for removal in (
        "row 3 (trained_too_late)",
        "row 4 (invalid_json)",
        "row 5 (nothing_to_train_on)",
        "2 kept + 3 removed",
    ):
        assert removal in process.stderr


@pytest.mark.heavy
def test_clean_chat_takes_the_other_shapes(tmp_path):
    def shapes(asked):
        turns = [{"from": "human", "value": asked}, {"from": "gpt", "value": "b"}]
        return [
            [question(asked), answer("b")],
            {"conversations": turns, "system": "s"},
            {"instruction": asked, "output": "b"},
        ]

    write_jsonl(tmp_path / "in.jsonl", shapes("a " * 100) + shapes("a"))
    flags = ["--dataset_file", tmp_path / "in.jsonl", "--output_file", tmp_path / "out.jsonl", "--seq_len", 80]
    assert "has no chat template" in run("clean-chat", *flags, "--model_name", "gpt2", status=2).stderr
    assert not (tmp_path / "out.jsonl").exists()
    run("clean-chat", *flags, "--model_name", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == shapes("a")


def test_clean_chat_on_the_sample_with_sentencepiece(tmp_path):
    path, model = sample_file("nemo-sft/dummy-sft.jsonl"), sample_file("tokenizer/tokenizer.model")
    flags = [
        "--dataset_file",
        path,
        "--output_file",
        tmp_path / "out",
        "--library",
        "sentencepiece",
        "--model_file",
        model,
    ]
    run("clean-chat", *flags, "--seq_len", 80)
    encode, rows = (
        sentencepiece.SentencePieceProcessor(str(model)).encode,
        list(map(json.loads, path.read_text().splitlines())),
    )
    opening = "<extra_id_0>System\n\n<extra_id_1>User\n{}\n<extra_id_1>Assistant\n".format
    kept = [row for row in rows if len(encode(opening(row["conversations"][0]["value"]))) <= 80]
    assert list(map(json.loads, (tmp_path / "out").read_text().splitlines())) == kept and 0 < len(kept) < len(rows)


def test_merge_p3_and_its_corpus(tmp_path, build, encode):
    row = {"input": "“Good?” ", "output": "yes", "choices": ["yes", "no"]}
    names = [
        "imdb_b.jsonl",
        "imdb_a.jsonl",
        "super_glue_cbX.jsonl",
        "imdb_a_score_eval.jsonl",
        "other.jsonl",
        "deep/imdb_c.jsonl",
    ]
    for name in names:
        write_jsonl(tmp_path / "train" / name, [row, {**row, "output": " \n"}])
    flags = [
        "--p3_processed_train_dataset_path",
        tmp_path / "train",
        "--p3_processed_merged_train_dataset_path",
        tmp_path / "out",
    ]
    process = run("merge-p3", *flags)
    merged = {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in (tmp_path / "out").iterdir()}
    assert len(merged) == 56 and {task: rows for task, rows in merged.items() if rows} == {
        "imdb": [{**row, "task_name_with_prompt": name} for name in ("imdb_a.jsonl", "imdb_b.jsonl")],
        "super_glue_cb": [{**row, "task_name_with_prompt": "super_glue_cbX.jsonl"}],
    }
    assert (
        "  imdb 2\n" in process.stdout
        and "no task: other.jsonl" in process.stdout
        and "no file: adversarial_qa" in process.stdout
    )

    (tmp_path / "out/imdb.jsonl").rename(tmp_path / "renamed.jsonl")
    store = build([tmp_path / "renamed.jsonl", tmp_path / "train/super_glue_cbX.jsonl"], corpus="p3")
    assert {task: rows["read"] for task, rows in store.statistics["rows_by_source"].items()} == {
        "imdb": 2,
        "super_glue_cb": 2,
    }
    assert (tokens(store)[0], trained_runs(store[0])) == (encode(row["input"]) + encode("yes"), [encode("yes")])
