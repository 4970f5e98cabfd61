"""Reads one segment at a time, from anywhere in the stores. The catalog is for long runs of them."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from tokenmill.training.plan.boundaries import GETS_BOS, TRAINS_EOS, BoundaryTokens
from tokenmill.writers.store.parts import Part, StoreParts
from tokenmill.writers.store.store import max_mapped_parts

Segment = tuple[int, int, int, int]  # its sample, start and length, and the sample's marks
Span = tuple[np.ndarray, bool]  # some ids, and whether they are trained


class SegmentReader:
    """Reads slices of the stores' samples, which are numbered through. Parts are mapped when they are first read."""

    def __init__(self, stores: Sequence[StoreParts], boundaries: BoundaryTokens) -> None:
        self._parts = [part for store in stores for part in store.parts if len(part)]
        self._starts = list(accumulate(map(len, self._parts), initial=0))
        self._mapped = lru_cache(maxsize=max_mapped_parts())(self._map)
        self._bos, self._eos = (np.array([token or 0], np.int32) for token in (boundaries.bos, boundaries.eos))

    def read(self, segments: Iterable[Segment]) -> tuple[list[np.ndarray], list[slice]]:
        """Return the segments' ids in runs, and where the untrained ones lie once those are joined.

        A segment reaches past its sample's stored ids only where an end token is added.
        """
        runs, untrained, end = [], [], 0
        for sample, start, length, marks in segments:
            number = bisect_right(self._starts, sample) - 1
            part, position = self._mapped(number), sample - self._starts[number]
            if part.is_all_trained and not marks & GETS_BOS:  # most documents
                runs.append(ids := part.text(position)[start : start + length])
                if len(ids) < length:
                    runs.append(self._eos)
                end += length
                continue
            bos, eos = [(self._bos, False)] * (marks & GETS_BOS), (self._eos, marks & TRAINS_EOS > 0)
            for ids, is_trained in [*bos, *part.spans(position), eos]:
                runs.append(taken := ids[start : start + length])
                if not is_trained:
                    untrained.append(slice(end, end + len(taken)))
                start, length, end = max(start - len(ids), 0), length - len(taken), end + len(taken)
        return runs, untrained

    def _map(self, number: int) -> "_MappedSamples":
        try:
            return _MappedSamples(self._parts[number])
        finally:
            self._parts[number].check_unchanged()


class _MappedSamples:
    """One part's fields. Their offsets are memoryviews, which give a Python int sooner than an array does."""

    def __init__(self, part: Part) -> None:
        fields = {name: (field.data, field.offsets.data) for name, field in part.open_fields().items()}
        self._text, self._mask = fields["text"], fields.get("mask")
        self._prompt = fields["prompt"] if "prompt" in fields and len(fields["prompt"][0]) else None
        self.is_all_trained = not (self._mask or self._prompt)

    def text(self, position: int) -> np.ndarray:
        data, offsets = self._text
        return data[offsets[position] : offsets[position + 1]]

    def spans(self, position: int) -> list[Span]:
        text = self.text(position)
        if self._mask:
            data, offsets = self._mask
            ends = list(accumulate(data[offsets[position] : offsets[position + 1]].tolist(), initial=0))
            return [(text[ends[run] : ends[run + 1]], run % 2 == 1) for run in range(len(ends) - 1)]
        if self._prompt:
            data, offsets = self._prompt
            return [(data[offsets[position] : offsets[position + 1]], False), (text, True)]
        return [(text, True)]
