"""The samples of an export's stores, numbered through, each as BOS, prompt, text and EOS.

A sample gets a start or an end token unless it has that token there already. A start token, a prompt and padding are
never trained. An end token is trained as the token before it is, but not after an answer that was cut short. Planning
applies this rule once, and export and mix read the marks that it gives.

Where masks are kept, an untrained id travels inverted (`~id`), so that a mask goes wherever its token does.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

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
from tokenmill.core.samples import ROW_IDS
from tokenmill.writers.store.field import Field
from tokenmill.writers.store.identity import SEVERAL_CORPORA, TokenizerRecord
from tokenmill.writers.store.manifest import Manifest
from tokenmill.writers.store.numbered import NumberedSamples
from tokenmill.writers.store.parts import Part, StoreParts

_OWNERS_PER_STEP = 1 << 20
_MASKED_PER_STEP = 1 << 22

GETS_BOS, GETS_EOS, TRAINS_EOS, IS_CUT, HAS_PROMPT = 1, 2, 4, 8, 16  # the bits of a sample's marks
Marks = NDArray[np.int8]

_SAMPLES_PER_STEP = 1 << 12


@dataclass(frozen=True)
class BoundaryTokens:
    """The ids that an export adds. With `eos_leads`, `bos` is an end token that goes before each sample instead."""

    bos: int | None = None
    eos: int | None = None
    pad: int = 0
    eos_leads: bool = False
    spares_conversations: bool = False  # which end in a token of their own
    cut_at: int | None = None  # a sample that is truncated has its end token after this many


def holds_conversations(head: Manifest) -> bool:
    return "mask" in head.layout.fields and head.statistics.has_untrained


def common_tokenizer(stores: Sequence[StoreParts]) -> TokenizerRecord:
    """Return the record of the tokenizer that all the stores have, with a vocabulary that covers all their ids."""
    records = [store.head.identity.tokenizer for store in stores if store.head.identity.tokenizer]
    if not records:
        raise UsageError(f"{stores[0].path} holds text, not tokens. Build it again with -t, without --no-tokenize.")
    return replace(records[0], vocab_size=max(record.vocab_size for record in records))


def have_masks(stores: Sequence[StoreParts]) -> bool:
    return any(store.head.statistics.has_untrained for store in stores)


class _Slices(NamedTuple):
    """Slices of one part's samples. `skipped` and `taken` have a line each for the BOS, prompt, text and EOS."""

    fields: dict[str, Field]
    samples: NDArray[np.int64]
    marks: Marks
    skipped: np.ndarray
    taken: np.ndarray


class Catalog:
    """Reads samples by their number. `lengths` include the boundary tokens, and `added` counts those."""

    def __init__(self, stores: Sequence[StoreParts], boundaries: BoundaryTokens, with_masks: bool) -> None:
        self.stores, self.boundaries, self._with_masks = stores, boundaries, with_masks
        self.tokenizer = common_tokenizer(stores)
        self.dtype = np.dtype(np.int32 if with_masks or self.tokenizer.vocab_size > 1 << 16 else np.uint16)
        self._parts = [part for store in stores for part in store.parts if len(part)]
        self._numbered = NumberedSamples(self._parts)
        marks, added = zip(*(_marked(part, boundaries) for part in self._parts), strict=True)
        self.marks, self.added = np.concatenate(marks), np.concatenate(added)
        self.lengths = np.concatenate([part.read_lengths() for part in self._parts])
        self.lengths += self.added
        self.store_bounds = bounds_of(np.array([store.head.statistics.samples for store in stores]))
        ranks = np.argsort([store.checksum for store in stores], kind="stable").argsort()
        self._ranks = ranks.astype(np.min_scalar_type(len(stores)))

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
        columns, bos, eos = [], np.int32(self.boundaries.bos or 0), np.int32(self.boundaries.eos or 0)
        for fields, own, marks, skipped, taken in self._measured(samples, starts, lengths):
            ids = self._ids(fields["text"], own, skipped[2], taken[2])
            if "prompt" in fields:
                prompt = self._ids(fields["prompt"], own, skipped[1], taken[1])
                ids = prefixed(ids, prompt._replace(data=self._untrained(prompt.data)))
            elif self._with_masks:
                ids = ids._replace(data=ids.data ^ _mask_of(fields["mask"], own, skipped[2], taken[2]))
            ids = prefixed(ids, repeated(self._untrained(bos), taken[0]))
            columns.append(suffixed(ids, repeated(np.where(marks & TRAINS_EOS, eos, self._untrained(eos)), taken[3])))
        return columns[0] if len(columns) == 1 else Column.joined(columns)

    def train_something(self, samples: Integers, starts: Integers, lengths: Integers) -> NDArray[np.bool_]:
        """Tell which slices have a trained token. It reads the masks, and no ids."""
        found, order = np.empty(len(samples), bool), samples.argsort(kind="stable")
        for a, b in pairwise(steps(bounds_of(lengths[order]), _MASKED_PER_STEP)):
            which, counts = order[a:b], []
            for fields, own, marks, skipped, taken in self._measured(samples[which], starts[which], lengths[which]):
                trained = taken[2]
                if "mask" in fields:
                    trained = Column(_mask_of(fields["mask"], own, skipped[2], taken[2]), taken[2]).occurrences(0)
                counts.append(trained + taken[3] * (marks & TRAINS_EOS))
            found[which] = np.concatenate(counts) > 0
        return found

    def _measured(self, samples: Integers, starts: Integers, lengths: Integers) -> Iterator[_Slices]:
        """Yield each run of slices that lie in one part. Its files are mapped anew, to keep memory flat."""
        owners = self._numbered.owners(samples)
        for a, b in pairwise([0, *np.flatnonzero(np.diff(owners)) + 1, len(samples)]):
            fields, marks = self._parts[owners[a]].open_fields(), self.marks[samples[a:b]]
            own = samples[a:b] - self._numbered.bounds[owners[a]]
            prompts = fields["prompt"].sizes(own) if "prompt" in fields else np.zeros_like(own)
            sizes = np.array([marks & GETS_BOS > 0, prompts, fields["text"].sizes(own), marks & GETS_EOS > 0])
            if (is_cut := marks & IS_CUT > 0).any():
                ends = sizes[:3, is_cut].cumsum(axis=0).clip(max=self.boundaries.cut_at or 0)
                sizes[:3, is_cut] = np.diff(ends, axis=0, prepend=0)
            begins = sizes.cumsum(axis=0) - sizes
            skipped = (starts[a:b] - begins).clip(0, sizes)
            yield _Slices(fields, own, marks, skipped, (starts[a:b] + lengths[a:b] - begins).clip(0, sizes) - skipped)

    def _ids(self, field: Field, samples: NDArray[np.int64], skipped: Integers, taken: NDArray[np.int64]) -> Column:
        ids = gathered(field.data, field.offsets[samples] + skipped, taken).data
        if ids.min(initial=0) < 0:
            raise TokenmillError(f"{field.path} has the id {ids.min()}, which no tokenizer gives. Mend its reader.")
        return Column(ids.astype(self.dtype, copy=False), taken)

    def _untrained(self, ids: Any) -> Any:
        return ~ids if self._with_masks else ids


def _marked(part: Part, boundaries: BoundaryTokens) -> tuple[Marks, NDArray[np.int8]]:
    """Return the marks of a part's samples, and by how many tokens each sample grows."""
    eos = None if boundaries.spares_conversations and holds_conversations(part.head) else boundaries.eos
    gets_bos, gets_eos = _lacks(part, boundaries.bos, at_start=True), _lacks(part, eos, at_start=False)
    trains_eos, is_cut, has_prompt = np.ones(len(part), bool), np.zeros(len(part), bool), _has_prompt(part)
    if eos is not None and "mask" in part.head.layout.fields:
        for samples, fields in in_steps(part):
            text, sizes = fields["text"], fields["text"].sizes(samples)
            ends_trained = _ends_trained(fields["mask"], samples, sizes)
            trains_eos[samples] = ends_trained & (sizes < _shortest_cut_length(part))
            # Some templates write a line end after their end token.
            unsure = samples[(sizes > 1) & ~ends_trained]
            gets_eos[unsure] &= text.data[text.offsets[unsure + 1] - 2] != eos
    if eos is not None and boundaries.cut_at is not None:
        is_cut = part.read_lengths() + gets_bos + gets_eos > boundaries.cut_at + 1
        gets_eos, trains_eos = gets_eos | is_cut, trains_eos & ~(is_cut & has_prompt)
    added = gets_bos.astype(np.int8) + gets_eos
    if boundaries.eos_leads:  # one that the sample has at its end moves to the front
        added -= ~_lacks(part, boundaries.bos, at_start=False) & (part.read_lengths() + added > 1)
    bits = {GETS_BOS: gets_bos, GETS_EOS: gets_eos, TRAINS_EOS: trains_eos, IS_CUT: is_cut, HAS_PROMPT: has_prompt}
    return np.bitwise_or.reduce([is_set * np.int8(bit) for bit, is_set in bits.items()]), added


def _mask_of(masks: Field, samples: NDArray[np.int64], skipped: Integers, taken: Integers) -> NDArray[np.int8]:
    """Return, for each token of these slices of the texts, 0 if it is trained and otherwise all ones."""
    runs, counts = gathered(masks.data, masks.offsets[samples], masks.sizes(samples))
    bounds = bounds_of(runs)
    first = np.repeat(bounds[bounds_of(counts)[:-1]] + skipped, counts)
    last = first + np.repeat(taken, counts)
    overlaps = bounds[1:].clip(first, last) - bounds[:-1].clip(first, last)
    return np.repeat((places_within(counts) % 2 - 1).astype(np.int8), overlaps)


def prompt_of(fields: dict[str, Field], samples: NDArray[np.int64]) -> tuple[Field, NDArray[np.int64]]:
    """Return the field that has the untrained tokens with which the samples begin, and how many each has."""
    if "prompt" in fields:
        return fields["prompt"], fields["prompt"].sizes(samples)
    masks, lengths = fields["mask"], np.zeros_like(samples)
    has_runs = masks.sizes(samples) > 0
    lengths[has_runs] = masks.data[masks.offsets[samples[has_runs]]]
    return fields["text"], lengths


def _has_prompt(part: Part) -> NDArray[np.bool_]:
    if not part.head.statistics.has_untrained:
        return np.zeros(len(part), bool)
    return np.concatenate([prompt_of(fields, samples)[1] > 0 for samples, fields in in_steps(part)])


def _ends_trained(masks: Field, samples: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
    ends_trained = np.zeros(len(samples), bool)
    ends_trained[sizes > 0] = _mask_of(masks, samples, sizes - 1, sizes.clip(max=1)) == 0
    return ends_trained


def _shortest_cut_length(part: Part) -> float:
    """Return the length from which a sample may have been cut by `--max-tokens`, and so stops before its end."""
    settings = part.head.identity.settings
    if not part.head.statistics.cut_samples:
        return math.inf
    return 0 if settings.corpus == SEVERAL_CORPORA else settings.max_tokens or 0


def _lacks(part: Part, token: int | None, at_start: bool) -> NDArray[np.bool_]:
    """Tell which samples do not begin, or do not end, with the token."""
    lacks = np.full(len(part), token is not None)
    if token is None or token > part.head.layout.largest_id:  # which saves a pass over the store
        return lacks
    names = ("text", "prompt") if at_start else ("prompt", "text")  # the second decides, unless it is empty
    for samples, fields in in_steps(part):
        for field in (fields[name] for name in names if name in fields):
            filled = samples[field.sizes(samples) > 0]
            lacks[filled] = field.data[field.offsets[filled] if at_start else field.offsets[filled + 1] - 1] != token
    return lacks


def in_steps(part: Part) -> Iterator[tuple[NDArray[np.int64], dict[str, Field]]]:
    """Yield some samples at a time. The files are mapped anew for each step, to keep memory flat."""
    for first in range(0, len(part), _SAMPLES_PER_STEP):
        yield np.arange(first, min(first + _SAMPLES_PER_STEP, len(part))), part.open_fields()
