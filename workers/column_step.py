"""Judges the usual rows of a piece all at once, as columns. It gives what `RowStep` and the rule would give.

A row with anything unusual in it is left to those two, so that only they ever find a row bad.
"""

from collections.abc import Set
from itertools import compress
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import BadRow
from tokenmill.core.settings import Settings
from tokenmill.workers.filters.where import Comparison
from tokenmill.workers.kernel import Scan
from tokenmill.workers.outcomes import IN_COLUMN, Dropped, Kept, Verdict, source_name


class Judged(NamedTuple):
    """An outcome for every row, of which those at `left` are only placeholders; and the ids of the kept rows."""

    outcomes: list[Verdict]
    row_ids: dict[int, bytes]
    left: list[int]

    def completed(
        self, outcomes: list[Verdict], row_ids: dict[int, bytes], stops_at_bad_row: bool
    ) -> tuple[list[Verdict], dict[int, bytes]]:
        """Return the outcomes and ids of all rows, given those of the rows that were left."""
        for row, outcome in zip(self.left, outcomes, strict=False):
            self.outcomes[row] = outcome
            if stops_at_bad_row and isinstance(outcome, BadRow):
                del self.outcomes[row + 1 :]
        return self.outcomes, self.row_ids | {self.left[number]: row_id for number, row_id in row_ids.items()}


def keys_to_scan(settings: Settings) -> list[str]:
    keys = [settings.source_key, settings.id_key, *(condition.key for condition in settings.conditions)]
    return list(dict.fromkeys(filter(None, keys)))


def judge_columns(scan: Scan, comparisons: list[Comparison], settings: Settings) -> Judged:
    is_usual = scan.texts.lengths > 0
    is_kept = np.ones_like(is_usual)
    for comparison in comparisons:
        values = scan.values[comparison.key]
        is_usual &= _are_of(values, comparison.plain_types | {NoneType}) | ~is_kept
        is_kept &= _are_of(values, comparison.plain_types)
        is_kept[is_kept] = list(map(comparison.test, compress(values, is_kept.tolist())))

    row_ids = {}
    if settings.id_key:
        ids = scan.values[settings.id_key]
        has_id = _are_of(ids, {str, int}) & np.fromiter(map(bool, ids), bool, len(ids))
        is_usual &= has_id | ~is_kept
        row_ids = {row: str(ids[row]).encode() for row in np.flatnonzero(is_kept & has_id).tolist()}

    if settings.source_key:
        sources = scan.values[settings.source_key]
        is_usual &= _are_of(sources, {str, int, NoneType})
        names = [source if usual else None for source, usual in zip(sources, is_usual.tolist(), strict=True)]
        keys = list(zip(names, is_kept.tolist(), strict=True))
        shared = {key: _outcome(*key) for key in set(keys)}
        outcomes = list(map(shared.__getitem__, keys))
    else:
        outcomes = [IN_COLUMN] * len(is_kept)
        for row in np.flatnonzero(~is_kept).tolist():
            outcomes[row] = Dropped("where")
    return Judged(outcomes, row_ids, np.flatnonzero(~is_usual).tolist())


def _are_of(values: list[Any], types: Set[type | None]) -> NDArray[np.bool_]:
    return np.fromiter(map(types.__contains__, map(type, values)), bool, len(values))


def _outcome(source: str | int | None, is_kept: bool) -> Verdict:
    name = source_name(source)
    return Kept((IN_COLUMN,), name) if is_kept else Dropped("where", name)
