"""The `nemo-chat` corpus."""

import pytest
import sentencepiece
from helpers import record, rejects, sample_file, tokens, trained_runs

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


def said(backend, store):
    return [[backend.decode(ids, skip_special_tokens=False) for ids in trained_runs(sample)] for sample in store]


@pytest.mark.heavy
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


@pytest.mark.heavy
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


@pytest.mark.heavy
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
