"""A sharded store's folder: `parts/I-of-N` for each shard, and whether those make one whole."""

from collections.abc import Iterable
from itertools import groupby, pairwise
from pathlib import Path

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.identity import Aspect, bulleted, differences
from tokenmill.writers.part import Part
from tokenmill.writers.store_folder import PARTS, has_manifest, part_numbers

MAX_SHARDS = 100_000


def part_path(store: Path, index: int, count: int) -> Path:
    return store / PARTS / f"{index}-of-{count}"


def shard_count(store: Path) -> int | None:
    counts = sorted({count for _, count in part_numbers(store)})
    if len(counts) > 1:
        raise TokenmillError(
            f"{store} has parts of {counts[0]} shards and of {counts[1]}. Remove one kind from {store / PARTS}."
        )
    return counts[0] if counts else None


def open_shards(store: Path) -> list[Part]:
    """All of them, in order, or an error that names those at fault."""
    if not (count := shard_count(store)):
        raise TokenmillError(f"{store} is not finished: none of its shards has begun. See `tokenmill status`.")
    paths = [part_path(store, index, count) for index in range(count)]
    if faulty := [index for index, path in enumerate(paths) if not has_manifest(path)]:
        named = [
            f"{paths[index].name} is {'unfinished' if paths[index].exists() else 'missing'}" for index in faulty[:5]
        ]
        more = f", and so are {len(faulty) - 5:,} more" if len(faulty) > 5 else ""
        raise TokenmillError(
            f"{store} is not finished: its part {', '.join(named)}{more}. "
            f"Wait for the shards {ranges(faulty)}, or run them again; `tokenmill status` tells which."
        )
    parts = list(map(Part, paths))
    for index, part in enumerate(parts):
        shard_range = part.head.identity.shard_range
        if not shard_range or (shard_range.shard, shard_range.shards) != (index, count):
            raise TokenmillError(f"{part.path} was not built as that shard. Build it with --shard {index}/{count}.")
    _require_matching(pairwise(parts), Aspect.SHARD_RANGE)
    # Each shard may have raised its own row limit, and the settings of one that read no row shaped nothing.
    aspects = Aspect.TOKENIZER | Aspect.LANGUAGE_MODEL | Aspect.SETTINGS
    if not any(part.head.identity.accepts_other_code or part.head.identity.forced_resumes for part in parts):
        aspects |= Aspect.CODE
    _require_matching(pairwise(part for part in parts if part.head.statistics.rows.read), aspects)
    return parts


def ranges(numbers: Iterable[int]) -> str:
    """As in `0-3,7`, which is also how Slurm takes them."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _require_matching(neighbours: Iterable[tuple[Part, Part]], aspects: Aspect) -> None:
    for before, after in neighbours:
        if changes := differences(before.head.identity, after.head.identity, aspects):
            raise TokenmillError(
                f"The parts {before.path.name} and {after.path.name} of {before.path.parents[1]} do not match. "
                f"From the first to the second:{bulleted(changes)}\nBuild the wrong one again with --overwrite."
            )
