"""What an export or a mix is asked for: its keywords, checked, and the plan and the receipt that follow from them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

from msgspec.structs import asdict

from tokenmill.core.console import progress
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.export_settings import ExportSettings, PlanOptions, checked_weights, shares_of
from tokenmill.core.phrases import some
from tokenmill.core.urls import local_path
from tokenmill.step import Fingerprint
from tokenmill.training.plan.boundaries import BoundaryTokens, holds_conversations
from tokenmill.training.plan.catalog import Catalog, common_tokenizer
from tokenmill.training.plan.packing import SMALLER_PLAN
from tokenmill.training.plan.planner import Planner, RowRule
from tokenmill.training.plan.receipt import FORMAT_VERSION, Receipt, StoreRecord
from tokenmill.training.plan.replay import Replay
from tokenmill.training.plan.usage import Usage, supply_after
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
        self.format, self._named_stores, self._options = format, paths_of(cast(Any, stores)), options
        self._weights = list(checked_weights(stores, "The mix").values()) if isinstance(stores, Mapping) else None
        self._bos, self._eos = map(options.boundary, ("bos", "eos"))
        self._pads = options.pack == "best-fit" and (format is None or format.pads)
        self._joins_rows = bool(format and format.joins_rows)
        if format:
            format.check(ExportSettings.of(options))

    @cached_property
    def settings(self) -> ExportSettings:
        """The options, with the defaults that depend on the mix and on the earlier phases."""
        options, earlier = self._options, self._replay and self._replay.receipt.settings
        is_mix = (self._weights or options.source or options.tokens) and len(options.source or self._named_stores) > 1
        split, split_by = options.split, options.split_by or "prompt"
        if earlier:
            split, split_by = earlier.split, earlier.split_by or "text"
            if shares_of(options.split or split) != shares_of(split) or options.split_by not in (None, split_by):
                before = ",".join(f"{name}={weight:g}" for name, weight in split.items())
                raise UsageError(
                    f"{options.after} has {f'--split {before} --split-by {split_by}' if split else 'no --split'}, so "
                    "with another, one phase would train on what another holds out. Leave out --split and --split-by."
                )
        shuffle = bool(is_mix) if options.shuffle is None else options.shuffle
        return ExportSettings.of(options, shuffle=shuffle, split=split, split_by=split_by if split else None)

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
        earlier = self._replay and [self._replay.receipt.signature, self._options.after_row]
        return Fingerprint(
            stores=[(store.path.name, store.fingerprint) for store in self.stores],
            options=[__version__, FORMAT_VERSION, options, earlier],
        )

    @cached_property
    def earlier_usage(self) -> Usage | None:
        return self._replay.usage(self._options.after_row) if self._replay else None

    def boundary_tokens(self, vocabulary: Vocabulary, has_documents: bool) -> BoundaryTokens:
        """Return the ids to add. Unless the caller has said otherwise, whatever is joined gets the end token."""
        options, eos = self._options, self._eos
        if eos is None:
            eos = self._joins_rows or bool(options.pack and has_documents)
        if eos is True and has_documents:
            vocabulary.require_end_of_text()
        eos_leads = bool(self.format and self.format.eos_leads)
        chosen = choose_boundary_tokens(
            vocabulary, False if self._bos is None else self._bos, eos, self._pads, eos_leads
        )
        if chosen.eos is None:
            return chosen
        cut_at = options.seq_len - 1 if options.seq_len and options.overflow == "truncate" else None
        return dataclasses.replace(
            chosen, spares_conversations=self._eos is None and not self._joins_rows, cut_at=cut_at
        )

    def plan(self) -> tuple[Planner, Receipt]:
        """Plan the rows. The receipt has no outputs yet."""
        try:
            return self._plan()
        except MemoryError:
            raise TokenmillError(
                f"The plan needs more memory than this process may have (see `ulimit`). {SMALLER_PLAN}"
            ) from None

    def _plan(self) -> tuple[Planner, Receipt]:
        format, settings, stores = self.format, self.settings, self.stores
        if self._replay:
            self._require_same_tokenizer(self._replay.receipt.tokenizer)
        if settings.max_repeats and (copies := repeated_stores(stores)):
            raise UsageError(
                f"--max-repeats cannot hold, since {some(copies)} is given twice. Name it once, with a weight."
            )
        rule = RowRule(
            settings=settings,
            boundary_tokens=self.boundary_tokens(self.vocabulary, not all(holds_conversations(s.head) for s in stores)),
            pad_to=settings.seq_len if self._pads else None,
            keeps_masks=format is None or format.keeps_masks,
            # Unpacked segments of one document must stay together where the trainer joins them again.
            shuffles_rows=bool(settings.shuffle and settings.seq_len and (settings.pack or not self._joins_rows)),
        )
        require_intact(index_checksums(stores))  # first, since the plan trusts these files
        catalog = Catalog(stores, rule.boundary_tokens, with_masks=bool(format and format.keeps_masks))
        supply = supply_after(self.earlier_usage, catalog, settings) if self.earlier_usage else None
        planner = Planner(catalog, self._weights, rule, supply)
        weights: Sequence[float | None] = self._weights or [None] * len(stores)
        return planner, Receipt(
            **asdict(rule),
            stores=[
                StoreRecord(str(store.path), store.checksum, store.head.statistics.samples, weight)
                for store, weight in zip(stores, weights, strict=True)
            ],
            plan_checksum=planner.checksum,
            after_row=self._options.after_row,
            version=FORMAT_VERSION,
            tokenmill=__version__,
            signature=str(self.fingerprint),
            output_format=format.name if format else None,
            dtype=format.id_type(catalog.tokenizer.vocab_size).name if format else "int64",
            tokenizer=catalog.tokenizer,
            splits=planner.accounts,
            after=self._replay.phases if self._replay else [],
        )

    @cached_property
    def _replay(self) -> Replay | None:
        return None if self._options.after is None else Replay(local_path(self._options.after), self.stores)

    def _require_same_tokenizer(self, earlier: TokenizerRecord) -> None:
        own = common_tokenizer(self.stores)
        if own.fingerprint != earlier.fingerprint:
            raise TokenmillError(
                f"{self._options.after} is of a mix with the tokenizer {earlier.name}, whose ids are not those of "
                f"these stores' {own.name}. Build them again with that tokenizer, or leave out --after."
            )


def check_data(parts: Iterable[Part]) -> None:
    """Check the files of these parts that planning has not."""
    checksums = data_checksums(parts)
    with progress(sum(checksum.bytes for checksum in checksums.values())):
        require_intact(checksums)


def repeated_stores(stores: Sequence[StoreParts]) -> list[str]:
    """Return the paths of the stores that have the very samples of an earlier one."""
    firsts = {store.checksum: store for store in reversed(stores)}
    return [str(store.path) for store in stores if store is not firsts[store.checksum]]
