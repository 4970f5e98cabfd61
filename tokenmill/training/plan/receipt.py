"""A receipt: the record of an export or a mix. It is small, since its plans can be made again from its stores."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, convert, to_builtins
from msgspec.structs import replace

from tokenmill.core.errors import TokenmillError
from tokenmill.core.export_settings import ExportSettings
from tokenmill.training.plan.boundaries import BoundaryTokens
from tokenmill.training.plan.catalog import Catalog
from tokenmill.training.plan.planner import Account, Planner, Uses
from tokenmill.writers.disk.files import MALFORMED, replacing
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.store.identity import TokenizerRecord
from tokenmill.writers.store.integrity import index_checksums, require_intact
from tokenmill.writers.store.parts import StoreParts

SUFFIX = ".tokenmill.json"
FORMAT_VERSION = 1

_FORMAT = "tokenmill receipt"
_MAX_BYTES = 1 << 29


class StoreRecord(Struct):
    """A store of a mix. `relative_path` leads there from the receipt, so that the two can be moved together."""

    path: str
    checksum: str
    samples: int
    weight: float | None = None
    relative_path: str | None = None
    shares_inputs_with: str | None = None  # a store of an earlier phase, if this one was in none


class Phase(Struct, kw_only=True):
    """All that decides the rows of one export or mix, given the phases before it."""

    stores: list[StoreRecord]
    settings: ExportSettings
    boundary_tokens: BoundaryTokens
    pad_to: int | None
    keeps_masks: bool
    plan_checksum: str


class Receipt(Phase, kw_only=True):
    """A phase, and what came of it. Two runs with one `signature` have the same rows in the same format."""

    tokenmill: str
    signature: str
    output_format: str | None
    dtype: str | None
    tokenizer: TokenizerRecord
    splits: list[Account]
    after: list[Phase] = []
    separate_documents: bool | None = None  # of a mix
    outputs: dict[str, Checksum] = {}  # by their paths from the receipt's folder

    @property
    def phases(self) -> list[Phase]:
        """The earlier phases, and then this one."""
        return [*self.after, Phase(**{name: getattr(self, name) for name in Phase.__struct_fields__})]


def receipt_path(output: Path) -> Path:
    return output.with_name(output.name + SUFFIX)


def relative_path(store: Path, folder: Path) -> str:
    return os.path.relpath(store.resolve(), folder.resolve())


def write_receipt(path: Path, receipt: Receipt, folder: Path | None = None) -> None:
    """Write a receipt, which may be on its way to another `folder`. It has no date, so its bytes are repeatable."""
    saved = to_builtins(receipt)
    for store in (store for phase in [saved, *saved["after"]] for store in phase["stores"]):
        store["relative_path"] = relative_path(Path(store["path"]), folder or path.parent)
    head = {"format": _FORMAT, "format_version": FORMAT_VERSION, "tokenmill": saved.pop("tokenmill")}
    with replacing(path, by_many=True) as file:
        file.write(json.dumps(head | saved, indent=1).encode() + b"\n")


def read_receipt(path: Path) -> Receipt:
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise _not_a_receipt(path)
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != _FORMAT:
            raise _not_a_receipt(path)
        if saved["format_version"] > FORMAT_VERSION:
            raise TokenmillError(f"{path} was written by tokenmill {saved['tokenmill']}. Upgrade tokenmill.")
        return convert(saved, Receipt)
    except MALFORMED:
        raise _not_a_receipt(path) from None


def find_receipt(path: Path) -> Receipt | None:
    """Return the receipt at the path, if there is one that can be read."""
    try:
        return read_receipt(path)
    except TokenmillError:
        return None


def _not_a_receipt(path: Path) -> TokenmillError:
    problem = "is not a receipt, or is damaged" if path.exists() else "does not exist"
    beside = Path(f"{path}{SUFFIX}")
    cure = f"Name {beside}." if beside.is_file() else f"An export writes its receipt as OUTPUT{SUFFIX}."
    return TokenmillError(f"{path} {problem}. {cure}")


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
