"""Samples as columns, which is how they travel and are stored, and as the dicts that a trainer takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pickle import PickleBuffer
from typing import Any, SupportsIndex, TypedDict

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.core.cells import Cells
from tokenmill.core.columns import UTF8, Column, Integers, places_within

ORIGIN = np.dtype([("hash", "<u8"), ("row", "<u8"), ("file", "<u4"), ("source", "<u4")])
UNTRAINED_LABEL = -100  # which PyTorch's losses ignore
FIELD_NAMES = ("prompt", "text", "mask")
# Columns of bytes that a store may have beside its fields. A sample that lacks one has an empty item there.
ROW_IDS, PROMPT_HASHES = "row_ids", "prompt_hashes"
EXTRA_NAMES = (ROW_IDS, PROMPT_HASHES)


class _MayHaveId(TypedDict, total=False):
    id: str


class SampleDict(_MayHaveId):
    """A sample as a trainer takes it. In a store of text, `tokens` is a string. Only `stream` gives an `id`."""

    tokens: Any
    loss_masks: list[int]


@dataclass
class Samples:
    """A batch of samples. The `source` of an origin is an index into `source_names`, or if none, the store's."""

    fields: dict[str, Column]
    lengths: NDArray[np.int32]
    origins: NDArray[np.void]
    source_names: list[str]
    largest_id: int
    crc32s: dict[str, int] = field(default_factory=dict)  # of the fields' data, where a worker has computed them
    extras: dict[str, Column] = field(default_factory=dict)
    columns: dict[str, Cells] = field(default_factory=dict)  # by key. One that is all null may be left out

    def __len__(self) -> int:
        return len(self.lengths)

    def between(self, start: int, stop: int) -> "Samples":
        own = slice(start, stop)
        fields = {name: column.between(start, stop) for name, column in self.fields.items()}
        samples = Samples(fields, self.lengths[own], self.origins[own], self.source_names, self.largest_id)
        samples.extras = {name: column.between(start, stop) for name, column in self.extras.items()}
        samples.columns = {key: cells.take(own) for key, cells in self.columns.items()}
        return samples

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Travel as bare buffers. Unpickling NumPy's own arrays and types would take a tenth of the consumer's time."""
        if int(protocol) < 5:
            return super().__reduce_ex__(protocol)
        fields = {
            name: (_bare(data), data.dtype.str, _bare(lengths, np.int64))
            for name, (data, lengths) in self.fields.items()
        }
        rest = self.source_names, self.largest_id, self.crc32s, self.extras, self.columns
        return _from_buffers, (fields, _bare(self.lengths, np.int32), _bare(self.origins), *rest)

    def __iter__(self) -> Iterator[SampleDict]:
        items = (np.split(column.data, column.lengths.cumsum())[:-1] for column in self.fields.values())
        samples = (sample_from_fields(dict(zip(self.fields, own, strict=True))) for own in zip(*items, strict=True))
        if ROW_IDS not in self.extras:
            return samples
        pairs = zip(samples, self.extras[ROW_IDS].items(), strict=True)
        return (SampleDict(**sample, id=str(row_id, "utf-8")) for sample, row_id in pairs)


def _bare(array: np.ndarray, dtype: DTypeLike | None = None) -> PickleBuffer:
    return PickleBuffer(np.ascontiguousarray(array, dtype).data)


def _from_buffers(fields: dict[str, tuple[bytes, str, bytes]], lengths: bytes, origins: bytes, *rest: Any) -> Samples:
    columns = {
        name: Column(np.frombuffer(data, dtype), np.frombuffer(sizes, np.int64))
        for name, (data, dtype, sizes) in fields.items()
    }
    return Samples(columns, np.frombuffer(lengths, np.int32), np.frombuffer(origins, ORIGIN), *rest)


def sample_from_fields(items: Mapping[str, np.ndarray]) -> SampleDict:
    values: dict[str, Any] = {
        name: item.tobytes().decode() if item.dtype == UTF8 else item.tolist() for name, item in items.items()
    }
    if "mask" in values:
        return masked_sample(values["text"], values["mask"])
    return prompt_sample(values["prompt"], values["text"])


def prompt_sample(prompt: Any, text: Any) -> SampleDict:
    return {"tokens": prompt + text, "loss_masks": [0] * len(prompt) + [1] * len(text)}


def masked_sample(text: Any, runs: Sequence[int]) -> SampleDict:
    """`runs` are the lengths of alternately untrained and trained stretches of `text`."""
    mask: list[int] = []
    for position, run in enumerate(runs):
        mask += [position % 2] * run
    if len(mask) != len(text):
        raise ValueError(f"a mask covers {len(mask)} tokens, but its text has {len(text)}")
    return {"tokens": text, "loss_masks": mask}


def trained_lengths(masks: Column) -> NDArray[np.int64]:
    """Return how many tokens each mask trains on."""
    return Column(masks.data * (places_within(masks.lengths) % 2), masks.lengths).sums()


def amounts_of(fields: dict[str, Column], unknown_id: int | None) -> list[Integers]:
    """Return what each sample adds to each of the `SampleCounts`. Only a store of text knows its bytes."""
    tokens = [column for name, column in fields.items() if name != "mask"]
    lengths, has_ids = np.sum([column.lengths for column in tokens], axis=0), fields["text"].data.dtype != UTF8
    trained = trained_lengths(fields["mask"]) if "mask" in fields else fields["text"].lengths
    amounts = [np.ones_like(lengths), lengths * has_ids, trained * has_ids, lengths * (not has_ids)]
    return amounts if unknown_id is None else [*amounts, np.sum([each.occurrences(unknown_id) for each in tokens], 0)]
