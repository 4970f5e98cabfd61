"""Makes room for one shard's part in a store that other shards may be writing at the same moment."""

from pathlib import Path

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.manifest import UNFINISHED, is_flat_store, part_numbers
from tokenmill.writers.sharded.shards import part_path
from tokenmill.writers.store_folder import clear_flat, clear_parts, require_own


def check_layout(store: Path, count: int, overwrite: bool) -> None:
    require_own(store)
    other_counts = {other for _, other in part_numbers(store, but_of=count)}
    if (other_counts or is_flat_store(store)) and not overwrite:
        kind = (
            f"has the parts of {min(other_counts)} shards" if other_counts else "is a store that was built in one run"
        )
        raise TokenmillError(f"{store} {kind}. Choose another -o, or replace it with --overwrite.")


def prepare_part(store: Path, shard: int, count: int, overwrite: bool) -> Path:
    """`overwrite` removes only what no shard of this build writes, so any number of them may do it at once."""
    check_layout(store, count, overwrite)
    require_own(part := part_path(store, shard, count))
    if not is_flat_store(part):  # first, so that the others know the folder for a store while it is cleared
        (part / UNFINISHED).mkdir(parents=True, exist_ok=True)
    if is_flat_store(store):
        clear_flat(store)
    clear_parts(store, but_of=count)
    return part
