"""The parts of a store as one whole. The joint manifest of shards is the one that a single run would have written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse, pairwise, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32_combine
from msgspec.structs import replace
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from tokenmill.core.columns import UTF8, named_type
from tokenmill.core.counts import Statistics
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import bulleted, ranges
from tokenmill.core.samples import ORIGIN, ROW_IDS
from tokenmill.core.urls import local_path
from tokenmill.writers.disk.publishing import Publisher
from tokenmill.writers.store.checkpoint import Checkpoint
from tokenmill.writers.store.field import Field
from tokenmill.writers.store.folder import has_manifest, is_being_appended_to, is_sharded, part_numbers, part_path
from tokenmill.writers.store.identity import Aspect, differences
from tokenmill.writers.store.manifest import Layout, Manifest, fingerprint_of, is_sealed, manifest_text, read_manifest
from tokenmill.writers.store.names import MANIFEST, PARTS, REJECTS, TOKENIZER_FOLDER

_COLUMN_BYTES_PER_STEP, _BYTES_AS_DEAR_AS_A_CELL = 1 << 24, 64
_ORIGINS_PER_STEP = 1 << 18
_MAX_KEPT_MANIFEST_BYTES = 1 << 20


class Part:
    """One finished folder of a store, with its files' sizes checked. `head` is its manifest without the inputs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._written_at = (path / MANIFEST).stat().st_ctime_ns if has_manifest(path) else None
        text = manifest_text(path)
        self.head = read_manifest(path, with_inputs=False, text=text)
        self.fingerprint = fingerprint_of(text)
        self._text = text if len(text) < _MAX_KEPT_MANIFEST_BYTES else None
        may_be_longer = is_being_appended_to(path)
        for name, checksum in self.head.layout.checksums.items():
            file = path / name
            excess = (file.stat().st_size if file.exists() else -1) - checksum.bytes
            if excess < 0 or (excess and not may_be_longer):
                raise TokenmillError(
                    f"{file} is missing, or does not have the {checksum.bytes:,} bytes that were written. "
                    "Copy or build the store again."
                )

    def __len__(self) -> int:
        return self.head.statistics.samples

    @property
    def is_sealed(self) -> bool:
        return is_sealed(self._text or self._unchanged_text())

    def read_manifest(self) -> Manifest:
        """Return the whole manifest, as it was when the part was opened."""
        return read_manifest(self.path, text=self._text or self._unchanged_text())

    def open_fields(self) -> dict[str, Field]:
        types = self.head.layout.fields
        return {name: Field(self.path / name, named_type(kind), len(self)) for name, kind in types.items()}

    @property
    def has_row_ids(self) -> bool:
        return ROW_IDS in self.head.layout.checksums

    def open_row_ids(self) -> Field | None:
        return Field(self.path / ROW_IDS, UTF8, len(self)) if self.has_row_ids else None

    @property
    def string_bytes(self) -> int:
        """How many bytes of its columns' strings a sample has, on average."""
        checksums = self.head.layout.checksums
        return sum(checksums[name].bytes for name in checksums if name.endswith(".strings")) // max(len(self), 1)

    def column_steps(self) -> Iterator[range]:
        """Yield the samples in stretches whose columns can be held at once."""
        size = max(_COLUMN_BYTES_PER_STEP // (self.string_bytes + _BYTES_AS_DEAR_AS_A_CELL), 1)
        return (range(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def read_lengths(self, samples: range | None = None) -> NDArray[np.int32]:
        samples = range(len(self)) if samples is None else samples
        return np.fromfile(self.path / "lengths", np.int32, len(samples), offset=4 * samples.start)

    def read_origins(self) -> Iterator[NDArray[np.void]]:
        """Yield the origins in steps. Files and sources are numbered as in this part's own manifest."""
        for first in range(0, len(self), _ORIGINS_PER_STEP):
            count = min(len(self) - first, _ORIGINS_PER_STEP)
            yield np.fromfile(self.path / "origins", ORIGIN, count, offset=first * ORIGIN.itemsize)

    def check_unchanged(self) -> None:
        with suppress(OSError):
            if (self.path / MANIFEST).stat().st_ctime_ns == self._written_at:
                return
        self._unchanged_text()

    def _unchanged_text(self) -> bytes:
        with suppress(TokenmillError):
            if fingerprint_of(text := manifest_text(self.path)) == self.fingerprint:
                return text
        raise changed_store(self.path)


def changed_store(path: Path) -> TokenmillError:
    return TokenmillError(f"{path} has changed since it was opened. Open it again when nothing is writing to it.")


class Placement(NamedTuple):
    """Where a part lies in the whole: which input is its first, and how many of that input's rows came before it."""

    first_input: int = 0
    rows_before: int = 0

    def row(self, file: int, row: int) -> int:
        """Return the true number of a row that the part counted so in its own input `file`."""
        return row if file else row + self.rows_before

    def renumbering(self, part: Part, whole: Layout) -> Callable[[NDArray[np.void]], NDArray[np.void]]:
        """Return what gives some of the part's origins, in place, the numbers of the whole."""
        number_of = {name: number for number, name in enumerate(whole.source_names)}
        sources = np.array([number_of[name] for name in part.head.layout.source_names], np.uint32)

        def renumber(origins: NDArray[np.void]) -> NDArray[np.void]:
            origins["row"] += (origins["file"] == 0) * np.uint64(self.rows_before)
            origins["file"] += self.first_input
            origins["source"] = sources.take(origins["source"], mode="clip")  # a checksum will tell of any damage
            return origins

        return renumber if any(self) or whole.source_names != part.head.layout.source_names else lambda origins: origins


class StoreParts:
    """A finished store as parts: its own folder, or one for each shard. `head` is its manifest without inputs."""

    def __init__(self, path: Path) -> None:
        self.path = local_path(path).absolute()
        Publisher(self.path).settle()
        self.is_sharded = is_sharded(self.path)
        self.parts = open_shards(self.path) if self.is_sharded else [Part(self.path)]
        self.head = joined_head(self.parts) if self.is_sharded else self.parts[0].head
        if self.is_sharded and not self.head.statistics.samples:
            raise TokenmillError(
                f"No shard of {self.path} kept a sample. {self.head.statistics.rows}. Check the corpus and the filters."
            )

    @cached_property
    def _joined(self) -> tuple[Manifest, list[Placement]]:
        return joined_manifest(self.parts) if self.is_sharded else (self.parts[0].read_manifest(), [Placement()])

    @property
    def manifest(self) -> Manifest:
        return self._joined[0]

    @property
    def placements(self) -> list[Placement]:
        return self._joined[1]

    @property
    def tokenizer_path(self) -> Path | None:
        tokenizer, first = self.head.identity.tokenizer, next(filter(len, self.parts), self.parts[0])
        return first.path / TOKENIZER_FOLDER / tokenizer.file if tokenizer and tokenizer.file else None

    @property
    def has_row_ids(self) -> bool:
        return any(part.has_row_ids for part in self.parts)

    @property
    def column_keys(self) -> list[str]:
        return sorted({*self.head.layout.columns, *self.head.identity.settings.store_column})

    def read_origins(self) -> Iterator[tuple[slice, NDArray[np.void]]]:
        """Yield some samples' positions and origins at a time. These are numbered as in the joint manifest."""
        end = 0
        for part, placement in zip(self.parts, self.placements, strict=True):
            renumber = placement.renumbering(part, self.head.layout)
            for origins in part.read_origins():
                yield slice(end, end := end + len(origins)), renumber(origins)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that a reader can see of the store: its samples, sources, origins, ids and tokenizer."""
        return xxh3_64_hexdigest("".join(part.fingerprint for part in self.parts).encode())

    @cached_property
    def checksum(self) -> str:
        """A hash of the samples' ids and masks, in their order. Sharding and merging do not change it."""
        totals = []
        for name in [*sorted(self.head.layout.fields), "lengths"]:
            size = value = 0
            for each in filter(None, (part.head.layout.checksums.get(name) for part in self.parts)):
                size, value = size + each.bytes, crc32_combine(value, int(each.crc32, 16), each.bytes)
            totals.append(f"{name} {size} {value}")
        return xxh3_64_hexdigest("\n".join(totals).encode())

    @property
    def rejects_name(self) -> str:
        """The path or pattern of the store's bad rows, from its folder."""
        return f"{PARTS}/*/{REJECTS}" if self.is_sharded else REJECTS


def parts_in(stores: Iterable[StoreParts]) -> list[Part]:
    return [part for store in stores for part in store.parts]


def joined_head(parts: Sequence[Part]) -> Manifest:
    """Return the parts' joint manifest without its inputs. It has no checksums, since each part has its own files."""
    heads = [part.head for part in parts if part.head.statistics.rows.read] or [parts[0].head]
    statistics = Statistics()
    for head in heads:
        statistics.add(head.statistics)
    layout = Layout(
        fields=next((head.layout.fields for head in heads if head.layout.fields), {}),
        source_names=list(dict.fromkeys(name for head in heads for name in head.layout.source_names)),
        largest_id=max(head.layout.largest_id for head in heads),
        columns=_joined_columns(parts),
    )
    tokenizers = [head.identity.tokenizer for head in heads if head.identity.tokenizer]
    vocab_size = max((each.vocab_size for each in tokenizers), default=0)
    identity = replace(
        heads[0].identity,
        tokenizer=replace(tokenizers[0], vocab_size=vocab_size) if tokenizers else None,
        forced_resumes=[],
        skipped={path: reason for head in heads for path, reason in head.identity.skipped.items()},
        selections=[each for head in heads for each in head.identity.selections],
        shard_range=None,
        accepts_other_code=False,
        inputs=[],
    )
    revision = min(head.run.revision for head in heads)
    return Manifest(layout, identity, statistics, [], replace(heads[0].run, revision=revision))


def _joined_columns(parts: Sequence[Part]) -> dict[str, str]:
    firsts: dict[str, tuple[str, Part]] = {}
    for part in parts:
        for key, kind in part.head.layout.columns.items():
            first_kind, first = firsts.setdefault(key, (kind, part))
            if kind != first_kind:
                raise TokenmillError(
                    f"The column {key!r} holds {first_kind}s in {first.path}, and {kind}s in {part.path}. "
                    "Mend the rows of one, or build without that --store-column."
                )
    return {key: firsts[key][0] for key in sorted(firsts)}


def joined_manifest(parts: Sequence[Part]) -> tuple[Manifest, list[Placement]]:
    """Return the parts' joint manifest, and where each part lies in it."""
    whole, placements, samples_before = joined_head(parts), [], 0
    for part in parts:
        own = part.read_manifest()
        inputs, shard_range = own.identity.inputs, own.identity.shard_range
        placement = Placement(len(whole.files))
        if inputs and shard_range and shard_range.start.piece:  # it begins within the previous part's last file
            placement = Placement(len(whole.files) - 1, whole.files[-1].lines)
            whole.files[-1].add(own.files.pop(0))
            del inputs[0]
        whole.files += own.files
        whole.identity.inputs += inputs
        for forced in own.identity.forced_resumes:
            forced.sample, forced.row = forced.sample + samples_before, placement.row(forced.input, forced.row)
            forced.input += placement.first_input
            whole.identity.forced_resumes.append(forced)
        placements.append(placement)
        samples_before += len(part)
    return whole, placements


def shard_count(store: Path) -> int | None:
    counts = sorted({count for _, count in part_numbers(store)})
    if len(counts) > 1:
        raise TokenmillError(
            f"{store} has parts of {counts[0]} shards and of {counts[1]}. Remove one kind from {store / PARTS}."
        )
    return counts[0] if counts else None


def open_shards(store: Path) -> list[Part]:
    """Open every shard's part, in order, or raise an error that names those at fault."""
    count = shard_count(store)
    if not count:
        raise TokenmillError(f"{store} is not finished: none of its shards has begun. See `tokenmill status`.")
    paths = [part_path(store, index, count) for index in range(count)]
    for path in filterfalse(has_manifest, paths):
        Publisher(path).settle()
    if faulty := [index for index, path in enumerate(paths) if not has_manifest(path)]:
        first = (paths[index] for index in faulty[:5])
        named = [f"{path.name} is {'unfinished' if path.exists() else 'missing'}" for path in first]
        more = f", and so are {len(faulty) - 5:,} more" if len(faulty) > 5 else ""
        raise TokenmillError(
            f"{store} is not finished: its part {', '.join(named)}{more}. "
            f"Wait for the shards {ranges(faulty)}, or run them again; `tokenmill status` tells which."
        )
    parts = list(map(Part, paths))
    for index, part in enumerate(parts):
        shard_range = part.head.identity.shard_range
        if not shard_range or (shard_range.shard, shard_range.shards) != (index, count):
            raise TokenmillError(f"{part.path} was not built as that shard. Build it with --shard {index}/{count}.")
    _require_matching(pairwise(parts), Aspect.SHARD_RANGE)
    # Each shard may have raised its own row limit, and the settings of one that read no row shaped nothing.
    aspects = Aspect.TOKENIZER | Aspect.MODELS | Aspect.SETTINGS
    if not any(part.head.identity.accepts_other_code or part.head.identity.forced_resumes for part in parts):
        aspects |= Aspect.CODE
    _require_matching(pairwise(part for part in parts if part.head.statistics.rows.read), aspects)
    return parts


def _require_matching(neighbours: Iterable[tuple[Part, Part]], aspects: Aspect) -> None:
    for before, after in neighbours:
        changes = differences(before.head.identity, after.head.identity, aspects)
        # One of them may have been finished before a flag was mended that meant nothing for its rows.
        ends = ((Checkpoint.at_end_of(one.read_manifest()), other) for one, other in permutations([before, after]))
        conflicts = (end.conflicts(other.head.identity, aspects) for end, other in ends)
        if changes and (Aspect.SHARD_RANGE in aspects or all(conflicts)):
            raise TokenmillError(
                f"The parts {before.path.name} and {after.path.name} of {before.path.parents[1]} do not match. "
                f"From the first to the second:{bulleted(changes)}\nBuild the wrong one again with --overwrite."
            )


def finished_folders(store: Path) -> list[Path]:
    return [part_path(store, *each) for each in sorted(part_numbers(store))] if is_sharded(store) else [store]


def recorded_manifest(store: Path) -> Manifest:
    """Return what a finished store says of itself, though its files be damaged. A file may be listed for two shards."""
    manifests = [read_manifest(folder) for folder in finished_folders(store) or [store]]
    whole = next((each for each in manifests if each.statistics.samples), manifests[0])
    whole.identity.inputs = [file for each in manifests for file in each.identity.inputs]
    return whole
