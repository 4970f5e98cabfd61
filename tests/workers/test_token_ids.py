import copy
import pickle
from collections.abc import MutableSequence

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.workers.tokenizers.ids import TokenIds

ID_LISTS = st.lists(st.integers(-100, 2**31 - 1), max_size=8)


@given(ID_LISTS, ID_LISTS, st.slices(8))
def test_they_behave_as_a_list_does(first, second, part):
    ids = TokenIds.of(first)
    assert ids == first and first == ids and (ids != second) == (first != second)
    assert ids + second == first + second
    assert second + ids == second + first
    assert ids + TokenIds.of(second) == first + second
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


def test_adding_them_to_a_list_in_place_changes_that_list():
    def add(sample):
        sample += TokenIds.of([2, 3])

    sample = [1]
    add(sample)
    assert type(sample) is list and sample == [1, 2, 3]


def test_the_text_follows_sums_and_is_forgotten_when_it_no_longer_fits():
    question, answer = TokenIds.of([1, 2, 3], "Why? "), TokenIds.of([4, 5, 6], "So.")
    assert ([0] + question + answer + [9]).text == "Why? So."
    assert question[:].text == "Why? "
    assert not TokenIds.of(range(9), "long")[:5].knows_its_text
    assert not (question + [7, 8, 9] + answer).knows_its_text
