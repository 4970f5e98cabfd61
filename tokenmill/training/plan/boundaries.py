"""The rule for boundary tokens and masks. Planning applies it once, and export and mix read the marks that it gives.

A sample gets a start or an end token unless it has that token there already. A start token, a prompt and padding are
never trained. An end token is trained as the token before it is, but not after an answer that was cut short.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Integers, bounds_of, gathered, places_within
from tokenmill.writers.store.field import Field
from tokenmill.writers.store.identity import SEVERAL_CORPORA
from tokenmill.writers.store.manifest import Manifest
from tokenmill.writers.store.parts import Part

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


def mark(part: Part, boundaries: BoundaryTokens) -> tuple[Marks, NDArray[np.int8]]:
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


def mask_of(masks: Field, samples: NDArray[np.int64], skipped: Integers, taken: NDArray[np.int64]) -> NDArray[np.int8]:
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
    ends_trained[sizes > 0] = mask_of(masks, samples, sizes - 1, sizes.clip(max=1)) == 0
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
