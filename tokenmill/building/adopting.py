"""Adopts a store that GLM or a `LazyWriter` wrote: copies it, with the origins and the manifest that ours have."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.building.identity import record_of
from tokenmill.building.merging import merge_stores, require_apart
from tokenmill.core.columns import UTF8, Column, bounds_of, prefixed, steps, type_name
from tokenmill.core.console import Progress, say
from tokenmill.core.counts import FileCounts, RowCounts, SampleCounts, Statistics
from tokenmill.core.errors import TokenmillError, UsageError, writing
from tokenmill.core.samples import ORIGIN, Samples, amounts_of
from tokenmill.core.settings import Settings
from tokenmill.version import __version__
from tokenmill.workers.inputs.input_file import InputFile
from tokenmill.workers.summary import summarize_store
from tokenmill.workers.tokenizers.loading import as_tokenizer
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.disk.files import make_folder
from tokenmill.writers.store.field import Field
from tokenmill.writers.store.folder import claimed, is_glm_store
from tokenmill.writers.store.identity import ADOPTED, BuildIdentity
from tokenmill.writers.store.manifest import REVISION, Layout, Manifest, RunRecord, recorded_command
from tokenmill.writers.store.merge import is_made_from, signature_of, starting_point
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import open_all, open_glm_fields
from tokenmill.writers.store.writer import StoreWriter

_TOKENS_PER_STEP = 1 << 20
_MAX_COMMAND_TOKENS = 256  # GLM numbers its own tokens past the vocabulary, and pads that


def merge_adopting(stores: Sequence[Path], folder: Path, tokenizer: object, overwrite: bool, quiet: bool) -> None:
    """Merge stores of which some are GLM's. Beside others, each of those is first adopted into a scratch folder."""
    started, tokenizer = time.monotonic(), None if tokenizer is None else as_tokenizer(tokenizer, "reference", "text")
    for store in stores:
        require_apart(folder, store)
    if len(stores) == 1:
        did_work = _adopt(stores[0], folder, tokenizer, overwrite, quiet)
        done = f"Wrote {folder} in {time.monotonic() - started:.1f} s." if did_work else "Nothing to do."
        return None if quiet else say(summarize_store(StoreParts(folder), folder, done))
    make_folder(folder.absolute().parent)
    with TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.absolute().parent) as scratch:
        adopted = {
            store: Path(scratch, str(number), store.name) for number, store in enumerate(stores) if is_glm_store(store)
        }
        for store, copy in adopted.items():
            _adopt(store, copy, tokenizer, overwrite, quiet)
        merge_stores(open_all([adopted.get(store, store) for store in stores]), folder, overwrite, quiet)


def _adopt(store: Path, folder: Path, tokenizer: object, overwrite: bool, quiet: bool) -> bool:
    """Copy the samples into a store of ours, and tell whether there was anything to do."""
    started, fields = time.monotonic(), open_glm_fields(store)
    dtype, source = _stored_type(store, fields, tokenizer), Path(os.path.abspath(store)).stem
    files = [InputFile(str(field.path), name, field.path.stat().st_size).record() for name, field in fields.items()]
    identity = BuildIdentity(
        tokenizer=None if tokenizer is None else record_of(tokenizer),
        settings=Settings(corpus=ADOPTED, dtype=type_name(dtype)),
        reader_code=None,
        lang_model_hash=None,
        forced_resumes=[],
        skipped={},
        inputs=[InputFile(str(store), store.name, None).record()],
    )
    changed_at = [field.path.stat().st_mtime_ns for field in fields.values()]
    signature, count, statistics = (
        signature_of([], identity.tokenizer, files, changed_at),
        len(fields["text"]),
        Statistics(),
    )
    with writing(folder, "run again"), claimed(folder), Progress(fields["text"].data.nbytes, 0, quiet) as progress:
        if not overwrite and is_made_from(folder, signature):
            return False
        starting_point(folder, signature, overwrite)
        with closing(StoreWriter(folder, Layout())) as writer:
            for first, columns in _batches(fields):
                samples = _as_samples(store, first, columns, dtype, source, identity)
                amounts = amounts_of(samples.fields, getattr(tokenizer, "unknown_id", None))
                statistics.count_samples(source, SampleCounts(*(int(amount.sum()) for amount in amounts)))
                writer.append(samples)
                progress.advance(columns["text"].data.nbytes, 0)
            statistics.count_rows(source, RowCounts(count, count))
            if isinstance(tokenizer, Tokenizer):
                writer.add_tokenizer(tokenizer.reference.files, tokenizer.roles)
            if identity.tokenizer:
                identity.tokenizer.vocab_size = max(identity.tokenizer.vocab_size, writer.largest_id + 1)
            seconds = round(time.monotonic() - started, 2)
            run = RunRecord(__version__, recorded_command(), seconds=seconds, merged_from=signature, revision=REVISION)
            writer.finish(
                Manifest(
                    writer.flush(), identity, statistics, [FileCounts(count, 1, count, RowCounts(count, count))], run
                )
            )
    return True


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
