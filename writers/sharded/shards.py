"""A sharded store's folder: `parts/I-of-N` for each shard, and whether those make one whole."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.manifest import PARTS, has_manifest, part_numbers
from tokenmill.writers.part import Part

MAX_SHARDS = 100_000
# A limit that was raised for one shard, and the place of a file whose hash is compared.
_MAY_DIFFER = ("max_row_mb", "lang_model")


class Cut(NamedTuple):
    """Before this piece of this input. Within a file, `hash` shows that both sides saw the same one."""

    file: int
    piece: int = 0
    hash: str | None = None


class Share(NamedTuple):
    """What one shard reads. `digest` is of the names and sizes of all the inputs."""

    shard: int
    shards: int
    start: Cut
    stop: Cut
    input_bytes: int
    digest: str

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "start": list(self.start), "stop": list(self.stop)}


def part_path(store: Path, index: int, count: int) -> Path:
    return store / PARTS / f"{index}-of-{count}"


def shard_count(store: Path) -> int | None:
    counts = sorted({count for _, count in part_numbers(store)})
    if len(counts) > 1:
        raise TokenmillError(
            f"{store} has parts of {counts[0]} shards and of {counts[1]}. Remove one kind from {store / PARTS}."
        )
    return counts[0] if counts else None


def open_parts(store: Path) -> list[Part]:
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
        if [part.head.get("share", {}).get(key) for key in ("shard", "shards")] != [index, count]:
            raise TokenmillError(f"{part.path} was not built as that shard. Build it with --shard {index}/{count}.")
    for before, after, difference in _differences(parts):
        raise TokenmillError(
            f"The parts {before.path.name} and {after.path.name} of {store} do not match: they differ in "
            f"{difference}. Build the wrong one again with --overwrite."
        )
    return parts


def ranges(numbers: Iterable[int]) -> str:
    """As in `0-3,7`, which is also how Slurm takes them."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _differences(parts: list[Part]) -> Iterator[tuple[Part, Part, str]]:
    for before, after in pairwise(parts):
        one, other = before.head["share"], after.head["share"]
        if one["digest"] != other["digest"] or one["stop"] != other["start"]:
            yield before, after, "their inputs"
    accepts_other_code = any(part.head.get("accepts_other_code") or part.head["forced_resumes"] for part in parts)
    for before, after in pairwise(part for part in parts if part.has_rows):
        one, other = before.head, after.head
        if (one["tokenizer"] or {}).get("fingerprint") != (other["tokenizer"] or {}).get("fingerprint"):
            yield before, after, "their tokenizer"
        for name, value in one["settings"].items():
            if value != other["settings"].get(name) and name not in _MAY_DIFFER:
                yield before, after, f"--{name.replace('_', '-')}"
        if one["lang_model_hash"] != other["lang_model_hash"]:
            yield before, after, "their language model"
        if one["reader_code"] != other["reader_code"] and not accepts_other_code:
            yield before, after, "their reader's code"
