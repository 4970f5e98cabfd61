"""What `process_sample` returns, whether it has been encoded yet or not."""

import copy
import hashlib
import io
import pickle
import weakref
from array import array
from collections.abc import MutableSequence
from types import SimpleNamespace

import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from tokenmill.corpora import PromptReader
from tokenmill.workers.tokenizers.deferred_ids import DeferredIds
from tokenmill.workers.tokenizers.ids import TokenIds

ID_LISTS = st.lists(st.integers(-100, 2**31 - 1), max_size=8)


def deferred(ids):
    return DeferredIds("text", SimpleNamespace(encode=lambda text: TokenIds.of(ids)), None)


@pytest.mark.parametrize("make", [TokenIds.of, deferred])
@given(ID_LISTS, ID_LISTS, st.slices(8))
def test_they_behave_as_a_list_does(make, first, second, part):
    ids = make(first)
    assert ids == first and first == ids and (ids != second) == (first != second)
    assert ids + second == first + second
    assert second + ids == second + first
    assert make(first) + make(second) == first + second
    assert sum([ids, ids], []) == ids * 2 == 2 * ids == first * 2
    assert ids[part] + [1] == first[part] + [1]
    assert list(ids) == np.array(ids).tolist() == first
    assert copy.copy(ids) == copy.deepcopy(ids) == pickle.loads(pickle.dumps(ids)) == first
    assert isinstance(ids, MutableSequence) and not isinstance(ids, list)

    expected = list(first)
    for sequence in (ids, expected):
        sequence[1:2] = second
        sequence += second
        sequence.insert(0, 7)
        sequence.extend(iter(second))
        sequence.sort(reverse=True)
        sequence.pop()
    assert ids == expected and repr(ids) == repr(expected)


@pytest.mark.parametrize("make", [TokenIds.of, deferred])
def test_adding_them_in_place_changes_the_list_or_array(make):
    def add(sample):
        sample += make([2, 3])

    for sample in ([1], array("i", [1]), make([1])):
        add(sample)
        assert list(sample) == [1, 2, 3]


def extended(target, ids):
    target.extend(ids)
    return target


def matched(ids):
    match ids:
        case [first, *_]:
            return first


USES = {
    "truth": bool,
    "contains": lambda ids: 995 in ids,
    "reversed": lambda ids: list(reversed(ids)),
    "methods": lambda ids: (ids.index(995), ids.count(995), ids.tolist(), ids.tobytes(), ids.typecode, ids.itemsize),
    "text": lambda ids: (ids.text, (ids + [0]).text, ([0] + ids).text, copy.copy(ids).text),
    "format": lambda ids: f"{ids} {ids!r}",
    "order": lambda ids: (ids < array("i", [99_999]), ids >= array("i")),
    "isinstance": lambda ids: (isinstance(ids, array), isinstance(ids, list)),
    "match": matched,
    "weak reference": lambda ids: weakref.ref(ids)() is ids,
    "numpy": lambda ids: (np.asarray(ids).dtype, np.array([ids, ids]).tolist(), np.concatenate([ids, [1]]).tolist()),
    "frombuffer": lambda ids: np.frombuffer(ids, np.int32).tolist(),
    "memoryview": lambda ids: memoryview(ids).tolist(),
    "bytes": lambda ids: (bytes(ids), b"".join([ids]), hashlib.md5(ids).digest(), io.BytesIO().write(ids)),
    "array": lambda ids: array("i", ids),
    "array.extend": lambda ids: extended(array("i", [1]), ids),
    "array +": lambda ids: list(array("i", [1]) + ids),
    "array ==": lambda ids: array("i", [15496, 995]) == ids,
    "pickle": lambda ids: (lambda twin: (twin, twin.text))(pickle.loads(pickle.dumps(ids))),
}


@pytest.mark.parametrize("use", USES)
def test_any_first_use_of_deferred_ids_finds_them_encoded(use, gpt2):
    ids = PromptReader.process_sample("Hello world", gpt2, True)
    assert USES[use](ids) == USES[use](TokenIds.of([15496, 995], "Hello world"))


def test_deferred_ids_compare_with_each_other():
    assert deferred([1, 2]) == deferred([1, 2]) != deferred([1])


def test_a_change_to_deferred_ids_is_stored(build, encode):
    class Changing(PromptReader):
        def process_line(self, data, tokenizer, tokenize):
            ids = self.process_sample("a b", tokenizer, tokenize)
            ids.append(7) if data else np.frombuffer(ids, np.int32).fill(7)
            return [[]], [ids]

    assert [sample["tokens"] for sample in build([1, 0], corpus=Changing)] == [[*encode("a b"), 7], [7, 7]]


def test_ids_of_another_tokenizer_or_another_class_are_made_as_those_would(build, encode, sentencepiece_model):
    other = tokenmill.load_tokenizer(sentencepiece_model)

    class Borrowing(PromptReader):
        reserve_punct = True

        def process_line(self, data, tokenizer, tokenize):
            return [PromptReader.process_sample(data, tokenizer, True)], [self.process_sample(data, other, True)]

    reference = sentencepiece.SentencePieceProcessor(str(sentencepiece_model))
    assert build(["“mill”"], corpus=Borrowing)[0]["tokens"] == encode('"mill"') + reference.encode("“mill”")


def test_the_text_follows_sums_and_is_forgotten_when_it_no_longer_fits():
    question, answer = TokenIds.of([1, 2, 3], "Why? "), TokenIds.of([4, 5, 6], "So.")
    assert ([0] + question + answer + [9]).text == "Why? So."
    assert question[:].text == "Why? "
    assert not TokenIds.of(range(9), "long")[:5].knows_its_text
    assert not (question + [7, 8, 9] + answer).knows_its_text


def test_repeating_them_in_place_repeats_their_text():
    ids = deferred([1])
    ids *= 2
    assert ids == [1, 1] and ids.text == "texttext"
