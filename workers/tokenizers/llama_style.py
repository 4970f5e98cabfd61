"""Runs Llama-style BPE on the byte-level engine, from a SentencePiece model or from its `tokenizer.json`.

Its BPE over characters is restated over bytes: merges that put each character together come before the model's own.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.columns import Column, lengths_of
from tokenmill.core.options import JsonObject
from tokenmill.workers.tokenizers import head_start
from tokenmill.workers.tokenizers.engine import Engine
from tokenmill.workers.tokenizers.fast import Fastokens
from tokenmill.workers.tokenizers.references import SentencePieceReference, TokenizersReference, pattern_of
from tokenmill.workers.tokenizers.resolved import CacheEntry

BPE = 2
NORMAL, USER_DEFINED, UNUSED, BYTE = 1, 4, 5, 6

# For each message of sentencepiece_model.proto, some of its fields: number, type and default.
_MESSAGES: dict[str, dict[str, tuple[int, str, str | None]]] = {
    "Model": {
        "pieces": (1, "Piece", None),
        "trainer_spec": (2, "Trainer", None),
        "normalizer_spec": (3, "Normalizer", None),
    },
    "Piece": {"piece": (1, "string", None), "score": (2, "float", None), "type": (3, "int32", str(NORMAL))},
    "Trainer": {
        "model_type": (3, "int32", "1"),
        "treat_whitespace_as_suffix": (24, "bool", None),
        "byte_fallback": (35, "bool", None),
    },
    "Normalizer": {
        "precompiled_charsmap": (2, "bytes", None),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
        "escape_whitespaces": (5, "bool", "true"),
    },
}

_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# The characters that a tokenizer.json writes for the other bytes.
_STAND_INS = {byte: 0x100 + n for n, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTED)))}

_RUN = r"(?:[A-Za-z]+|[\x00-\x09\x0b-\x1f!-@\[-`{-\x7f]+)"
_WIDE = r"[^\x00-\x7f]+"
# Whether one of these cuts between two characters depends on those two alone. So where every token is one match,
# no merge is lost. The finer the cuts, the more often the engine finds a word in its cache.
_SPLITS = [f" *(?:{_RUN}|{_WIDE}{_RUN}?)(?:{_WIDE}{_RUN}?)*| +|\n", " *[^ ]+| +"]

_SPACE_SYMBOL = "\u2581"
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_SYMBOL}
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE_SYMBOL}


def _parse_model(model: bytes) -> Any:
    """Read the fields that we need. The library's own module demands a newer protobuf than trainers have."""
    from google.protobuf import descriptor_pb2, message_factory

    schema = descriptor_pb2.FileDescriptorProto(name="model.proto")
    for message, fields in _MESSAGES.items():
        declared = schema.message_type.add(name=message).field
        for name, (number, kind, default) in fields.items():
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if name == "pieces" else "LABEL_OPTIONAL"
            declared.add(name=name, number=number, label=label, default_value=default, **typed)
    return message_factory.GetMessages([schema])["Model"].FromString(model)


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


class LlamaStyle(Engine):
    """The engine for Llama-style BPE. It refuses a text with an added token, after which encoding starts anew."""

    name = Fastokens.name
    chars_per_call = Fastokens.chars_per_call

    def __init__(
        self, model: ByteLevelBPE, normalize: Callable[[str], str], matched_tokens: Callable[[bool], list[str]]
    ) -> None:
        self._engine = Fastokens(head_start.loading(model.definition).result(), knows_all_characters=True)
        self._vocab_size, self._fallbacks = model.vocab_size, model.fallbacks
        self._normalize = normalize
        matched = (list(map(_with_spaces, matched_tokens(parse_special))) for parse_special in (False, True))
        self._refused = [tokens and pattern_of(tokens) for tokens in matched]

    def encode(self, text: str, parse_special: bool) -> bytes:
        ids = np.frombuffer(self._engine.encode(self._prepare(text, parse_special), False), np.int32)
        return self._with_fallbacks(Column(ids, np.array([len(ids)]))).data.tobytes()

    def encode_batch(self, texts: Sequence[str], parse_special: bool) -> Column:
        return self._with_fallbacks(self._engine.encode_batch([self._prepare(t, parse_special) for t in texts], False))

    def _prepare(self, text: str, parse_special: bool) -> str:
        prepared = text and _with_spaces(self._normalize(text))
        refused = self._refused[parse_special]
        if refused and (refused.search(text) or refused.search(prepared)):
            raise ValueError("an added token")
        return prepared

    def _with_fallbacks(self, ids: Column) -> Column:
        """Replace each id that starts an unknown character with the ids of its bytes."""
        (partial,) = (ids.data >= self._vocab_size).nonzero()
        if not len(partial):
            return ids
        fallbacks = [self._fallbacks[n] for n in (ids.data[partial] - self._vocab_size).tolist()]
        before = np.repeat(partial, lengths_of(fallbacks) - 1)
        data = np.insert(ids.data, before, list(chain.from_iterable(fallback[:-1] for fallback in fallbacks)))
        data[partial + before.searchsorted(partial, "right")] = [fallback[-1] for fallback in fallbacks]
        return Column(data, ids.lengths + np.diff(before.searchsorted(ids.lengths.cumsum()), prepend=0))


def of_sentencepiece(reference: SentencePieceReference) -> LlamaStyle:
    proto = _parse_model(reference.model)
    training, spec = proto.trainer_spec, proto.normalizer_spec
    if training.model_type != BPE or not training.byte_fallback or not spec.escape_whitespaces:
        raise ValueError("it is not BPE with byte fallback")
    normalize = reference.normalize
    if not (spec.precompiled_charsmap or spec.remove_extra_whitespaces or training.treat_whitespace_as_suffix):
        normalize = (" " if spec.add_dummy_prefix else "").__add__  # all that is left to do, at far less cost
    model = _restated(reference.model, lambda: _from_scores(proto))
    return LlamaStyle(model, normalize, lambda parse_special: reference.added_tokens if parse_special else [])


def of_tokenizer_json(reference: TokenizersReference) -> LlamaStyle:
    settings = reference.model_settings
    if not (
        settings["type"] == "BPE"
        and settings["byte_fallback"]
        and not any(settings.get(name) for name in ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"))
        and all(step in (_REPLACE_SPACES, _PREPEND_SPACE) for step in reference.steps("normalizer"))
        and all(step["type"] == "Metaspace" and not step["split"] for step in reference.steps("pre_tokenizer"))
        and reference.pre_tokenize("a b")[0].endswith(f"a{_SPACE_SYMBOL}b")
    ):
        raise ValueError("it is neither byte-level nor Llama-style BPE, and does not split at whitespace")
    start_of_text = cache(lambda character: "".join(reference.pre_tokenize(character)))
    model = _restated(reference.definition.encode(), lambda: _from_merges(reference))
    return LlamaStyle(model, lambda text: start_of_text(text[0]) + text[1:], reference.matched_tokens)


def _restated(source: bytes, read: Callable[[], CharacterBPE]) -> ByteLevelBPE:
    return ByteLevelBPE(**CacheEntry([source]).get(lambda: over_bytes(read())._asdict()))


def _from_scores(proto: Any) -> CharacterBPE:
    by_kind = defaultdict[int, dict[str, int]](dict)
    for token_id, token in enumerate(proto.pieces):
        by_kind[token.type][_with_spaces(token.piece)] = token_id
    tokens = by_kind[NORMAL]
    scores = {token: proto.pieces[token_id].score for token, token_id in tokens.items() if len(token) > 1}
    # SentencePiece gives a tie to the leftmost pair, which no list of merges can say. Llama's runs of spaces tie,
    # and the probe shows whether "longest first" comes to the same.
    words = [score for token, score in scores.items() if token.strip(" ")]
    runs = {score for token, score in scores.items() if not token.strip(" ")}
    if by_kind[UNUSED] or len(set(words) - runs) < len(words) or not set("".join(tokens)) <= tokens.keys():
        raise ValueError("its scores do not make a list of merges")
    ranked = sorted(scores, key=lambda token: (-scores[token], -len(token)))
    splits = ((token[:at], token[at:]) for token in ranked for at in range(len(token) - 1, 0, -1))
    merges = [(left, right) for left, right in splits if left in tokens and right in tokens]
    byte_ids = [by_kind[BYTE][token] for token in _BYTE_TOKENS]
    return CharacterBPE(tokens, merges, by_kind[USER_DEFINED], byte_ids, len(proto.pieces))


def _from_merges(reference: TokenizersReference) -> CharacterBPE:
    vocabulary, merges = reference.merge_tables()
    if not vocabulary.keys() >= set(_BYTE_TOKENS) or any(" " in token for token in vocabulary):
        raise ValueError("it lacks some bytes, or has a token with a plain space")
    merged = {*map("".join, merges), *chain.from_iterable(merges)}  # unlike special tokens and bytes
    return CharacterBPE(
        tokens={_with_spaces(token): n for token, n in vocabulary.items() if token in merged or len(token) == 1},
        merges=[(_with_spaces(left), _with_spaces(right)) for left, right in merges],
        atoms={},
        byte_ids=[vocabulary[token] for token in _BYTE_TOKENS],
        vocab_size=reference.vocab_size,
    )


def _with_spaces(text: str) -> str:
    return text.replace(_SPACE_SYMBOL, " ")
