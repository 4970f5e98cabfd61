"""`merge`: one flat store from the parts of a sharded one, or from several stores."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenmill.core.console import Progress, say
from tokenmill.core.errors import TokenmillError, UsageError, writing
from tokenmill.core.phrases import counted
from tokenmill.version import __version__
from tokenmill.workers.summary import summarize_store
from tokenmill.writers.store.identity import Aspect, differences
from tokenmill.writers.store.manifest import Manifest, recorded_command
from tokenmill.writers.store.merge import merge_parts, size_of
from tokenmill.writers.store.parts import StoreParts


def merge_stores(opened: Sequence[StoreParts], folder: Path, overwrite: bool, quiet: bool) -> None:
    started, first = time.monotonic(), opened[0]
    for store in opened:
        source, target = store.path.resolve(), folder.resolve()
        if target.is_relative_to(source) or source.is_relative_to(target):
            raise UsageError(f"{folder} would overwrite {store.path}, which is to be read. Choose another -o.")
        if first.head.layout.fields.keys() != store.head.layout.fields.keys():
            raise TokenmillError(
                f"Of {first.path} and {store.path}, one has prompts and the other masks. "
                "`tokenmill export` can mix them."
            )
    parts = [part for store in opened for part in store.parts]

    def complete(manifest: Manifest) -> None:
        run, identity = manifest.run, manifest.identity
        run.tokenmill, run.command, run.seconds = __version__, recorded_command(), round(time.monotonic() - started, 2)
        aspects = Aspect.ALL & ~(Aspect.INPUTS | Aspect.SHARD_RANGE)
        if any(differences(first.head.identity, store.head.identity, aspects) for store in opened):
            # This name keeps anything from being appended to the store, and any build from being repeated from it.
            identity.settings = replace(identity.settings, corpus="several corpora")

    with writing(folder, "run the same command to resume"), Progress(sum(map(size_of, parts)), 0, quiet) as progress:
        did_work = merge_parts(parts, folder, overwrite, complete, lambda size: progress.advance(size, 0))
    if not quiet and did_work:
        done = f"Wrote {folder} from {counted(len(parts), 'part')} in {time.monotonic() - started:.1f} s."
        say(summarize_store(StoreParts(folder), folder, done))
    elif not quiet:
        say(f"{folder} is the merge of these already. Nothing to do.")
