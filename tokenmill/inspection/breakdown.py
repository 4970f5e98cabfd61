"""A store's samples and tokens by the values of some keys, for `stats --by` and the report."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tokenmill.core.conditions import Grouping
from tokenmill.core.errors import UsageError
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import printable, table
from tokenmill.workers.summary import MAX_TABLE_SOURCES
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.query import MAX_GROUPS, Groups, TooManyGroups, cells_in, kind_in, steps_of

_RANGES = 10  # about as many as an overview has
_LARGEST = 1e100  # of the numbers that place its edges


def breakdown(store: StoreParts, by: Sequence[str | Grouping]) -> list[JsonObject]:
    """Return each combination of values that occurs. Numbers come in their order, and other values by their size."""
    keys = [Groups([store], Grouping.parse(each) if isinstance(each, str) else each) for each in by]
    if len({each.key for each in keys}) < len(keys):
        raise UsageError("--by takes each key once. Give all its edges together, as in score:0.2,0.5.")
    samples, sizes = Counter[tuple[int, ...]](), Counter[tuple[int, ...]]()
    for _, part, own in steps_of([store], [each.key for each in keys]):
        numbers = [each.of(store, part, own) for each in keys]
        joint = numbers[0]
        for more in numbers[1:]:
            joint = np.unique(joint.astype(np.int64) << 32 | more, return_inverse=True)[1]
        counts = np.bincount(joint)
        found, member = np.flatnonzero(counts), np.empty(len(counts), np.intp)
        member[joint] = np.arange(len(joint))
        groups = list(zip(*(each[member[found]].tolist() for each in numbers), strict=True))
        totals = np.bincount(joint, part.read_lengths(own))
        samples.update(dict(zip(groups, counts[found].tolist(), strict=True)))
        sizes.update(dict(zip(groups, totals[found].astype(int).tolist(), strict=True)))
        if len(samples) > MAX_GROUPS["string"]:
            raise TooManyGroups(f"These keys have over {MAX_GROUPS['string']:,} combinations. Give fewer.")
    ranks = [_ranks(each, sizes, place) for place, each in enumerate(keys)]
    names, unit = [each.names for each in keys], "tokens" if store.head.identity.tokenizer else "bytes"
    return [
        {
            "values": {each.key: own[number] for each, own, number in zip(keys, names, group, strict=True)},
            "samples": samples[group],
            unit: sizes[group],
        }
        for group in sorted(samples, key=lambda group: [own[number] for own, number in zip(ranks, group, strict=True)])
    ]


def _ranks(key: Groups, sizes: Counter[tuple[int, ...]], place: int) -> list[tuple[Any, ...]]:
    totals = Counter[int]()
    for group, size in sizes.items():
        totals[group[place]] += size
    return [(value is None, 0 if key.has_order else -totals[n], value) for n, value in enumerate(key.values)]


def overview(store: StoreParts, key: str) -> list[JsonObject]:
    """Return one column's breakdown, with round edges if it has many numbers; or none if it has too many strings."""
    with suppress(TooManyGroups):
        groups = breakdown(store, [Grouping(key)])
        if len(groups) <= _RANGES + 1 or kind_in(store, key) != "number":
            return groups
    if kind_in(store, key) != "number":
        return []
    steps = (cells_in(store, part, key, own).array().astype(float) for _, part, own in steps_of([store], [key]))
    ends = [np.percentile(each, [1, 99]) for each in (own[abs(own) < _LARGEST] for own in steps) if len(each)]
    low, high = float(np.min(ends or 0)), float(np.max(ends or 0))
    digits = -math.floor(math.log10(max(high - low or _RANGES, 1 / _LARGEST) / _RANGES))
    step = next(each for each in (1, 2, 5, 10) if each * _RANGES * 1.2 >= (high - low) * 10**digits) * 10**-digits
    last = math.ceil(high / step - 0.01)  # fastText's probabilities reach a hair past 1
    edges = [round(number * step, digits) for number in range(math.floor(low / step) + 1, last)]
    return breakdown(store, [Grouping(key, tuple(edges or [low]))])


def label_of(value: object) -> str:
    return "(null)" if value is None else str(value)


def breakdown_table(groups: list[JsonObject]) -> str:
    keys, (*_, unit) = list(groups[0]["values"]), groups[0]
    samples, size = (sum(group[name] for group in groups) for name in ("samples", unit))

    def line(labels: list[str], own: list[JsonObject]) -> list[str]:
        count, total = (sum(group[name] for group in own) for name in ("samples", unit))
        labels = [printable(label, 60) for label in labels] + [""] * (len(keys) - len(labels))
        return [*labels, f"{count:,}", f"{count / samples:.1%}", f"{total:,}", f"{total / (size or 1):.1%}"]

    limit = MAX_TABLE_SOURCES * len(keys)
    lines = [line(list(map(label_of, group["values"].values())), [group]) for group in groups[:limit]]
    if rest := groups[limit:]:
        lines.append(line([f"{len(rest):,} more in --json"], rest))
    headers = [*map(printable, keys), "samples", "share", unit, "share"]
    return table([*lines, line(["total"], groups)], headers, texts=range(len(keys)))
