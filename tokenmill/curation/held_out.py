"""Reads the texts of `--drop-overlap`, and tokenizes each as it may stand within a sample."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import numpy as np

from tokenmill.building.identifying import record_of
from tokenmill.building.preparing import prepare_for_text, texts_of
from tokenmill.core.columns import Column, bounds_of, gathered, reordered
from tokenmill.core.console import reporting, say
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.phrases import counted, printable
from tokenmill.core.settings import SelectOptions, Settings
from tokenmill.corpora.punctuation import punctuation_standardization
from tokenmill.curation.overlap import MAX_HELD_OUT_TOKENS, MAX_TOKENS_SAVED
from tokenmill.curation.stock import as_json
from tokenmill.workers.results import Result
from tokenmill.workers.run import Run
from tokenmill.workers.tokenizers.loading import as_tokenizer, encode_with
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.parts import StoreParts

_MAX_BYTES_PER_TOKEN = 8  # in the mean; a larger input is refused before it is all in memory
_CHARS_PER_TOKEN = 32  # enough of a text's beginning to hold its first tokens, whatever they are


def _tokenizer_for(store: StoreParts, given: object) -> object:
    """Return the store's tokenizer: its own copy, or the one given if that is the same."""
    record = store.head.identity.tokenizer
    if record is None:
        raise UsageError(f"{store.path} holds text, and --drop-overlap compares tokens. Build it with -t.")
    if given is None and store.tokenizer_path is None:
        raise UsageError(f"{store.path} has no copy of its tokenizer, {printable(record.name)}. Name it with -t.")
    tokenizer = as_tokenizer(store.tokenizer_path if given is None else given, "auto", "text")
    if given is not None and record_of(tokenizer).fingerprint != record.fingerprint:
        raise UsageError(f"{store.path} was built with {printable(record.name)}, and -t gives other ids.")
    return tokenizer


def held_out_texts(options: SelectOptions, store: StoreParts) -> tuple[Column, Callable[[int], object], list[str]]:
    """Return the texts' ids in each spelling, what names the origin of one of those, and the inputs' paths."""
    tokenizer, ngram = _tokenizer_for(store, options.tokenizer), options.ngram
    run = Run(*prepare_for_text(options.drop_overlap, options.corpus, Settings.of(options, overwrite=False)))
    with reporting(quiet=True):
        texts, places = _read(run)
    encode = tokenizer.encode_batch if isinstance(tokenizer, Tokenizer) else partial(_encode_each, tokenizer)
    is_long = (alone := encode(texts)).lengths >= ngram
    if not is_long.all():
        file, row = places[is_long.argmin()]
        say(
            f"{(~is_long).sum():,} of the {counted(len(texts), 'text')} for --drop-overlap have fewer than "
            f"{ngram} tokens, and match nothing. The first is {printable(run.paths[file])}, row {row}. Lower --ngram."
        )
    spellings = _spellings(list(compress(texts, is_long)), reordered(alone, is_long), encode, ngram)
    columns, numbers = zip(*spellings, strict=True)
    if sum(len(column.data) for column in columns) > MAX_HELD_OUT_TOKENS:
        raise _too_large()
    owners = np.flatnonzero(is_long)[np.concatenate(numbers)]

    def name_of(match: int) -> object:
        file, row = places[owners[match]]
        return {"file": as_json(run.paths[file]), "row": row}

    return Column.joined(columns), name_of, run.paths


def _read(run: Run) -> tuple[list[str], list[tuple[int, int]]]:
    """Return each sample's text, prompt included, and its file and row."""
    texts, places = list[str](), list[tuple[int, int]]()

    def take(result: Result) -> None:
        run.warn_of_losses(result)
        if run.ledger.statistics.text_bytes > MAX_HELD_OUT_TOKENS * _MAX_BYTES_PER_TOKEN:
            raise _too_large()
        if result.samples.fields:
            texts.extend(str(each, "utf-8") for each in texts_of(result.samples).items())
            places.extend(result.samples.origins[["file", "row"]].tolist())

    run.into(take)
    run.report()
    if not texts:
        raise TokenmillError(f"The input of --drop-overlap gives no text. {run.ledger.statistics.rows}.")
    return texts, places


def _spellings(
    texts: list[str], alone: Column, encode: Callable[[list[str]], Column], ngram: int
) -> list[tuple[Column, np.ndarray]]:
    """Return the ways in which the texts may be tokenized within a sample, each with the numbers of its texts."""
    plain = list(map(punctuation_standardization, texts))  # as some corpora store it
    changed = np.flatnonzero([one != other for one, other in zip(texts, plain, strict=True)])
    numbers, plain = np.append(np.arange(len(texts)), changed), [plain[each] for each in changed]
    found = [(alone, numbers[: len(texts)]), (encode(plain), changed)]
    # A quoted text begins with other tokens: after a space, or where a tokenizer would put one before a whole text.
    for before, skipped in [(" ", 0), ("\n", int(encode(["\n"]).lengths[0]))]:
        ids = encode([before + text[: 2 * ngram * _CHARS_PER_TOKEN] for text in [*texts, *plain]])
        lengths = (ids.lengths - skipped).clip(0, 2 * ngram)
        found.append((gathered(ids.data, bounds_of(ids.lengths)[:-1] + skipped, lengths), numbers))
    shortest = max(ngram - MAX_TOKENS_SAVED, (ngram + 1) // 2)
    return [(reordered(ids, ids.lengths >= shortest), own[ids.lengths >= shortest]) for ids, own in found]


def _encode_each(tokenizer: object, texts: Sequence[str]) -> Column:
    return Column.of([encode_with(tokenizer, text) for text in texts], np.int32)


def _too_large() -> TokenmillError:
    return TokenmillError(
        f"--drop-overlap takes up to {MAX_HELD_OUT_TOKENS:,} tokens of text. Select once for each part of it."
    )
