"""A store as an input gives what its raw files would, or is refused."""

import json
import shutil

import numpy as np
import pytest
from helpers import (
    BERT,
    ENGLISH,
    GERMAN,
    SMOL,
    T5,
    Prompts,
    Runs,
    contents,
    documents,
    mostly_heavy,
    random_texts,
    reference_ids,
    rejects,
    run,
    sample_file,
    tokens,
    write_jsonl,
)
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

import tokenmill
from tokenmill.core.settings import Settings
from tokenmill.corpora import DocumentReader, PromptReader
from tokenmill.workers.inputs.discovery import find_inputs
from tokenmill.workers.inputs.input_file import Inputs

TEXTS = [*random_texts(240), " a space first", "two  spaces\n\n", "<|endoftext|> <s>", "long " * 3000, "last"]
ROWS = [
    {"text": text, "id": f"é-{n}", "set": f"s{n % 3}", "score": None if n % 9 == 0 else n / 7, "prompt": f"p{n % 2}"}
    for n, text in enumerate(TEXTS)
]
FLAGS = {"id_key": "id", "source_key": "set", "store_column": ["score", "prompt"], "where": "score > 2"}


class Answers(PromptReader):
    """Gives a row up to three samples, and maps their punctuation."""

    def process_line(self, data, tokenizer, tokenize):
        texts = [f"{data['text']}{'!' * 9 * n}" for n in range(len(data["text"]) % 4)]
        prompts = [f"Say “{data['prompt']}”:" * (n != 1) for n in range(len(texts))]
        return *([self.process_sample(each, tokenizer, tokenize) for each in own] for own in (prompts, texts)), data[
            "set"
        ]


@pytest.fixture
def raw(tmp_path, small_pieces):
    cuts = [0, 100, 101, 102, len(ROWS)]
    return [write_jsonl(tmp_path / f"raw/{n}.jsonl", ROWS[cuts[n] : cuts[n + 1]]) for n in range(4)]


@pytest.fixture(scope="module")
def smol():
    return tokenmill.load_tokenizer(SMOL)


def seen(store):
    """All that a reader can see of each sample."""
    columns = [store.column(key).astype(str) for key in store.manifest["columns"]]
    return [(store[n], store.origin(n), store.id(n), [each[n] for each in columns]) for n in range(len(store))]


def test_its_files_are_those_of_a_build_from_the_raw_files(build, raw, smol, auto_tokenizer):
    new, direct = build(build(raw, **FLAGS).path, tokenizer=smol), build(raw, tokenizer=smol, **FLAGS)
    assert tokens(new) == reference_ids(auto_tokenizer(SMOL), [row["text"] for row in ROWS if (row["score"] or 0) > 2])
    assert contents(new.path)[0] == contents(direct.path)[0]
    assert new.statistics["sources"] == direct.statistics["sources"]
    assert tokenmill.verify(new.path, deep=True)


@pytest.mark.parametrize("old", mostly_heavy(["llama", "text", "uint16", "parse", "sharded", "selection"]))
def test_any_kind_of_store(old, build, raw, smol, tmp_path):
    kinds = {
        "llama": lambda: {"tokenizer": sample_file("tokenizer/tokenizer.model")},
        "text": lambda: {"tokenize": False},
        "uint16": lambda: {"dtype": "uint16"},
        "parse": lambda: {"special_tokens": "parse"},
    }
    store, expected = (
        build(raw, **FLAGS, **kinds.get(old, lambda: {"shards": 3})()),
        seen(build(raw, tokenizer=smol, **FLAGS)),
    )
    if old == "selection":
        keep = np.arange(len(store)) % 5 < 2
        for shard in [0, 1] * 4:
            selection = tokenmill.select(store.path, tmp_path / "some", keep=keep, shard=(shard, 2), quiet=True)
        store, expected = selection, [each for each, stays in zip(expected, keep, strict=True) if stays]
    assert seen(build(store.path, tokenizer=smol)) == expected


def test_prompts_several_samples_a_row_and_mapped_punctuation(build, raw, smol):
    old = build(raw, corpus=Answers, id_key="id")
    new, direct = (
        build(each, tokenizer=smol, min_tokens=30, **more)
        for each, more in [(old.path, {}), (raw, {"corpus": Answers, "id_key": "id"})]
    )
    assert contents(new.path)[0] == contents(direct.path)[0] and "prompt_hashes" in contents(new.path)[0]
    assert new.statistics["rows"]["read"] == old.statistics["rows"]["kept"]
    for key in ["samples_dropped_from_kept_rows", "samples"]:
        assert new.statistics[key] == direct.statistics[key]
    assert new.statistics["rows"]["kept"] == direct.statistics["rows"]["kept"] and new.statistics["remarks"]


def test_small_files_that_are_read_together_keep_what_is_their_own(build, smol, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.workers.inputs.stores._READ_AHEAD_BYTES", 2000)
    files = [write_jsonl(tmp_path / f"raw/{n:03}.jsonl", ROWS[n : n + 3]) for n in range(0, len(ROWS), 3)]
    old = build(files, special_tokens="parse", **FLAGS)
    assert seen(build(old.path, tokenizer=smol)) == seen(build(files, tokenizer=smol, **FLAGS))


@pytest.mark.heavy
def test_shards_and_a_resume_give_the_same_store(build, raw, smol, tmp_path):
    old = build(raw, corpus=Answers)
    whole, sharded = build(old.path, tokenizer=smol, workers=0), build(old.path, tokenizer=smol, shards=5)
    assert contents(tokenmill.merge(sharded.path, tmp_path / "m", quiet=True).path) == contents(whole.path)

    old = build([*ROWS[:200], {"text": "a", "score": "x"}, *ROWS[200:]], store_column="id")
    flags = {"tokenizer": smol, "corpus": Picky, "output": tmp_path / "out"}
    with pytest.raises(tokenmill.TokenmillError, match=r"rows\.jsonl, row 201 is bad"):
        build(old.path, **flags)
    resumed = build(old.path, max_bad_rows=1, **flags)
    assert contents(resumed.path) == contents(build(old.path, tokenizer=smol, corpus=Picky, max_bad_rows=1).path)
    assert rejects(resumed)[0]["row"] == 201 and set(resumed.statistics["sources"]) == {"text"}


class Picky(DocumentReader):
    def document(self, row):
        return row["text"] + row["id"]


def test_filters_and_classifiers(build, language_model, encode):
    rows = [{"text": text * times, "n": times} for text in (ENGLISH, GERMAN) for times in (1, 2, 3)]
    flags = {"classify": {"lid": language_model}, "source_key": "lid.label", "store_column": "lid.score"}
    new = build(build(rows, store_column="n").path, where=["n < 3", "length > 50", "lid.label == de"], **flags)
    assert tokens(new) == [encode(GERMAN * 2)] and new.column("n").tolist() == [2] and new.column("lid.score") > 0.9
    assert (new.origin(0).source, new.origin(0).row) == ("de", 5)


def test_another_model_cannot_take_over_a_column_that_it_lacks(build, quality_model, language_model):
    old = build([{"text": ENGLISH}], classify={"m": quality_model}, store_column="m.hq")
    with pytest.raises(tokenmill.UsageError, match="give this classifier another name"):
        build(old.path, classify={"m": language_model}, store_column="m.en")


@pytest.mark.heavy
def test_a_stream_a_fixed_list_and_an_append(build, raw, smol, tmp_path):
    one, two = build(raw[0], **FLAGS), build(raw[1:], **FLAGS)
    expected = build(raw, tokenizer=smol, **FLAGS)
    assert [sample["tokens"] for sample in tokenmill.stream([one.path, two.path], smol)] == tokens(expected)
    listed = find_inputs([one.path, two.path, one.path], Settings())
    assert Inputs.from_json(json.loads(json.dumps(listed.to_json()))).files == listed.files
    build(one.path, tokenizer=smol, output=tmp_path / "out")
    assert seen(build([one.path, two.path], tokenizer=smol, output=tmp_path / "out", append=True)) == seen(expected)


@pytest.mark.parametrize("shards", [None, 3])
def test_a_takedown_still_finds_the_copy_that_was_kept(shards, build, raw, tmp_path):
    copy = write_jsonl(tmp_path / "copy.jsonl", [{**ROWS[150], "id": "copy"}])
    distinct = tokenmill.select(build([*raw, copy], id_key="id").path, tmp_path / "distinct", dedup=True, quiet=True)
    new = build(distinct.path, tokenize=False, shards=shards, exclude="0.jsonl")
    (tmp_path / "ids.txt").write_text("copy\n")
    rest = tokenmill.select(new.path, tmp_path / "rest", drop_ids=tmp_path / "ids.txt", quiet=True)
    assert tokens(rest) == TEXTS[100:150] + TEXTS[151:]


@pytest.mark.parametrize("shards", [None, 4])
def test_a_takedown_is_refused_if_one_of_the_stores_had_no_ids(shards, build, raw, tmp_path):
    new = build([build(raw[0], id_key="id").path, build(raw[3]).path], shards=shards)
    assert tokenmill.verify(new.path, deep=True)
    (tmp_path / "ids.txt").write_text("é-5\n", encoding="utf-8")
    with pytest.raises(tokenmill.UsageError, match=f"cannot match {len(ROWS) - 102} samples"):
        tokenmill.select(new.path, tmp_path / "rest", drop_ids=tmp_path / "ids.txt", quiet=True)


@pytest.mark.heavy
def test_a_space_that_the_tokenizer_swallows_is_not_lost_unnoticed(build, auto_tokenizer, tmp_path):
    backend = Tokenizer.from_str(auto_tokenizer("gpt2").backend_tokenizer.to_str())
    backend.pre_tokenizer = ByteLevel(add_prefix_space=True)
    backend.save(str(tmp_path / "tokenizer.json"))
    old = build([{"prompt": "Say:", "text": " yes"}], corpus="test", tokenizer=tmp_path / "tokenizer.json")
    with pytest.raises(tokenmill.TokenmillError, match="text_lost"):
        build(old.path)


def test_the_hashes_decide_a_second_time_too(build):
    llama = build(build(documents(["a\u2581b"])).path, tokenizer=sample_file("tokenizer/tokenizer.model"))
    with pytest.raises(tokenmill.TokenmillError, match="text_lost"):
        build(llama.path)


@pytest.mark.heavy
def test_it_is_current_until_the_old_store_changes(build, raw, tmp_path):
    old, flags = build(raw), ["-o", tmp_path / "new", "--no-tokenize"]
    run("build", old.path, *flags)
    shutil.rmtree(tmp_path / "raw")
    assert "is up to date" in run("build", old.path.rename(tmp_path / "moved"), *flags).stderr
    build(write_jsonl(raw[0], ROWS[:5]), output=old.path)
    assert f"{old.path} has changed" in run("build", old.path, *flags, status=1).stderr


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (
            documents(["mill", "Mill"]),
            {"tokenizer": BERT},
            r"row 2 is bad \(text_lost\).*changes text, such as its case",
        ),
        (documents(["mill 磨坊"]), {"tokenizer": T5}, "it has 1 unknown token"),
        ([{"text": "“Mill”"}], {"tokenizer": BERT, "corpus": "wikipedia"}, "text_lost"),
        (documents([ENGLISH]), {"max_tokens": 5}, "--max-tokens has cut 1 sample"),
        ([{"text": [1, 2], "mask": [1, 1]}], {"corpus": Runs}, "loss masks, and any chat template"),
        ([{"prompt": [], "text": [9, 50256]}], {"corpus": Prompts}, "a special one stands among them"),
        ([{"prompt": [], "text": [9, 60000]}], {"corpus": Prompts}, "a special one stands among them"),
        ([{"prompt": [], "text": [163]}], {"corpus": Prompts}, "text_lost"),  # a part of a character
    ],
)
@pytest.mark.heavy
def test_ids_that_do_not_give_the_text_back(rows, flags, message, build, tmp_path):
    old = build(rows, **flags)
    with pytest.raises(tokenmill.TokenmillError, match=f"{message}.*Build from the raw files"):
        build(old.path, output=tmp_path / "new")
    assert not (tmp_path / "new/manifest.json").exists()


def test_samples_that_lost_their_text_can_be_set_aside(build, encode):
    new = build(build(documents(["short", ENGLISH]), max_tokens=5).path, max_bad_rows=1)
    assert tokens(new) == [encode("short")] and new.statistics["rows"]["bad"] == {"text_lost": 1}


@pytest.mark.parametrize("name", ["text", "origins", "text.offsets", "row_ids", "column.score.cells"])
def test_damage_is_noticed(name, build, raw):
    old = build(raw, **FLAGS)
    data = bytearray((old.path / name).read_bytes())
    data[len(data) // 16 * 8 + 3] ^= 0x40
    (old.path / name).write_bytes(data)
    with pytest.raises(tokenmill.TokenmillError, match=f"{name} is damaged"):
        build(old.path)


def test_other_refusals(build, raw):
    old = build(raw)
    for inputs, flags, message in [
        (old.path, {"output": old.path, "overwrite": True}, "Choose another -o"),
        ([old.path, raw[0]], {}, "stores or files, not both"),
        (build(raw, shards=2).path / "parts/1-of-2", {}, "Name the whole store"),
        (raw, {"corpus": "store"}, "reads only stores"),
        (old.path, {"where": "scor > 1"}, "has the key 'scor'"),
    ]:
        with pytest.raises(tokenmill.TokenmillError, match=message):
            build(inputs, **flags)


def test_a_dry_run(build, raw):
    old = build(raw)
    estimate = build(old.path, dry_run=True)
    assert estimate["covers"] == "estimate" and estimate["tokens"] == pytest.approx(old.statistics["tokens"], rel=0.5)
