"""`merge`: one flat store from the parts of a sharded one, or from several stores."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenmill.core.console import Progress, say
from tokenmill.core.errors import TokenmillError, UsageError, writing
from tokenmill.core.phrases import counted
from tokenmill.version import __version__
from tokenmill.workers.summary import summarize_store
from tokenmill.writers.store.identity import SEVERAL_CORPORA, Aspect, differences
from tokenmill.writers.store.manifest import Manifest, recorded_command
from tokenmill.writers.store.merge import merge_parts, size_of
from tokenmill.writers.store.parts import StoreParts


def require_apart(folder: Path, store: Path) -> None:
    source, target = store.resolve(), folder.resolve()
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise UsageError(f"{folder} would overwrite {store}, which is to be read. Choose another -o.")


def require_joinable(stores: Sequence[StoreParts], folder: Path | None) -> None:
    """Require that the stores' samples can lie in one store, at `folder`."""
    for store in stores:
        if folder:
            require_apart(folder, store.path)
        if stores[0].head.layout.fields.keys() != store.head.layout.fields.keys():
            raise TokenmillError(
                f"Of {stores[0].path} and {store.path}, one has prompts and the other masks. "
                "`tokenmill export` can mix them."
            )


def complete_manifest(stores: Sequence[StoreParts], started: float, manifest: Manifest) -> None:
    """Record the run that has made a store of these, and whether they were built alike."""
    run, identity = manifest.run, manifest.identity
    run.tokenmill, run.command, run.seconds = __version__, recorded_command(), round(time.monotonic() - started, 2)
    aspects = Aspect.ALL & ~(Aspect.INPUTS | Aspect.SHARD_RANGE)
    if any(differences(stores[0].head.identity, store.head.identity, aspects) for store in stores):
        identity.settings = replace(identity.settings, corpus=SEVERAL_CORPORA)


def merge_stores(opened: Sequence[StoreParts], folder: Path, overwrite: bool, quiet: bool) -> None:
    started, parts = time.monotonic(), [part for store in opened for part in store.parts]
    require_joinable(opened, folder)
    complete = partial(complete_manifest, opened, started)
    with writing(folder, "run the same command to resume"), Progress(sum(map(size_of, parts)), 0, quiet) as progress:
        did_work = merge_parts(parts, folder, overwrite, complete, lambda size: progress.advance(size, 0))
    if not quiet and did_work:
        done = f"Wrote {folder} from {counted(len(parts), 'part')} in {time.monotonic() - started:.1f} s."
        say(summarize_store(StoreParts(folder), folder, done))
    elif not quiet:
        say(f"{folder} is the merge of these already. Nothing to do.")
