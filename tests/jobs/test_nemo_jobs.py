"""The two jobs that stand in for NeMo's scripts."""

import json

import pytest
import sentencepiece
from helpers import answer, question, record, run, sample_file, tokens, trained_runs, write_jsonl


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


@pytest.mark.heavy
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
