"""Judges the usual rows of a piece all at once, as columns. It gives what `RowStep` and the rule would give.

A row with anything unusual in it is left to those two, so that only they ever find a row bad.
"""

from collections.abc import Set
from itertools import compress
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.counts import source_name
from tokenmill.core.errors import BadRow
from tokenmill.core.settings import Settings
from tokenmill.workers.filters.where import Comparison
from tokenmill.workers.kernel import Scan
from tokenmill.workers.outcomes import IN_COLUMN, Dropped, Kept, Verdict
from tokenmill.workers.row_step import RowValues


class Judged(NamedTuple):
    """An outcome and some values for every row. Those of the rows at `left` are only placeholders."""

    outcomes: list[Verdict]
    values: RowValues
    left: list[int]

    def completed(self, outcomes: list[Verdict], stops_at_bad_row: bool) -> list[Verdict]:
        """Return the outcomes of all rows, given those of the rows that were left."""
        for row, outcome in zip(self.left, outcomes, strict=False):
            self.outcomes[row] = outcome
            if stops_at_bad_row and isinstance(outcome, BadRow):
                del self.outcomes[row + 1 :]
        return self.outcomes


def judge_columns(scan: Scan, comparisons: list[Comparison], settings: Settings) -> Judged:
    is_usual = scan.texts.lengths > 0
    is_kept = np.ones_like(is_usual)
    for comparison in comparisons:
        values = scan.values[comparison.key]
        is_plain = _are_of(values, comparison.plain_types)
        if str in comparison.plain_types and not all(
            map(comparison.is_plain, set(compress(values, is_plain.tolist())))
        ):
            is_plain = np.fromiter(map(comparison.is_plain, values), bool, len(values))
        is_usual &= is_plain | _are_of(values, _nulls_of(comparison.key)) | ~is_kept
        is_kept &= is_plain
        is_kept[is_kept] = list(map(comparison.test, compress(values, is_kept.tolist())))
    taken = RowValues([], {key: list(scan.values[key]) for key in settings.row_columns})
    for key, values in taken.columns.items():
        is_usual &= _are_storable(values, key) | ~is_kept
    if settings.id_key:
        ids = scan.values[settings.id_key]
        is_usual &= _are_of(ids, {str, int}) & np.fromiter(map(bool, ids), bool, len(ids)) | ~is_kept
        taken.ids.extend(map(str, ids))
    if key := settings.row_source_key or "":
        is_usual &= _are_of(scan.values[key], {str, int, *_nulls_of(key)})
        names = [source if usual else None for source, usual in zip(scan.values[key], is_usual.tolist(), strict=True)]
        pairs = list(zip(names, is_kept.tolist(), strict=True))
        shared = {pair: _outcome(*pair) for pair in set(pairs)}
        outcomes = list(map(shared.__getitem__, pairs))
    else:
        outcomes = [IN_COLUMN] * len(is_kept)
        for row in np.flatnonzero(~is_kept).tolist():
            outcomes[row] = Dropped("where")
    return Judged(outcomes, taken, np.flatnonzero(~is_usual).tolist())


def _nulls_of(key: str) -> set[type]:
    """A scan follows dots only into objects, so what it misses may yet lie in a list, or in JSON within a string."""
    return set() if "." in key else {NoneType}


def _are_of(values: list[Any], types: Set[type]) -> NDArray[np.bool_]:
    found = set(map(type, values))
    if found <= types or found.isdisjoint(types):
        return np.full(len(values), found <= types)
    return np.fromiter(map(types.__contains__, map(type, values)), bool, len(values))


def _are_storable(values: list[Any], key: str) -> NDArray[np.bool_]:
    found, others = set(map(type, values)), {str, bool, *_nulls_of(key)}
    if found <= others or (found <= {int, float} and sum(map(abs, values)) < 2**63):  # which no NaN is
        return np.ones(len(values), bool)
    return np.array([abs(each) < 2**63 if type(each) in (int, float) else type(each) in others for each in values])


def _outcome(source: str | int | None, is_kept: bool) -> Verdict:
    name = source_name(source)
    return Kept((IN_COLUMN,), name) if is_kept else Dropped("where", name)
