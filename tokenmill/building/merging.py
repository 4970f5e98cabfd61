"""`merge`: one flat store from the parts of a sharded one, or from several. `select` shares its kind of step."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenmill.building.adopting import Adoption
from tokenmill.core.console import is_verbose, say
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.settings import MergeOptions, output_of
from tokenmill.step import Fingerprint, Found, StoreStep
from tokenmill.workers.consumer import require_few_sources
from tokenmill.workers.summary import summarize_store
from tokenmill.workers.tokenizers.loading import as_tokenizer
from tokenmill.writers.disk.publishing import Publisher
from tokenmill.writers.store.copying import CopyCheckpoint, merge_parts
from tokenmill.writers.store.folder import clear, has_manifest, is_glm_store, is_sharded, is_unfinished
from tokenmill.writers.store.identity import SEVERAL_CORPORA, Aspect, differences
from tokenmill.writers.store.manifest import Manifest, RunRecord, read_manifest
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store, open_all, parts_of, paths_of
from tokenmill.writers.store.successor import make_way, publish_successor, successor_of


class CopyStep(StoreStep):
    """A step that copies samples of other stores into a new one, whose manifest records the step's fingerprint."""

    fingerprint: Fingerprint
    remark = ""  # for the summary

    def __init__(self, output: Path, overwrite: bool, stores: Sequence[Path]) -> None:
        self.output, self.overwrite, self.started = output, overwrite, time.monotonic()
        for store in stores:
            require_apart(output, store)

    def find(self) -> Found | None:
        if _fingerprint_in(successor_of(self.output)) == str(self.fingerprint):
            return Found(is_finished=False)
        if has_manifest(self.output):
            return Found(True, self.fingerprint.changes_since(_fingerprint_in(self.output)))
        has_data = any(path.is_file() for path in self.output.glob("[!.]*")) or is_sharded(self.output)
        if has_data and not _fingerprint_in(self.output):  # an unfinished copy has nothing to lose
            return Found(False, self.fingerprint.changes_since(None))
        return Found(is_finished=False) if has_data else None

    def report(self) -> Store:
        """Run the step, say what came of it, and open the store."""
        did_work, store = self.run(), Store(self.output)
        if not did_work:
            say(f"{self.output} is up to date. Nothing to do.")
        elif is_verbose():
            done = f"Wrote {self.output} in {time.monotonic() - self.started:.1f} s."
            say(summarize_store(parts_of(store), self.output, self.remark + done))
        return store

    @contextmanager
    def writing(self, resumes: bool = False) -> Iterator[tuple[Path, CopyCheckpoint]]:
        """Yield the folder to write and the point to start from, and then publish the store."""
        for folder in (successor_of(self.output), self.output):
            start = CopyCheckpoint.read(folder) if resumes and is_unfinished(folder) and not self.overwrite else None
            if start and start.layout and start.merged_from == str(self.fingerprint):
                break
        else:
            folder, start = make_way(self.output), CopyCheckpoint(str(self.fingerprint))
            start.save(folder)
        yield folder, start
        if folder != self.output:
            publish_successor(self.output)

    def complete(self, stores: Sequence[StoreParts], manifest: Manifest) -> None:
        """Record this run, and whether the stores were built alike."""
        for part in (part for store in stores for part in store.parts):
            part.check_unchanged()
        manifest.run = RunRecord.of_this_run(
            self.started, merged_from=str(self.fingerprint), revision=manifest.run.revision
        )
        aspects = Aspect.ALL & ~(Aspect.INPUTS | Aspect.SHARD_RANGE)
        if any(differences(stores[0].head.identity, store.head.identity, aspects) for store in stores):
            manifest.identity.settings = replace(manifest.identity.settings, corpus=SEVERAL_CORPORA)


def _fingerprint_in(folder: Path) -> str | None:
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

    def make(self) -> None:
        with self.writing(resumes=True) as (folder, start):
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
                merge_parts(
                    [part for each in stores for part in each.parts], folder, start, partial(self.complete, stores)
                )
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                with suppress(OSError):
                    scratch.parent.rmdir()


def require_apart(folder: Path, store: Path) -> None:
    source, target = store.resolve(), folder.resolve()
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise UsageError(f"{folder} would overwrite {store}, which is to be read. Choose another -o.")


def open_joinable(paths: Sequence[Path]) -> list[StoreParts]:
    """Open stores, and require that their samples can lie in one."""
    stores = open_all(paths)
    for store in stores:
        if stores[0].head.layout.fields.keys() != store.head.layout.fields.keys():
            raise TokenmillError(
                f"Of {stores[0].path} and {store.path}, one has prompts and the other masks. "
                "`tokenmill export` can mix them."
            )
    require_few_sources(len({name for store in stores for name in store.head.statistics.rows_by_source}))
    return stores
