"""The samples of an export's stores, numbered through, each as BOS, prompt, text and EOS.

Where masks are kept, an untrained id travels inverted (`~id`), so that a mask goes wherever its token does.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tokenmill.core.columns import UTF8, Column, Integers, bounds_of, gathered, prefixed, repeated, steps, suffixed
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.samples import ROW_IDS
from tokenmill.training.plan.boundaries import (
    GETS_BOS,
    GETS_EOS,
    IS_CUT,
    TRAINS_EOS,
    BoundaryTokens,
    Marks,
    mark,
    mask_of,
)
from tokenmill.writers.store.field import Field
from tokenmill.writers.store.identity import TokenizerRecord
from tokenmill.writers.store.numbered import NumberedSamples
from tokenmill.writers.store.parts import Part, StoreParts

_OWNERS_PER_STEP = 1 << 20
_MASKED_PER_STEP = 1 << 22


def common_tokenizer(stores: Sequence[StoreParts]) -> TokenizerRecord:
    """Return the record of the tokenizer that all the stores have, with a vocabulary that covers all their ids."""
    records = [store.head.identity.tokenizer for store in stores if store.head.identity.tokenizer]
    if not records:
        raise UsageError(f"{stores[0].path} holds text, not tokens. Build it again with -t, without --no-tokenize.")
    return replace(records[0], vocab_size=max(record.vocab_size for record in records))


def have_masks(stores: Sequence[StoreParts]) -> bool:
    return any(store.head.statistics.has_untrained for store in stores)


class Catalog:
    """Reads samples by their number. `lengths` include the boundary tokens, and `added` counts those."""

    def __init__(self, stores: Sequence[StoreParts], boundaries: BoundaryTokens, with_masks: bool) -> None:
        self.stores, self.boundaries = stores, boundaries
        self.tokenizer = common_tokenizer(stores)
        self.dtype = np.dtype(np.int32 if with_masks or self.tokenizer.vocab_size > 1 << 16 else np.uint16)
        self._parts = [part for store in stores for part in store.parts if len(part)]
        self._numbered = NumberedSamples(self._parts)
        self._readers = [_PartReader(part, boundaries, with_masks, self.dtype) for part in self._parts]
        self.added = np.concatenate([part.added for part in self._readers])
        self.lengths = np.concatenate([part.read_lengths() for part in self._parts])
        self.lengths += self.added
        self.store_bounds = bounds_of(np.array([store.head.statistics.samples for store in stores]))
        ranks = np.argsort([store.checksum for store in stores], kind="stable").argsort()
        self._ranks = ranks.astype(np.min_scalar_type(len(stores)))

    @cached_property
    def marks(self) -> Marks:
        return np.concatenate([reader.marks for reader in self._readers])

    def by_checksum(self, samples: Integers) -> NDArray[np.intp]:
        """Order sorted samples by their stores' checksums, so that it does not matter which store is named first."""
        return self._ranks[self.store_bounds[1:].searchsorted(samples, "right")].argsort(kind="stable")

    def parts_with(self, samples: Integers) -> list[Part]:
        owners = (self._numbered.owners(step) for step in np.array_split(samples, len(samples) // _OWNERS_PER_STEP + 1))
        return [self._parts[number] for number in sorted(set().union(*map(np.unique, owners)))]

    def row_ids(self, samples: Integers) -> Column:
        """Return the id of each sample's row, which is empty if it has none."""
        return self._numbered.column(ROW_IDS, samples, UTF8)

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
        self._part, self._boundaries, self._with_masks, self._dtype = part, boundaries, with_masks, dtype
        self.marks, self.added = mark(part, boundaries)

    def read(self, samples: NDArray[np.int64], starts: NDArray[np.int32], lengths: NDArray[np.int32]) -> Column:
        fields = self._part.open_fields()
        prompts, texts = fields.get("prompt"), fields["text"]
        skipped, taken = self._measured(fields, samples, starts, lengths)
        ids = _ids(texts, samples, skipped[2], taken[2], self._dtype)
        eos = np.int32(self._boundaries.eos or 0)
        if prompts is not None:
            prompt = _ids(prompts, samples, skipped[1], taken[1], self._dtype)
            ids = prefixed(ids, prompt._replace(data=self._untrained(prompt.data)))
        elif self._with_masks:
            ids = ids._replace(data=ids.data ^ mask_of(fields["mask"], samples, skipped[2], taken[2]))
        ids = prefixed(ids, repeated(self._untrained(np.int32(self._boundaries.bos or 0)), taken[0]))
        return suffixed(ids, repeated(np.where(self.marks[samples] & TRAINS_EOS, eos, self._untrained(eos)), taken[3]))

    def train_something(
        self, samples: NDArray[np.int64], starts: NDArray[np.int32], lengths: NDArray[np.int32]
    ) -> NDArray[np.bool_]:
        fields = self._part.open_fields()
        skipped, taken = self._measured(fields, samples, starts, lengths)
        trained = taken[2]
        if "mask" in fields:
            trained = Column(mask_of(fields["mask"], samples, skipped[2], taken[2]), taken[2]).occurrences(0)
        return trained + taken[3] * (self.marks[samples] & TRAINS_EOS) > 0

    def _measured(
        self, fields: dict[str, Field], samples: NDArray[np.int64], starts: Integers, lengths: Integers
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return how much each slice skips, and how much it takes, of the BOS, the prompt, the text and the EOS.

        Each array has a line for each of those four, and a column for each slice.
        """
        marks = self.marks[samples]
        prompts = fields["prompt"].sizes(samples) if "prompt" in fields else np.zeros_like(samples)
        sizes = np.array([marks & GETS_BOS > 0, prompts, fields["text"].sizes(samples), marks & GETS_EOS > 0])
        if (is_cut := marks & IS_CUT > 0).any():
            ends = sizes[:3, is_cut].cumsum(axis=0).clip(max=self._boundaries.cut_at or 0)
            sizes[:3, is_cut] = np.diff(ends, axis=0, prepend=0)
        begins = sizes.cumsum(axis=0) - sizes
        skipped = (starts - begins).clip(0, sizes)
        return skipped, (starts + lengths - begins).clip(0, sizes) - skipped

    def _untrained(self, ids: Any) -> Any:
        return ~ids if self._with_masks else ids


def _ids(
    field: Field, samples: NDArray[np.int64], skipped: Integers, taken: NDArray[np.int64], dtype: np.dtype
) -> Column:
    ids = gathered(field.data, field.offsets[samples] + skipped, taken).data
    if ids.min(initial=0) < 0:
        raise TokenmillError(f"{field.path} has the id {ids.min()}, which no tokenizer gives. Mend its reader.")
    return Column(ids.astype(dtype, copy=False), taken)
