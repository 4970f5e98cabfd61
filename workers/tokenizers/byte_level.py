"""Restates BPE over characters with byte fallback, as Llama 2 and Mistral have it, as BPE over bytes.

Merges that put each known character together come first, and the model's own follow.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenmill.core.options import JsonObject

_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# The characters that a tokenizer.json writes for the other bytes.
_STAND_INS = {byte: 0x100 + n for n, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTED)))}

_RUN = r"(?:[A-Za-z]+|[\x00-\x09\x0b-\x1f!-@\[-`{-\x7f]+)"
_WIDE = r"[^\x00-\x7f]+"
# Whether one of these cuts between two characters depends on those two alone. So where every token is one match,
# no merge is lost. The finer the cuts, the more often the engine finds a word in its cache.
_SPLITS = [f" *(?:{_RUN}|{_WIDE}{_RUN}?)(?:{_WIDE}{_RUN}?)*| +|\n", " *[^ ]+| +"]


class CharacterBPE(NamedTuple):
    """A BPE model over characters, with spaces in place of the space symbol. `atoms` are matched before any merge."""

    tokens: Mapping[str, int]
    merges: Sequence[tuple[str, str]]
    atoms: Mapping[str, int]
    byte_ids: Sequence[int]
    vocab_size: int


class ByteLevelBPE(NamedTuple):
    """A BPE model over bytes. Each id from `vocab_size` on starts an unknown character, and has its `fallbacks`."""

    definition: str
    vocab_size: int
    fallbacks: list[list[int]]


def over_bytes(model: CharacterBPE) -> ByteLevelBPE:
    split = next((split for split in _SPLITS if all(map(re.compile(split).fullmatch, model.tokens))), None)
    if split is None:
        raise ValueError("its tokens reach across words")
    names = {token: as_characters(token.encode()) for token in model.tokens}
    vocabulary = {as_characters(bytes([byte])): token_id for byte, token_id in enumerate(model.byte_ids)}
    vocabulary.update({names[token]: token_id for token, token_id in model.tokens.items()})
    characters = sorted(map(str.encode, set("".join(model.tokens))))
    starts = dict.fromkeys(character[:end] for end in (2, 3, 4) for character in characters if len(character) >= end)
    partial = [start for start in starts if as_characters(start) not in vocabulary]
    vocabulary.update({as_characters(start): model.vocab_size + n for n, start in enumerate(partial)})
    # The engine wants a token for every id. No text has the byte that these begin with.
    unused = set(range(model.vocab_size)).difference(vocabulary.values())
    vocabulary.update({as_characters(b"\xff%d" % token_id): token_id for token_id in sorted(unused)})

    merges = [f"{as_characters(start[:-1])} {as_characters(start[-1:])}" for start in starts]
    merges += [f"{names[left]} {names[right]}" for left, right in model.merges]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    definition = {
        "added_tokens": [{"id": token_id, "content": atom, **flags} for atom, token_id in model.atoms.items()],
        "pre_tokenizer": split_steps(split),
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    fallbacks = [[model.byte_ids[byte] for byte in start] for start in partial]
    return ByteLevelBPE(json.dumps(definition, ensure_ascii=False), model.vocab_size, fallbacks)


def split_steps(pattern: str) -> JsonObject:
    """Return the pre-tokenizer that gives the bytes of each match of a pattern."""
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
    ]
    return {"type": "Sequence", "pretokenizers": steps}


def as_characters(data: bytes) -> str:
    """Return bytes as a `tokenizer.json` writes them."""
    return data.decode("latin-1").translate(_STAND_INS)
