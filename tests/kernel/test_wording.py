"""Folded words and their n-grams, against Python's own Unicode functions and sets."""

import random
import re
import sys
import unicodedata

import numpy as np
import pytest

from tokenmill.core.columns import UTF8, Column, column_of_texts
from tokenmill.curation.words import folding
from tokenmill.workers.kernel.wording import Decoder, Phrases, band_keys, similarities

PIECES = [
    *"ab Z9_-'.\n",
    "Straße",
    "ǅ",
    "ﬁ",
    "Ａ",
    "é",
    "e\u0301",
    "\u0323",
    "ΟΔΟΣ",
    "한글",
    "हिंदी",
    "™",
    "🙂",
    "x" * 70,
]


def folded(texts):
    return [bytes(each).decode().split() for each in folding().folded(column_of_texts(texts)).items()]


def by_the_rule(text):
    """For scripts with spaces."""
    text = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text).casefold())
    kinds = "".join(unicodedata.category(each)[0] for each in text)
    return [text[match.start() : match.end()] for match in re.finditer("[LN][LNM]*", kinds)]


def hashes(lists):
    return folding().words(column_of_texts([" ".join(map(str, each)) for each in lists]))


def test_words_and_their_hashes_and_starts(each_cpu):
    draw = random.Random(0)
    texts = ["".join(draw.choices(PIECES, k=draw.randrange(60))) for _ in range(500)]
    expected, column = list(map(by_the_rule, texts)), column_of_texts(texts)
    words, starts = folding().words(column), folding().word_starts(column)
    assert folded(texts) == expected and words.lengths.tolist() == starts.lengths.tolist() == list(map(len, expected))
    pairs = set(zip((word for each in expected for word in each), words.data.tolist(), strict=True))
    assert len(pairs) == len({word for word, _ in pairs}) == len({number for _, number in pairs})
    assert all(word[0].isdigit() == number % 2 for word, number in pairs)
    for text, own, words in zip(texts, starts.items(), expected, strict=True):
        assert [by_the_rule(text.encode()[start:].decode())[0] for start in own[:3]] == words[:3]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("磨坊的wheel，转3圈", "磨 坊 的 wheel 转 3 圈"),
        ("ｶﾞが\u304b\u3099a", "\u30ab\u3099 \u304b\u3099 \u304b\u3099 a"),
        ("กังหัน ๑๒", "กั ง หั น 12"),
        ("mill\u00adstone\u200bwheel ≠ \u0301 葛\ufe00", "millstone wheel 葛"),
    ],
)
def test_scripts_without_spaces_and_what_is_invisible(text, words):
    assert folded([text]) == [words.split()]


@pytest.mark.heavy
def test_every_character_folds_as_its_normal_forms_and_its_other_case_do():
    characters = [f"a{chr(each)}b" for each in range(sys.maxunicode + 1) if not 0xD800 <= each < 0xE000]
    expected = folded(characters)
    for form in ("NFKC", "NFD"):
        assert folded([unicodedata.normalize(form, each) for each in characters]) == expected
    assert folded(list(map(str.casefold, characters))) == expected


def test_any_bytes_and_any_ids(each_cpu):
    draw = random.Random(1)
    spellings = [draw.randbytes(draw.choice([0, 1, 2, 16, 17, 40])) for _ in range(50)]
    lists = [draw.choices(range(-2, 53), k=draw.randrange(30)) for _ in range(300)]
    texts = Decoder(Column.of(spellings, UTF8)).decode(
        Column.of([np.array(each, np.int32) for each in lists], np.int32)
    )
    assert list(texts.items()) == [b"".join(spellings[n] if 0 <= n < 50 else b" " for n in each) for each in lists]
    assert folding().words(texts).lengths.tolist() == folding().word_starts(texts).lengths.tolist()


@pytest.mark.parametrize("lengths", [[1], [5], [2, 3, 7]])
def test_every_occurrence_of_a_phrase(lengths, each_cpu):
    draw = random.Random(2)
    source, texts = draw.choices("abc", k=60), [draw.choices("abcd", k=draw.randrange(200)) for _ in range(40)]
    starts = np.array(draw.choices(range(50), k=20))
    stops = starts + draw.choices(lengths, k=20)
    phrases = Phrases(hashes([source]).data, starts, stops)
    expected, first = set(), 0
    for text in texts:
        for start, stop, number in zip(starts, stops, phrases.numbers, strict=True):
            places = (at for at in range(len(text)) if text[at : at + stop - start] == source[start:stop])
            expected |= {(first + at, number) for at in places}
        first += len(text)
    assert sorted(zip(*phrases.find(hashes(texts)), strict=True)) == sorted(expected) != []


def test_jaccard_similarity():
    def shingles(words):
        return {tuple(words[at : at + 5]) for at in range(max(len(words) - 4, 1))}

    draw = random.Random(3)
    ones, others = ([draw.choices("ab", k=draw.randint(1, 40)) for _ in range(500)] for _ in range(2))
    pairs = zip(map(shingles, ones), map(shingles, others), strict=True)
    assert similarities(hashes(ones), hashes(others)).tolist() == [len(a & b) / len(a | b) for a, b in pairs]


@pytest.mark.parametrize(("rows", "shift"), [(1, 30), (4, 10), (8, 5)])
def test_a_band_agrees_as_often_as_it_should(rows, shift, each_cpu):
    ones, others = (hashes(range(n * 200 + at, n * 200 + at + 99) for n in range(1000)) for at in (0, shift))
    agrees, chance = band_keys(ones, rows) == band_keys(others, rows), ((95 - shift) / (95 + shift)) ** rows
    assert agrees.mean() == pytest.approx(chance, abs=0.02)
    assert agrees.sum(axis=1).var() == pytest.approx(16 * chance * (1 - chance), rel=0.2)  # the bands are independent
