"""What a receipt's phases trained, from its usage file or, if it has none, by planning them again."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace

from tokenmill.core.columns import Integers
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.phrases import counted
from tokenmill.training.plan.catalog import Catalog
from tokenmill.training.plan.choosing import Supply
from tokenmill.training.plan.packing import kept_lengths
from tokenmill.training.plan.planner import Planner
from tokenmill.training.plan.receipt import Phase, StoreRecord, located, read_receipt, usage_path
from tokenmill.training.plan.usage import END, Usage, supply_after, write_usage
from tokenmill.writers.store.integrity import checksum_of, index_checksums, require_intact
from tokenmill.writers.store.parts import StoreParts


class Replay:
    """The phases of the receipt at `path`. `known` stores stand in for recorded ones that have moved."""

    def __init__(self, path: Path, known: Sequence[StoreParts] = ()) -> None:
        self._path, self.receipt = located(path), read_receipt(path)
        self._stores = {store.checksum: store for store in known}
        self._uses: dict[str, Integers] = {}  # for version 1: by a store's checksum, how often each sample was begun

    @property
    def needs_stores(self) -> bool:
        return not (self.receipt.usage and usage_path(self._path).exists())

    @property
    def phases(self) -> list[Phase]:
        """The phases, with their stores' paths as they are from the receipt's present place."""
        return [
            replace(phase, stores=[replace(each, path=str(self._places(each)[0])) for each in phase.stores])
            for phase in self.receipt.phases
        ]

    def usage(self, row: int | None) -> Usage:
        """Return what has been trained once that many rows of the last phase have been, or all."""
        settings = self.receipt.settings
        rows = next(each.rows for each in self.receipt.splits if each.split == settings.largest_split)
        if row is not None and row > rows:
            raise UsageError(f"{self._path} has {counted(rows, 'row')}, so --after-row {row} is past its end.")
        usage = self._planned(self.receipt.phases) if self.needs_stores else self._saved()
        assert usage
        return usage if row is None else usage.stop_at(row)

    def planner(self) -> Planner:
        """Plan the last phase again."""
        if not self.receipt.after or self.needs_stores:
            return self._plan(self.receipt, _stopped(self._planned(self.receipt.after), self.receipt))
        return self._plan(self.receipt, self._saved().stop_at(0))

    def _saved(self) -> Usage:
        assert self.receipt.usage
        path = usage_path(self._path)
        if checksum_of(path) != self.receipt.usage.checksum:
            raise TokenmillError(f"{path} is damaged, or is not that of {self._path}. Copy it again.")
        return Usage(path, self.receipt.usage)

    def _planned(self, phases: Sequence[Phase]) -> Usage | None:
        usage = None
        for phase in phases:
            planner = self._plan(phase, usage := _stopped(usage, phase))
            if phase.version == 1:
                self._count_beginnings(planner)
            with TemporaryDirectory() as folder:  # the file stays open
                usage = Usage(path := Path(folder, "usage"), write_usage(path, planner, usage))
        return usage

    def _plan(self, phase: Phase, earlier: Usage | None) -> Planner:
        stores = list(map(self._find, phase.stores))
        require_intact(index_checksums(stores))
        catalog, supply = Catalog(stores, phase.boundary_tokens, with_masks=False), None
        if earlier and phase.version == 1:
            uses = [self._uses.get(each.checksum, np.zeros(each.head.statistics.samples, np.int32)) for each in stores]
            supply = Supply(kept_lengths(catalog.lengths, phase.settings), np.concatenate(uses))
        elif earlier:
            supply = supply_after(earlier, catalog, phase.settings)
        planner = Planner(catalog, [each.weight for each in phase.stores if each.weight is not None], phase, supply)
        if planner.checksum != phase.plan_checksum:
            raise TokenmillError(
                f"The settings and the stores of {self._path} no longer give the rows that it records. Either it was "
                "edited, or a store was built again with other sources. Put back what changed."
            )
        return planner

    def _count_beginnings(self, planner: Planner) -> None:
        catalog, plan = planner.catalog, planner.training
        firsts = np.full(len(catalog.lengths), END, np.int32)  # a sample's first segment may have been left out
        np.minimum.at(firsts, plan.samples, plan.starts)
        counts = np.bincount(plan.samples[plan.starts == firsts[plan.samples]], minlength=len(firsts))
        for store, own in zip(catalog.stores, np.split(counts, catalog.store_bounds[1:-1]), strict=True):
            self._uses[store.checksum] = own + self._uses.get(store.checksum, 0)

    def _places(self, record: StoreRecord) -> list[Path]:
        """Return where a store may be, the likelier place first."""
        places = [(self._path.parent / (record.relative_path or record.path)).resolve(), Path(record.path)]
        return places if places[0].exists() else places[::-1]

    def _find(self, record: StoreRecord) -> StoreParts:
        places = self._places(record)
        for place in places:
            with suppress(TokenmillError):
                if (store := StoreParts(place)).checksum == record.checksum:
                    return store
        if record.checksum in self._stores:
            return self._stores[record.checksum]
        problem = f"{places[0]} has changed since, or does not open" if places[0].exists() else f"{record.path} is gone"
        other_cure = f", or put {usage_path(self._path).name} beside it" * bool(
            self.receipt.usage and self.needs_stores
        )
        raise TokenmillError(
            f"{self._path} needs its stores to tell which samples it took, and {problem}. "
            f"Put the store back, or correct its path in the receipt{other_cure}."
        )


def _stopped(earlier: Usage | None, phase: Phase) -> Usage | None:
    return earlier.stop_at(phase.after_row) if earlier and phase.after_row is not None else earlier
