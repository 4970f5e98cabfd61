"""What an export or a mix is asked for: its keywords, checked, and the plan and the receipt that follow from them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

from tokenmill.core.console import progress
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.export_settings import ExportSettings, PlanOptions, checked_weights
from tokenmill.core.urls import local_path
from tokenmill.step import Fingerprint
from tokenmill.training.plan.boundaries import BoundaryTokens
from tokenmill.training.plan.catalog import Catalog, common_tokenizer
from tokenmill.training.plan.packing import SMALLER_PLAN
from tokenmill.training.plan.planner import Planner, Uses
from tokenmill.training.plan.receipt import Receipt, Replay, StoreRecord, read_receipt
from tokenmill.training.vocabulary import Vocabulary, choose_boundary_tokens
from tokenmill.version import __version__
from tokenmill.writers.formats.format import ExportFormat
from tokenmill.writers.store.identity import TokenizerRecord
from tokenmill.writers.store.integrity import data_checksums, index_checksums, require_intact
from tokenmill.writers.store.parts import Part, StoreParts
from tokenmill.writers.store.store import open_all, paths_of


class PlanRequest:
    """What `export` and `mix` share. No file is opened until it is needed. A mix may have no `format`."""

    def __init__(self, options: PlanOptions, stores: object, format: ExportFormat | None) -> None:
        if isinstance(stores, Mapping) and options.source:
            raise UsageError("Give weights to the stores or to their sources, not to both.")
        self.format, self._named_stores, self.settings = format, paths_of(cast(Any, stores)), ExportSettings.of(options)
        self._weights = list(checked_weights(stores, "The mix").values()) if isinstance(stores, Mapping) else None
        self._bos, self._eos = map(options.boundary, ("bos", "eos"))
        self._after = None if options.after is None else local_path(options.after)
        self._pads = options.pack == "best-fit" and (format is None or format.pads)
        if format:
            format.check(self.settings, options.eos_token is not None or options.eos)

    @cached_property
    def stores(self) -> list[StoreParts]:
        return open_all(self._named_stores)

    @property
    def parts(self) -> list[Part]:
        return [part for store in self.stores for part in store.parts]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(common_tokenizer(self.stores), self.stores[0].tokenizer_path)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """All that decides the rows and their format. It takes no planning, and no tokenizer."""
        options = [self._weights, self.settings, self._bos, self._eos, self.format and self.format.name]
        return Fingerprint(
            stores=[(store.path.name, store.fingerprint) for store in self.stores],
            options=[__version__, options, self._earlier and self._earlier.signature],
        )

    def boundary_tokens(self, vocabulary: Vocabulary) -> BoundaryTokens:
        eos_leads = bool(self.format and self.format.eos_leads)
        return choose_boundary_tokens(vocabulary, self._bos, self._eos, self._pads, eos_leads)

    def plan(self) -> tuple[Planner, Receipt]:
        """Plan the rows. The receipt has no outputs yet."""
        try:
            return self._plan()
        except MemoryError:
            raise TokenmillError(
                f"The plan needs more memory than this process may have (see `ulimit`). {SMALLER_PLAN}"
            ) from None

    def _plan(self) -> tuple[Planner, Receipt]:
        format, settings = self.format, self.settings
        boundaries, pad_to = self.boundary_tokens(self.vocabulary), settings.seq_len if self._pads else None
        require_intact(index_checksums(self.stores))  # first, since the plan trusts these files
        replay = Replay(self._after or self.stores[0].path, self.stores)
        if self._earlier:
            self._require_same_tokenizer(self._earlier.tokenizer)
            replay.count(self._earlier.phases)
        catalog = Catalog(self.stores, boundaries, with_masks=bool(format and format.keeps_masks))
        keeps_masks = format is None or format.keeps_masks
        planner = Planner(catalog, self._weights, settings, pad_to, keeps_masks, replay.uses)
        is_any_new = any(store.checksum not in replay.uses for store in self.stores)
        earlier = reversed(replay.counted_stores) if is_any_new else ()
        earlier_inputs = {file: str(store.path) for store in earlier for file in contents_of_inputs(store)}
        weights: Sequence[float | None] = self._weights or [None] * len(self.stores)
        return planner, Receipt(
            stores=[_record_of(*each, replay.uses, earlier_inputs) for each in zip(self.stores, weights, strict=True)],
            settings=settings,
            boundary_tokens=boundaries,
            pad_to=pad_to,
            keeps_masks=keeps_masks,
            plan_checksum=planner.checksum,
            tokenmill=__version__,
            signature=str(self.fingerprint),
            output_format=format.name if format else None,
            dtype=format.id_type(catalog.tokenizer.vocab_size).name if format else "int64",
            tokenizer=catalog.tokenizer,
            splits=planner.accounts,
            after=replay.phases,
        )

    @cached_property
    def _earlier(self) -> Receipt | None:
        return read_receipt(self._after) if self._after else None

    def _require_same_tokenizer(self, earlier: TokenizerRecord) -> None:
        own = common_tokenizer(self.stores)
        if own.fingerprint != earlier.fingerprint:
            raise TokenmillError(
                f"{self._after} is of a mix with the tokenizer {earlier.name}, whose ids are not those of these "
                f"stores' {own.name}. Build them again with that tokenizer, or leave out --after."
            )


def check_data(parts: Iterable[Part]) -> None:
    """Check the files of these parts that planning has not."""
    checksums = data_checksums(parts)
    with progress(sum(checksum.bytes for checksum in checksums.values())):
        require_intact(checksums)


def contents_of_inputs(store: StoreParts) -> set[tuple[int, str | None]]:
    """Return the size and the hash of each file that a store was built from, by which it is known in any place."""
    return {(each.size, each.hash) for each in store.manifest.identity.inputs if each.size}


def _record_of(store: StoreParts, weight: float | None, uses: Uses, earlier_inputs: Mapping[Any, str]) -> StoreRecord:
    record = StoreRecord(str(store.path), store.checksum, store.head.statistics.samples, weight)
    if earlier_inputs and store.checksum not in uses:
        record.shares_inputs_with = min(filter(None, map(earlier_inputs.get, contents_of_inputs(store))), default=None)
    return record
