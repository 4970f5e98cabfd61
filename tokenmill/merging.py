"""`merge`: one flat store from the parts of a sharded one, or from several stores."""

import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenmill.version import __version__
from tokenmill.workers.progress import Progress, say
from tokenmill.workers.summary import counted, describe_losses, summarize
from tokenmill.writers.errors import TokenmillError, UsageError, writing
from tokenmill.writers.sharded.merging import merge_parts, size_of
from tokenmill.writers.store import Store, StoreLike, load, load_all
from tokenmill.writers.store_folder import REJECTS


def merge(
    stores: StoreLike | Iterable[StoreLike],
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    quiet: bool = False,
) -> Store:
    """Copy the stores, in order, into the folder `output`, and open it. After any failure, the same call resumes."""
    started, folder, opened = time.monotonic(), Path(output), load_all(stores)
    for store in opened:
        if folder.resolve().is_relative_to(store.path.resolve()) or store.path.resolve().is_relative_to(
            folder.resolve()
        ):
            raise UsageError(f"{folder} would overwrite {store.path}, which is to be read. Choose another -o.")
        _require_alike(opened[0], store)
    parts = [part for store in opened for part in store._parts]
    is_one_recipe = all(
        store._head[key] == opened[0]._head[key] for store in opened for key in ("settings", "reader_code")
    )

    def describe(manifest: dict[str, Any]) -> dict[str, Any]:
        run = {"tokenmill": __version__, "command": sys.argv, "seconds": round(time.monotonic() - started, 2)}
        # With no one recipe, nothing can be appended to the store, and no build can be repeated from it.
        settings = manifest["settings"] if is_one_recipe else {**manifest["settings"], "corpus": "several corpora"}
        return {**manifest, "settings": settings, "run": {**manifest["run"], **run}}

    with writing(folder, "run the same command to resume"), Progress(sum(map(size_of, parts)), 0, quiet) as progress:
        did_work = merge_parts(parts, folder, overwrite, describe, lambda size: progress.advance(size, 0))
    merged = load(folder)
    if not quiet and did_work:
        statistics, inputs = merged.statistics, merged.manifest["inputs"]
        done = f"Wrote {folder} from {counted(len(parts), 'part')} in {time.monotonic() - started:.1f} s."
        say(f"{summarize(statistics, inputs)}\n{done}{describe_losses(statistics, inputs, str(folder / REJECTS))}")
    elif not quiet:
        say(f"{folder} is the merge of these already. Nothing to do.")
    return merged


def _require_alike(first: Store, other: Store) -> None:
    if first._head["fields"].keys() != other._head["fields"].keys():
        raise TokenmillError(
            f"Of {first.path} and {other.path}, one has prompts and the other masks. `tokenmill export` can mix them."
        )
