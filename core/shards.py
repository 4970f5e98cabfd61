"""Checks `--shard I/N` and `--shards N`."""

import operator
import re
from collections.abc import Iterable

from tokenmill.core.errors import UsageError

MAX_SHARDS = 100_000
MAX_SHARDS_SIDE_BY_SIDE = 256  # each takes three processes and a few file descriptors


def check_side_by_side(shards: int | None) -> None:
    if shards is not None and not 1 <= operator.index(shards) <= MAX_SHARDS_SIDE_BY_SIDE:
        raise UsageError(
            f"--shards is from 1 to {MAX_SHARDS_SIDE_BY_SIDE}. For more, use `tokenmill submit` or --shard."
        )


def parse_shard(shard: str | Iterable[int]) -> tuple[int, int]:
    text = shard if isinstance(shard, str) else "/".join(map(str, shard))
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not (match and int(match[1]) < int(match[2]) <= MAX_SHARDS):
        raise UsageError(f"--shard is I/N, with I from 0 to N - 1 and N at most {MAX_SHARDS:,}; not {text!r}.")
    return int(match[1]), int(match[2])
