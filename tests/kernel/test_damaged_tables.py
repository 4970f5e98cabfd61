"""Damaged tables and bytes give wrong ids or an error, and never a crash. The sanitizers judge the rest."""

import random
from contextlib import suppress

import numpy as np
import pytest
from helpers import BERT, T5, mostly_heavy, random_texts

import tokenmill
from tokenmill.core.columns import UTF8, Column
from tokenmill.workers.kernel import Embedder, Encoder
from tokenmill.workers.kernel.tables import Splitter
from tokenmill.workers.tokenizers.native.characters import character_classes
from tokenmill.workers.tokenizers.native.engine import prepare

TEXTS = [text.encode() for text in [*random_texts(30), "a" * 400, "<|endoftext|>[SEP]</s>"]]


def damaged(table, draw):
    """Returns a copy, so that AddressSanitizer knows where it ends."""
    data = np.frombuffer(table.tobytes(), np.uint8).copy()
    match draw.integers(6):
        case 0:
            return data[: draw.integers(len(data) + 1)].copy()
        case 1:
            return data[: table.itemsize * draw.integers(9)].copy()
        case 2:
            data[:] = draw.choice([0, 0xFF, 1])
        case _:  # mostly the low bytes of an item, which leaves its pair to be found with another value
            step = draw.choice([1, table.itemsize, table.itemsize])
            part = data[draw.integers(3) :: step]
            part[:] = np.where(draw.random(len(part)) < draw.random(), draw.integers(256, size=len(part)), part)
    return data


def damaged_texts(draw):
    noise = [bytes(draw.choices(b"a \xff\xf4\xe4\xc3\x80\xbf\0'\n", k=draw.randint(0, 70))) for _ in range(20)]
    texts = Column.of([*TEXTS, *noise], UTF8)
    return Column(texts.data.copy(), texts.lengths)


@pytest.mark.usefixtures("each_cpu")
@pytest.mark.parametrize("name", mostly_heavy(["SentencePiece", "gpt2", BERT, T5]))
def test_damaged_tables_and_settings(name, sentencepiece_model):
    path = sentencepiece_model if name == "SentencePiece" else name
    settings = {"splitter": Splitter.BY_PAIRS} | prepare(tokenmill.load_tokenizer(path, engine="reference").reference)
    whole = {name: settings.pop(name) for name, value in list(settings.items()) if isinstance(value, np.ndarray)}
    whole["classes"] = character_classes()["classes"]
    draw, numbers, runs = random.Random(0), np.random.default_rng(0), 0
    for _ in range(200):
        tables = whole | {name: damaged(whole[name], numbers) for name in draw.sample(sorted(whole), 2)}
        changed = {draw.choice(["model", "splitter", "space_rule", "normalizing", "unknown_id"]): draw.randint(-1, 8)}
        with suppress(ValueError):
            encoder = Encoder(tables | settings | changed, lambda text: text[::-1], lambda word: word[1:])
            ids = encoder.encode_batch(texts := damaged_texts(draw), draw.random() < 0.5)
            assert ids.lengths.sum() == len(ids.data) and len(encoder.count_special_strings(texts)) == len(ids.lengths)
            runs += 1
    assert runs > 40


def test_a_damaged_classifier():
    draw, numbers = random.Random(0), np.random.default_rng(0)
    entries = Column.of([b"</s>", b"the", b"", b"the", b"__label__a"], UTF8)
    for _ in range(200):
        word_count, dimension, buckets, *limits = (draw.choice([1, 2, 3, 5, 300]) for _ in range(6))
        kept = numbers.integers(-(2**31), 2**31, draw.choice([0, buckets]), np.int32) >> draw.randrange(32)
        rows = numbers.integers(256, size=draw.randrange(500), dtype=np.uint8)
        embedder = Embedder(entries, word_count, rows, dimension, kept, buckets, *limits)
        assert embedder.embed(texts := damaged_texts(draw), draw.choice([None, 3])).shape == (
            len(texts.lengths),
            dimension,
        )


@pytest.mark.parametrize("lengths", [[2], [4], [-1, 4], [2**62, 2**62, 2**62, 2**62, 3], np.array([3], np.int32)])
def test_lengths_that_do_not_fit_their_bytes_are_refused(lengths, gpt2):
    with pytest.raises(ValueError, match="column"):
        gpt2.engine.kernel.encode_batch(Column(np.frombuffer(b"abc", UTF8), np.array(lengths)), False)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: b"", lambda data: data[:999] + b"?" + data[1000:]]
)
def test_a_damaged_cache_is_made_again(damage, sentencepiece_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    tokenmill.load_tokenizer(sentencepiece_model)
    files = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    for path, contents in files.items():
        path.write_bytes(damage(contents))
    assert tokenmill.load_tokenizer(sentencepiece_model).engine.name == "kernel"
    assert {path: path.read_bytes() for path in files} == files
