"""The ready-made jobs, and the corpora that they read."""

import bz2
import json
import pickle
import random
import re
import statistics

import pytest
import sentencepiece
from helpers import EOT, documents, mindrecord_rows, random_texts, rejects, run, sample_file, tokens, write_jsonl
from tokenizers import Tokenizer

import tokenmill
from tokenmill.jobs.corpus_texts import read_texts
from tokenmill.jobs.train_tokenizer import TextSample
from tokenmill.workers.inputs.formats.lines import article_lines

STEM = "wikicorpus_en_one_article_per_line"


def doc(title, body):
    return f'<doc id="1" url="?curid=1" title="{title}">\n{title}\n\n{body}\n\n</doc>\n'


@pytest.mark.parametrize(("name", "kept", "empty"), [("doc", 6, 0), ("doc-empty", 54, 96), ("json", 5, 0)])
def test_wikiextractors_samples(build, small_pieces, name, kept, empty):
    path = sample_file(f"wikiextractor/{name}/wiki_00")
    if name == "json":
        articles = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    else:
        articles = re.findall(r"^<doc .*?>\n(.*?)^</doc>", path.read_text(), re.DOTALL | re.MULTILINE)
    expected = [" ".join(line.rstrip() for line in article.split("\n")[1:] if line.strip()) for article in articles]
    store = build(path.parent, corpus="wikiextractor", tokenize=False)
    assert tokens(store) == list(filter(None, expected))
    assert (len(store), store.statistics["rows"]["dropped"].get("empty", 0)) == (kept, empty)


def test_wikiextractors_oddities(build, tmp_path):
    (tmp_path / "in").mkdir()
    first = doc('Say "a>b"', " One.  \n\n</doc> is text\nTwo &amp; “three”.") + doc("Empty", "")
    (tmp_path / "in/wiki_00.bz2").write_bytes(bz2.compress(first.encode()))
    (tmp_path / "in/wiki_01").write_bytes(b"\xef\xbb\xbf" + doc("T", "T\nWindows.").replace("\n", "\r\n").encode())
    (tmp_path / "in/wiki_02").write_bytes(doc("Cut", "short")[:-8].encode() + b"\n" + doc("T", "Whole.").encode())
    write_jsonl(
        tmp_path / "in/wiki_03", [{"title": "T", "text": "T is new.\nNo title line."}, {"title": "T", "text": ""}]
    )
    store = build(tmp_path / "in", corpus="wikiextractor", tokenize=False, max_bad_rows=1)
    assert tokens(store) == [
        " One. </doc> is text Two &amp; “three”.",
        "T Windows.",
        "Whole.",
        "T is new. No title line.",
    ]
    assert [(row["file"], row["reason"], row["content"][-6:]) for row in rejects(store)] == [
        ("wiki_02", "invalid_article", "\nshort")
    ]


def test_articles_are_found_wherever_the_chunks_end():
    data = (doc("A", "a") * 3).encode()
    for size in range(1, 30):
        chunks = (data[start : start + size] for start in range(0, len(data), size))
        assert [line[:8] for line in b"".join(article_lines(chunks)).split(b"\n")] == [b"<doc id="] * 3


def advertisements():
    path = sample_file("advertisegen/dev.json")
    return path, [row["content"] + row["summary"] for row in map(json.loads, path.read_bytes().splitlines())]


def test_advertisegen(build, encode):
    path, expected = advertisements()
    assert tokens(build(path, corpus="advertisegen")) == list(map(encode, expected))


@pytest.mark.heavy
def test_text_to_mindrecord(tmp_path):
    (path, expected), model = advertisements(), sample_file("tokenizer/tokenizer.model")
    flags = ["--input_file_path", path, "--model_file", model, "--output_file", tmp_path / "new/out.mindrecord"]
    process = run("text-to-mindrecord", *flags, "--seq_length", 512, "--file_partition", 2, "--repeat", 3)
    processor = sentencepiece.SentencePieceProcessor(str(model))
    stream = [token for text in expected for token in processor.encode(text, add_bos=True)]
    blocks = [[*stream[start : start + 512], processor.unk_id()] for start in range(0, len(stream) - 511, 512)]
    found = mindrecord_rows(tmp_path / "new/out.mindrecord0")
    assert sorted(row["input_ids"] for row in found) == sorted(row["labels"] for row in found) == sorted(blocks)
    assert f"{len(stream) % 512} left over" in process.stderr and "change nothing" in process.stderr
    assert len(list((tmp_path / "new").iterdir())) == 4


@pytest.mark.heavy
def test_wiki_to_pickle(tmp_path, encode):
    articles = [
        text.replace("\n", "").strip() + " <|endoftext|>"[: n % 2 * 20]
        for n, text in enumerate(random_texts(60, max_words=9))
    ]
    (tmp_path / "AA").mkdir()
    (tmp_path / "AA/wiki_00").write_text("".join(doc("Title", article) for article in articles))
    flags = ["--input-file-path", tmp_path, "--output-file-path", tmp_path / "out", "--min-length", 13]
    process = run("wiki-to-pickle", *flags)
    assert (tmp_path / f"out/{STEM}.txt").read_text() == "".join(f"{article}\n\n" for article in articles)
    expected = [ids for ids in ([*encode(article), EOT] for article in articles) if len(ids) >= 13]
    found = pickle.loads((tmp_path / f"out/{STEM}.pkl").read_bytes())
    assert found != expected and sorted(found) == sorted(expected) and min(map(len, found)) == 13
    lengths = list(map(len, expected))
    assert (
        f"mean {statistics.mean(lengths):.1f}, median {statistics.median(lengths):.1f}, longest {max(lengths)}"
        in process.stdout
    )

    (tmp_path / f"out/{STEM}.txt").write_text("“An edited article”, and again an edited article.\n")
    assert "is read in place of" in run("wiki-to-pickle", *flags, "--use-bpe").stderr
    trained = Tokenizer.from_file(str(tmp_path / "out/gpt2-bpe-tokenizer.json"))
    (ids,) = pickle.loads((tmp_path / f"out/{STEM}.pkl").read_bytes())
    assert trained.decode(ids[:-1]) == " “An edited article”, and again an edited article."
    assert ids[-1] == trained.token_to_id("<|endoftext|>") == trained.get_vocab_size() - 1


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_trained_tokenizer_is_repeatable_and_works(build, tmp_path, name):
    source = write_jsonl(tmp_path / "rows.jsonl", documents([*random_texts(300), "x" * 9000 + " zebra" * 900]))
    for workers in (1, 2):
        flags = ["--vocab-size", 340, "--special-token", "<|tool|>", "--workers", workers]
        run("train-tokenizer", source, "-o", tmp_path / str(workers) / name, *flags)
    assert "would be overwritten" in run("train-tokenizer", source, "-o", source, status=2).stderr
    assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()
    tokenizer = tokenmill.load_tokenizer(tmp_path / "1" / name)
    assert (len(tokenizer), tokenizer.why_not_fast) == (340, None) and "<|tool|>" in tokenizer.reference.special_tokens
    assert len(tokenizer.encode("a" + " zebra" * 10)) < 15
    store = build(documents([text := "Unseen:  жук\n"]), tokenizer=tokenizer)
    assert tokenizer.DecodeIds(store.tokens(0)) == text
    assert tokenmill.export(store, tmp_path / "out", "flat", eos=True)["eos"] is not None


@pytest.mark.heavy
def test_the_sample_has_its_size_and_comes_from_all_over(tmp_path, small_pieces):
    def sampled(rows, seed=0, corpus="text"):
        sample = TextSample(1005, seed)
        read_texts([write_jsonl(tmp_path / "rows.jsonl", rows)], corpus, sample.offer, workers=2)
        return sample.texts().data.tobytes()

    rows = documents(f"{n:9} " for n in range(5000))
    text = sampled(rows)
    assert len(text) == 1005 and {int(word) // 500 for word in text[:1000].split()} == set(range(10))
    assert sampled(random.Random(0).sample(rows * 2, 10_000)) == text != sampled(rows, seed=1)
    assert "é b\n".encode() in sampled([{"key": ["é"], "content": ["b"]}], corpus="wikipedia-key")
