"""The samples of an export's stores, numbered through, each as BOS, prompt, text and EOS.

Where masks are kept, an untrained id travels inverted (`~id`), so that a mask goes wherever its token does.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tokenmill.core.columns import (
    UTF8,
    Column,
    Integers,
    bounds_of,
    gathered,
    places_within,
    prefixed,
    repeated,
    steps,
    suffixed,
)
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.writers.plan.boundaries import BoundaryTokens
from tokenmill.writers.store.field import Field
from tokenmill.writers.store.folder import ROW_IDS
from tokenmill.writers.store.identity import SEVERAL_CORPORA, TokenizerRecord
from tokenmill.writers.store.numbered import NumberedSamples
from tokenmill.writers.store.parts import Part, StoreParts

_SAMPLES_PER_STEP = 1 << 12
_OWNERS_PER_STEP = 1 << 20
_MASKED_PER_STEP = 1 << 22


def common_tokenizer(stores: Sequence[StoreParts]) -> TokenizerRecord:
    """Return the record of the tokenizer that all the stores have, with a vocabulary that covers all their ids."""
    records = [store.head.identity.tokenizer for store in stores if store.head.identity.tokenizer]
    if not records:
        raise UsageError(f"{stores[0].path} holds text, not tokens. Build it again with -t, without --no-tokenize.")
    return replace(records[0], vocab_size=max(record.vocab_size for record in records))


def have_masks(stores: Sequence[StoreParts]) -> bool:
    return any(store.head.statistics.trained_tokens < store.head.statistics.tokens for store in stores)


def shortest_cut_length(part: Part) -> float:
    """Return the length from which a sample may have been cut by `--max-tokens`, and so stops before its end."""
    settings = part.head.identity.settings
    if not part.head.statistics.cut_samples:
        return math.inf
    return 0 if settings.corpus == SEVERAL_CORPORA else settings.max_tokens or 0


class Catalog:
    """Reads samples by their number. `lengths` include the boundary tokens, and `added` counts those."""

    def __init__(self, stores: Sequence[StoreParts], boundaries: BoundaryTokens, with_masks: bool) -> None:
        self.stores = stores
        self.tokenizer = common_tokenizer(stores)
        self.dtype = np.dtype(np.int32 if with_masks or self.tokenizer.vocab_size > 1 << 16 else np.uint16)
        self._parts = [part for store in stores for part in store.parts if len(part)]
        self._numbered = NumberedSamples(self._parts)
        self._readers = [_PartReader(part, boundaries, with_masks, self.dtype) for part in self._parts]
        self.added = np.concatenate([part.added for part in self._readers])
        self.lengths = np.concatenate([part.read_lengths() for part in self._parts])
        self.lengths += self.added
        self.store_bounds = bounds_of(np.array([store.head.statistics.samples for store in stores]))

    @property
    def gets_bos(self) -> NDArray[np.bool_]:
        return np.concatenate([reader.gets_bos for reader in self._readers])

    def by_checksum(self, samples: Integers) -> Integers:
        """Reorder sorted samples by their stores' checksums, so that it does not matter which store is named first."""
        of_store = np.split(samples, samples.searchsorted(self.store_bounds[1:-1]))
        order = sorted(range(len(self.stores)), key=lambda number: self.stores[number].checksum)
        return np.concatenate([of_store[number] for number in order])

    def parts_with(self, samples: Integers) -> list[Part]:
        owners = (self._numbered.owners(step) for step in np.array_split(samples, len(samples) // _OWNERS_PER_STEP + 1))
        return [self._parts[number] for number in sorted(set().union(*map(np.unique, owners)))]

    def classify(self, label: Callable[[Part, NDArray[np.void]], Integers]) -> Integers:
        """Return a label for each sample. `label` is given a part and some of its origins."""
        return np.concatenate([label(part, origins) for part in self._parts for origins in part.read_origins()])

    def row_ids(self, samples: Integers) -> Column:
        """Return the id of each sample's row, which is empty if it has none."""
        return self._numbered.column(ROW_IDS, samples, UTF8)

    def are_conversations(self, samples: Integers) -> NDArray[np.bool_]:
        """Tell which samples are of a store that has masks, and not only prompts."""
        has_masks = np.array(["mask" in store.head.layout.fields for store in self.stores])
        return has_masks[self.store_bounds.searchsorted(samples, "right") - 1]

    def read(self, samples: Integers, starts: NDArray[np.int32], lengths: NDArray[np.int32]) -> Column:
        """Return the ids of one slice of each sample. The reads are long if the samples are in order."""
        columns = [reader.read(own, starts[run], lengths[run]) for reader, own, run in self._runs(samples)]
        return columns[0] if len(columns) == 1 else Column.joined(columns)

    def train_something(
        self, samples: Integers, starts: NDArray[np.int32], lengths: NDArray[np.int32]
    ) -> NDArray[np.bool_]:
        """Tell which slices have a trained token. It reads the masks, and no ids."""
        found, order = np.empty(len(samples), bool), samples.argsort(kind="stable")
        for a, b in pairwise(steps(bounds_of(lengths[order]), _MASKED_PER_STEP)):
            for reader, own, run in self._runs(samples[order[a:b]]):
                which = order[a:b][run]
                found[which] = reader.train_something(own, starts[which], lengths[which])
        return found

    def _runs(self, samples: Integers) -> Iterator[tuple["_PartReader", NDArray[np.int64], slice]]:
        """Yield each run of samples that lie in one part: its reader, their positions there, and the run."""
        owners, bounds = self._numbered.owners(samples), self._numbered.bounds
        for a, b in pairwise([0, *np.flatnonzero(np.diff(owners)) + 1, len(samples)]):
            yield self._readers[owners[a]], samples[a:b] - bounds[owners[a]], slice(a, b)


class _PartReader:
    """Reads one part's samples with their boundary tokens. It maps the files for each read, to keep memory flat."""

    def __init__(self, part: Part, boundaries: BoundaryTokens, with_masks: bool, dtype: np.dtype) -> None:
        self._part = part
        self._dtype = dtype
        self._boundaries = boundaries
        self._with_masks = with_masks
        self.gets_bos = self._lacks(boundaries.bos, at_start=True)
        self._gets_eos = self._lacks(boundaries.eos, at_start=False)
        if boundaries.eos is not None and "mask" in part.head.layout.fields:
            self._gets_eos &= ~self._ends_before_one_untrained_token(boundaries.eos)
        self.added = self.gets_bos.astype(np.int8) + self._gets_eos
        if boundaries.eos_leads:  # one that the sample has at its end moves to the front
            self.added -= ~self._lacks(boundaries.bos, at_start=False) & (part.read_lengths() + self.added > 1)

    def read(self, samples: NDArray[np.int64], starts: NDArray[np.int32], lengths: NDArray[np.int32]) -> Column:
        fields = self._part.open_fields()
        prompts, texts = fields.get("prompt"), fields["text"]
        sizes, skipped, taken = self._measured(fields, samples, starts, lengths)
        ids = _ids(texts, samples, skipped[2], taken[2], self._dtype)
        eos: Any = np.int32(self._boundaries.eos or 0)
        if prompts is not None:
            prompt = _ids(prompts, samples, skipped[1], taken[1], self._dtype)
            ids = prefixed(ids, prompt._replace(data=self._untrained(prompt.data)))
        elif self._with_masks:
            ids = ids._replace(data=ids.data ^ _mask(fields["mask"], samples, skipped[2], taken[2]))
            eos = eos ^ self._mask_of_eos(fields["mask"], samples, sizes[2])
        ids = prefixed(ids, repeated(self._untrained(np.int32(self._boundaries.bos or 0)), taken[0]))
        return suffixed(ids, repeated(eos, taken[3]))

    def train_something(
        self, samples: NDArray[np.int64], starts: NDArray[np.int32], lengths: NDArray[np.int32]
    ) -> NDArray[np.bool_]:
        fields = self._part.open_fields()
        sizes, skipped, taken = self._measured(fields, samples, starts, lengths)
        if "mask" not in fields:
            return taken[2] + taken[3] > 0
        trained = Column(_mask(fields["mask"], samples, skipped[2], taken[2]), taken[2]).occurrences(0)
        return trained + taken[3] * (self._mask_of_eos(fields["mask"], samples, sizes[2]) == 0) > 0

    def _measured(
        self, fields: dict[str, Field], samples: NDArray[np.int64], starts: Integers, lengths: Integers
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return how long the BOS, the prompt, the text and the EOS are, and how much a slice skips and takes of each.

        Each array has a line for each of those four, and a column for each slice.
        """
        stored = (_sizes(fields.get(name), samples) for name in ("prompt", "text"))
        sizes = np.array([self.gets_bos[samples], *stored, self._gets_eos[samples]])
        begins = sizes.cumsum(axis=0) - sizes
        skipped = (starts - begins).clip(0, sizes)
        return sizes, skipped, (starts + lengths - begins).clip(0, sizes) - skipped

    def _mask_of_eos(self, masks: Field, samples: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int8]:
        return _mask_of_last(masks, samples, sizes) | -(sizes >= shortest_cut_length(self._part)).astype(np.int8)

    def _ends_before_one_untrained_token(self, token: int) -> NDArray[np.bool_]:
        """Tell which samples end as a chat does whose template writes a line end after its end token."""
        found = np.zeros(len(self._part), bool)
        for first in range(0, len(found), _SAMPLES_PER_STEP):
            fields = self._part.open_fields()
            offsets = fields["text"].offsets[first : first + _SAMPLES_PER_STEP + 1]
            sizes = np.diff(offsets)
            own = np.flatnonzero(sizes > 1)
            own = own[fields["text"].data[offsets[own + 1] - 2] == token]
            found[first + own] = _mask_of_last(fields["mask"], first + own, sizes[own]) != 0
        return found

    def _untrained(self, ids: Any) -> Any:
        return ~ids if self._with_masks else ids

    def _lacks(self, token: int | None, at_start: bool) -> NDArray[np.bool_]:
        """Tell which samples do not begin, or do not end, with the token."""
        lacks = np.full(len(self._part), token is not None)
        if token is None or token > self._part.head.layout.largest_id:  # which saves a pass over the store
            return lacks
        names = ("text", "prompt") if at_start else ("prompt", "text")  # the second decides, unless it is empty
        for first in range(0, len(lacks), _SAMPLES_PER_STEP):
            fields = self._part.open_fields()
            for field in (fields[name] for name in names if name in fields):
                offsets = field.offsets[first : first + _SAMPLES_PER_STEP + 1]
                filled = np.flatnonzero(np.diff(offsets))
                lacks[first + filled] = field.data[offsets[filled] if at_start else offsets[filled + 1] - 1] != token
        return lacks


def _sizes(field: Field | None, samples: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.zeros_like(samples) if field is None else field.offsets[samples + 1] - field.offsets[samples]


def _ids(
    field: Field, samples: NDArray[np.int64], skipped: Integers, taken: NDArray[np.int64], dtype: np.dtype
) -> Column:
    ids = gathered(field.data, field.offsets[samples] + skipped, taken).data
    if ids.min(initial=0) < 0:
        raise TokenmillError(f"{field.path} has the id {ids.min()}, which no tokenizer gives. Mend its reader.")
    return Column(ids.astype(dtype, copy=False), taken)


def _mask(masks: Field, samples: NDArray[np.int64], skipped: Integers, taken: NDArray[np.int64]) -> NDArray[np.int8]:
    """Return, for each token of these slices of the texts, 0 if it is trained and otherwise all ones."""
    runs, counts = gathered(masks.data, masks.offsets[samples], _sizes(masks, samples))
    bounds = bounds_of(runs)
    first = np.repeat(bounds[bounds_of(counts)[:-1]] + skipped, counts)
    last = first + np.repeat(taken, counts)
    overlaps = bounds[1:].clip(first, last) - bounds[:-1].clip(first, last)
    return np.repeat((places_within(counts) % 2 - 1).astype(np.int8), overlaps)


def _mask_of_last(masks: Field, samples: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int8]:
    mask = np.full(len(samples), -1, np.int8)
    mask[sizes > 0] = _mask(masks, samples, sizes - 1, sizes.clip(max=1))
    return mask
