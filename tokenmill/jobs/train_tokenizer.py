"""Trains a tokenizer that a fast engine takes, on a sample that is drawn from the whole of a corpus."""

import io
import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.core.columns import UTF8, Column, bounds_of, reordered
from tokenmill.core.console import say, scaled
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.phrases import counted
from tokenmill.core.samples import Samples
from tokenmill.core.urls import local_path
from tokenmill.jobs.corpus_texts import read_texts
from tokenmill.writers.disk.files import replacing

END_OF_TEXT = "<|endoftext|>"
# SentencePiece passes over a sentence of more than 4,192 bytes, and a character has up to four.
_SENTENCE = re.compile(r"[^\n]{1,1000}(?![^ \n])|[^\n]{1,1000}")


def train_tokenizer(
    inputs: Sequence[str],
    output: str,
    vocab_size: int,
    sample_mb: float,
    special_tokens: Sequence[str],
    seed: int,
    kind: str | None = None,
    corpus: str = "text",
    **settings: Any,
) -> None:
    path = local_path(output)
    if path.is_dir() or output.endswith("/"):
        raise UsageError(f"{output} is a folder. Give -o a file, such as {path / 'tokenizer.json'}.")
    if not sample_mb > 0:
        raise UsageError("--sample-mb must be over 0.")
    if "" in special_tokens or len(set(special_tokens)) + 260 > vocab_size:
        raise UsageError("A --special-token cannot be empty, and --vocab-size must hold them and all 256 bytes.")
    path.parent.mkdir(parents=True, exist_ok=True)
    sample = TextSample(math.ceil(min(sample_mb * 1e6, 2**62)), seed)
    read_texts(inputs, corpus, sample.offer, [path], seed=seed, **settings).report()
    texts = sample.texts()
    if not len(texts.data):
        raise TokenmillError("There is no text to train on. Check the input and --corpus.")
    say(f"Training on {scaled(len(texts.data), 'B')} of {counted(len(texts.lengths), 'document')} ...")
    decoded = (str(text, "utf-8", "ignore") for text in texts.items())  # the last may end in mid-character
    if kind == "sentencepiece" or (kind is None and path.suffix == ".model"):
        trained = train_sentencepiece(decoded, vocab_size, list(dict.fromkeys(special_tokens)))
    else:
        trained = train_byte_level(decoded, vocab_size, list(dict.fromkeys([END_OF_TEXT, *special_tokens])))
    with replacing(path) as file:
        file.write(trained.contents)
    say(f"Wrote {output}, with {trained.vocab_size:,} tokens. Give it to -t.")
    if trained.vocab_size < vocab_size:
        say(f"That is fewer than {vocab_size:,}: the text gives no more, or a special token was learned too.")


class TextSample:
    """The texts whose scrambled hashes are lowest, up to `size` bytes. Their order and their copies play no part."""

    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        self._scrambler = np.uint64(xxh3_64_intdigest(b"tokenizer %d" % seed) | 1)
        self._limit = np.uint64(2**64 - 1)
        self._ranks = [np.empty(0, np.uint64)]
        self._texts = [Column(np.empty(0, UTF8), np.empty(0, np.int64))]
        self._held_bytes = 0

    def offer(self, texts: Column, samples: Samples) -> None:
        ranks = samples.origins["hash"] * self._scrambler
        wanted = np.flatnonzero(ranks <= self._limit)
        if len(wanted):
            self._ranks.append(ranks[wanted])
            self._texts.append(Column(*map(np.copy, reordered(texts, wanted))))  # a batch's arrays do not last
            self._held_bytes += len(self._texts[-1].data)
        if self._held_bytes > 2 * self._size:
            self.texts()

    def texts(self) -> Column:
        """Return the sample's texts, with the last cut off at the size."""
        held = Column.joined(self._texts)
        self._texts.clear()
        ranks, order = np.unique(np.concatenate(self._ranks), return_index=True)
        bounds = bounds_of(held.lengths[order])
        count = min(int(bounds.searchsorted(self._size)), len(order))
        if bounds[-1] >= self._size:
            self._limit = ranks[count - 1]
        kept = Column(
            reordered(held, order[:count]).data[: self._size], np.diff(bounds[: count + 1].clip(max=self._size))
        )
        self._ranks, self._texts, self._held_bytes = [ranks[:count]], [kept], len(kept.data)
        return kept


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
