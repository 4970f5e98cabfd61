"""Makes the plans of a receipt's phases again, from their stores. That is how a small receipt stands for every row."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from tokenmill.core.errors import TokenmillError
from tokenmill.training.plan.catalog import Catalog
from tokenmill.training.plan.planner import Planner, Uses
from tokenmill.training.plan.receipt import Phase, StoreRecord
from tokenmill.writers.store.integrity import index_checksums, require_intact
from tokenmill.writers.store.parts import StoreParts


class Replay:
    """Plans the phases of the receipt at `path`, in turn. `known` stores stand in for recorded ones that have moved."""

    def __init__(self, path: Path, known: Sequence[StoreParts] = ()) -> None:
        self.uses: Uses = {}
        self.phases: list[Phase] = []  # those that are counted in `uses`, with their stores' present paths
        self._path = path
        self._stores = {store.checksum: store for store in known}

    def count(self, phases: Sequence[Phase]) -> None:
        for phase in phases:
            self.plan(phase).count_uses(self.uses)
            stores = [replace(record, path=str(self._stores[record.checksum].path)) for record in phase.stores]
            self.phases.append(replace(phase, stores=stores))

    @property
    def counted_stores(self) -> list[StoreParts]:
        return [self._stores[checksum] for checksum in self.uses]

    def plan(self, phase: Phase) -> Planner:
        """Return the plans of the phase that follows those which were counted."""
        stores = list(map(self._find, phase.stores))
        require_intact(index_checksums(stores))
        weights = [record.weight for record in phase.stores if record.weight is not None] or None
        catalog = Catalog(stores, phase.boundary_tokens, with_masks=False)
        planner = Planner(catalog, weights, phase.settings, phase.pad_to, phase.keeps_masks, self.uses)
        if planner.checksum != phase.plan_checksum:
            raise TokenmillError(
                f"The settings and the stores of {self._path} no longer give the rows that it records. Either it was "
                "edited, or a store was built again with other sources. Put back what changed."
            )
        return planner

    def _find(self, record: StoreRecord) -> StoreParts:
        places = [Path(record.path), (self._path.parent / (record.relative_path or record.path)).resolve()]
        for place in reversed(places):
            with suppress(TokenmillError):
                if (store := StoreParts(place)).checksum == record.checksum:
                    self._stores[record.checksum] = store
                    return store
        if record.checksum in self._stores:
            return self._stores[record.checksum]
        there = next(filter(Path.exists, places), None)
        problem = f"{there} has changed since, or does not open" if there else f"{record.path} is gone"
        raise TokenmillError(
            f"{self._path} needs its stores to tell which samples it took, and {problem}. "
            "Put the store back, or correct its path in the receipt."
        )
