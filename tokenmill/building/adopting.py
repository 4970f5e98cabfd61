"""Adopts a store that GLM or a `LazyWriter` wrote: copies it, with the origins and the manifest that ours have."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32
from xxhash import xxh3_64_intdigest

from tokenmill.building.identifying import record_of
from tokenmill.core.columns import UTF8, Column, bounds_of, prefixed, steps, type_name
from tokenmill.core.console import advance, progress
from tokenmill.core.counts import FileCounts, RowCounts, SampleCounts, Statistics
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.samples import ORIGIN, Samples, amounts_of
from tokenmill.core.settings import Settings
from tokenmill.step import Fingerprint
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.field import Field
from tokenmill.writers.store.identity import ADOPTED, BuildIdentity, InputRecord
from tokenmill.writers.store.integrity import checksum_of
from tokenmill.writers.store.manifest import REVISION, Layout, Manifest, RunRecord
from tokenmill.writers.store.store import open_glm_fields
from tokenmill.writers.store.writer import StoreWriter

_TOKENS_PER_STEP = 1 << 20
_MAX_COMMAND_TOKENS = 256  # GLM numbers its own tokens past the vocabulary, and pads that


class Adoption:
    """A store that GLM wrote, on its way to being one of ours."""

    def __init__(self, store: Path, tokenizer: object) -> None:
        self._store, self._tokenizer, self._fields = store, tokenizer, open_glm_fields(store)
        self._dtype = _stored_type(store, self._fields, tokenizer)
        self._identity = BuildIdentity(
            tokenizer=None if tokenizer is None else record_of(tokenizer),
            settings=Settings(corpus=ADOPTED, dtype=type_name(self._dtype)),
            reader_code=None,
            lang_model_hash=None,
            forced_resumes=[],
            skipped={},
            inputs=[InputRecord(str(store), store.name, None, None)],
        )
        files = [(checksum_of(field.path), crc32(field.offsets.data)) for field in self._fields.values()]
        self.fingerprint = str(Fingerprint(store=[self._identity.to_json(), files]))

    def write(self, folder: Path, fingerprint: str) -> None:
        started, tokenizer, identity, fields = time.monotonic(), self._tokenizer, self._identity, self._fields
        source, count, statistics = Path(os.path.abspath(self._store)).stem, len(fields["text"]), Statistics()
        with progress(fields["text"].data.nbytes), closing(StoreWriter(folder, Layout())) as writer:
            for first, columns in _batches(fields):
                samples = _as_samples(self._store, first, columns, self._dtype, source, identity)
                amounts = amounts_of(samples.fields, getattr(tokenizer, "unknown_id", None))
                statistics.count_samples(source, SampleCounts(*(int(amount.sum()) for amount in amounts)))
                writer.append(samples)
                advance(columns["text"].data.nbytes)
            statistics.count_rows(source, RowCounts(count, count))
            if isinstance(tokenizer, Tokenizer):
                writer.add_tokenizer(tokenizer.reference.files, tokenizer.roles)
            if identity.tokenizer:
                identity.tokenizer.vocab_size = max(identity.tokenizer.vocab_size, writer.largest_id + 1)
            run = RunRecord.of_this_run(started, merged_from=fingerprint, revision=REVISION)
            counts = FileCounts(count, 1, count, RowCounts(count, count))
            writer.finish(Manifest(writer.flush(), identity, statistics, [counts], run))


def _stored_type(store: Path, fields: dict[str, Field], tokenizer: object) -> np.dtype:
    if len(set(map(len, fields.values()))) > 1 or not len(fields["text"]):
        listing = " and ".join(f"{len(field):,} items in {name}" for name, field in fields.items())
        raise TokenmillError(f"{store} is empty or damaged: it has {listing}. Copy or write it again.")
    if fields["text"].data.dtype == UTF8:
        if tokenizer is not None or "mask" in fields:
            raise UsageError(f"{store} holds text and not ids. Leave out -t; and masks can be adopted only with ids.")
        return UTF8
    if tokenizer is None:
        raise UsageError(f"{store} does not say which tokenizer made its ids. Name that with -t.")
    return np.dtype(np.uint16 if fields["text"].data.dtype == np.uint16 else np.int32)


def _batches(fields: dict[str, Field]) -> Iterator[tuple[int, dict[str, Column]]]:
    """Yield the items of some samples at a time, with the position of the first."""
    for start, stop in pairwise(steps(fields["text"].offsets, _TOKENS_PER_STEP).tolist()):
        bounds = {name: field.offsets[start : stop + 1] for name, field in fields.items()}
        yield start, {name: Column(fields[name].data[own[0] : own[-1]], np.diff(own)) for name, own in bounds.items()}


def _as_samples(
    store: Path, first: int, columns: dict[str, Column], dtype: np.dtype, source: str, identity: BuildIdentity
) -> Samples:
    tokens = prefixed(columns["text"], columns["prompt"]) if "prompt" in columns else columns["text"]
    largest_id = -1 if identity.tokenizer is None else int(tokens.data.max(initial=0))
    if identity.tokenizer:
        size, outlier = identity.tokenizer.vocab_size, int(tokens.data.min(initial=0)) or largest_id
        if outlier < 0 or (size and outlier >= size + _MAX_COMMAND_TOKENS):
            raise TokenmillError(
                f"{store} has the id {outlier:,}, and {identity.tokenizer.name} has {size:,} tokens. "
                "Give -t the tokenizer that made the store."
            )
    if "mask" in columns:
        runs = columns["mask"]
        is_wrong = np.diff(bounds_of(runs.data)[bounds_of(runs.lengths)]) != tokens.lengths
        if is_wrong.any() or runs.data.min(initial=0) < 0:
            raise TokenmillError(
                f"The mask of sample {first + is_wrong.argmax():,} of {store} is not run lengths that add up to the "
                "length of its text. Write the store again."
            )
    origins = np.zeros(len(tokens.lengths), ORIGIN)
    # With no text at hand, the hash is of the ids, as for a reader that has lost track of its text.
    hashed = tokens._replace(data=tokens.data.astype(UTF8 if dtype == UTF8 else np.int32, copy=False))
    origins["hash"] = np.fromiter(map(xxh3_64_intdigest, hashed.items()), np.uint64)
    origins["row"] = np.arange(len(origins)) + first + 1
    fields = {
        name: each._replace(data=each.data.astype(np.int32 if name == "mask" else dtype))
        for name, each in columns.items()
    }
    return Samples(fields, tokens.lengths.astype(np.int32), origins, [source], largest_id)
