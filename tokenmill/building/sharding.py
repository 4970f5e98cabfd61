"""Makes room for one shard's part in a store that other shards may be writing at the same moment."""

from pathlib import Path

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.manifest import is_flat_store, part_numbers
from tokenmill.writers.store_folder import clear_flat, clear_parts, require_own


def prepare_for_shards(store: Path, count: int, overwrite: bool) -> None:
    """`overwrite` removes only what no shard of this build writes, so any number of them may do it at once."""
    require_own(store)
    other_counts = {other for _, other in part_numbers(store)} - {count}
    if (other_counts or is_flat_store(store)) and not overwrite:
        kind = (
            f"has the parts of {min(other_counts)} shards" if other_counts else "is a store that was built in one run"
        )
        raise TokenmillError(f"{store} {kind}. Choose another -o, or replace it with --overwrite.")
    if is_flat_store(store):
        clear_flat(store)
    clear_parts(store, but_of=count)
