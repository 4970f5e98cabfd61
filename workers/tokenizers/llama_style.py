"""Runs Llama-style BPE on the byte-level engine, from a SentencePiece model or from its `tokenizer.json`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from tokenmill.core.columns import Column, lengths_of
from tokenmill.workers.tokenizers import head_start
from tokenmill.workers.tokenizers.byte_level import ByteLevelBPE, CharacterBPE, over_bytes
from tokenmill.workers.tokenizers.engine import Engine
from tokenmill.workers.tokenizers.fast import Fastokens
from tokenmill.workers.tokenizers.references import SentencePieceReference, TokenizersReference, pattern_of
from tokenmill.workers.tokenizers.resolved import restated_entry

_SPACE_SYMBOL = "\u2581"
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_SYMBOL}
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE_SYMBOL}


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
    from tokenmill.workers.tokenizers.sentencepiece_model import BPE, parse_model

    proto = parse_model(reference.model)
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
    entry = restated_entry(source)
    if cached := entry.read():
        return ByteLevelBPE(**cached)
    model = over_bytes(read())
    entry.write(**model._asdict())
    return model


def _from_scores(proto: Any) -> CharacterBPE:
    from tokenmill.workers.tokenizers import sentencepiece_model as kinds

    by_kind = defaultdict[int, dict[str, int]](dict)
    for token_id, token in enumerate(proto.pieces):
        by_kind[token.type][_with_spaces(token.piece)] = token_id
    tokens = by_kind[kinds.NORMAL]
    scores = {token: proto.pieces[token_id].score for token, token_id in tokens.items() if len(token) > 1}
    # SentencePiece gives a tie to the leftmost pair, which no list of merges can say. Llama's runs of spaces tie,
    # and the probe shows whether "longest first" comes to the same.
    words = [score for token, score in scores.items() if token.strip(" ")]
    runs = {score for token, score in scores.items() if not token.strip(" ")}
    if by_kind[kinds.UNUSED] or len(set(words) - runs) < len(words) or not set("".join(tokens)) <= tokens.keys():
        raise ValueError("its scores do not make a list of merges")
    ranked = sorted(scores, key=lambda token: (-scores[token], -len(token)))
    splits = ((token[:at], token[at:]) for token in ranked for at in range(len(token) - 1, 0, -1))
    merges = [(left, right) for left, right in splits if left in tokens and right in tokens]
    byte_ids = [by_kind[kinds.BYTE][token] for token in _BYTE_TOKENS]
    return CharacterBPE(tokens, merges, by_kind[kinds.USER_DEFINED], byte_ids, len(proto.pieces))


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
