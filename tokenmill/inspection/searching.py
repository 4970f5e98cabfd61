"""`search`, in stores or in the rows of a receipt."""

from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from tokenmill.core.columns import Integers, stable_order
from tokenmill.core.console import say
from tokenmill.core.errors import UsageError
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, printable, ranges
from tokenmill.core.settings import SearchOptions
from tokenmill.curation.search import Search
from tokenmill.inspection.showing import is_receipt
from tokenmill.training.plan.boundaries import GETS_BOS
from tokenmill.training.plan.saving import SplitPlan, split_plans
from tokenmill.training.plan.usage import Replay
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import paths_of


def search(options: SearchOptions) -> Generator[JsonObject, None, None]:
    """Check the arguments at once, and return a generator that reads the stores."""
    paths = paths_of(options.stores)
    if not any(map(is_receipt, paths)):
        searches = [Search(options, StoreParts(path)) for path in paths]
        return (hit.described for each in searches for hit in each.hits())
    if len(paths) > 1:
        raise UsageError("Name some stores, or one receipt.")
    return _in_rows(options, paths[0])


def _in_rows(options: SearchOptions, receipt: Path) -> Generator[JsonObject, None, None]:
    planner = Replay(receipt).planner()
    searches = [Search(options, store, with_tokens=True) for store in planner.catalog.stores]
    splits = {split: _RowFinder(plan) for split, plan in split_plans(planner).items()}

    def hits() -> Generator[JsonObject, None, None]:
        unused = 0
        for each, first in zip(searches, planner.catalog.store_bounds.tolist(), strict=False):
            for described, tokens in each.hits():
                assert tokens is not None
                rows = {split: own.rows_with(first + described["index"], tokens) for split, own in splits.items()}
                yield from (described | {"split": split, "rows": own} for split, own in rows.items() if own)
                unused += not any(rows.values())
        if unused:
            say(f"The stores also have the text in {counted(unused, 'sample')} where no row of the receipt does.")

    return hits()


class _RowFinder:
    def __init__(self, split: SplitPlan) -> None:
        self._plan, self._marks, self._order = split.plan, split.marks, stable_order(split.plan.samples)
        self._samples = split.plan.samples[self._order]

    def rows_with(self, sample: int, tokens: Integers) -> list[int]:
        """Return the rows that have some of these stretches of a sample, each given by its first and last token."""
        segments = self._order[slice(*self._samples.searchsorted(np.array([sample, sample + 1], self._samples.dtype)))]
        starts = self._plan.starts[segments] - (self._marks[segments] & GETS_BOS).astype(np.int64)
        begun, ended = (
            tokens[:, 0].searchsorted(starts + self._plan.lengths[segments]),
            tokens[:, 1].searchsorted(starts),
        )
        return np.unique(self._plan.row_bounds.searchsorted(segments[begun > ended], "right") - 1).tolist()


def lines_of(hit: JsonObject) -> Iterator[str]:
    """Yield a hit for a terminal."""
    heading = "{store}: Sample {index} ({source}), from {file}, row {row}".format_map(hit)
    yield printable(heading + (f", id {hit['id']}" if hit["id"] is not None else ""))
    if "rows" in hit:
        yield printable(f"  In the rows {ranges(hit['rows'])}" + (f" of {hit['split']}" if hit["split"] else ""))
    yield "  " + printable(" ".join(hit["context"].split()))
