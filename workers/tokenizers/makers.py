"""The files that Meta, Qwen and Mistral ship for tiktoken, and what their own classes add to them."""

import json
import re
import unicodedata
from base64 import b64decode
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from operator import add
from pathlib import Path
from typing import NamedTuple

import jiter
import numpy as np
from xxhash import xxh3_128_hexdigest

from tokenmill.core.columns import UTF8, Column, bounds_of, column_of_texts, lengths_of
from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import JsonObject
from tokenmill.workers.tokenizers.cache_entry import CacheEntry
from tokenmill.workers.tokenizers.patterns import LLAMA_3, O200K, QWEN, as_characters
from tokenmill.workers.tokenizers.references import Engine, Preparation, TokenizersReference

_MAX_SEGMENT_CHARS = 400_000
_MAX_RUN_CHARS = 25_000
_RUN = re.compile(r"\s+|\S+")

_FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}

_BOM = b"\xef\xbb\xbf"
_RANK_LINES = re.compile(rb"\s*(?:[A-Za-z0-9+/]+=* \d+\s+){2}")
_TEKKEN_KEY = re.compile(rb'"(?:token_bytes|default_num_special_tokens)"\s*:\s*["\d]')

# Special tokens in the order of their ids, without `<|` and `|>`. `name_2..4` stands for three of them.
_LLAMA_3_SPECIAL = """
    begin_of_text end_of_text reserved_special_token_0..1 finetune_right_pad_id step_id start_header_id end_header_id
    eom_id eot_id python_tag image reserved_special_token_2..245
"""
_LLAMA_4_SPECIAL = """
    begin_of_text end_of_text fim_prefix fim_middle fim_suffix header_start header_end eom eot step
    text_post_train_reserved_special_token_0..5 python_start python_end finetune_right_pad
    text_post_train_reserved_special_token_8..68 image_start image_end vision_reserved_special_token_0..1
    tile_x_separator tile_y_separator vision_reserved_special_token_2..5 image vision_reserved_special_token_6 patch
    vision_reserved_special_token_7..1047 reasoning_reserved_special_token_0..7
    reasoning_thinking_start reasoning_thinking_end reserved_special_token_0..903
"""
_QWEN_SPECIAL = "endoftext im_start im_end extra_0..204"
_LLAMA_3_ROLES = {"bos": "<|begin_of_text|>", "eos": "<|end_of_text|>", "pad": "<|finetune_right_pad_id|>"}
_LLAMA_4_ROLES = {**_LLAMA_3_ROLES, "pad": "<|finetune_right_pad|>"}

# Up to version 7, a tekken file may leave its special tokens unsaid, and then has these.
_LAST_TEKKEN_VERSION_WITH_DEFAULTS = 7
_TEKKEN_SPECIAL = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]
    [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""
_TEKKEN_ROLES = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>"}


def cut_as_meta_does(text: str) -> list[str]:
    """Cut a long text at fixed steps, and then within each long run of whitespace or of other characters."""
    if len(text) <= _MAX_RUN_CHARS:
        return [text]
    sections = (text[start : start + _MAX_SEGMENT_CHARS] for start in range(0, len(text), _MAX_SEGMENT_CHARS))
    return list(chain.from_iterable(map(_cut_long_runs, sections)))


def _cut_long_runs(text: str) -> list[str]:
    # A long run covers one of these blocks whole. Trying them is far quicker than finding every run.
    block = _MAX_RUN_CHARS // 2
    if not any(_RUN.fullmatch(text, start, start + block) for start in range(0, len(text) - block + 1, block)):
        return [text]
    cuts = (range(run.start() + _MAX_RUN_CHARS, run.end(), _MAX_RUN_CHARS) for run in _RUN.finditer(text))
    return [text[start:end] for start, end in pairwise([0, *chain.from_iterable(cuts), len(text)])]


def normalize_as_qwen_does(text: str) -> list[str]:
    """Apply Python's NFC. That of `tokenizers` does not know the marks of recent versions of Unicode."""
    return [unicodedata.normalize("NFC", text)]


class PreparingEngine(Engine):
    """A fast engine that prepares each text first."""

    def __init__(self, engine: Engine, prepare: Preparation) -> None:
        self.name, self._engine = engine.name, engine
        self._prepare = prepare
        self._max_untouched_bytes = _MAX_RUN_CHARS if prepare is cut_as_meta_does else 0

    def encode(self, text: str, parse_special: bool) -> bytes | bytearray | list[int]:
        segments = self._prepare(text)
        if len(segments) == 1:
            return self._engine.encode(segments[0], parse_special)
        return self._engine.encode_batch(column_of_texts(segments), parse_special).data.tobytes()

    def encode_batch(self, texts: Column, parse_special: bool) -> Column:
        touched = np.flatnonzero(texts.lengths > self._max_untouched_bytes).tolist()
        if not touched:
            return self._engine.encode_batch(texts, parse_special)
        segments: list[list[bytes | memoryview]] = [[text] for text in texts.items()]
        for index in touched:
            segments[index] = list(map(str.encode, self._prepare(str(segments[index][0], "utf-8"))))
        ids = self._engine.encode_batch(Column.of(list(chain.from_iterable(segments)), UTF8), parse_special)
        return Column(ids.data, np.add.reduceat(ids.lengths, bounds_of(lengths_of(segments))[:-1]))


def _define(
    ranked: Sequence[bytes], pattern: str, special: Mapping[str, int], bos: str, first_id: int = 0, nfc: bool = False
) -> bytes:
    """Return the definition of BPE over the matches of `pattern`. The ranked tokens' ids count from `first_id`."""
    ids = {as_characters(token): first_id + rank for rank, token in enumerate(ranked)}
    if len(ids) < len(ranked) or not ids.keys().isdisjoint(special):
        raise ValueError("it lists a token twice")
    merges = [" ".join(parts) for token in ids if len(parts := _last_merge(token, ids)) == 2]
    # `tokenizers` renumbers an added token that the model lacks, to follow the model's own.
    leading = {token: token_id for token, token_id in special.items() if token_id < first_id}
    vocabulary = dict(sorted((leading | ids).items()))  # a fingerprint depends on the order
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": token, **_FLAGS, "special": True} for token, token_id in special.items()
        ],
        "normalizer": {"type": "NFC"} if nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL]},
        "post_processor": None,
        "decoder": _BYTE_LEVEL,
        # tiktoken takes a word that is a token as it is, even if no merges lead to it.
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocabulary, "merges": merges},
    }
    written = json.dumps(definition, ensure_ascii=False, separators=(",", ":"))
    return (_starting_with(written, bos, special[bos]) if bos in special else written).encode()


def _last_merge(token: str, ids: Mapping[str, int]) -> list[str]:
    """Merge a token's bytes until two parts are left, or more if no rank joins them.

    tiktoken would join any two parts that spell the token. But within any text its bytes merge in this same order,
    so no other pair ever does. Without those pairs, the engines load in two thirds of the time.
    """
    parts, no_id = list(token), 1 << 32
    pair_ids = [ids.get(pair, no_id) for pair in map(add, token, token[1:])]
    while len(parts) > 2 and (best := min(pair_ids)) != no_id:
        at = pair_ids.index(best)
        parts[at] += parts.pop(at + 1)
        del pair_ids[at]
        if at:
            pair_ids[at - 1] = ids.get(parts[at - 1] + parts[at], no_id)
        if at < len(pair_ids):
            pair_ids[at] = ids.get(parts[at] + parts[at + 1], no_id)
    return parts


class _Model(NamedTuple):
    """All that a ranks file leaves to its maker's code. The defaults are Meta's."""

    pattern: str
    special_names: str
    roles: dict[str, str]
    prepare: Preparation = cut_as_meta_does
    file: str = "tokenizer.model"


# By a hash of the file's words, so that its line ends do not matter.
_MODELS = {
    "1f1f03cde6fa7f3efd1154877c8d4386": _Model(LLAMA_3, _LLAMA_3_SPECIAL, _LLAMA_3_ROLES),
    "f9c6a13f3ee9339305cc4dd13bb758d4": _Model(O200K, _LLAMA_4_SPECIAL, _LLAMA_4_ROLES),
    "3a2cdd0bf06a7b45e1caaebcb062e0a4": _Model(
        QWEN, _QWEN_SPECIAL, {"eos": "<|endoftext|>"}, normalize_as_qwen_does, "qwen.tiktoken"
    ),
}


def is_ranks_file(contents: bytes) -> bool:
    """Tell whether a file that begins so has a token in base64 and its rank on each line."""
    return bool(_RANK_LINES.match(contents[:1024].removeprefix(_BOM)))


def is_tekken_file(contents: bytes) -> bool:
    is_json = contents[:1024].lstrip().startswith(b"{")
    return is_json and bool(_TEKKEN_KEY.search(contents)) and b'"merges"' not in contents


def load_ranks(path: Path, contents: bytes) -> tuple[TokenizersReference, dict[str, str]]:
    restated = CacheEntry([contents]).get(lambda: _restate_ranks(path, contents))
    model = _MODELS[restated["model"]]
    return TokenizersReference(restated["definition"], model.prepare, {model.file: contents}), dict(model.roles)


def _restate_ranks(path: Path, contents: bytes) -> JsonObject:
    words = contents.removeprefix(_BOM).split()
    key = xxh3_128_hexdigest(b" ".join(words))
    if key not in _MODELS:
        raise TokenmillError(
            f"{path} is a tiktoken ranks file, but not that of Llama 3, Llama 4 or Qwen. Such a file names neither its "
            "pattern nor its special tokens, and a guess would give wrong ids. Give -t the model's tokenizer.json. "
            "If it has none, pass `tokenmill.build` an object whose EncodeAsIds calls the maker's own tokenizer."
        )
    model, ranked = _MODELS[key], list(map(b64decode, words[::2]))
    special = {f"<|{name}|>": len(ranked) + n for n, name in enumerate(_spelled_out(model.special_names))}
    nfc = model.prepare is normalize_as_qwen_does
    return {"model": key, "definition": _define(ranked, model.pattern, special, model.roles.get("bos", ""), nfc=nfc)}


def load_tekken(path: Path, contents: bytes) -> tuple[TokenizersReference, dict[str, str]]:
    try:
        restated = CacheEntry([contents]).get(lambda: _restate_tekken(contents))
        reference = TokenizersReference(restated["definition"])
    except (ValueError, LookupError, TypeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise TokenmillError(f"{path} is not a whole tekken file: {reason}. Download it again.") from None
    return reference, {role: token for role, token in _TEKKEN_ROLES.items() if token in reference.special_tokens}


def _restate_tekken(contents: bytes) -> JsonObject:
    tekken = jiter.from_json(contents)
    config = tekken["config"]
    first_id, size = config["default_num_special_tokens"], config["default_vocab_size"]
    if tekken.get("special_tokens") is not None:
        special = {token["token_str"]: token["rank"] for token in tekken["special_tokens"]}
    elif int(config["version"].removeprefix("v")) <= _LAST_TEKKEN_VERSION_WITH_DEFAULTS:
        special = {token: rank for rank, token in enumerate(_TEKKEN_SPECIAL.split())}
    else:
        raise KeyError("special_tokens")
    special |= {f"<SPECIAL_{rank}>": rank for rank in range(len(special), first_id)}
    vocabulary = tekken["vocab"][: size - first_id]  # the file has more tokens than the models use
    if [*sorted(special.values()), *(first_id + token["rank"] for token in vocabulary)] != list(range(size)):
        raise ValueError(f"its ranks do not count up to its size of {size:,}")
    ranked = [b64decode(token["token_bytes"]) for token in vocabulary]
    return {"definition": _define(ranked, config["pattern"], special, _TEKKEN_ROLES["bos"], first_id)}


def _starting_with(definition: str, token: str, token_id: int) -> str:
    """Say in a definition that the model's input begins with this token. A store's documents do not get it."""
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    step = {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }
    return definition.replace('"post_processor":null', f'"post_processor":{json.dumps(step)}', 1)


def _spelled_out(names: str) -> list[str]:
    spelled = []
    for name in names.split():
        series = re.fullmatch(r"(.*_)(\d+)\.\.(\d+)", name)
        spelled += [f"{series[1]}{n}" for n in range(int(series[2]), int(series[3]) + 1)] if series else [name]
    return spelled
