"""Prepares tokenizers whose tokens stay between spaces: WordPiece, Unigram, and others by asking the reference."""

import re
import string

import numpy as np
from numpy.typing import NDArray

from tokenmill.workers.kernel.tables import Model, Normalizing, Root, SpaceRule, Splitter, by_pair, trie_tables
from tokenmill.workers.tokenizers.native.added_tokens import Tries, added_token_tries, encoded
from tokenmill.workers.tokenizers.native.characters import SPACE_SYMBOL, with_spaces
from tokenmill.workers.tokenizers.native.prepared import Prepared
from tokenmill.workers.tokenizers.references import TokenizersReference

_DROPS_WHITESPACE = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
# These look no further than a character and its combining marks.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Precompiled", "StripAccents"}
_METASPACE = {"type": "Metaspace", "replacement": SPACE_SYMBOL, "prepend_scheme": "always", "split": True}
_UNKNOWN_PENALTY = 10  # Unigram's, below the score of its rarest token


def drops_whitespace(reference: TokenizersReference) -> bool:
    return any(step["type"] in _DROPS_WHITESPACE for step in reference.steps("pre_tokenizer")[:1])


def prepare_within_words(reference: TokenizersReference) -> Prepared:
    """Cut a text into words first, so that the normalizer sees only those that are new and not plain ASCII."""
    later_steps = reference.steps("pre_tokenizer")[1:]
    normalized = [token for token in reference.added_token_settings if token["normalized"]]
    if others := {step["type"] for step in reference.steps("normalizer")} - _LOCAL_NORMALIZERS:
        raise ValueError(f"its {min(others)} normalizer may look across words")
    if any(step["type"] != "Metaspace" or step["prepend_scheme"] == "first" for step in later_steps):
        raise ValueError("its pre-tokenizer may look across words")
    if any(re.search(r"\s", token["content"] + reference.normalize(token["content"])) for token in normalized):
        raise ValueError("one of its added tokens has a space")

    tries = added_token_tries(reference, None, space_comes_later=False)
    has_tokens_in_words = not all(token["special"] for token in normalized)
    if later_steps == [_METASPACE] and not has_tokens_in_words and _is_plain_unigram(reference):
        prepared = _unigram(reference, tries)
    elif reference.model_settings["type"] == "WordPiece" and not later_steps and not has_tokens_in_words:
        prepared = _word_piece(reference, tries)
    else:
        prepared = Prepared(trie_tables(tries), {"model": Model.ASK_PYTHON, "splitter": Splitter.BY_PAIRS}, {})
    prepared.tables.update(cuts=_cuts(reference, has_tokens_in_words), spellings=_spellings(reference))
    return prepared._replace(notes={"parses_special": not any(token["special"] for token in normalized)})


def prepare_unigram(reference: TokenizersReference) -> Prepared:
    """Prepare a Unigram model that keeps its spaces. The reference's normalizer sees all of the text."""
    if reference.steps("pre_tokenizer") != [_METASPACE] or not _is_plain_unigram(reference):
        raise ValueError("it is of a kind that the kernel does not know")
    prepared = _unigram(reference, added_token_tries(reference, with_spaces, space_comes_later=True))
    cuts = np.zeros((256, 256), bool)
    cuts[:, ord(" ")] = True
    prepared.tables.update(cuts=by_pair(cuts), spellings=np.arange(256, dtype=np.uint8))
    prepared.settings.update(normalizing=Normalizing.EVERY_SEGMENT, space_rule=SpaceRule.IF_MISSING)
    return prepared._replace(notes={"normalizer": "reference"})


def spell(reference: TokenizersReference, word: str) -> str:
    """Return a word's parts as the model gets them, each after a space."""
    parts = reference.pre_tokenize(word)
    return with_spaces("".join(parts)) if reference.model_settings["type"] == "Unigram" else " ".join(["", *parts])


def _is_plain_unigram(reference: TokenizersReference) -> bool:
    is_unigram = reference.model_settings["type"] == "Unigram"
    return is_unigram and reference.unknown_id is not None and not reference.model_tables()["byte_fallback"]


def _unigram(reference: TokenizersReference, tries: Tries) -> Prepared:
    tokens, unknown_id, _ = reference.unigram_tables
    assert unknown_id is not None
    scores = np.array([score for _, score in tokens])
    ids = {with_spaces(token): token_id for token_id, (token, _) in enumerate(tokens) if " " not in token}
    settings = {
        "model": Model.UNIGRAM,
        "splitter": Splitter.BY_PAIRS,
        "unknown_id": unknown_id,
        "unknown_score": scores.min() - _UNKNOWN_PENALTY,
    }
    return Prepared(trie_tables(tries | {Root.WORD_TOKENS: encoded(ids)}) | {"scores": scores}, settings, {})


def _word_piece(reference: TokenizersReference, tries: Tries) -> Prepared:
    ids, prefix = reference.model_tables()["vocab"], reference.model_settings["continuing_subword_prefix"]
    if reference.model_settings["unk_token"] not in ids:
        raise ValueError("it lacks its token for unknown words")
    suffixes = {token.removeprefix(prefix): token_id for token, token_id in ids.items() if token.startswith(prefix)}
    settings = {
        "model": Model.WORD_PIECE,
        "splitter": Splitter.BY_PAIRS,
        "unknown_id": ids[reference.model_settings["unk_token"]],
        "max_word_characters": min(reference.model_settings["max_input_chars_per_word"], 2**32 - 1),
    }
    return Prepared(
        trie_tables(tries | {Root.WORD_TOKENS: encoded(ids), Root.SUFFIX_TOKENS: encoded(suffixes)}), settings, {}
    )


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
    return by_pair(cuts)


def _spellings(reference: TokenizersReference) -> NDArray[np.uint8]:
    """Return what each ASCII character becomes, for those that stay one character of their word."""
    spellings = np.zeros(256, np.uint8)
    for byte in range(0x21, 0x7F):
        if found := re.fullmatch(r" a([!-~])a", spell(reference, f"a{chr(byte)}a")):
            spellings[byte] = ord(found[1])
    return spellings
