"""`merge`: one flat store from several, from a sharded one or from one that GLM wrote. `select` is such a step too."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32
from xxhash import xxh3_64_intdigest

from tokenmill.building.identifying import record_of
from tokenmill.core.columns import UTF8, Column, prefixed, steps, type_name
from tokenmill.core.console import advance, is_verbose, progress, say
from tokenmill.core.counts import FileCounts, RowCounts, SampleCounts, Statistics
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.samples import ORIGIN, Samples, amounts_of
from tokenmill.core.settings import MergeOptions, Settings, output_of
from tokenmill.step import Fingerprint, Found, StoreStep
from tokenmill.workers.consumer import require_few_sources
from tokenmill.workers.summary import summarize_store
from tokenmill.workers.tokenizers.loading import as_tokenizer
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.disk.publishing import Publisher
from tokenmill.writers.store.copying import CopyCheckpoint, merge_parts
from tokenmill.writers.store.field import Field
from tokenmill.writers.store.folder import clear, has_manifest, is_glm_store, is_sharded, is_unfinished
from tokenmill.writers.store.identity import ADOPTED, SEVERAL_CORPORA, Aspect, BuildIdentity, InputRecord, differences
from tokenmill.writers.store.integrity import checksum_of
from tokenmill.writers.store.manifest import REVISION, Layout, Manifest, RunRecord, read_manifest
from tokenmill.writers.store.parts import StoreParts, finished_folders, parts_in
from tokenmill.writers.store.query import OWN_KEYS
from tokenmill.writers.store.store import Store, open_all, open_glm_fields, parts_of, paths_of
from tokenmill.writers.store.successor import is_whole, make_way, publish_successor, successor_of
from tokenmill.writers.store.writer import StoreWriter

_TOKENS_PER_STEP = 1 << 20
_MAX_COMMAND_TOKENS = 256  # GLM numbers its own tokens past the vocabulary, and pads that


class CopyStep(StoreStep):
    """A step that copies samples of other stores into a new one, whose manifest records the step's fingerprint."""

    fingerprint: Fingerprint

    def __init__(self, output: Path, overwrite: bool, stores: Sequence[Path]) -> None:
        self.output, self.overwrite, self.started = output, overwrite, time.monotonic()
        for store in stores:
            require_apart(output, store)

    def find(self) -> Found | None:
        if _fingerprint_in(successor_of(self.output)) == str(self.fingerprint):
            return Found(is_finished=False)
        if has_manifest(self.output) or (is_sharded(self.output) and is_whole(self.output)):
            return Found(True, self.fingerprint.changes_since(_fingerprint_in(self.output)))
        has_data = any(path.is_file() for path in self.output.glob("[!.]*")) or is_sharded(self.output)
        if has_data and not _fingerprint_in(self.output):  # an unfinished copy has nothing to lose
            return Found(False, self.fingerprint.changes_since(None))
        return Found(is_finished=False) if has_data else None

    def summarize(self, did_work: bool) -> Store:
        """Say what came of the step, and open the store."""
        store = Store(self.output)
        if not did_work:
            say(f"{self.output} is up to date. Nothing to do.")
        elif is_verbose():
            done = f"Wrote {self.output} in {time.monotonic() - self.started:.1f} s."
            say(summarize_store(parts_of(store), self.output, self.remark_on(parts_of(store)) + done))
        return store

    def remark_on(self, store: StoreParts) -> str:
        """Return this step's own lines of the summary."""
        return ""

    def complete(self, stores: Sequence[StoreParts], manifest: Manifest) -> None:
        """Record this run, and whether the stores were built alike."""
        for part in parts_in(stores):
            part.check_unchanged()
        manifest.run = RunRecord.of_this_run(
            self.started, merged_from=str(self.fingerprint), revision=manifest.run.revision
        )
        aspects = Aspect.ALL & ~(Aspect.INPUTS | Aspect.SHARD_RANGE)
        if any(differences(stores[0].head.identity, store.head.identity, aspects) for store in stores):
            manifest.identity.settings = replace(manifest.identity.settings, corpus=SEVERAL_CORPORA)


def _fingerprint_in(folder: Path) -> str | None:
    folder = next(iter(finished_folders(folder)), folder)
    if has_manifest(folder):
        return read_manifest(folder, with_inputs=False).run.merged_from
    return getattr(CopyCheckpoint.read(folder), "merged_from", None)


class Merge(CopyStep):
    """Beside other stores, each that GLM wrote is first adopted in a scratch folder."""

    def __init__(self, options: MergeOptions) -> None:
        self._paths = paths_of(options.stores)
        super().__init__(output_of(options), options.overwrite, self._paths)
        tokenizer = None if options.tokenizer is None else as_tokenizer(options.tokenizer, "reference", "text")
        self._adoptions = {path: Adoption(path, tokenizer) for path in self._paths if is_glm_store(path)}
        if tokenizer is not None and not self._adoptions:
            raise UsageError(
                "-t is for a store that GLM or a LazyWriter wrote, and these have their own. Leave it out."
            )
        ours = [path for path in self._paths if path not in self._adoptions]
        self._stores = open_joinable(ours) if ours else []
        of_each = dict(zip(ours, self._stores, strict=True)) | self._adoptions
        self.fingerprint = Fingerprint(stores=[of_each[path].fingerprint for path in self._paths])

    def report(self) -> Store:
        return self.summarize(self.run())

    @contextmanager
    def _writing(self) -> Iterator[tuple[Path, CopyCheckpoint]]:
        """Yield the folder to write and the point to start from, and then publish the store."""
        for folder in (successor_of(self.output), self.output):
            start = CopyCheckpoint.read(folder) if is_unfinished(folder) and not self.overwrite else None
            if start and start.layout and start.merged_from == str(self.fingerprint):
                break
        else:
            folder, start = make_way(self.output), CopyCheckpoint(str(self.fingerprint))
            start.save(folder)
        yield folder, start
        if folder != self.output:
            publish_successor(self.output)

    def make(self) -> None:
        with self._writing() as (folder, start):
            if len(self._paths) == len(self._adoptions) == 1:
                return self._adoptions[self._paths[0]].write(folder, start.merged_from)
            scratch = Publisher(self.output).work / "adopted"
            try:
                copies = {path: scratch / str(number) / path.name for number, path in enumerate(self._adoptions)}
                for path, copy in copies.items():
                    copy.mkdir(parents=True, exist_ok=True)
                    clear(copy)
                    self._adoptions[path].write(copy, start.merged_from)
                stores = open_joinable([copies.get(path, path) for path in self._paths]) if copies else self._stores
                merge_parts(parts_in(stores), folder, start, partial(self.complete, stores))
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                with suppress(OSError):
                    scratch.parent.rmdir()


def require_apart(folder: Path, store: Path) -> None:
    source, target = store.resolve(), folder.resolve()
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise UsageError(f"{folder} would overwrite {store}, which is to be read. Choose another -o.")


def open_joinable(paths: Sequence[Path], compared: Sequence[Path] = ()) -> list[StoreParts]:
    """Open stores, and require that their samples can lie in one. The `compared` ones come last, and are not copied."""
    stores = open_all([*paths, *compared])
    for key in OWN_KEYS:
        by_having = {key in store.column_keys: store.path for store in stores[: len(paths)]}
        if len(by_having) > 1:
            raise TokenmillError(
                f"The column {key!r} of {by_having[True]} would hide the {key} of each sample of {by_having[False]}. "
                f"Build both with --store-column {key}, or neither. A store can be the input."
            )
    for store in stores:
        if stores[0].head.layout.fields.keys() != store.head.layout.fields.keys():
            raise TokenmillError(
                f"Of {stores[0].path} and {store.path}, one has prompts and the other masks. "
                "`tokenmill export` can mix them."
            )
    require_few_sources(len({name for store in stores for name in store.head.statistics.rows_by_source}))
    return stores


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
            for start, stop in pairwise(steps(fields["text"].offsets, _TOKENS_PER_STEP).tolist()):
                columns = {name: _items(field, start, stop) for name, field in fields.items()}
                samples = self._samples(start, columns, source)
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

    def _samples(self, first: int, columns: dict[str, Column], source: str) -> Samples:
        """Check the samples from position `first` on, and give them their origins."""
        store, dtype, tokenizer = self._store, self._dtype, self._identity.tokenizer
        tokens = prefixed(columns["text"], columns["prompt"]) if "prompt" in columns else columns["text"]
        largest_id = int(tokens.data.max(initial=0)) if tokenizer else -1
        if tokenizer:
            size, outlier = tokenizer.vocab_size, int(tokens.data.min(initial=0)) or largest_id
            if outlier < 0 or (size and outlier >= size + _MAX_COMMAND_TOKENS):
                raise TokenmillError(
                    f"{store} has the id {outlier:,}, and {tokenizer.name} has {size:,} tokens. "
                    "Give -t the tokenizer that made the store."
                )
        if runs := columns.get("mask"):
            is_wrong = runs.sums() != tokens.lengths
            if is_wrong.any() or runs.data.min(initial=0) < 0:
                raise TokenmillError(
                    f"The mask of sample {first + is_wrong.argmax():,} of {store} is not run lengths that add up to "
                    "the length of its text. Write the store again."
                )
        origins = np.zeros(len(tokens.lengths), ORIGIN)
        # With no text at hand, the hash is of the ids, as for a reader that has lost track of its text.
        hashed = Column(tokens.data.astype(UTF8 if dtype == UTF8 else np.int32, copy=False), tokens.lengths)
        origins["hash"] = np.fromiter(map(xxh3_64_intdigest, hashed.items()), np.uint64)
        origins["row"] = np.arange(len(origins)) + first + 1
        fields = {
            name: Column(data.astype(np.int32 if name == "mask" else dtype), lengths)
            for name, (data, lengths) in columns.items()
        }
        return Samples(fields, tokens.lengths.astype(np.int32), origins, [source], largest_id)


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


def _items(field: Field, start: int, stop: int) -> Column:
    offsets = field.offsets[start : stop + 1]
    return Column(field.data[offsets[0] : offsets[-1]], np.diff(offsets))
