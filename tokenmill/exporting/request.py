"""What an export or a mix is asked for: its keywords, checked, and the plan and the receipt that follow from them."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

from msgspec import to_builtins
from xxhash import xxh3_128_hexdigest

from tokenmill.core.console import Progress
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.settings import StrPath
from tokenmill.core.urls import local_path
from tokenmill.exporting.boundary_tokens import Vocabulary, choose_boundary_tokens
from tokenmill.version import __version__
from tokenmill.writers.export.formats.format import Format
from tokenmill.writers.plan.catalog import Catalog, common_tokenizer
from tokenmill.writers.plan.planner import Planner
from tokenmill.writers.plan.receipt import Receipt, StoreRecord, read_receipt
from tokenmill.writers.plan.replaying import Replay
from tokenmill.writers.plan.settings import (
    BoundaryTokens,
    ExportSettings,
    Overflow,
    Pack,
    check_weights,
    token_count,
)
from tokenmill.writers.store.identity import TokenizerRecord
from tokenmill.writers.store.integrity import data_checksums, index_checksums, require_intact
from tokenmill.writers.store.parts import Part, StoreParts
from tokenmill.writers.store.store import StoreLike, open_all

Stores = StoreLike | Iterable[StoreLike] | Mapping[Any, float]


class Request:
    """The keywords that `export` and `mix` share. No file is opened until it is needed. A mix may have no `format`."""

    def __init__(
        self,
        stores: Stores,
        format: Format | None,
        *,
        bos: bool = False,
        eos: bool | None = None,
        bos_token: str | int | None = None,
        eos_token: str | int | None = None,
        seq_len: int | None = None,
        pack: Pack | None = None,
        overflow: Overflow = "split",
        shuffle: bool = False,
        seed: int = 0,
        split: Mapping[str, float] | None = None,
        source: Mapping[str, float] | None = None,
        tokens: int | str | None = None,
        shards: int | None = None,
        max_repeats: int | None = None,
        after: StrPath | None = None,
    ) -> None:
        if bos not in (None, False, True) or eos not in (None, False, True):
            raise UsageError("bos and eos are True or False. To name a token, use bos_token or eos_token.")
        if eos_token is not None and eos is False:
            raise UsageError("Choose one of --eos-token and --no-eos.")
        if isinstance(stores, Mapping) and source:
            raise UsageError("Give weights to the stores or to their sources, not to both.")
        self.format, self._named_stores = format, stores
        self.settings = ExportSettings(
            seq_len=_whole(seq_len),
            pack=pack,
            overflow=overflow,
            shuffle=bool(shuffle),
            seed=operator.index(seed),
            split=_as_floats(split or {}, "--split"),
            source=_as_floats(source or {}, "--source"),
            tokens=token_count(tokens),
            shards=_whole(shards),
            max_repeats=_whole(max_repeats),
        )
        self._weights = list(_as_floats(stores, "The mix").values()) if isinstance(stores, Mapping) else None
        self._bos, self._eos = _boundary(bos, bos_token), _boundary(eos, eos_token)
        self._after = None if after is None else local_path(after)
        self._pads = pack == "best-fit" and (format is None or format.pads)
        if format:
            format.check(self.settings, eos_token is not None or eos)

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
    def signature(self) -> str:
        """A hash of all that decides the rows and their format. It takes no planning, and no tokenizer."""
        stores = [(store.path.name, [part.head.layout for part in store.parts]) for store in self.stores]
        asked = [self._weights, self.settings, self._bos, self._eos, self.format and self.format.name]
        earlier = self._earlier and self._earlier.signature
        decisive = [__version__, stores, common_tokenizer(self.stores), asked, earlier]
        return xxh3_128_hexdigest(json.dumps(to_builtins(decisive)).encode())

    def boundary_tokens(self, vocabulary: Vocabulary) -> BoundaryTokens:
        eos_leads = bool(self.format and self.format.eos_leads)
        return choose_boundary_tokens(vocabulary, self._bos, self._eos, self._pads, eos_leads)

    def plan(self) -> tuple[Planner, Receipt]:
        """Plan the rows. The receipt has no outputs yet."""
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
        weights: Sequence[float | None] = self._weights or [None] * len(self.stores)
        return planner, Receipt(
            stores=[_record_of(*each, replay.counted_stores) for each in zip(self.stores, weights, strict=True)],
            settings=settings,
            boundary_tokens=boundaries,
            pad_to=pad_to,
            keeps_masks=keeps_masks,
            plan_checksum=planner.checksum,
            tokenmill=__version__,
            signature=self.signature,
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


def check_data(parts: Iterable[Part], quiet: bool) -> None:
    """Check the files of these parts that planning has not."""
    checksums = data_checksums(parts)
    with Progress(sum(checksum.bytes for checksum in checksums.values()), 0, quiet) as progress:
        require_intact(checksums, lambda size: progress.advance(size, 0))


def contents_of_inputs(store: StoreParts) -> set[tuple[int, str | None]]:
    """Return the size and the hash of each file that a store was built from, by which it is known in any place."""
    return {(each.size, each.hash) for each in store.manifest.identity.inputs if each.size}


def _record_of(store: StoreParts, weight: float | None, earlier: Sequence[StoreParts]) -> StoreRecord:
    record = StoreRecord(str(store.path), store.checksum, store.head.statistics.samples, weight)
    if earlier and all(each.checksum != store.checksum for each in earlier):
        own = contents_of_inputs(store)
        record.shares_inputs_with = next((str(each.path) for each in earlier if own & contents_of_inputs(each)), None)
    return record


def _whole(number: int | None) -> int | None:
    return None if number is None else operator.index(number)


def _boundary(is_wanted: bool | None, token: str | int | None) -> bool | str | int:
    return bool(is_wanted) if token is None else token if isinstance(token, str) else operator.index(token)


def _as_floats(weights: Mapping[Any, float], where: str) -> dict[Any, float]:
    """Return weights of any numeric type as a receipt will hold them."""
    check_weights(weights, where)
    return {name: float(Fraction(str(weight))) for name, weight in weights.items()}
