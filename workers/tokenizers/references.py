"""The reference tokenizers, which run as their makers do and so define the right ids, and their special tokens."""

import json
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from tokenmill.core.columns import Column, texts_in
from tokenmill.core.options import JsonObject
from tokenmill.workers.tokenizers.cache_entry import CacheEntry

if TYPE_CHECKING:
    from tokenizers import Tokenizer as Backend

# Gives the segments of a text, which are encoded one by one. There is at least one.
Preparation = Callable[[str], list[str]]
Files = dict[str, bytes]  # by name

_VOCABULARY_KEY = b'"vocab":'

_DEEPSEEK_TOKEN = "<\uff5c{}\u2581of\u2581sentence\uff5c>"
# A role's stand-in, as BERT has them; and its usual tokens, for a bare tokenizer.json, which names no roles.
_STAND_INS = {"bos": "cls", "eos": "sep"}
USUAL_TOKENS = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]", _DEEPSEEK_TOKEN.format("begin")),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]", _DEEPSEEK_TOKEN.format("end")),
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
}


class Engine(Protocol):
    """Turns text into ids. A fast one raises ValueError where it may be wrong, and the guard uses the reference."""

    name: str

    def encode(self, text: str, parse_special: bool) -> bytes | bytearray | list[int]:
        """Return the ids with nothing added at either end, as a list or as the bytes of an int32 array."""

    def encode_batch(self, texts: Column, parse_special: bool) -> Column:
        """Return the ids of each text in a column of UTF-8."""
        return Column.of([array("i", self.encode(text, parse_special)) for text in texts_in(texts)], np.int32)


def require_unicode(text: str) -> None:
    """Raise UnicodeEncodeError for half of a surrogate pair, to which each library would answer in its own way."""
    if not text.isascii():
        text.encode()


def serialize(backend: "Backend") -> bytes:
    """Return a tokenizer's definition, without the settings that would cut, pad or randomize a document."""
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    definition = json.loads(backend.to_str())
    merges = definition["model"].get("merges", [])
    if merges and not any(" " in left + right for left, right in merges):
        definition["model"]["merges"] = list(map(" ".join, merges))  # the older form, which loads in half the time
    return json.dumps(definition, ensure_ascii=False, separators=(",", ":")).encode()


class TokenizersReference(Engine):
    """The `tokenizers` library, from a definition that `serialize` gave.

    If a maker's class does more, `prepare` does the same to each text, and `files` are the maker's own.
    """

    name = "tokenizers"

    def __init__(self, definition: bytes, prepare: Preparation | None = None, files: Files | None = None) -> None:
        self._json = bytes(definition)  # the cache gives an array
        self.prepare, self.files = prepare, files or {"tokenizer.json": self._json}
        # The vocabulary and the merges come last, and parsing them here would add 0.2 s to every start.
        self._tables_start = self._json.index(_VOCABULARY_KEY) + len(_VOCABULARY_KEY)
        self._settings = json.loads(self._json[: self._tables_start] + b"null}}")
        self.model_settings: JsonObject = self._settings["model"]
        self.added_token_settings: list[JsonObject] = self._settings["added_tokens"]
        self.hash_of_all = xxh3_128_hexdigest(self._json) + (prepare.__name__ if prepare else "")
        self.added_tokens = [token["content"] for token in self.added_token_settings]
        self.special_tokens = {each["content"]: each["id"] for each in self.added_token_settings if each["special"]}

    def __reduce__(self) -> tuple[object, ...]:
        return TokenizersReference, (self._json, self.prepare, self.files)

    @property
    def definition(self) -> str:
        return self._json.decode()

    @cached_property
    def _backend(self) -> "Backend":
        return self.new_backend()

    def new_backend(self) -> "Backend":
        from tokenizers import Tokenizer, models

        backend = Tokenizer.from_buffer(self._json)
        if self.model_settings["type"] == "Unigram":
            backend.model = models.Unigram(*self.unigram_tables)
        return backend

    @cached_property
    def _first_steps(self) -> "Backend":
        """The normalizer and the pre-tokenizer with no vocabulary, which load at once and take no memory."""
        from tokenizers import Tokenizer

        steps = {stage: self._settings[stage] for stage in ("normalizer", "pre_tokenizer")}
        return Tokenizer.from_str(json.dumps(steps | {"model": {"type": "BPE", "vocab": {}, "merges": []}}))

    @cached_property
    def _facts(self) -> JsonObject:
        """What every build asks. It is cached, since a build on the kernel may never need the backend otherwise."""

        def ask() -> JsonObject:
            added_ends = [token["id"] + 1 for token in self.added_token_settings]
            unknown = self.model_settings.get("unk_token")
            return {
                "vocab_size": max([self._backend.get_vocab_size(with_added_tokens=False), *added_ends]),
                "unknown_id": self.token_to_id(unknown) if unknown else self.model_settings.get("unk_id"),
            }

        return CacheEntry([self.hash_of_all], [self.name]).get(ask)

    @property
    def vocab_size(self) -> int:
        return self._facts["vocab_size"]

    @property
    def unknown_id(self) -> int | None:
        """The id of text that the vocabulary lacks, if there is any. GPT-2 names such a token, but never needs it."""
        return self._facts["unknown_id"]

    @property
    def start_ids(self) -> list[int]:
        encoding = self._backend.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    @property
    def unigram_tables(self) -> tuple[list[tuple[str, float]], int | None, bool]:
        """The tokens with their scores, the unknown id and `byte_fallback`, with two faults of the library mended.

        Its parser gets the last bit of some scores wrong, which breaks ties in runs such as `-------` the other
        way. And special tokens are tokens like any other, so `</s>` would become its id even as text.
        """
        model = self.model_tables()
        tokens = [("" if token in self.special_tokens else token, score) for token, score in model["vocab"]]
        return tokens, model["unk_id"], model["byte_fallback"]

    def steps(self, stage: str) -> list[JsonObject]:
        """Return the steps of the `normalizer` or the `pre_tokenizer`."""
        return _flattened(self._settings[stage])

    def model_tables(self) -> JsonObject:
        """Return the model's settings together with its vocabulary and merges."""
        return json.loads(self._json)["model"]

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides the ids, and of no library's version."""
        # Releases add options that default to off, and offsets do not touch ids.
        steps = [_without_defaults(self._settings[step]) for step in ("normalizer", "pre_tokenizer", "model")]
        added = [[token[key] for key in ("id", "content", "special")] for token in self.added_token_settings]
        hashed = xxh3_128(json.dumps([steps, added], sort_keys=True).encode())
        hashed.update(memoryview(self._json)[self._tables_start :])
        return hashed.hexdigest()

    def encode(self, text: str, parse_special: bool) -> list[int]:
        require_unicode(text)
        self._backend.encode_special_tokens = not parse_special
        ids: list[int] = []
        for segment in self.prepare(text) if self.prepare else [text]:
            ids += self._backend.encode(segment, add_special_tokens=False).ids
        return ids

    def normalize(self, text: str) -> str:
        normalizer = self._first_steps.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def pre_tokenize(self, text: str) -> list[str]:
        """Return the words of the text as the model gets them."""
        text, pre_tokenizer = self.normalize(text), self._first_steps.pre_tokenizer
        return [part for part, _ in pre_tokenizer.pre_tokenize_str(text)] if pre_tokenizer else [text]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def id_to_token(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id))

    def token_to_id(self, token: str) -> int | None:
        return self.special_tokens[token] if token in self.special_tokens else self._backend.token_to_id(token)


def _flattened(step: JsonObject | None) -> list[JsonObject]:
    if step and step["type"] == "Sequence":
        parts = step.get("normalizers") or step.get("pretokenizers") or []
        return [inner for part in parts for inner in _flattened(part)]
    return [step] if step else []


def _without_defaults(step: JsonObject | None) -> JsonObject:
    return {key: value for key, value in (step or {}).items() if value and key != "trim_offsets"}


class TransformersReference(Engine):
    """A live `AutoTokenizer`, for those that are written in Python or do more than their backend does."""

    name = "transformers"

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: dict[str, int] = tokenizer.get_vocab()
        self.vocab_size = max(self._vocabulary.values()) + 1
        self.special_tokens = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        self.added_tokens = list(tokenizer.get_added_vocab())
        self.unknown_id: int | None = tokenizer.unk_token_id
        self.files: Files = {}
        self.token_to_id: Callable[[str], int | None] = self._vocabulary.get
        self.decode: Callable[[Sequence[int]], str] = tokenizer.decode
        self.save: Callable[[Path], object] = tokenizer.save_pretrained

    @cached_property
    def fingerprint(self) -> str:
        identity = [type(self._tokenizer).__name__, self._vocabulary]
        return xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())

    def encode(self, text: str, parse_special: bool) -> list[int]:
        require_unicode(text)
        encoding = self._tokenizer(
            text, add_special_tokens=False, split_special_tokens=not parse_special, verbose=False
        )
        return list(encoding["input_ids"])

    def id_to_token(self, token_id: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(token_id))


class SentencePieceReference(Engine):
    """The `sentencepiece` library, from the bytes of a `.model` file."""

    name = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self._processor = processor = SentencePieceProcessor()
        processor.LoadFromSerializedProto(model)
        self.model = model
        self.normalize: Callable[[str], str] = processor.normalize
        self.files = {"tokenizer.model": model}
        self.fingerprint = self.hash_of_all = xxh3_128_hexdigest(model)
        self.vocab_size: int = processor.vocab_size()
        self.unknown_id: int | None = processor.unk_id()
        special_ids = [i for i in range(self.vocab_size) if processor.is_control(i) or processor.is_unknown(i)]
        self.special_tokens = {self.id_to_token(token_id): token_id for token_id in special_ids}
        self.added_tokens = list(self.special_tokens)
        self._special_pattern = pattern_of(self.special_tokens)
        # Whether it puts a space before every text, even before one that begins with a space.
        self.doubles_first_space = self.normalize(" a") == "\u2581\u2581a"
        role_ids = {role: getattr(processor, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
        self.roles = {role: self.id_to_token(token_id) for role, token_id in role_ids.items() if token_id >= 0}

    def encode(self, text: str, parse_special: bool) -> list[int]:
        require_unicode(text)
        if not parse_special:
            return self._processor.encode(text)
        ids: list[int] = []
        for position, part in enumerate(self._special_pattern.split(text)):
            ids += [self.special_tokens[part]] if position % 2 else self._processor.encode(part)
        return ids

    def locate(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids of plain text, and the characters that each stands for."""
        found = self._processor.encode(text, out_type="offset_mapping")
        return found["ids"], found["offsets"]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._processor.decode(ids))

    def id_to_token(self, token_id: int) -> str:
        return str(self._processor.id_to_piece(token_id))

    def token_to_id(self, token: str) -> int | None:
        token_id: int = self._processor.piece_to_id(token)
        return token_id if self.id_to_token(token_id) == token else None


# Those that one file defines. Only they give offsets, and can run on a fast engine.
Defined = SentencePieceReference | TokenizersReference
Reference = Defined | TransformersReference


def token_of_role(role: str, roles: Mapping[str, str], special_tokens: Collection[str]) -> str | None:
    named = [roles[name] for name in (role, _STAND_INS.get(role, role)) if name in roles]
    usual = [token for token in USUAL_TOKENS[role] if token in special_tokens and not roles]
    return next(iter(named or usual), None)


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches, and captures, the longest of the tokens."""
    return re.compile(f"({_alternatives(sorted(set(tokens))) or '(?!)'})")


def _alternatives(tokens: list[str]) -> str:
    """Return a pattern for sorted tokens, as a tree. `re` would try a flat list of thousands at every `<`."""
    branches = []
    for _, group in groupby(filter(None, tokens), key=itemgetter(0)):
        alike = list(group)
        shared = commonprefix(alike)  # noqa: RUF071
        rest = _alternatives([token[len(shared) :] for token in alike])
        branches.append(re.escape(shared) + (rest and f"(?:{rest}){'?' * (alike[0] == shared)}"))
    return "|".join(branches)
