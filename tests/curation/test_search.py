"""`search`, in stores and in a receipt's rows."""

import json

import pytest
from helpers import BERT, documents, mostly_heavy, run
from selections import prose

import tokenmill

NEEDLE = "Ann Example of Sample Lane"


def test_it_gives_each_sample_that_has_the_words(build, small_steps, tmp_path):
    texts = [prose(100, seed) for seed in range(60)]
    texts[7] += " ANN\nEXAMPLE, of “sample” lane. " + prose(100, 0)
    texts[20], texts[21], texts[22], texts[59] = "Ann Example of", "Sample Lane", f"Jo{NEEDLE}", f"{NEEDLE} {NEEDLE}"
    rows = [{"text": text, "id": n} for n, text in enumerate(texts)]
    stores = [build(rows, id_key="id"), build(rows, tokenize=False, tokenizer=None)]
    hits = list(tokenmill.search(NEEDLE, stores, workers=2))
    assert [(hit["store"], hit["index"]) for hit in hits] == [(str(each.path), n) for each in stores for n in (7, 59)]
    origin = {"index": 59, "source": "text", "file": str(tmp_path / "rows.jsonl"), "row": 60, "id": "59"}
    assert hits[1] == {"store": str(stores[0].path), **origin, "context": texts[59]}
    assert hits[0]["context"] == hits[2]["context"] and hits[0]["context"] in texts[7]
    assert "ANN\nEXAMPLE, of “sample” lane." in hits[0]["context"] and len(hits[0]["context"]) < 200


def test_the_command_keeps_text_from_acting_on_a_terminal(build):
    store = build(
        [{"text": f"\x1b[2J{NEEDLE}", "id": "\x1b[1m"}, {"text": "\x1b[2J " + NEEDLE, "id": "\x07"}], id_key="id"
    )
    shown = run("search", NEEDLE, store.path)
    assert shown.stdout.replace("\n", "").isprintable() and "row 2" in shown.stdout and "in 1 sample." in shown.stderr
    assert json.loads(run("search", NEEDLE, store.path, "--json").stdout)["id"] == "\x07"


@pytest.mark.parametrize(
    "settings",
    mostly_heavy([{"pack": "concat", "shuffle": True}, {"pack": "concat", "bos": True}, {"overflow": "truncate"}]),
)
def test_a_receipt_gives_the_rows_that_have_the_text(settings, build, tmp_path, encode):
    texts = [f"{prose(seed, seed)} zebra {prose(60, seed)}{' zebra' * (seed % 2)}" for seed in range(1, 40)]
    stores, (token, *_) = [build(documents(texts[:10])), build(documents(texts[10:]))], encode(" zebra")
    receipt = tmp_path / "mix.json"
    splits = tokenmill.mix(stores, seq_len=32, split={"train": 3, "val": 1}, receipt=receipt, quiet=True, **settings)
    hits = list(tokenmill.search("Zebra", receipt))
    for split, rows in splits.items():
        expected = set()
        for number in range(len(rows)):
            ids = rows[number]["input_ids"].tolist()
            for origin in rows.origins(number):
                own, ids = ids[: origin["length"]], ids[origin["length"] :]
                expected |= {(origin["store"], origin["index"], number)} if token in own else set()
        found = {(hit["store"], hit["index"], row) for hit in hits if hit["split"] == split for row in hit["rows"]}
        assert found == expected != set()


def test_refusals(build):
    store = build(documents(["A café", "b"]), tokenizer=BERT)
    assert [hit["index"] for hit in tokenmill.search("Café", store)] == [0]
    for text, message in [("?!", "has none"), ("a ⴀⴁ", "has no tokens for some")]:
        with pytest.raises(tokenmill.UsageError, match=message):
            tokenmill.search(text, store)
    (store.path / "text").write_bytes(bytes(12))
    with pytest.raises(tokenmill.TokenmillError, match="text is damaged"):
        list(tokenmill.search("café", store))
