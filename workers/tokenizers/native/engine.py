"""Makes the kernel's engine for a tokenizer: two kinds of BPE, WordPiece, Unigram, and any other word by word."""

import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import bounds_of, column_of_texts
from tokenmill.workers.kernel import Callback, Encoder, Vocabulary, tables
from tokenmill.workers.kernel.tables import NO_ID, Merges, Model, Normalizing, Root, SpaceRule, Splitter, Tables
from tokenmill.workers.tokenizers import patterns
from tokenmill.workers.tokenizers.cache_entry import CacheEntry
from tokenmill.workers.tokenizers.native.characters import SPACE_SYMBOL, character_classes, with_spaces
from tokenmill.workers.tokenizers.native.sentencepiece_model import BPE, BYTE, NORMAL, UNUSED, USER_DEFINED, parse_model
from tokenmill.workers.tokenizers.references import Defined, SentencePieceReference, TokenizersReference

Tries = dict[Root, dict[bytes, int]]

_DEFAULT_SETTINGS = {"splitter": Splitter.BY_PAIRS, "normalizing": Normalizing.NO_SEGMENT}
_SPLITTERS = {
    patterns.GPT_2: Splitter.GPT_2,
    patterns.LLAMA_3: Splitter.LLAMA_3,
    patterns.QWEN: Splitter.QWEN,
    patterns.O200K: Splitter.O200K,
    patterns.TEKKEN: Splitter.TEKKEN,
}

_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_SYMBOL}
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE_SYMBOL}
_SPACE_RULES = {"never": SpaceRule.NEVER, "first": SpaceRule.IF_FIRST_AND_MISSING, "always": SpaceRule.IF_MISSING}

_DROPS_WHITESPACE = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
# These look no further than a character and its combining marks.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Precompiled", "StripAccents"}
_METASPACE = {"type": "Metaspace", "replacement": SPACE_SYMBOL, "prepend_scheme": "always", "split": True}
_UNKNOWN_PENALTY = 10  # Unigram's, below the score of its rarest token


def kernel_engine(reference: Defined) -> Encoder:
    """Raise ValueError, with the reason, for a tokenizer that the kernel cannot run."""
    entry = CacheEntry(["vocabulary", reference.hash_of_all, unicodedata.unidata_version], [reference.name])
    vocabulary = _DEFAULT_SETTINGS | entry.get(partial(prepare, reference))
    normalize = _normalizer(reference, vocabulary)
    if vocabulary["splitter"] != Splitter.BY_PAIRS or vocabulary["normalizing"] == Normalizing.THOSE_THAT_CHANGE:
        characters = character_classes()
        vocabulary["classes"] = characters["classes"]
        if vocabulary["splitter"] == Splitter.GPT_2_AFTER_DIGITS:
            normalize = partial(_refusing, characters["late_digits"], normalize)
    if not (isinstance(reference, TokenizersReference) and _drops_whitespace(reference)):
        return Encoder(vocabulary, _on_bytes(normalize), spell=bytes)  # the whole text has been normalized
    asks_for_ids = vocabulary["model"] == Model.ASK_PYTHON
    spell = partial(_ids_of, reference) if asks_for_ids else _on_bytes(partial(_spell, reference))
    encoder = Encoder(vocabulary, _on_bytes(normalize), spell)
    encoder.parses_special = not any(each["special"] and each["normalized"] for each in reference.added_token_settings)
    return encoder


def _normalizer(reference: Defined, vocabulary: Vocabulary) -> Callable[[str], str]:
    if vocabulary["normalizing"] == Normalizing.EVERY_SEGMENT:
        return lambda text: with_spaces(reference.normalize(text))
    if not (isinstance(reference, TokenizersReference) and vocabulary["model"] == Model.BYTE_BPE):
        return with_spaces
    if not reference.steps("normalizer"):
        return str
    if reference.prepare:
        return partial(unicodedata.normalize, "NFC")
    # Python's Unicode is the newer, and what it leaves alone an older one does too.
    return lambda text: text if unicodedata.is_normalized("NFC", text) else reference.normalize(text)


def _ids_of(reference: Defined, word: bytes) -> bytes:
    return np.array(reference.encode(word.decode(), False), np.int32).tobytes()


def _refusing(characters: str, normalize: Callable[[str], str], text: str) -> str:
    if any(character in text for character in characters):
        raise ValueError("a character on which the reference's own steps differ")
    return normalize(text)


def _on_bytes(function: Callable[[str], str]) -> Callback:
    return lambda text: function(text.decode()).encode()


def prepare(reference: Defined) -> Vocabulary:
    if isinstance(reference, SentencePieceReference):
        return _sentencepiece(reference)
    if _drops_whitespace(reference):
        return _within_words(reference)
    model = reference.model_settings
    if model["type"] != "BPE":
        return _unigram_with_spaces(reference)
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ValueError("it marks the starts or the ends of words")
    if any(step["type"] == "ByteLevel" for step in reference.steps("pre_tokenizer")):
        return _byte_level(reference)
    if not model.get("byte_fallback"):
        raise ValueError("it is BPE with no tokens for bytes")
    return _llama_style(reference)


def _drops_whitespace(reference: TokenizersReference) -> bool:
    return any(step["type"] in _DROPS_WHITESPACE for step in reference.steps("pre_tokenizer")[:1])


def _spell(reference: TokenizersReference, word: str) -> str:
    """Return a word's parts as the model gets them, each after a space."""
    parts = reference.pre_tokenize(word)
    return with_spaces("".join(parts)) if reference.model_settings["type"] == "Unigram" else " ".join(["", *parts])


def _byte_level(reference: TokenizersReference) -> Vocabulary:
    """Prepare BPE over bytes: GPT-2's, and all that have followed it."""
    splitter, adds_space = _splitter(reference), reference.steps("pre_tokenizer")[-1].get("add_prefix_space", False)
    normalizers = {step["type"] for step in reference.steps("normalizer")}
    if others := normalizers - {"NFC"}:
        raise ValueError(f"it has a {min(others)} normalizer")
    model = reference.model_tables()
    byte_ids = [model["vocab"].get(character, NO_ID) for character in patterns.as_characters(bytes(range(256)))]
    if NO_ID in byte_ids and (model.get("unk_token") or model.get("byte_fallback")):
        raise ValueError("it has another token in place of some bytes")
    merges = tables.merge_tables(model["vocab"], [[_pair(merge)] for merge in model["merges"]], byte_ids)

    tries = _added_tokens(reference, str, space_comes_later=adds_space)
    if reference.prepare:  # which normalizes before any token is looked for
        tries[Root.NORMALIZED_ADDED_TOKENS] |= tries.pop(Root.RAW_ADDED_TOKENS)
    if model.get("ignore_merges"):
        tries[Root.WORD_TOKENS] = _beyond_merges(model["vocab"], merges)
    has_digits_step = splitter == Splitter.GPT_2_AFTER_DIGITS
    settings = {
        "model": Model.BYTE_BPE,
        "splitter": splitter,
        "space_rule": SpaceRule.IF_MISSING if adds_space else SpaceRule.NEVER,
        "normalizing": Normalizing.THOSE_THAT_CHANGE if normalizers or has_digits_step else Normalizing.NO_SEGMENT,
    }
    return {**merges, **tables.trie_tables(tries), **settings}


def _pair(merge: str | list[str]) -> tuple[str, str]:
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    return left, right


def _splitter(reference: TokenizersReference) -> Splitter:
    match reference.steps("pre_tokenizer"):
        case [{"type": "ByteLevel", "use_regex": True}]:
            return Splitter.GPT_2
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False},
        ]:
            return Splitter.GPT_2_AFTER_DIGITS
        case [
            {"type": "Split", "pattern": {"Regex": pattern}} as split,
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ]:
            # These patterns match every character, so keeping the matches is the same as isolating them.
            keeps_matches = (split["behavior"], split["invert"]) in [("Isolated", False), ("Removed", True)]
            if keeps_matches and pattern in _SPLITTERS:
                return _SPLITTERS[pattern]
    raise ValueError("it splits words by a pattern of its own")


def _beyond_merges(vocabulary: dict[str, int], merges: Tables) -> dict[bytes, int]:
    """Return the tokens that their own bytes do not merge into."""
    ids = {}
    for token, token_id in vocabulary.items():
        with suppress(ValueError):  # a word is whole characters
            ids[patterns.as_bytes(token).decode()] = token_id
    ids.pop("", None)
    never_cuts = merges | tables.trie_tables({}) | {"cuts": np.zeros(1 << 16, bool)}
    encoder = Encoder(never_cuts | _DEFAULT_SETTINGS | {"model": Model.BYTE_BPE}, bytes, bytes)
    found = encoder.encode_batch(column_of_texts(list(ids)), False)
    firsts = np.append(found.data, NO_ID)[bounds_of(found.lengths)[:-1]]
    is_reached = (found.lengths == 1) & (firsts == list(ids.values()))
    return {word.encode(): ids[word] for word, reached in zip(ids, is_reached, strict=True) if not reached}


def _llama_style(reference: TokenizersReference) -> Vocabulary:
    normalizers = reference.steps("normalizer")
    if (
        reference.model_settings.get("ignore_merges")
        or any(step not in (_REPLACE_SPACES, _PREPEND_SPACE) for step in normalizers)
        or normalizers.count(_PREPEND_SPACE) > 1
    ):
        raise ValueError("it is neither byte-level nor Llama-style BPE")
    match reference.steps("pre_tokenizer"):
        case [{"type": "Metaspace", "replacement": "\u2581", "split": splits, "prepend_scheme": scheme}]:
            later_rule = _SPACE_RULES[scheme]
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if _REPLACE_SPACES in normalizers:
            later_rule, splits = SpaceRule.NEVER, False  # Gemma's Split finds no space left
        case _:
            raise ValueError("it splits words in a way of its own")

    model = reference.model_tables()
    vocabulary, pairs = model["vocab"], list(map(_pair, model["merges"]))
    if not vocabulary.keys() >= set(_BYTE_TOKENS) or not set(_BYTE_TOKENS).isdisjoint(chain.from_iterable(pairs)):
        raise ValueError("it lacks some bytes, or merges them")
    # No plain space reaches the model, so a token that has one is never used.
    ids = {with_spaces(token): token_id for token, token_id in vocabulary.items() if " " not in token}
    merges = [[(with_spaces(left), with_spaces(right))] for left, right in pairs if " " not in left + right]
    prepared = _character_bpe(ids, merges, vocabulary, splits_at_spaces=splits)
    keeps_spaces = _REPLACE_SPACES not in normalizers  # until its normalized tokens are found, unlike the kernel
    tries = _added_tokens(reference, with_spaces, space_comes_later=later_rule != SpaceRule.NEVER or keeps_spaces)
    space_rule = SpaceRule.ALWAYS if _PREPEND_SPACE in normalizers else later_rule
    return prepared | tables.trie_tables(tries) | {"space_rule": space_rule}


def _sentencepiece(reference: SentencePieceReference) -> Vocabulary:
    proto = parse_model(reference.model)
    training, spec = proto.trainer_spec, proto.normalizer_spec
    if training.model_type != BPE or not training.byte_fallback or not spec.escape_whitespaces:
        raise ValueError("it is not BPE with byte fallback")
    by_kind = defaultdict[int, dict[str, int]](dict)
    for token_id, token in enumerate(proto.pieces):
        by_kind[token.type][with_spaces(token.piece)] = token_id
    ids = by_kind[NORMAL]
    scores = {token: proto.pieces[token_id].score for token, token_id in ids.items() if len(token) > 1}
    # SentencePiece gives a tie between two tokens to the leftmost, which ranks cannot say. Llama's runs of spaces tie,
    # and the probe shows whether "longest first" comes to the same.
    words = [score for token, score in scores.items() if token.strip(" ")]
    runs = {score for token, score in scores.items() if not token.strip(" ")}
    if by_kind[UNUSED] or len(set(words) - runs) < len(words) or not set("".join(ids)) <= ids.keys():
        raise ValueError("its scores do not make a list of merges")
    merges = [
        [(token[:at], token[at:]) for at in range(1, len(token)) if token[:at] in ids and token[at:] in ids]
        for token in sorted(scores, key=lambda token: (-scores[token], -len(token)))
    ]
    special = {token.encode(): token_id | tables.IS_SPECIAL for token, token_id in reference.special_tokens.items()}
    tries = dict.fromkeys([Root.RAW_ADDED_TOKENS, Root.SPECIAL_TOKENS], special)
    tries[Root.NORMALIZED_ADDED_TOKENS] = _encoded(by_kind[USER_DEFINED])
    prepared = _character_bpe(ids, list(filter(None, merges)), by_kind[BYTE]) | tables.trie_tables(tries)
    if spec.precompiled_charsmap or spec.remove_extra_whitespaces or training.treat_whitespace_as_suffix:
        return prepared | {"normalizing": Normalizing.EVERY_SEGMENT}
    return prepared | {"space_rule": SpaceRule.ALWAYS if spec.add_dummy_prefix else SpaceRule.NEVER}


def _character_bpe(
    ids: Mapping[str, int], merges: Merges, fallbacks: Mapping[str, int], splits_at_spaces: bool = False
) -> Vocabulary:
    """Prepare BPE over characters with byte fallback, as Llama 2 and Gemma have it in either of their two files.

    Such a model merges a whole text at once. But no merge reaches across two bytes that no merge joins, so the text
    can be cut into words wherever those meet.
    """
    byte_ids = [fallbacks[token] for token in _BYTE_TOKENS]
    byte_ids[:0x80] = [ids.get(chr(byte), byte_ids[byte]) for byte in range(0x80)]
    characters = {ord(token): token_id for token, token_id in ids.items() if len(token) == 1}
    cuts = np.ones((256, 256), bool)
    cuts[:, 0x80:0xC0] = False  # within a character
    for left, right in chain.from_iterable(merges):
        cuts[left.encode()[-1], right.encode()[0]] = False
    cuts[:, ord(" ")] |= splits_at_spaces
    return {
        "model": Model.CHARACTER_BPE,
        "normalizing": Normalizing.THOSE_THAT_CHANGE,
        "cuts": tables.by_pair(cuts),
        **tables.merge_tables(ids, merges, byte_ids),
        **tables.pair_table("character", list(characters), [0] * len(characters), list(characters.values())),
    }


def _within_words(reference: TokenizersReference) -> Vocabulary:
    """Cut a text into words first, so that the normalizer sees only those that are new and not plain ASCII."""
    later_steps = reference.steps("pre_tokenizer")[1:]
    normalized = [token for token in reference.added_token_settings if token["normalized"]]
    if others := {step["type"] for step in reference.steps("normalizer")} - _LOCAL_NORMALIZERS:
        raise ValueError(f"its {min(others)} normalizer may look across words")
    if any(step["type"] != "Metaspace" or step["prepend_scheme"] == "first" for step in later_steps):
        raise ValueError("its pre-tokenizer may look across words")
    if any(re.search(r"\s", token["content"] + reference.normalize(token["content"])) for token in normalized):
        raise ValueError("one of its added tokens has a space")

    tries = _added_tokens(reference, None, space_comes_later=False)
    has_tokens_in_words = not all(token["special"] for token in normalized)
    words: Vocabulary = {"cuts": _cuts(reference, has_tokens_in_words), "spellings": _spellings(reference)}
    if later_steps == [_METASPACE] and not has_tokens_in_words and _is_plain_unigram(reference):
        return words | _unigram(reference, tries)
    if reference.model_settings["type"] == "WordPiece" and not later_steps and not has_tokens_in_words:
        return words | _word_piece(reference, tries)
    return words | tables.trie_tables(tries) | {"model": Model.ASK_PYTHON}


def _unigram_with_spaces(reference: TokenizersReference) -> Vocabulary:
    """Prepare a Unigram model that keeps its spaces. The reference's normalizer sees all of the text."""
    if reference.steps("pre_tokenizer") != [_METASPACE] or not _is_plain_unigram(reference):
        raise ValueError("it is of a kind that the kernel does not know")
    cuts = np.zeros((256, 256), bool)
    cuts[:, ord(" ")] = True
    prepared = _unigram(reference, _added_tokens(reference, with_spaces, space_comes_later=True))
    prepared.update(cuts=tables.by_pair(cuts), spellings=np.arange(256, dtype=np.uint8))
    return prepared | {"normalizing": Normalizing.EVERY_SEGMENT, "space_rule": SpaceRule.IF_MISSING}


def _is_plain_unigram(reference: TokenizersReference) -> bool:
    is_unigram = reference.model_settings["type"] == "Unigram"
    return is_unigram and reference.unknown_id is not None and not reference.model_tables()["byte_fallback"]


def _unigram(reference: TokenizersReference, tries: Tries) -> Vocabulary:
    tokens, unknown_id, _ = reference.unigram_tables
    scores = np.array([score for _, score in tokens])
    ids = {with_spaces(token): token_id for token_id, (token, _) in enumerate(tokens) if " " not in token}
    settings = {"model": Model.UNIGRAM, "unknown_id": unknown_id, "unknown_score": scores.min() - _UNKNOWN_PENALTY}
    return {"scores": scores, **tables.trie_tables(tries | {Root.WORD_TOKENS: _encoded(ids)}), **settings}


def _word_piece(reference: TokenizersReference, tries: Tries) -> Vocabulary:
    model = reference.model_tables()
    ids, prefix = model["vocab"], model["continuing_subword_prefix"]
    if model["unk_token"] not in ids:
        raise ValueError("it lacks its token for unknown words")
    suffixes = {token.removeprefix(prefix): token_id for token, token_id in ids.items() if token.startswith(prefix)}
    return {
        "model": Model.WORD_PIECE,
        "unknown_id": ids[model["unk_token"]],
        "max_word_characters": min(model["max_input_chars_per_word"], 2**32 - 1),
        **tables.trie_tables(tries | {Root.WORD_TOKENS: _encoded(ids), Root.SUFFIX_TOKENS: _encoded(suffixes)}),
    }


def _cuts(reference: TokenizersReference, has_tokens_in_words: bool) -> NDArray[np.bool_]:
    """Tell where a word ends. It keeps the space before it, which a combining mark would join."""
    cuts = np.zeros((256, 256), bool)
    cuts[:, list(b" \t\n")] = cuts[list(b"\t\n"), :] = True
    cuts[ord("\r"), ord("\n")] = False
    steps = reference.steps("normalizer") + reference.steps("pre_tokenizer")
    if [step["type"] for step in steps] == ["BertNormalizer", "BertPreTokenizer"] and not has_tokens_in_words:
        alone = list(string.punctuation.encode())  # short words repeat most, so cut wherever BERT does
        cuts[:, alone] = cuts[alone, :] = True
        cuts[:, 0xE5:0xEA] |= steps[0]["handle_chinese_chars"]  # how U+5000 to U+9FFF begin
    return tables.by_pair(cuts)


def _spellings(reference: TokenizersReference) -> NDArray[np.uint8]:
    """Return what each ASCII character becomes, for those that stay one character of their word."""
    spellings = np.zeros(256, np.uint8)
    for byte in range(0x21, 0x7F):
        if found := re.fullmatch(r" a([!-~])a", _spell(reference, f"a{chr(byte)}a")):
            spellings[byte] = ord(found[1])
    return spellings


def _added_tokens(reference: TokenizersReference, spell: Callable[[str], str] | None, space_comes_later: bool) -> Tries:
    """Return their tries. `spell` gives a normalized token as the kernel meets it in a text, if it does.

    A token that takes whitespace with it or must stand alone is left to the reference. So is a normalized one if the
    pre-tokenizer puts a space before what follows it, since by then the kernel has placed its spaces.
    """
    raw: dict[bytes, int] = {}
    normalized: dict[bytes, int] = {}
    for token in reference.added_token_settings:
        has_conditions = token["lstrip"] or token["rstrip"] or token["single_word"]
        flagged_id = token["id"] | tables.IS_SPECIAL * token["special"] | tables.IS_DOUBTFUL * has_conditions
        if not token["normalized"]:
            raw[token["content"].encode()] = flagged_id
        elif spell:
            spelling = spell(reference.normalize(token["content"])).encode()
            normalized[spelling] = flagged_id | tables.IS_DOUBTFUL * (space_comes_later or spelling in normalized)
    special = _encoded(reference.special_tokens)
    return {Root.RAW_ADDED_TOKENS: raw, Root.NORMALIZED_ADDED_TOKENS: normalized, Root.SPECIAL_TOKENS: special}


def _encoded(ids: Mapping[str, int]) -> dict[bytes, int]:
    return {token.encode(): token_id for token, token_id in ids.items()}
