"""Trains the two kinds of tokenizer, each in a shape that a fast engine takes."""

import io
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tokenmill.core.errors import TokenmillError

END_OF_TEXT = "<|endoftext|>"
# SentencePiece passes over a sentence of more than 4,192 bytes, and a character has up to four.
_SENTENCE = re.compile(r"[^\n]{1,1000}(?![^ \n])|[^\n]{1,1000}")


class Trained(NamedTuple):
    contents: bytes
    vocab_size: int


def train_byte_level(
    texts: Iterable[str], vocab_size: int, special_tokens: Sequence[str], add_prefix_space: bool = False
) -> Trained:
    """Train BPE like GPT-2's: every byte is a token, and the special tokens come last."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # left unset, it has every later fork print a warning
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(special_tokens),
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(list(special_tokens))
    return Trained(tokenizer.to_str().encode(), tokenizer.get_vocab_size())


def train_sentencepiece(texts: Iterable[str], vocab_size: int, special_tokens: Sequence[str]) -> Trained:
    """Train BPE like Llama's, with byte fallback and no normalization, so that decoding gives the text back."""
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=(sentence for text in texts for sentence in _SENTENCE.findall(text)),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=0.9995,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            control_symbols=[token for token in special_tokens if token not in ("<unk>", "<s>", "</s>")],
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if counts := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise TokenmillError(f"This text's characters alone need --vocab-size {counts[1]}. Raise it.") from None
        raise TokenmillError(f"SentencePiece cannot train on this text: {error}") from None
    return Trained(model.getvalue(), SentencePieceProcessor(model_proto=model.getvalue()).vocab_size())
