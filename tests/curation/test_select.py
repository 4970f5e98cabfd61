"""`select`: what stays is decided here by plain Python, from the stores that are read."""

import json
import os
import random
import signal
from collections import Counter

import numpy as np
import pytest
from helpers import (
    BERT,
    contents,
    documents,
    mostly_heavy,
    random_texts,
    rejects,
    run,
    started,
    tokens,
    wait_until,
    write_jsonl,
)

import tokenmill
from tokenmill.corpora import MaskReader, PromptReader
from tokenmill.curation import likeness, shard, spill, stock
from tokenmill.writers import LazyLoader


class Answers(PromptReader):
    """A sample for each answer. The prompt's ids and the answers' are given as they are."""

    def process_line(self, data, tokenizer, tokenize):
        return [data["prompt"]] * len(data["answers"]), data["answers"], data["set"]


class Masked(MaskReader):
    def process_line(self, data, tokenizer, tokenize):
        return [(data["ids"], data["runs"])]


@pytest.fixture
def small_steps(monkeypatch):
    """Many steps, buckets and spills from few samples."""
    monkeypatch.setattr(stock, "TOKENS_PER_STEP", 1000)
    monkeypatch.setattr(spill, "HELD_RECORDS", 20)
    monkeypatch.setattr(shard, "KEYS_PER_BUCKET", 70)


@pytest.fixture
def select(tmp_path):
    def select(stores, name="selected", **settings):
        return tokenmill.select(stores, tmp_path / name, **{"quiet": True, "workers": 2, **settings})

    return select


def removed(store):
    return list(map(json.loads, (store.path / "removed.jsonl").read_bytes().splitlines()))


def everything(store):
    return [(store[index], store.origin(index), store.id(index)) for index in range(len(store))]


def random_rows(seed, count=150):
    draw = random.Random(seed)

    def ids(most):
        return draw.choices([1, 2, 3], k=draw.randint(0, most))

    return [
        {
            "id": f"{seed}-{n}",
            "set": draw.choice("abc"),
            "prompt": ids(1),
            "answers": [[7, *ids(3)] for _ in range(n % 4)],
        }
        for n in range(count)
    ]


@pytest.fixture
def stores(build, tmp_path, small_pieces):
    files = [write_jsonl(tmp_path / f"{seed}.jsonl", [*random_rows(seed), "bad"]) for seed in range(2)]
    settings = {"corpus": Answers, "id_key": "id", "max_bad_rows": 1}
    return [build(files[0], shards=3, dtype="uint16", **settings), build(files[1], **settings)]


def assert_adds_up(store):
    statistics, samples = store.statistics, everything(store)
    files = store.manifest["inputs"]
    for rows in [statistics["rows"], *statistics["rows_by_source"].values(), *(file["rows"] for file in files)]:
        assert rows["read"] == rows["kept"] + sum(rows["dropped"].values()) + sum(rows["bad"].values())
    assert statistics["rows"]["kept"] == len({origin[1:3] for _, origin, _ in samples})
    assert [file["samples"] for file in files] == [sum(o.file == file["path"] for _, o, _ in samples) for file in files]
    assert statistics["sources"].keys() == {origin.source for _, origin, _ in samples}
    for source, counts in statistics["sources"].items():
        masks = [sample["loss_masks"] for sample, origin, _ in samples if origin.source == source]
        assert [counts[name] for name in ("samples", "tokens", "trained_tokens")] == [
            *(len(masks), sum(map(len, masks)), sum(map(sum, masks)))
        ]
    tokenmill.verify(store.path)


def test_all_reasons_together(stores, select, small_steps, tmp_path):
    before, samples = [contents(stores[1].path)], [each for store in stores for each in everything(store)]
    keep, listed = np.random.default_rng(0).random(len(samples)) < 0.8, {f"0-{n}" for n in range(0, 150, 7)}
    (tmp_path / "ids.txt").write_text("\n".join(sorted(listed)))
    reasons, firsts = [], {}
    for position, (sample, _, row_id) in enumerate(samples):
        reason = "listed_id" if row_id in listed else None if keep[position] else "not_kept"
        first = position if reason else firsts.setdefault(json.dumps(sample), position)
        reasons.append((reason or ("duplicate" if first != position else None), first))

    settings = {"dedup": True, "keep": keep, "drop_ids": tmp_path / "ids.txt"}
    store = select(stores, **settings)
    assert everything(store) == [each for each, (reason, _) in zip(samples, reasons, strict=True) if not reason]
    gone = [(samples[position], reason, samples[first]) for position, (reason, first) in enumerate(reasons) if reason]
    for line, ((_, origin, row_id), reason, (_, first_origin, first_id)) in zip(removed(store), gone, strict=True):
        assert [line[key] for key in ("source", "file", "row", "id", "reason")] == [*origin[:3], row_id, reason]
        assert tokenmill.load(tmp_path / line["store"]).origin(line["sample"]) == origin
        if reason == "duplicate":
            assert [line["matched"][key] for key in ("file", "row", "id")] == [*first_origin[1:3], first_id]
        elif reason == "listed_id":
            assert sorted(listed)[line["matched"]["line"] - 1] == row_id
    assert_adds_up(store)
    assert store.statistics["rows"]["read"] == 302 and [each["row"] for each in rejects(store)] == [151, 151]
    counts = select(stores, "dry", dry_run=True, **settings)
    assert counts["samples"] == {"read": len(samples), "kept": len(store), "removed": Counter(each[1] for each in gone)}
    assert counts["tokens"]["kept"] == store.statistics["tokens"] and not (tmp_path / "dry").exists()
    assert [contents(stores[1].path)] == before


@pytest.mark.heavy
def test_the_same_bytes_for_any_workers_and_steps(stores, select, request):
    first = contents(select(stores, "first", dedup=True, workers=1).path)
    request.getfixturevalue("small_steps")
    assert contents(select(stores, dedup=True, workers=3).path) == first


@pytest.mark.heavy
def test_the_result_is_a_store_like_any_other(build, select, tmp_path, encode):
    texts = random_texts(20)
    rows = [{"text": text, "set": "ab"[n >= 20]} for n, text in enumerate(texts * 2)]
    once = select(build(rows, source_key="set"), "once.lazy", dedup=True)
    twice = select(once, "twice.lazy", keep=np.arange(20) > 4)
    assert Counter(line["reason"] for line in removed(twice)) == twice.statistics["rows"]["dropped"]
    assert twice.statistics["rows"]["dropped"] == {"duplicate": 20, "not_kept": 5}
    assert removed(tokenmill.merge(twice, tmp_path / "merged")) == removed(twice)
    assert tokenmill.verify(twice.path, deep=True) and "duplicate 20" in run("stats", twice.path).stdout
    assert LazyLoader(twice.path, "text", is_array=True)[0].tolist() == encode(texts[5])
    tokenmill.export(twice, tmp_path / "flat", "flat", eos=False)
    assert np.fromfile(tmp_path / "flat", np.uint16).tolist() == [id for text in texts[5:] for id in encode(text)]
    with pytest.raises(tokenmill.TokenmillError, match="is a selection"):
        build(documents(["new"]), output=twice.path, source_key="set", append=True)


@pytest.mark.heavy
def test_the_report_shows_what_went(build, select, tmp_path):
    run("report", select(build(documents("aab")), dedup=True).path, "-o", tmp_path / "report.html")
    assert "duplicate" in (tmp_path / "report.html").read_text()


class TestDedup:
    def test_it_goes_by_ids_and_not_by_the_stored_hash(self, build, select):
        store = select(build(documents(["A ☃ mill", "a ☂ MILL", "a ☃ mill ☃", "b"]), tokenizer=BERT), dedup=True)
        assert [store.origin(index).row for index in range(len(store))] == [1, 3, 4]
        assert store.statistics["unknown_tokens"] == sum(each.count(100) for each in tokens(store)) == 3

    def test_the_mask_counts_and_its_spelling_does_not(self, build, select):
        runs = [[1, 2], [1, 1, 0, 1], [0, 0, 1, 2, 0], [2, 1], [0, 2, 1], [3], [3, 0], [0, 3]]
        store = select(build([{"ids": [5, 6, 7], "runs": each} for each in runs], corpus=Masked), dedup=True)
        assert [store.origin(index).row for index in range(len(store))] == [1, 4, 5, 6, 8]

    def test_a_shared_hash_removes_nothing(self, build, select, monkeypatch):
        monkeypatch.setattr(likeness, "_hashes_of_contents", lambda _, positions: np.ones(len(positions), np.uint64))
        assert tokens(select(build(documents(["a", "b", "a", "cd"]), tokenize=False), dedup=True)) == ["a", "b", "cd"]


class TestDropIds:
    def test_ids_that_match_nothing_are_counted_and_listed(self, build, select, tmp_path, capfd):
        source = build([{"text": "a", "id": each} for each in (1, "two words", "é", 4)], id_key="id")
        (tmp_path / "a").write_bytes("\ufeff1\r\n\r\n two words \r\nnone\r\n1\r\n".encode())
        (tmp_path / "b").write_text("é\n44")
        store = select(source, drop_ids=[tmp_path / "a", tmp_path / "b"])
        assert [store.id(0), len(store)] == ["4", 1] and (store.path / "unmatched_ids.txt").read_text() == "none\n44\n"
        assert "2 of 5 ids matched no sample: none, 44" in capfd.readouterr().err

    def test_no_bad_row_keeps_its_text(self, build, select, tmp_path):
        rows = [{"id": "a", "text": "fine"}, {"id": "b", "text": ["private"]}, {"id": "c", "text": "other"}]
        source = build(rows, id_key="id", max_bad_rows=1)
        (tmp_path / "ids").write_text("b\nc")
        assert rejects(select(source, "deduplicated", dedup=True)) == rejects(source)
        assert rejects(select(source, drop_ids=tmp_path / "ids")) == [{**rejects(source)[0], "content": None}]

    def test_what_is_no_list_of_ids_is_refused(self, build, select, tmp_path):
        source = build([{"text": "a", "id": 1}], id_key="id")
        (tmp_path / "ids").write_text("1\r\n", encoding="utf-16")
        for given, message in [(tmp_path / "ids", "Save it as UTF-8"), ([1], "takes a file"), (["1"], "takes a file")]:
            with pytest.raises(tokenmill.UsageError, match=message):
                select(source, drop_ids=given)

    def test_samples_without_ids(self, build, select, tmp_path):
        stores = [build([{"text": "a", "id": 1}], id_key="id"), build(documents("bc"))]
        (tmp_path / "ids").write_text("1")
        with pytest.raises(tokenmill.UsageError, match="Build it again with --id-key"):
            select(stores, drop_ids=tmp_path / "ids")
        with pytest.raises(tokenmill.UsageError, match="cannot match 2 samples"):
            select(tokenmill.merge(stores, tmp_path / "merged"), drop_ids=tmp_path / "ids")


class TestDropOverlap:
    QUESTION = "Natalia sold clips to her friends in April and half as many in May"

    @pytest.mark.parametrize("ngram", mostly_heavy([1, 2, 5, 6, 13]))
    def test_a_sample_goes_if_it_shares_a_run(self, ngram, build, select, small_steps, encode):
        draw, words = random.Random(ngram), [" mill", " wheel", *(f" {n}" for n in range(200 * (ngram < 5)))]
        texts, held_out = (
            [" " + "".join(draw.choices(words, k=draw.randint(1, 25)))[1:] for _ in range(n)] for n in (300, 8)
        )

        def runs(text):
            ids = encode(text)
            return {tuple(ids[start : start + ngram]) for start in range(len(ids) - ngram + 1)}

        store = select(build(documents(texts)), drop_overlap=documents(held_out), ngram=ngram)
        assert tokens(store) == [
            encode(text) for text in texts if not any(runs(text) & runs(each) for each in held_out)
        ]
        assert removed(store) and all(
            runs(texts[line["row"] - 1]) & runs(held_out[line["matched"]["row"] - 1]) for line in removed(store)
        )

    @pytest.mark.heavy
    @pytest.mark.parametrize("ngram", [8, 9, 10, 11, 12, 13, 14, 40])
    def test_a_lone_run_is_found_at_any_place(self, ngram, build, select, small_steps, encode):
        words, draw = [f" {number}" for number in range(100, 150)], random.Random(ngram)
        assert len(encode("".join(words))) == len(words)
        texts, lengths = [], draw.choices([ngram, ngram - 1], k=400)
        for length in lengths:
            start = draw.randint(0, len(words) - length)
            texts.append(" a" * draw.randrange(9) + "".join(words[start : start + length]) + " b" * draw.randrange(3))
        store = select(build(documents(texts)), drop_overlap=documents(["".join(words)]), ngram=ngram)
        assert [line["row"] for line in removed(store)] == [row for row, n in enumerate(lengths, 1) if n == ngram]

    @pytest.mark.heavy
    @pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
    def test_a_text_of_just_that_length_is_found_wherever_it_is_quoted(
        self, kind, build, select, gpt2, sentencepiece_model
    ):
        tokenizer = gpt2 if kind == "bytes" else tokenmill.load_tokenizer(sentencepiece_model)
        ngram, question = len(tokenizer.encode(self.QUESTION)), self.QUESTION
        texts = [question, f"He asked: {question} of that year.", f"Q:\n{question}", question[:-4], "Natalia"]
        store = select(build(documents(texts), tokenizer=tokenizer), drop_overlap=documents([question]), ngram=ngram)
        assert [line["row"] for line in removed(store)] == [1, 2, 3]

    def test_a_run_may_span_a_prompt_and_its_text_but_not_two_samples(self, build, select):
        first, second = self.QUESTION.split(" in April")
        rows = [
            {"prompt": first, "text": " in April" + second},
            *({"prompt": "", "text": each} for each in (first, " in April" + second)),
        ]
        store = select(build(rows, corpus="test"), drop_overlap=documents([self.QUESTION]))
        assert [line["row"] for line in removed(store)] == [1]

    @pytest.mark.heavy
    @pytest.mark.parametrize(
        ("corpus", "keys"), [("alpaca", "instruction output"), ("completion", "prompt completion")]
    )
    def test_a_set_of_questions_and_answers(self, corpus, keys, build, select, encode):
        row = dict(zip(keys.split(), ["How does the wheel turn?", " By the weight of the water."], strict=True))
        source = build(documents(["So: How does the wheel turn?", "Other", "I say: By the weight of the water."]))
        assert tokens(select(source, drop_overlap=[row], corpus=corpus, ngram=5)) == [encode("Other")]

    @pytest.mark.heavy
    def test_the_input_is_read_as_a_build_would_and_short_texts_are_named(self, build, tmp_path):
        source = build(
            documents(["Yes", 'It\'s a "mill", it\'s a "wheel", it\'s a "stone".', "Other"]), corpus="stories"
        )
        (tmp_path / "test.csv").write_text('question\n"It’s a “mill”, it’s a “wheel”, it’s"\nYes\n')
        flags = ["--drop-overlap", tmp_path / "test.csv", "--text-key", "question"]
        said = run("select", source.path, "-o", tmp_path / "out", *flags).stderr
        assert "3 read = 2 kept + 1 removed (overlap 1)" in said
        assert "1 of the 2 texts for --drop-overlap have fewer than 13 tokens" in said and "test.csv, row 3" in said
        assert removed(tokenmill.load(tmp_path / "out"))[0]["matched"] == {"file": str(tmp_path / "test.csv"), "row": 2}


class TestRefusals:
    @pytest.mark.parametrize("keep", [[True], [0, 1], np.ones((2, 1), bool)])
    def test_keep_of_another_shape(self, keep, build, select):
        with pytest.raises(tokenmill.UsageError, match="a boolean for each of the 2 samples"):
            select(build(documents("ab")), keep=keep)

    def test_stores_that_are_damaged_or_do_not_go_together(self, build, select, sentencepiece_model, tmp_path):
        store = build(documents("ab"))
        with pytest.raises(tokenmill.TokenmillError, match="different tokenizers"):
            select([store, build(documents("ab"), tokenizer=sentencepiece_model)], dedup=True)
        with pytest.raises(tokenmill.UsageError, match="which is to be read"):
            select(store, store.path.name, dedup=True, overwrite=True)
        (store.path / "text").write_bytes(bytes(8))
        with pytest.raises(tokenmill.TokenmillError, match="text is damaged"):
            select(store, dedup=True)
        with pytest.raises(tokenmill.TokenmillError):
            tokenmill.load(tmp_path / "selected")

    def test_an_earlier_store_outlives_a_selection_that_is_refused(self, build, select, tmp_path, capfd):
        source = build(documents("aab"))
        before = contents(select(source, dedup=True).path)
        select(source, dedup=True, quiet=False)
        assert "Nothing to do" in capfd.readouterr().err
        with pytest.raises(tokenmill.TokenmillError, match="--overwrite"):
            select(source, keep=[True, False, False])
        with pytest.raises(tokenmill.TokenmillError, match="No sample would be left"):
            select(source, keep=[False] * 3, overwrite=True)
        assert contents(tmp_path / "selected") == before


@pytest.mark.heavy
@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.heavy)])
def test_a_kill_leaves_nothing_that_opens_and_the_same_command_finishes(number, build, select, tmp_path):
    (tmp_path / "rows.txt").write_text("".join(f"{n % 200_000}\n" for n in range(400_000)))
    source, out = build(tmp_path / "rows.txt", tokenize=False), tmp_path / "out"
    with started("select", source.path, "-o", out, "--dedup", "--workers", 1) as process:
        wait_until((out / "removed.jsonl").exists)
        os.killpg(process.pid, number)
        process.wait()
    with pytest.raises(tokenmill.TokenmillError, match="not finished"):
        tokenmill.load(out)
    assert contents(select(source, "out", dedup=True).path) == contents(select(source, dedup=True).path)
