"""A mix as a dataset, whose rows are read from the stores when they are asked for, and as batches for a model."""

import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, SupportsIndex, TypedDict

import numpy as np
from msgspec import to_builtins
from msgspec.structs import replace
from numpy.typing import NDArray

from tokenmill.core.columns import places_within
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import bulleted
from tokenmill.core.samples import UNTRAINED_LABEL
from tokenmill.training.plan.catalog import GETS_BOS, IS_CUT, TRAINS_EOS, BoundaryTokens
from tokenmill.training.plan.receipt import Receipt
from tokenmill.training.plan.saving import SplitPlan, damage_of_plan, open_saved
from tokenmill.writers.store.field import checked_index
from tokenmill.writers.store.parts import Part, StoreParts, changed_store, parts_in
from tokenmill.writers.store.store import Store, max_mapped_parts

Segment = tuple[int, int, int, int]  # its sample, start and length, and the sample's marks
Span = tuple[np.ndarray, bool]  # some ids, and whether they are trained


class SegmentReader:
    """Reads slices of the stores' samples, which are numbered through. Parts are mapped when they are first read."""

    def __init__(self, stores: Sequence[StoreParts], boundaries: BoundaryTokens) -> None:
        parts = list(filter(len, parts_in(stores)))
        self._starts = list(accumulate(map(len, parts), initial=0))
        self._mapped = lru_cache(max_mapped_parts())(lambda number: _MappedSamples(parts[number]))
        self._cut_at = boundaries.cut_at or 0
        self._bos, self._eos = (np.array([token or 0], np.int32) for token in (boundaries.bos, boundaries.eos))

    def read(self, segments: Iterable[Segment]) -> tuple[list[np.ndarray], list[slice]]:
        """Return the segments' ids in runs, and where the untrained ones lie once those are joined.

        A segment reaches past its sample's stored ids only where an end token is added.
        """
        runs, untrained, end = list[np.ndarray](), [], 0
        for sample, start, length, marks in segments:
            number = bisect_right(self._starts, sample) - 1
            part, position = self._mapped(number), sample - self._starts[number]
            if part.is_all_trained and not marks & (GETS_BOS | IS_CUT):  # most documents
                first, last = part.offsets[position] + start, part.offsets[position + 1]
                stop = first + length
                runs += (part.ids[first:last], self._eos) if stop > last else (part.ids[first:stop],)
                end += length
                continue
            spans = [*[(self._bos, False)] * (marks & GETS_BOS), *part.spans(position)]
            if marks & IS_CUT:
                rooms = accumulate((len(ids) for ids, _ in spans), operator.sub, initial=self._cut_at)
                spans = [(ids[: max(room, 0)], flag) for (ids, flag), room in zip(spans, rooms, strict=False)]
            for ids, is_trained in [*spans, (self._eos, marks & TRAINS_EOS > 0)]:
                runs.append(taken := ids[start : start + length])
                if not is_trained:
                    untrained.append(slice(end, end + len(taken)))
                start, length, end = max(start - len(ids), 0), length - len(taken), end + len(taken)
        return runs, untrained


class _MappedSamples:
    """One part's fields. Their offsets are memoryviews, which give a Python int sooner than an array does."""

    def __init__(self, part: Part) -> None:
        try:
            fields = {name: (field.data, field.offsets.data) for name, field in part.open_fields().items()}
        finally:
            part.check_unchanged()
        (self.ids, self.offsets), self._mask = fields["text"], fields.get("mask")
        self._prompt = fields["prompt"] if "prompt" in fields and len(fields["prompt"][0]) else None
        self.is_all_trained = not (self._mask or self._prompt)

    def spans(self, position: int) -> list[Span]:
        text = self.ids[self.offsets[position] : self.offsets[position + 1]]
        if self._mask:
            data, offsets = self._mask
            ends = list(accumulate(data[offsets[position] : offsets[position + 1]].tolist(), initial=0))
            return [(text[ends[run] : ends[run + 1]], run % 2 == 1) for run in range(len(ends) - 1)]
        if self._prompt:
            data, offsets = self._prompt
            return [(data[offsets[position] : offsets[position + 1]], False), (text, True)]
        return [(text, True)]


class Row(TypedDict):
    """One row, as transformers' causal models take it. The labels are not shifted."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    position_ids: NDArray[np.int64]


class SegmentOrigin(TypedDict):
    """Where some tokens of a row came from: `length` of them, from `start` in sample `index` of `store`."""

    store: str
    index: int
    source: str
    file: str
    row: int
    id: str | None
    start: int
    length: int


class Mix:
    """The rows of a mix, or of one of its splits, as a map-style dataset. `tokenmill.mix` opens one."""

    def __init__(
        self, stores: Sequence[StoreParts], receipt: Receipt, plan: SplitPlan, plan_path: Path | None = None
    ) -> None:
        self.plan_path, self._receipt, self._separate_documents = plan_path, receipt, receipt.separate_documents
        self._account, self._plan, self._marks = plan
        self._reader = SegmentReader(stores, receipt.boundary_tokens)
        self._stores, self._open_store = stores, lru_cache(max_mapped_parts() // 2 + 1)(Store)
        self._store_starts = list(accumulate((store.head.statistics.samples for store in stores), initial=0))

    def __len__(self) -> int:
        return self._account.rows

    def __getitem__(self, index: SupportsIndex) -> Row:
        own = self._segments_of(index)
        runs, untrained = self._reader.read(self._segments(own))
        lengths = self._plan.lengths[own]
        if padding := self._receipt.pad_to and self._receipt.pad_to - int(lengths.sum()):
            runs.append(np.full(padding, self._receipt.boundary_tokens.pad))
            untrained.append(slice(-padding, None))
            lengths = np.append(lengths, padding)
        ids = np.concatenate(runs, dtype=np.int64)
        labels, positions = ids.copy(), np.arange(len(ids))
        for run in untrained:
            labels[run] = UNTRAINED_LABEL
        if self._separate_documents and len(ids):
            starts = lengths.cumsum() - lengths
            positions -= starts.repeat(lengths)
            labels[starts] = UNTRAINED_LABEL  # or the document before would predict them
        return {"input_ids": ids, "labels": labels, "position_ids": positions}

    def __reduce__(self) -> tuple[object, ...]:
        fingerprints = [store.fingerprint for store in self._stores]
        return _reopen, (self.plan_path, fingerprints, self._account.split, self._separate_documents)

    def __repr__(self) -> str:
        return f"<Mix of {', '.join(store.path.name for store in self._stores)}: {len(self):,} rows>"

    @property
    def account(self) -> JsonObject:
        """The counts of samples and tokens, and the mix table, as `export --json` gives them for a split."""
        return to_builtins(self._account)

    def origins(self, index: SupportsIndex) -> list[SegmentOrigin]:
        """Return the samples that a row is made of, in order. Padding follows the last."""
        origins: list[SegmentOrigin] = []
        for sample, start, length, _ in self._segments(self._segments_of(index)):
            number = bisect_right(self._store_starts, sample) - 1
            store, position = self._open_store(self._stores[number]), sample - self._store_starts[number]
            source, file, row, _ = store.origin(position)
            path, row_id = str(store.path), store.id(position)
            origin = SegmentOrigin(
                store=path, index=position, source=source, file=file, row=row, id=row_id, start=start, length=length
            )
            origins.append(origin)
        return origins

    def batches(
        self, global_batch_size: int, step: int = 0, rank: int = 0, world_size: int = 1, *, first_row: int | None = None
    ) -> "Batches":
        """Return one rank's row numbers for each step from `first_row` on, as a DataLoader's `batch_sampler`.

        So a run may resume with any batch size and any number of ranks. `step` stands for that many whole batches.
        """
        if not 0 <= rank < world_size or global_batch_size < 1 or global_batch_size % world_size:
            raise UsageError(
                f"Rank {rank} of {world_size} cannot take an equal share of a batch of {global_batch_size}. "
                "Ranks count from 0, and the global batch size must be a multiple of their number."
            )
        if step and first_row is not None:
            raise UsageError("Give first_row or step, and not both.")
        first, size = step * global_batch_size if first_row is None else first_row, global_batch_size // world_size
        if len(self) < global_batch_size or not 0 <= first <= len(self):
            raise UsageError(
                f"The mix has {len(self):,} rows, so it has no batch of {global_batch_size:,} from row {first:,}. "
                "Raise its `tokens`."
            )
        end = len(self) - (len(self) - first) % global_batch_size
        return Batches(range(first + rank * size, end, global_batch_size), size)

    def _segments_of(self, index: SupportsIndex) -> slice:
        row = checked_index(index, len(self), "rows")
        return slice(*self._plan.row_bounds[row : row + 2].tolist())

    def _segments(self, own: slice) -> Iterator[Segment]:
        return zip(*(array.tolist() for array in (*self._plan.segments(own), self._marks[own])), strict=True)


class Batches:
    """The row numbers of one rank, a list for each step."""

    def __init__(self, starts: range, size: int) -> None:
        self._starts, self.batch_size = starts, size

    @property
    def drop_last(self) -> bool:
        """A DataLoader never asks for this. accelerate does, when it is about to share the batches among the ranks."""
        if self.batch_size < self._starts.step:
            raise UsageError(
                "These batches are one rank's share already, and sharing them again would leave rows unseen. "
                "Under accelerate, leave out rank and world_size, and set split_batches=True."
            )
        return True

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[list[int]]:
        return (list(range(start, start + self.batch_size)) for start in self._starts)


def _reopen(plan_path: Path, fingerprints: list[str], split: str | None, separate_documents: bool) -> Mix:
    """Open a mix again in another process, such as a DataLoader's worker."""
    receipt, plans = open_saved(plan_path)
    stores = [StoreParts(Path(record.path)) for record in receipt.stores]
    for store, fingerprint in zip(stores, fingerprints, strict=True):
        if store.fingerprint != fingerprint:
            raise changed_store(store.path)
    if problems := damage_of_plan(plan_path, stores):
        raise TokenmillError(f"Since the mix was opened, its files were damaged:{bulleted(problems)}\nMix again.")
    return Mix(stores, replace(receipt, separate_documents=separate_documents), plans[split], plan_path)


def collate(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join rows of a mix or of a Parquet export into one row of tensors, for `model(**batch)`.

    Eager attention and SDPA find the documents by `position_ids`, but only with no cache and no attention mask.
    Flash attention takes their offsets, and layers with a convolution take `seq_idx`.
    """
    import torch

    rows = list(rows)
    ids, labels = (np.concatenate([row[key] for row in rows]).astype(np.int64) for key in ("input_ids", "labels"))
    positions = np.concatenate(list(map(_positions, rows))).astype(np.int64)
    is_start = positions == 0
    labels[is_start] = UNTRAINED_LABEL  # or the document before would predict them
    offsets = np.append(np.flatnonzero(is_start), len(ids)).astype(np.int32)
    documents = is_start.cumsum(dtype=np.int32) - 1
    columns = {"input_ids": ids, "labels": labels, "position_ids": positions, "seq_idx": documents}
    return {
        **{name: torch.from_numpy(column[None]) for name, column in columns.items()},
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.from_numpy(offsets)),
        **dict.fromkeys(["max_length_q", "max_length_k"], int(np.diff(offsets).max(initial=0))),
        "use_cache": False,
    }


def _positions(row: Mapping[str, Any]) -> Any:
    if row.get("position_ids") is not None:
        return row["position_ids"]
    return places_within(np.asarray(row.get("seq_lengths", [len(row["input_ids"])]), np.int64))
