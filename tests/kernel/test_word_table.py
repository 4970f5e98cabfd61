"""The word table gives each word its own values, however it grows and whatever it has to forget."""

import random
from collections import Counter

import numpy as np
import pytest

from tokenmill.core.columns import column_of_texts
from tokenmill.workers.kernel import Encoder
from tokenmill.workers.kernel.tables import Model, Splitter, by_pair, trie_tables


def encoder_of(values_of):
    cuts = np.zeros((256, 256), bool)
    cuts[:, ord(" ")] = True
    settings = {"model": Model.ASK_PYTHON, "splitter": Splitter.BY_PAIRS}
    return Encoder(trie_tables({}) | {"cuts": by_pair(cuts)} | settings, bytes, values_of)


def values_of(word):
    """From none to thousands, and unlike any other word's."""
    return word * 4 * (word[-1] % 3) if len(word) % 7 else word[-4:] * [0, 1, 2, 3, 4, 8, 9, 1500][word[-1] % 8]


@pytest.mark.parametrize("distinct", [3, 20_000, pytest.param(1_500_000, marks=pytest.mark.heavy)])
def test_words_of_every_size(distinct):
    draw, encoder = random.Random(distinct), encoder_of(values_of)
    stems = [" " + filler * size for filler in "a\0" for size in (0, 1, 5, 8, 9, 10, 11, 20, 122, 123, 124, 300)]
    for _ in range(4 + distinct // 5000):
        words = [[f"{draw.choice(stems)}{draw.randrange(distinct)}" for _ in range(n)] for n in (0, 1, 50, 9000)]
        found = encoder.encode_batch(column_of_texts(list(map("".join, words))), False)
        assert list(map(bytes, found.items())) == [b"".join(values_of(w.encode()) for w in text) for text in words]


def test_a_word_is_worked_out_once():
    asked = Counter()
    encoder = encoder_of(lambda word: asked.update([word]) or values_of(word))
    for _ in range(2):
        encoder.encode(" mill wheel millwheel_of_many_bytes" * 5000, False)
    assert list(asked.values()) == [1, 1, 1]


def test_an_error_in_python_leaves_no_half_made_entry():
    errors = [KeyboardInterrupt()]

    def fails_once(word):
        if word == b" wheel" and errors:
            raise errors.pop()
        return values_of(word)

    encoder, words = encoder_of(fails_once), [b" mill", b" wheel", b" race"]
    with pytest.raises(KeyboardInterrupt):
        encoder.encode(b"".join(words).decode(), False)
    assert encoder.encode(b"".join(words[::-1]).decode(), False) == b"".join(map(values_of, words[::-1]))
