"""Makes the tables that `vocabulary.h` reads. The constants here are that file's, and are explained there."""

from collections.abc import Mapping, Sequence
from enum import IntEnum, IntFlag

import numpy as np
from numpy.typing import ArrayLike, NDArray

Tables = dict[str, np.ndarray]

ID_BITS, VALUE_BITS = 21, 22
NO_ID, NO_VALUE = (1 << ID_BITS) - 1, (1 << VALUE_BITS) - 1
IS_SPECIAL, IS_DOUBTFUL = 1 << ID_BITS, 2 << ID_BITS

Root = IntEnum("Root", "RAW_ADDED_TOKENS NORMALIZED_ADDED_TOKENS SPECIAL_TOKENS WORD_TOKENS SUFFIX_TOKENS", start=0)
CharacterClass = IntFlag("CharacterClass", "LETTER NUMBER WHITESPACE NEWLINE SYMBOL UPPER LOWER CHANGES")
Splitter = IntEnum("Splitter", "BY_PAIRS GPT_2 GPT_2_AFTER_DIGITS LLAMA_3 QWEN O200K TEKKEN", start=0)
Model = IntEnum("Model", "BYTE_BPE CHARACTER_BPE WORD_PIECE UNIGRAM ASK_PYTHON", start=0)
SpaceRule = IntEnum("SpaceRule", "NEVER IF_FIRST_AND_MISSING IF_MISSING ALWAYS", start=0)
Normalizing = IntEnum("Normalizing", "NO_SEGMENT THOSE_THAT_CHANGE EVERY_SEGMENT", start=0)

_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
_EMPTY = np.uint64(2**64 - 1)
_MAX_ROUNDS = 400


def pair_table(lefts: ArrayLike, rights: ArrayLike, values: ArrayLike) -> NDArray[np.uint64]:
    """Return the slots that map each pair to its value. No pair may come twice."""
    left, right, value = (np.asarray(numbers, np.uint64) for numbers in (lefts, rights, values))
    if max(left.max(initial=0), right.max(initial=0)) >= NO_ID or value.max(initial=0) >= NO_VALUE:
        raise ValueError("it has too many tokens")
    entries = (left << np.uint64(ID_BITS) | right) << np.uint64(VALUE_BITS) | value
    half = len(entries)
    while True:  # cuckoo hashing nearly always succeeds once less than half of the slots are taken
        half += half // 8 + 1
        if (slots := _placed(entries, half)) is not None:
            return slots


def _placed(entries: NDArray[np.uint64], half: int) -> NDArray[np.uint64] | None:
    """Put all waiting entries in one half, and let those that are pushed out try the other."""
    halves, word = np.full((2, half), _EMPTY), np.uint64(32)
    for attempt in range(_MAX_ROUNDS):
        slots, hashes = halves[attempt % 2], (entries >> np.uint64(VALUE_BITS)) * _MULTIPLIERS[attempt % 2]
        places = (hashes >> word) * np.uint64(half) >> word
        earlier = slots[places]
        slots[places] = entries
        has_won = slots[places] == entries
        entries = np.concatenate([entries[~has_won], earlier[has_won & (earlier != _EMPTY)]])
        if not len(entries):
            return halves.ravel()
    return None


def trie_tables(tokens_by_root: Mapping[Root, Mapping[bytes, int]]) -> Tables:
    children: dict[int, int] = {}  # by a node's number and then a byte
    ends: dict[int, int] = {}
    for root, tokens in tokens_by_root.items():
        for spelling, token in tokens.items():
            node = int(root)
            for byte in spelling:
                node = children.setdefault(node << 8 | byte, len(Root) + len(children))
            ends[node] = token
    by_node = np.full(len(Root) + len(children), NO_ID, np.uint32)
    by_node[list(ends)] = list(ends.values())
    edges = np.fromiter(children, np.int64, len(children))
    if len(by_node) > NO_ID:
        raise ValueError("it has too many tokens")
    return {"children": pair_table(edges >> 8, edges & 0xFF, list(children.values())), "tokens": by_node}


def merge_tables(ranks: Mapping[tuple[int, int], int], merged_ids: Sequence[int], byte_ids: Sequence[int]) -> Tables:
    """Return the tables of BPE, given each pair of ids' rank, each rank's merged id, and each byte's id."""
    lefts, rights = np.array(list(ranks), np.int64).reshape(-1, 2).T
    byte_pair_ranks = [[ranks.get((left, right), NO_VALUE) for right in byte_ids] for left in byte_ids]
    return {
        "ranks": pair_table(lefts, rights, list(ranks.values())),
        "merged_ids": np.array(merged_ids, np.uint32),
        "byte_ids": np.array(byte_ids, np.uint32),
        "byte_pair_ranks": by_pair(np.array(byte_pair_ranks, np.uint32)),
    }


def by_pair(matrix: np.ndarray) -> np.ndarray:
    """Lay out `matrix[first, second]` so that two bytes, read as a little-endian number, are the index."""
    return matrix.T.ravel()
