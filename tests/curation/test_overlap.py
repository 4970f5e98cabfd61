"""`--drop-overlap`: what is evidence that a sample quotes a test set, and what is none."""

import random
import sysconfig
import textwrap
from pathlib import Path

import pytest
from helpers import BERT, SMOL, answer, documents, mostly_heavy, question, run, sample_file, write_jsonl
from makers import FILES, shipped
from selections import prose, removed, removed_rows, words
from tokenizers import Tokenizer, models, pre_tokenizers

import tokenmill

QUESTION = "A café packs rolls into trays of twelve, and sells each tray for nine coins. How many does it earn?"
CHINESE = "磨坊的水车整天慢慢地转动，后面的石头把小麦磨成面粉。"
INSTRUCTION = "Answer the question below, think it over with great care, and put your result into a box at the end."


@pytest.fixture
def rows_removed(build, select):
    """Gives the rows of some texts that a test set removes."""

    def rows_removed(texts, test_set, **settings):
        source = build(documents([*texts, "Always stays."]), workers=0)
        return removed_rows(select(source, drop_overlap=test_set, workers=0, overwrite=True, **settings))

    return rows_removed


@pytest.mark.parametrize("ngram", mostly_heavy([8, 2, 5, 13, 40]))
def test_a_sample_goes_if_it_shares_a_run(ngram, build, select, small_steps):
    draw, held_out = random.Random(ngram), [words(60, seed) for seed in range(2)]
    texts = []
    for seed in range(2, 200):
        start, length = draw.randrange(20), draw.choice([ngram - 1, ngram])
        texts.append([*words(seed % 7, seed), *draw.choice(held_out)[start : start + length], *words(seed % 3, -seed)])

    def runs(own):
        return {" ".join(own[start : start + ngram]) for start in range(len(own) - ngram + 1)}

    store = select(build(documents(map(" ".join, texts))), drop_overlap=documents(map(" ".join, held_out)), ngram=ngram)
    assert removed_rows(store) == [
        row for row, own in enumerate(texts, 1) if any(runs(own) & runs(h) for h in held_out)
    ]
    for line in removed(store):
        assert line["matched"]["words"] in runs(texts[line["row"] - 1]) & runs(held_out[line["matched"]["row"] - 1])


@pytest.mark.parametrize(
    "name",
    mostly_heavy(["gpt2", "text", "sentencepiece", SMOL, "Qwen", "Llama 3", BERT, "FacebookAI/xlm-roberta-base"]),
)
def test_every_tokenizer_gives_the_same_verdicts(name, build, select, sentencepiece_model):
    tokenizer = shipped(*FILES[name]) if name in FILES else {"sentencepiece": sentencepiece_model}.get(name, name)
    wide = "".join(chr(ord(each) + 0xFEE0) if each.isalpha() and each.isascii() else each for each in QUESTION)
    copies = [f"Q:{QUESTION}", textwrap.fill(QUESTION, 20), QUESTION.upper(), QUESTION.replace("é", "e\u0301"), wide]
    copies = copies[: 4 if name == BERT else 5] + [f"问：{CHINESE.replace('，', ' ')}"] * (name != BERT)
    others = [QUESTION.replace("twelve", "ten"), " " * 200 + "x", CHINESE[:12] + "。"]
    settings = {"tokenize": False, "tokenizer": None} if name == "text" else {"tokenizer": tokenizer}
    store = select(
        build(documents([*copies, *others]), **settings), drop_overlap=documents([QUESTION, CHINESE, " " * 99])
    )
    assert removed_rows(store) == list(range(1, len(copies) + 1))


def test_a_short_text_matches_whole_down_to_the_floor(rows_removed):
    held_out = [prose(length, length) for length in (6, 7, 12)]
    texts = [f"Quiz: {each}? Yes." for each in held_out] + [each.rpartition(" ")[0] for each in held_out]
    assert rows_removed(texts, documents(held_out)) == [2, 3]


def test_a_question_matches_with_its_choices(rows_removed, tmp_path):
    items = [
        {"question": "The spring tide", "choices": ["ebbs", "is very high", "is low", "never comes"], "answer": "ebbs"},
        {"id": "q2", "question": "Where is the old mill wheel?", "answer": "Elm Ford"},
        {"question": "Which is true?", "choices": {"text": [prose(9, 0), "none"], "label": ["A", "B"]}},
    ]
    texts = [
        "The spring tide\nOptions:\n(1) never comes (2) is low (3) ebbs (4) is very high",
        "Q: Where is the old mill wheel? A: At Elm Ford.",
        f"Which is true? A. {prose(9, 0)} B. none",
        "The spring tide is very high in this bay.",
        "It ebbs, is very high, is low, never comes.",
        f"Where is the old mill wheel? {prose(30, 1)} Elm Ford",
        f"{prose(9, 0)}. Which is true? A. this B. that",
    ]
    assert rows_removed(texts, items) == [1, 2, 3]
    assert (
        removed(tokenmill.load(tmp_path / "selected"))[1]["matched"]["words"] == "where is the old mill wheel elm ford"
    )


def test_every_text_of_a_row_or_those_named(rows_removed):
    item = {"question": prose(20, 0), "more": {"answer": prose(20, 1)}, "note": prose(20, 2), "score": 3}
    texts, url = [prose(20, seed) for seed in range(3)], "https://example.org/a/b/c/d/e"
    assert rows_removed([*texts, url], [item | {"url": url}]) == [1, 2, 3]
    assert rows_removed(texts, [item, {"note": "x", "question": "y"}], text_key=["question", "more.answer"]) == [1, 2]
    with pytest.raises(tokenmill.UsageError, match="No row for --drop-overlap has 'anwser'"):
        rows_removed(texts, [item], text_key=["question", "anwser"])
    with pytest.raises(tokenmill.TokenmillError, match="Its keys are: 'question'"):
        rows_removed(texts, [item], text_key="text")


@pytest.mark.parametrize("corpus", ["text", "chat"])
def test_a_system_turn_is_no_evidence(corpus, rows_removed):
    item = {"messages": [{"role": "system", "content": INSTRUCTION}, question(prose(8, 0)), answer(prose(20, 1))]}
    assert rows_removed([INSTRUCTION, prose(8, 0), prose(20, 1)], [item], corpus=corpus) == [2, 3]


def test_numbers_are_no_evidence(rows_removed):
    numbers = ", ".join(map(str, range(40)))
    sums = "If 3 mills grind 12 sacks in 2 days, how many do 5 grind in 7?"
    assert rows_removed([f"The list is {numbers}", sums], documents([f"It is {numbers}", sums, "1 2 3 4 5 6 7"])) == [2]


@pytest.mark.parametrize(("alike", "others"), [(3, 0), (10, 100)])
def test_a_common_instruction_is_no_evidence(alike, others, rows_removed):
    asked = [prose(8, seed) for seed in range(alike)]
    held_out = [f"{INSTRUCTION} {each}" for each in asked] + [prose(20, seed) for seed in range(100, 100 + others)]
    texts = [held_out[0], asked[1], f"{INSTRUCTION} {prose(3, 0)} but then other words", INSTRUCTION]
    assert rows_removed(texts, documents(held_out)) == [1, 2]


def test_repeated_items_and_filled_in_templates_still_match(rows_removed):
    repeated = [{"id": f"q{n}", "text": QUESTION} for n in range(20)]
    templated = [f"{INSTRUCTION} What is {n} times {m}?" for n in range(12) for m in range(12)]
    texts = [QUESTION, templated[50], f"{INSTRUCTION} What is 99 times 3?"]
    assert rows_removed(texts, repeated + documents(templated)) == [1, 2]


def test_a_run_may_span_a_prompt_and_its_text_but_not_two_samples(build, select):
    first, second = QUESTION.split(", ")
    rows = [{"prompt": first, "text": second}, *({"prompt": "", "text": each} for each in (first, second))]
    assert removed_rows(select(build(rows, corpus="test"), drop_overlap=documents([QUESTION]))) == [1]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("corpus", "keys"), [("alpaca", "instruction output"), ("completion", "prompt completion"), ("test", "prompt text")]
)
def test_a_corpus_of_questions_and_answers(corpus, keys, rows_removed):
    row = dict(zip(keys.split(), ["How does the wheel turn?", " By the weight of the water."], strict=True))
    texts = ["So: How does the wheel turn?", "Other", "I say: By the weight of the water."]
    assert rows_removed(texts, [row], corpus=corpus, ngram=5) == [1, 3]


def test_the_summary_gives_each_test_set(build, tmp_path):
    first, second, third = (prose(20, seed) for seed in range(3))
    source = build(documents([first, f"{first} {third}", third.title(), f"So {third}", "Other"]))
    (tmp_path / "a.csv").write_text(f"question\nYes\n{first}\n{second}\n")
    write_jsonl(tmp_path / "b.jsonl", documents([third]))
    flags = ["--drop-overlap", "a.csv", "--drop-overlap", "b.jsonl"]
    said = run("select", source.path, "-o", "out", *flags, cwd=tmp_path).stderr
    assert "a.csv: 1 of 3 items found, and 2 samples removed, the most by row 3 (2). 1 cannot match" in said
    assert "b.jsonl: 1 of 1 item found, and 2 samples removed" in said
    assert tokenmill.load(tmp_path / "out").manifest["selections"][0]["test_sets"][0] == {
        "file": "a.csv",
        "items": 3,
        "found": 1,
        "without_evidence": 1,
        "removed": 2,
        "removed_most": [{"row": 3, "removed": 2}],
    }


def test_a_tokenizer_of_ones_own(build, select):
    class Letters:
        def EncodeAsIds(self, text):
            return list(map(ord, text))

    source = build(documents([QUESTION.upper(), "Other"]), tokenizer=Letters())
    for tokenizer, message in [(None, "Name it with -t"), (Letters(), "has no DecodeIds")]:
        with pytest.raises(tokenmill.UsageError, match=message):
            select(source, drop_overlap=documents([QUESTION]), tokenizer=tokenizer)
    Letters.DecodeIds = lambda self, ids: "".join(map(chr, ids))
    assert removed_rows(select(source, drop_overlap=documents([QUESTION]), tokenizer=Letters())) == [1]


def test_a_tokenizer_that_loses_the_spaces_is_refused(build, select, tmp_path):
    backend = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(tokenmill.UsageError, match="do not say where a word ends"):
        select(build(documents(["a b"]), tokenizer=tmp_path / "tokenizer.json"), drop_overlap=documents(["a"]))


@pytest.mark.heavy
def test_humaneval_finds_its_own_copies_and_nothing_in_pythons_library(build, select):
    path = sample_file("humaneval/HumanEval.jsonl.gz")
    prompts = [sample["tokens"] for sample in build(path, text_key="prompt", tokenize=False)]
    library = [file.read_text(errors="replace") for file in Path(sysconfig.get_path("stdlib")).glob("*.py")]
    store = select(build(documents([each.replace("    ", "\t") for each in prompts] + library)), drop_overlap=path)
    assert (
        removed_rows(store) == list(range(1, 165)) and store.manifest["selections"][0]["test_sets"][0]["found"] == 164
    )
