"""The samples of some stores, as if those had been merged, in steps that the pool's workers can take."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter
from typing import Any, Generic, TypeVar

import numpy as np
from isal.isal_zlib import crc32
from msgspec import Raw, Struct
from numpy.typing import NDArray

from tokenmill.core.columns import UTF8, Column, Integers, bounds_of, lengths_of, named_type, steps
from tokenmill.core.lease import Lease
from tokenmill.core.resources import default_worker_count
from tokenmill.core.samples import ORIGIN, ROW_IDS, Samples
from tokenmill.curation.accounts import starts_row
from tokenmill.workers.pool.pool import new_pool
from tokenmill.writers.disk.files import map_array
from tokenmill.writers.store.copying import extras_of, merged_layout
from tokenmill.writers.store.identity import SEVERAL_CORPORA
from tokenmill.writers.store.numbered import NumberedSamples
from tokenmill.writers.store.parts import Part, StoreParts, joined_manifest, parts_in
from tokenmill.writers.store.stored_columns import read_cells

TOKENS_PER_STEP = 1 << 20
_TOKENS_AS_DEAR_AS_A_SAMPLE = 64
_BYTES_PER_ID = 4
_SAMPLES_PER_READ = 1 << 18

Task = TypeVar("Task")
Output = TypeVar("Output")


@lru_cache(maxsize=1 << 12)
def as_json(name: str) -> Raw:
    return Raw(json.dumps(name))


class SampleOrigin(Struct, gc=False):
    """A sample of a store that was read. Its names are JSON already: msgspec refuses one that is not UTF-8."""

    store: Raw
    sample: int
    source: Raw
    file: Raw
    row: int
    id: str | None


class Stock:
    """The stores' samples, numbered through. `manifest` and `layout` are those that a merge would write.

    The samples of the stores `against` come before them: their positions are negative, from `first` on.
    """

    def __init__(self, stores: Sequence[StoreParts], against: Sequence[StoreParts] = ()) -> None:
        self.stores, self.against, self.parts = stores, against, parts_in(stores)
        self.manifest, self.placements = joined_manifest(self.parts)
        self.layout = merged_layout(self.manifest, self.parts)
        self._extra_names = extras_of(self.parts)

        # They are read from behind the others, as a negative index is. So the others' files keep their numbers.
        self._stores, parts = [*stores, *against], parts_in([*stores, *against])
        self._named, placements = joined_manifest(parts) if against else (self.manifest, self.placements)
        self._samples, self._count = NumberedSamples(parts), sum(map(len, self.parts))
        self.first = self._count - len(self._samples)
        starts = self._samples.bounds[:-1] - len(self._samples) * (np.arange(len(parts)) >= len(self.parts))
        self.starts: list[tuple[int, Part]] = sorted(zip(starts.tolist(), parts, strict=True), key=itemgetter(0))
        self._store_bounds = bounds_of(np.array([store.head.statistics.samples for store in self._stores]))
        number_of = {name: number for number, name in enumerate(self._named.layout.source_names)}
        own_names = [part.head.layout.source_names for part in parts]
        self._sources = np.array([number_of.get(name, 0) for names in own_names for name in names], np.uint32)
        self._first_sources = bounds_of(lengths_of(own_names))
        self._first_inputs, self._rows_before = np.array(placements, np.uint64).T

    def __len__(self) -> int:
        return self._count

    def cuts(self, first: int, count: int) -> list[int]:
        """Divide the positions from `first` on into `count` ranges of about equal work, and of whole rows."""
        starts = [(start, part) for start, part in self.starts if start >= first and len(part)]
        works, cuts = bounds_of(np.array([_work_before(part, len(part)) for _, part in starts])), [first, len(self)]
        for work in (int(works[-1]) * shard // count for shard in range(1, count)):
            number = int(works.searchsorted(work, "right")) - 1
            start, part = starts[number]
            cuts.append(start + _row_start_after(part, work - int(works[number])))
        return sorted(cuts)

    def steps(self, positions: range) -> Iterator[range]:
        """Yield the positions in stretches of about equal work. The samples of one row stay together."""
        for first, part in self.starts:
            start, stop = max(first, positions.start), min(first + len(part), positions.stop)
            for offset in range(start, stop, _SAMPLES_PER_READ):
                count, skipped = min(_SAMPLES_PER_READ, stop - offset), offset - first
                origins = np.fromfile(part.path / "origins", ORIGIN, count, offset=ORIGIN.itemsize * skipped)
                lengths = part.read_lengths(range(skipped, skipped + count))
                row_starts = np.flatnonzero(starts_row(origins))[1:]
                works = bounds_of(lengths + (_TOKENS_AS_DEAR_AS_A_SAMPLE + part.string_bytes // _BYTES_PER_ID))
                wanted = row_starts.searchsorted(steps(works, TOKENS_PER_STEP)[1:])
                for cut in np.unique(row_starts[wanted[wanted < len(row_starts)]]).tolist():
                    yield range(start, start := offset + cut)
            if start < stop:
                yield range(start, stop)

    def fields(self, positions: Integers, with_tokens: bool = True) -> dict[str, Column]:
        """Return the samples' fields. Without tokens, the prompts and the texts have only their lengths."""
        places = self._places(positions)
        return {
            name: self._samples.column(name, places, named_type(kind), with_data=with_tokens or name == "mask")
            for name, kind in self.layout.fields.items()
        }

    def within_part(self, step: range) -> tuple[StoreParts, Part, range]:
        """Return the store and the part that a step lies in, and its samples there."""
        number = int(self._samples.owners(np.array(step.start)))
        store, first = int(self._store_bounds.searchsorted(step.start, "right")) - 1, int(self._samples.bounds[number])
        return self.stores[store], self.parts[number], range(step.start - first, step.stop - first)

    def samples(self, step: range, positions: Integers) -> Samples:
        """Return all that is stored of some of a step's samples."""
        fields, (_, part, own) = self.fields(positions), self.within_part(step)
        lengths = (fields["text"].lengths + (fields["prompt"].lengths if "prompt" in fields else 0)).astype(np.int32)
        crc32s = {name: crc32(column.data.data) for name, column in fields.items()}
        extras = {name: self._samples.column(name, positions, UTF8) for name in self._extra_names}
        columns = {key: read_cells(part, key, own).take(positions - step.start) for key in part.head.layout.columns}
        return Samples(fields, lengths, self.origins(positions), [], self.layout.largest_id, crc32s, extras, columns)

    def row_ids(self, positions: Integers) -> Column:
        return self._samples.column(ROW_IDS, self._places(positions), UTF8)

    def count_without_id(self) -> int:
        """Count the samples that a merge or a build took from a store without ids."""
        settings = ((part, part.head.identity.settings) for part in self.parts)
        mixed = [part for part, own in settings if own.corpus == SEVERAL_CORPORA or not own.id_key]
        offsets, size = [field.offsets for part in mixed if (field := part.open_row_ids())], TOKENS_PER_STEP
        chunks = (each[at : at + size + 1] for each in offsets for at in range(0, len(each), size))
        in_parts_with_none = sum(len(part) for part in mixed if not part.has_row_ids)
        return in_parts_with_none + sum(int((np.diff(chunk) == 0).sum()) for chunk in chunks)

    def origins(self, positions: Integers) -> NDArray[np.void]:
        """Return the samples' origins, with the rows, files and sources numbered as in `manifest`."""
        places = self._places(positions)
        origins, owners = self._samples.origins(places), self._samples.owners(places)
        origins["row"] += (origins["file"] == 0) * self._rows_before[owners]
        origins["file"] += self._first_inputs[owners].astype(np.uint32)
        origins["source"] = self._sources[self._first_sources[owners] + origins["source"]]
        return origins

    def described(self, positions: Integers, name: Callable[[str], object] = as_json) -> list[Iterable[Any]]:
        """Return each field of the samples' `SampleOrigin`s. `name` spells those that are names."""
        origins, places = self.origins(positions), self._places(positions)
        stores = self._store_bounds.searchsorted(places, "right") - 1
        inputs, sources = self._named.identity.inputs, self._named.layout.source_names
        store_names, files = [name(store.path.name) for store in self._stores], origins["file"].tolist()
        paths = {file: name(inputs[file].path) for file in set(files)}
        row_ids = self.row_ids(positions)
        data, bounds = row_ids.data.tobytes(), bounds_of(row_ids.lengths).tolist()
        return [
            map(store_names.__getitem__, stores.tolist()),
            (places - self._store_bounds[stores]).tolist(),
            map(name, map(sources.__getitem__, origins["source"].tolist())),
            map(paths.__getitem__, files),
            origins["row"].tolist(),
            [data[start:stop].decode() or None for start, stop in pairwise(bounds)] if data else [None] * len(places),
        ]

    def file_before(self, position: int) -> int:
        """Return the file from which a part that begins at this position counts."""
        return int(self.origins(np.array([position - 1]))["file"][0]) if position else 0

    def _places(self, positions: Integers) -> Integers:
        return positions % len(self._samples) if self.first else positions


def _work_before(part: Part, sample: int) -> int:
    return int(map_array(part.path / "text.offsets", np.int64)[sample]) + _TOKENS_AS_DEAR_AS_A_SAMPLE * sample


def _row_start_after(part: Part, work: int) -> int:
    """Return the first sample of the row in which a part has that much work behind it."""
    sample = bisect_left(range(len(part) - 1), work, key=lambda sample: _work_before(part, sample))
    rows = map_array(part.path / "origins", ORIGIN)[["file", "row"]]
    return bisect_left(range(sample), rows[sample].item(), key=lambda sample: rows[sample].item())


def on_workers(
    function: Callable[[Task], Iterator[Output]], tasks: Iterable[Task], workers: int | None
) -> Iterator[tuple[Output, Lease | None]]:
    """Yield, in order, what the function yields for each task. That must be something."""
    workers = default_worker_count() if workers is None else workers
    with new_pool(_EachStep(function), workers, 2 * workers + 1) as pool:
        yield from pool.map(tasks)


@dataclass
class _EachStep(Generic[Task, Output]):
    batches: Callable[[Task], Iterator[Output]]

    def setup(self) -> None:
        pass

    def describe(self, task_or_batch: object) -> str:
        return "some of the stores' samples"

    def process(self, batch: Output) -> Output:
        return batch
