"""The kernel's cuts against the reference's. Ids could hide a wrong cut, so each word's only "id" here is its size."""

import itertools
import random
import sys
from unittest.mock import patch

import numpy as np
import pytest
from tokenizers import Regex
from tokenizers import pre_tokenizers as pre

from tokenmill.core.columns import column_of_texts
from tokenmill.workers import kernel
from tokenmill.workers.kernel import Encoder
from tokenmill.workers.kernel.tables import Model, Splitter, trie_tables
from tokenmill.workers.tokenizers import patterns
from tokenmill.workers.tokenizers.native.characters import character_classes

BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
REFERENCES = {
    "GPT_2": pre.ByteLevel(add_prefix_space=False),
    "GPT_2_AFTER_DIGITS": pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]),
    **{
        name: pre.Sequence([pre.Split(Regex(getattr(patterns, name)), "isolated"), BYTES])
        for name in ("LLAMA_3", "QWEN", "O200K", "TEKKEN")
    },
}
ASCII = [*"aAsStdmlLrevE", "the", "THE", "'", "'", "'s", "'ll", "'RE", *"019.,/-_\0\x1c\x7f", *"   \n\n\r\t\x0b"]
OTHERS = [*"éÉǅʰ中ſK\u0301\u0903٣½\x85\xa0\u2028\u3000🙂"]


def check(name, texts):
    tables = {"classes": character_classes()["classes"]} | trie_tables({})
    settings = {"model": Model.ASK_PYTHON, "splitter": Splitter[name]}
    encoder = Encoder(tables | settings, bytes, lambda word: np.int32(len(word)).tobytes())
    fastest = encoder.encode_batch(column_of_texts(texts), False)
    with patch.object(kernel, "ALLOWS_AVX2", False):
        assert all(map(np.array_equal, fastest, encoder.encode_batch(column_of_texts(texts), False)))
    for text, sizes in zip(texts, fastest.items(), strict=True):
        assert sizes.tolist() == [len(word) for word, _ in REFERENCES[name].pre_tokenize_str(text)], text


def random_texts(count, seed):
    """Each text has a few kinds of parts, some in long runs, so that rare neighbours meet at a window's edge."""
    draw = random.Random(seed)
    for _ in range(count):
        parts = draw.sample(ASCII, draw.randint(2, 12)) + draw.sample(OTHERS, draw.choice([0, 0, 1, 4]))
        yield "".join(draw.choice(parts) * draw.choice([1] * 30 + [2, 3, 7, 70]) for _ in range(draw.randint(0, 90)))


@pytest.mark.parametrize("count", [1000, pytest.param(12_000, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("name", REFERENCES)
def test_random_texts(name, count):
    check(name, list(random_texts(count, seed=count)))


@pytest.mark.heavy
@pytest.mark.parametrize("name", REFERENCES)
def test_all_short_texts_at_the_start_and_across_the_edge_of_a_window(name):
    texts = list(map("".join, itertools.product("sA'1/ \t\n中", repeat=5)))
    check(name, texts + ["." * (59 + number % 5) + text + "l" * (number % 2) for number, text in enumerate(texts)])


@pytest.mark.parametrize("step", [499, pytest.param(1, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("name", REFERENCES)
def test_every_code_point(name, step):
    points = [*range(0x250), *range(0x250, 0xD800, step), *range(0xE000, sys.maxunicode + 1, step)]
    refused = character_classes()["late_digits"] if name == "GPT_2_AFTER_DIGITS" else ""
    contexts = [f"a{c}B'{c}a  {c}1{c}." if c < "\U00020000" else f"a{c}1" for c in map(chr, points) if c not in refused]
    check(name, ["".join(contexts[start : start + 64]) for start in range(0, len(contexts), 64)])
