"""What an export or a mix is asked for: its keywords, checked, and the plan, receipt and summary that follow."""

import operator
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import asdict

from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.export_settings import ExportSettings, PlanOptions, checked_weights, shares_of
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, printable, some, table
from tokenmill.core.urls import local_path
from tokenmill.step import Fingerprint
from tokenmill.training.plan.catalog import BoundaryTokens, Catalog, common_tokenizer, holds_conversations
from tokenmill.training.plan.packing import SMALLER_PLAN
from tokenmill.training.plan.planner import Planner, RowRule
from tokenmill.training.plan.receipt import FORMAT_VERSION, Receipt, StoreRecord
from tokenmill.training.plan.usage import Replay, Usage, supply_after
from tokenmill.version import __version__
from tokenmill.workers.tokenizers.references import USUAL_TOKENS, token_of_role
from tokenmill.writers.formats import ExportFormat
from tokenmill.writers.store.identity import TokenizerRecord
from tokenmill.writers.store.integrity import require_intact_indexes
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import open_all, paths_of

if TYPE_CHECKING:
    from tokenmill.workers.tokenizers.references import Reference

_FATES = {"split": "split", "truncate": "truncated", "drop": "dropped"}


class Vocabulary:
    """Looks tokens up in a store's copy of its tokenizer, which is opened only when that is needed."""

    def __init__(self, record: TokenizerRecord, tokenizer: "Path | Reference | None") -> None:
        self._record, self._tokenizer = record, tokenizer

    def id_of(self, token: str) -> int | None:
        if (reference := self._reference) is None:
            return None
        found = reference.special_tokens[token] if token in reference.special_tokens else reference.token_to_id(token)
        if found is None and len(ids := reference.encode(token, True)) == 1 and reference.decode(ids) == token:
            found = ids[0]  # a byte-level vocabulary has another name for "\n"
        return found

    def describe(self, token_id: int) -> str:
        """Return a token's id, behind its text if that is known."""
        reference, text = self._reference, None
        if reference and token_id < reference.vocab_size:
            is_special = token_id in reference.special_tokens.values()
            text = (not is_special and reference.decode([token_id])) or reference.id_to_token(token_id)
        return f"id {token_id}" if text is None else f"{printable(text)} (id {token_id})"

    def id_of_role(self, *roles: str) -> int | None:
        """Return the id of the first of these roles that the tokenizer has a token for."""
        tokens, ids = self._record.roles, self._record.role_ids or {}
        special = self._reference.special_tokens if self._reference and not tokens else {}
        for role in roles:
            if role in ids:
                return ids[role]
            if token := token_of_role(role, tokens, special):
                return self.id_of(token)
        return None

    def boundary_id(self, role: str, wanted: bool | int | str | None) -> int | None:
        """Return the id to add. `wanted` says whether to add the tokenizer's own token, or names one."""
        name, size = self._record.name, self._record.vocab_size
        if wanted is False or wanted is None:
            return None
        if wanted is True:
            if (found := self.id_of_role(role)) is None:
                cure = f"Give its text or its id with --{role}-token{', or add --no-eos' * (role == 'eos')}"
                raise UsageError(f"The tokenizer {name} names no {role.upper()}. {cure}.")
            return found
        found = self.id_of(wanted) if isinstance(wanted, str) else operator.index(wanted)
        if found is None or not 0 <= found < size:
            has_copy = self._tokenizer is not None
            either = "the token's text, or its id" if has_copy else "an id, since the store has no copy of it"
            raise UsageError(
                f"--{role}-token {wanted!r} is not one token of {name}, whose ids are 0 to {size - 1}. Give {either}."
            )
        return found

    def require_end_of_text(self) -> None:
        """Refuse an instruct model's end token, which would teach it that a document is a turn."""
        own = self._record.roles.get("eos")
        if own and own not in USUAL_TOKENS["eos"] and self._reference:
            usual = token_of_role("eos", {}, self._reference.special_tokens)
            if usual or self._record.eos_ends_turns:
                raise UsageError(
                    f"The end token of {self._record.name}, {printable(own)}, ends a turn and not a document. Name the "
                    f"one that does, as with --eos-token {shlex.quote(usual or own)}."
                )

    @cached_property
    def _reference(self) -> "Reference | None":
        from tokenmill.workers.tokenizers.loading import load_reference

        return load_reference(self._tokenizer)[0] if isinstance(self._tokenizer, Path) else self._tokenizer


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
        bos_id, eos_id = vocabulary.boundary_id("bos", self._bos), vocabulary.boundary_id("eos", eos)
        pads = [vocabulary.id_of_role("pad"), eos_id, vocabulary.id_of_role("eos", "unk")] if self._pads else []
        pad_id = next((found for found in pads if found is not None), 0)
        if eos_id is None:
            return BoundaryTokens(bos_id, pad=pad_id)
        if self.format and self.format.eos_leads and bos_id in (None, eos_id):
            return BoundaryTokens(eos_id, pad=pad_id, eos_leads=True)
        cut_at = options.seq_len - 1 if options.seq_len and options.overflow == "truncate" else None
        return BoundaryTokens(bos_id, eos_id, pad_id, False, self._eos is None and not self._joins_rows, cut_at)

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
        earlier = self._replay and self._replay.receipt.tokenizer
        if earlier and (own := common_tokenizer(stores)).fingerprint != earlier.fingerprint:
            raise TokenmillError(
                f"{self._options.after} is of a mix with the tokenizer {earlier.name}, whose ids are not those of "
                f"these stores' {own.name}. Build them again with that tokenizer, or leave out --after."
            )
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
        require_intact_indexes(stores)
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
            nulls=dict(planner.where.nulls),
            after=self._replay.phases if self._replay else [],
        )

    @cached_property
    def _replay(self) -> Replay | None:
        return None if self._options.after is None else Replay(local_path(self._options.after), self.stores)


def repeated_stores(stores: Sequence[StoreParts]) -> list[str]:
    """Return the paths of the stores that have the very samples of an earlier one."""
    firsts = {store.checksum: store for store in reversed(stores)}
    return [str(store.path) for store in stores if store is not firsts[store.checksum]]


def summarize(receipt: Receipt, vocabulary: Vocabulary, with_table: bool = False) -> Iterator[str]:
    yield from _boundary_tokens(receipt, vocabulary)
    settings = receipt.settings
    if settings.where:
        yield f"Only the samples that meet: {printable(' and '.join(settings.where))}"
    for key, count in receipt.nulls.items():
        yield f"Left out, with no value for {printable(key)}: {counted(count, 'sample')}"
    for account in receipt.splits:
        line = f"{counted(account.samples, 'sample')} in {counted(account.rows, 'row')}"
        tokens = account.tokens
        if settings.pack == "best-fit" and settings.seq_len:
            line += f", {(tokens['out'] - tokens['padded']) / (account.rows * settings.seq_len):.2%} full"
        if count := account.overlong_samples:
            line += f"; {count:,} over {settings.seq_len:,} tokens, and {_FATES[settings.overflow or 'split']}"
        if account.untrained_segments:
            line += f"; {counted(account.untrained_segments, 'segment')} left out, for having no trained token"
        if account.split_conversations:
            line += f"; {counted(account.split_conversations, 'conversation')} split"
        if account.shards < (settings.shards or 1):
            line += f"; enough for only {counted(account.shards, 'file')}"
        yield "\n" + (f"{account.split}: {line}" if account.split else line)
        yield (
            "Tokens: {in:,} in + {added:,} added + {padded:,} padded - {cut:,} cut - {left_over:,} left over"
            " = {out:,} out".format_map(tokens)
        )
        if with_table or len(account.mix) > 1 or settings.tokens or settings.source or receipt.after:
            yield _mix_table(account.mix, with_earlier=bool(receipt.after))


def _boundary_tokens(receipt: Receipt, vocabulary: Vocabulary) -> Iterator[str]:
    boundaries, named = receipt.boundary_tokens, vocabulary.describe
    if boundaries.bos is not None:
        yield f"{'End' if boundaries.eos_leads else 'Start'} token, before each sample: {named(boundaries.bos)}"
    if boundaries.eos is not None:
        each = "document" if boundaries.spares_conversations else "sample"
        yield f"End token, after each {each}: {named(boundaries.eos)}"
    elif not boundaries.eos_leads:
        yield "No end token was added (see --eos)."
    if any(account.tokens["padded"] for account in receipt.splits):
        yield f"Padding: {named(boundaries.pad)}"


def _mix_table(mix: list[JsonObject], with_earlier: bool) -> str:
    total = sum(each["taken"] for each in mix)
    columns = {
        "from": [printable(each["name"], 40) for each in mix],
        "tokens": [f"{each['available']:,}" for each in mix],
        "wanted": [f"{each['wanted']:,}" for each in mix],
        "taken": [f"{each['taken']:,}" for each in mix],
        "share": [f"{each['taken'] / (total or 1):.1%}" for each in mix],
        "repeated": [f"{each['repeats']:.2f}×{' (capped)' * each['capped']}" for each in mix],
    }
    if with_earlier:
        columns["in all phases"] = [
            f"{(each['taken_before'] + each['taken']) / (each['available'] or 1):.2f}×" for each in mix
        ]
    return table(list(zip(*columns.values(), strict=True)), list(columns))
