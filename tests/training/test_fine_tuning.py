"""From a store of conversations to the loss: exports, splits, and trl's own preparation."""

from collections import Counter

import numpy as np
import pytest
from helpers import SMOL, Runs, answer, mostly_heavy, parquet_rows, question

import tokenmill

DIALOGS = [
    [question("What turns a mill?"), answer("Water, or the wind.")],
    [question("Name a grain."), answer("Rye."), question("Another?"), answer("Oats, which go into porridge.")],
    [question("Is flour white?"), answer("Mostly.")],
]


def exported(store, tmp_path, **flags):
    """The rows of an export and its account, which a mix must have too."""
    (account,) = tokenmill.export(store, tmp_path / "out", "parquet", quiet=True, **flags)["splits"]
    rows = parquet_rows(tmp_path / "out")
    mixed = tokenmill.mix(store, format="parquet", separate_documents=False, quiet=True, **flags)
    assert [row["labels"].tolist() for row in mixed] == [row["labels"] for row in rows]
    return rows, account


def test_no_end_token_is_trained_in_mid_answer_or_added_twice(build, tmp_path):
    store = build([DIALOGS[2], [question("Count."), answer("one " * 50)]], corpus="chat", tokenizer=SMOL, max_tokens=50)
    (whole, cut), _ = exported(store, tmp_path, eos=True)
    assert whole["input_ids"] == store[0]["tokens"] and cut["input_ids"][:-1] == store[1]["tokens"]
    assert cut["labels"][-2:] == [cut["input_ids"][-2], -100]


@pytest.mark.heavy
@pytest.mark.parametrize("flags", [{"overflow": "truncate"}, {}, {"pack": "best-fit"}, {"pack": "concat"}])
def test_no_row_is_without_a_trained_label(build, tmp_path, flags):
    store = build([[question("grain " * 200), answer("Yes.")], DIALOGS[2]] * 3, corpus="chat", tokenizer=SMOL)
    rows, account = exported(store, tmp_path, seq_len=64, **{"overflow": "split", **flags})
    assert all(set(row["labels"]) != {-100} for row in rows) and account["untrained_segments"] >= 3
    counts = account["tokens"]
    assert counts["in"] - counts["cut"] - counts["left_over"] == sum(len(row["labels"]) for row in rows)
    assert bool(account["split_conversations"]) == ("overflow" not in flags)
    if not {"truncate", "concat"} & set(flags.values()):
        assert sum(label != -100 for row in rows for label in row["labels"]) == store.statistics["trained_tokens"]
        with pytest.raises(tokenmill.TokenmillError, match="used every sample"):
            tokenmill.mix(store, after=tmp_path / "out.tokenmill.json")


def test_a_conversation_is_cut_only_when_asked(build, tmp_path):
    store = build([[question("grain " * 200), answer("Yes.")], *DIALOGS * 3], corpus="chat", tokenizer=SMOL)
    with pytest.raises(tokenmill.UsageError, match=r"too short for 1 conversation.*--overflow drop"):
        tokenmill.mix(store, seq_len=80, pack="best-fit")
    with pytest.raises(tokenmill.UsageError, match="Use --pack best-fit"):
        tokenmill.mix(store, seq_len=80, pack="concat", overflow="drop")
    rows, _ = exported(store, tmp_path, seq_len=80, pack="best-fit", overflow="drop")
    assert sorted(length for row in rows for length in row["seq_lengths"]) == sorted(store.lengths[1:])


@pytest.mark.parametrize("corpus", mostly_heavy(["completion", "chat", "test", Runs]))
def test_the_answers_to_one_prompt_stay_in_one_split(build, tmp_path, encode, corpus):
    pairs = [(f"What is {n}: ", reply) for n in range(40) for reply in ("It is so.", "4", '"no"')]
    row_of = {
        "completion": lambda prompt, text: {"prompt": prompt, "completion": text},
        "chat": lambda prompt, text: {"messages": [question(prompt), answer(text)]},
        "test": lambda prompt, text: {"prompt": prompt, "text": text},
        Runs: lambda prompt, text: {"text": encode(prompt) + encode(text), "mask": [5, len(encode(text))]},
    }[corpus]
    rows = [{"id": n // 6, **row_of(*pair)} for n, pair in enumerate(pairs)]
    first = build(rows, corpus=corpus, tokenizer=SMOL, id_key="id")

    def held_out(store, **flags):
        val = tokenmill.mix(store, split={"train": 7, "val": 3}, quiet=True, **flags)["val"]
        return [val.origins(row)[0]["row"] - 1 for row in range(len(val))]

    assert set(Counter(n // 3 for n in held_out(first)).values()) == {3}
    assert set(Counter(n // 6 for n in held_out(first, split_by="id")).values()) == {6}
    assert set(Counter(n // 3 for n in held_out(first, split_by="text")).values()) != {3}
    kept = tokenmill.select(tokenmill.merge(first, tmp_path / "merged"), tmp_path / "kept", keep=np.arange(120) % 3 > 0)
    assert held_out(kept) == [n for n in held_out(first) if n % 3]
    if corpus in ("completion", "test"):
        assert held_out(build(rows, corpus=corpus)) == held_out(first)


def test_a_split_that_one_prompt_would_empty_is_refused(build):
    store = build([{"prompt": "Go on:", "text": f" {n}"} for n in range(50)], corpus="test")
    with pytest.raises(tokenmill.TokenmillError, match="--split-by text"):
        tokenmill.mix(store, split={"train": 7, "val": 3})
    assert sum(map(len, tokenmill.mix(store, split={"train": 7, "val": 3}, split_by="text").values())) == 50


@pytest.fixture(scope="module")
def model():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


def arguments(tmp_path):
    """One step over all the rows, which leaves the model as it was."""
    step = {"max_steps": 1, "per_device_train_batch_size": 8, "learning_rate": 0.0, "optim": "sgd"}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    return {"output_dir": str(tmp_path / "run"), **step, **plain}


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["gpt2", SMOL])
def test_completions_against_sft_trainers_preparation(name, model, build, auto_tokenizer, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    def both(rows):
        settings = SFTConfig(**arguments(tmp_path))
        trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows), processing_class=live)
        for theirs, ours in zip(trainer.train_dataset, build(rows, corpus="completion", tokenizer=name), strict=True):
            assert ours["tokens"] == theirs["input_ids"]
            mask = zip(ours["tokens"], ours["loss_masks"], theirs["labels"], strict=True)
            yield [live.decode(token) for token, is_trained, label in mask if is_trained != (label != -100)]

    live = auto_tokenizer(name)
    pairs = [
        ("The sky is", " blue."),
        ("The sky is ", "blue."),
        ("Müh", "le"),
        ("a", " b" + live.eos_token),
        ("Q:\n\n", "A"),
    ]
    assert list(both([{"prompt": a, "completion": b} for a, b in pairs])) == [[], [], [], [], ["\n", "\n"]]
    if name == SMOL:
        assert list(both([{"prompt": each[:-1], "completion": each[-1:]} for each in DIALOGS])) == [["\n"]] * 3
