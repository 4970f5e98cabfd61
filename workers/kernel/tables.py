"""Makes the tables that `vocabulary.h` reads. The constants here are that file's, and are explained there."""

from collections.abc import Mapping, Sequence
from enum import IntEnum, IntFlag

import numpy as np
from numpy.typing import ArrayLike, NDArray

Tables = dict[str, np.ndarray]
Merges = Sequence[Sequence[tuple[str, str]]]  # for each rank, the pairs that merge into its token

ID_BITS, VALUE_BITS = 21, 22
NO_ID, NO_VALUE = (1 << ID_BITS) - 1, (1 << VALUE_BITS) - 1
IS_SPECIAL, IS_DOUBTFUL = 1 << ID_BITS, 2 << ID_BITS

Root = IntEnum("Root", "RAW_ADDED_TOKENS NORMALIZED_ADDED_TOKENS SPECIAL_TOKENS WORD_TOKENS SUFFIX_TOKENS", start=0)
CharacterClass = IntFlag("CharacterClass", "LETTER NUMBER WHITESPACE NEWLINE SYMBOL UPPER LOWER CHANGES")
Splitter = IntEnum("Splitter", "BY_PAIRS GPT_2 GPT_2_AFTER_DIGITS LLAMA_3 QWEN O200K TEKKEN", start=0)
Model = IntEnum("Model", "BYTE_BPE CHARACTER_BPE WORD_PIECE UNIGRAM ASK_PYTHON", start=0)
SpaceRule = IntEnum("SpaceRule", "NEVER IF_FIRST_AND_MISSING IF_MISSING ALWAYS", start=0)
Normalizing = IntEnum("Normalizing", "NO_SEGMENT THOSE_THAT_CHANGE EVERY_SEGMENT", start=0)

_FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F
_EMPTY = np.uint64(2**64 - 1)
_PAIRS_PER_BUCKET, _SLOTS_PER_PAIR = 3, 1.25


def pair_table(name: str, lefts: ArrayLike, rights: ArrayLike, values: ArrayLike) -> Tables:
    """Return the seeds and the slots that map each pair to its value. No pair may come twice."""
    left, right, value = (np.asarray(numbers, np.uint64) for numbers in (lefts, rights, values))
    if max(left.max(initial=0), right.max(initial=0)) >= NO_ID or value.max(initial=0) >= NO_VALUE:
        raise ValueError("it has too many tokens")
    entries = (left << np.uint64(ID_BITS) | right) << np.uint64(VALUE_BITS) | value
    seeds = np.zeros(len(entries) // _PAIRS_PER_BUCKET + 1, np.uint16)
    slots = np.full(int(len(entries) * _SLOTS_PER_PAIR) + 16, _EMPTY)
    buckets = _scaled(_hashes(entries), len(seeds))
    order = buckets.argsort()
    sizes = np.bincount(buckets)[buckets[order]]
    for size in np.unique(sizes)[::-1]:  # the largest buckets first, while there is most room
        members = order[sizes == size].reshape(-1, size)
        seeds[buckets[members[:, 0]]] = _place(entries[members], slots)
    return {f"{name}_seeds": seeds, f"{name}_slots": slots}


def _place(buckets: NDArray[np.uint64], slots: NDArray[np.uint64]) -> NDArray[np.uint16]:
    """Put each row of entries into the slots, with the first seed that finds them all room. Return those seeds."""
    seeds, waiting = np.zeros(len(buckets), np.uint16), np.arange(len(buckets))
    for seed in range(1 << 16):
        entries = buckets[waiting]
        places = _scaled(
            (_hashes(entries) ^ np.uint64(seed * _FIRST_FACTOR % 2**64)) * np.uint64(_SECOND_FACTOR), len(slots)
        )
        are_free = (slots[places] == _EMPTY).all(axis=1)
        slots[places[are_free]] = entries[are_free]
        have_won = (slots[places] == entries).all(axis=1)
        slots[places[are_free]] = _EMPTY
        slots[places[have_won]] = entries[have_won]
        seeds[waiting] = seed
        if not len(waiting := waiting[~have_won]):
            return seeds
    raise ValueError("its tokens do not fit in a table")


def _hashes(entries: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return (entries >> np.uint64(VALUE_BITS)) * np.uint64(_FIRST_FACTOR)


def _scaled(hashes: NDArray[np.uint64], count: int) -> NDArray[np.intp]:
    return ((hashes >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)).astype(np.intp)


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
    return pair_table("child", edges >> 8, edges & 0xFF, list(children.values())) | {"tokens": by_node}


def merge_tables(ids: Mapping[str, int], merges: Merges, byte_ids: Sequence[int]) -> Tables:
    """Return the tables of BPE, given each token's id and each byte's."""
    ranks = {(ids[left], ids[right]): rank for rank, pairs in enumerate(merges) for left, right in pairs}
    lefts, rights = np.array(list(ranks), np.int64).reshape(-1, 2).T
    byte_pair_ranks = [[ranks.get((left, right), NO_VALUE) for right in byte_ids] for left in byte_ids]
    return pair_table("rank", lefts, rights, list(ranks.values())) | {
        "merged_ids": np.array([ids["".join(pairs[0])] for pairs in merges], np.uint32),
        "byte_ids": np.array(byte_ids, np.uint32),
        "byte_pair_ranks": by_pair(np.array(byte_pair_ranks, np.uint32)),
    }


def by_pair(matrix: np.ndarray) -> np.ndarray:
    """Lay out `matrix[first, second]` so that two bytes, read as a little-endian number, are the index."""
    return matrix.T.ravel()
