"""A store as an input. What a part holds of each of its own inputs counts as one file, so origins stay as they are.

Such a file's size is about that of its text. Its pieces are cut by that measure, and never within a row.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.columns import UTF8, bounds_of
from tokenmill.core.counts import Position
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import counted
from tokenmill.core.samples import EXTRA_NAMES, ORIGIN, Samples
from tokenmill.workers import kernel
from tokenmill.workers.inputs.formats.stored_rows import STORED_ROWS, Decoded, Detokenizer
from tokenmill.workers.inputs.input_file import InputFile, InputOptions, PlaceInStore
from tokenmill.workers.inputs.pieces import Piece, Place, Range
from tokenmill.writers.disk.files import map_array
from tokenmill.writers.store.field import offsets_path
from tokenmill.writers.store.identity import ADOPTED
from tokenmill.writers.store.integrity import checksums_of, require_intact, require_intact_description
from tokenmill.writers.store.numbered import NumberedSamples
from tokenmill.writers.store.parts import Part, StoreParts, changed_store
from tokenmill.writers.store.stored_columns import read_cells

_FIELDS = ("prompt", "text")
_BYTES_PER_TOKEN, _BYTES_PER_SAMPLE = 4, 64
_READ_AHEAD_BYTES = 1 << 18


class _OpenStore:
    """Reads samples as text. It reads ahead, since one read for each small file would cost more than its tokens."""

    def __init__(self, store: StoreParts) -> None:
        self.store, self._detokenizer = store, Detokenizer(store) if store.head.identity.tokenizer else None
        self._part: Part | None = None
        self._held = range(0)

    def read(self, part: Part, samples: range) -> Decoded:
        start, stop = samples.start, samples.stop
        if part is not self._part or start not in self._held or stop > self._held.stop:
            ahead = range(start, max(stop, _position_after(part, start, _READ_AHEAD_BYTES)))
            self._part, self._held, self._decoded = part, ahead, self._decode(part, ahead)
        return self._decoded.between(start - self._held.start, stop - self._held.start)

    def _decode(self, part: Part, own: range) -> Decoded:
        numbered, positions = NumberedSamples([part]), np.arange(own.start, own.stop)
        try:
            fields = {
                name: numbered.column(name, positions, np.int32 if self._detokenizer else UTF8) for name in _FIELDS
            }
            lengths = (fields["prompt"].lengths + fields["text"].lengths).astype(np.int32)
            samples = Samples(fields, lengths, numbered.origins(positions), part.head.layout.source_names, -1)
            samples.extras = {name: numbered.column(name, positions, UTF8) for name in EXTRA_NAMES}
            samples.columns = {key: read_cells(part, key, own) for key in self.store.column_keys}
            return self._detokenizer.decode(samples) if self._detokenizer else Decoded.exact(samples)
        except (ValueError, IndexError):
            _require_intact(part)
            raise
        finally:
            part.check_unchanged()


class SampleRange(Range):
    """A piece of a store. Its rows are counted from `row_before`."""

    path: str
    fingerprint: str
    part: int
    samples: range
    row_before: int = 0

    def read(self, max_row_bytes: int = 0) -> tuple[Decoded, None]:
        opened = _opened(self.path, self.fingerprint)
        decoded = opened.read(opened.store.parts[self.part], self.samples)
        origins = decoded.samples.origins = decoded.samples.origins.copy()
        origins["row"] = origins["row"].astype(np.int64) - self.row_before
        return decoded, None


def files_of_store(path: str, allows_bad_rows: bool, is_excluded: Callable[[str, str], object]) -> list[InputFile]:
    """Return the files, of which `is_excluded` tells by path and name whether they will be left out."""
    store = StoreParts(Path(path))
    require_intact_description(store)
    _require_text(store, path, allows_bad_rows)
    files = list(_files_of(store, path))
    read = [number for number, file in enumerate(files) if not is_excluded(file[0].path, file[0].name)]
    stops = [*(files[number][1].part + 1 for number in read[:-1]), len(store.parts)]
    for number, (start, stop) in zip(read, pairwise([0, *stops]), strict=False):
        files[number] = files[number][0], files[number][1]._replace(led_start=start, led_stop=stop)
    # Whatever decoding needs is loaded by this, before the fork.
    first = files[0][1]
    SampleRange(os.path.abspath(path), store.fingerprint, first.part, range(1)).read()
    return [file._replace(stored=own) for file, own in files]


def _files_of(store: StoreParts, path: str) -> Iterator[tuple[InputFile, PlaceInStore]]:
    for number, (part, placement) in enumerate(zip(store.parts, store.placements, strict=True)):
        if len(part):
            manifest = part.read_manifest()
            bounds = bounds_of(np.array([counts.samples for counts in manifest.files]))
            sizes, ranges = np.diff(_measure(part)(bounds)).tolist(), pairwise(bounds.tolist())
            last_rows = NumberedSamples([part]).origins((bounds[1:] - 1).clip(0))["row"].tolist()
            for index, (record, (start, stop)) in enumerate(zip(manifest.identity.inputs, ranges, strict=True)):
                if start < stop:
                    file = InputFile(record.path, record.name, sizes[index], store.fingerprint)
                    yield file, PlaceInStore(path, number, start, stop, placement.row(index, 0), last_rows[index])


def column_keys_of(files: list[InputFile]) -> set[str]:
    return {key for each in set(map(_store_of, files)) for key in _opened(*each).store.column_keys}


def parts_led_by(file: InputFile) -> list[Part]:
    """Return the parts of a store that are checked, and whose removals are copied, where this file begins."""
    own = file.stored
    return _opened(*_store_of(file)).store.parts[own.led_start : own.led_stop] if own else []


def require_intact_parts(files: list[InputFile], start: Position) -> None:
    """Check the parts that begin in what a run has yet to read. So one shard checks each for all."""
    for file in files[start.file + (start.piece > 0) :]:
        for part in parts_led_by(file):
            _require_intact(part)


def pieces_of_stored(index: int, file: InputFile, options: InputOptions, first_number: int) -> Iterator[Piece]:
    assert file.stored and file.size
    own, size, step, place = file.stored, file.size, options.cut_rule.piece_bytes, _store_of(file)

    def cut_at(offset: int) -> tuple[int, int]:
        """Return the first sample of the first row from that offset on, and the number of the row before."""
        if not 0 < offset < size:
            return (own.stop, own.last_row) if offset else (own.start, -own.rows_before)
        part = _opened(*place).store.parts[own.part]
        position, rows = _position_after(part, own.start, offset), map_array(part.path / "origins", ORIGIN)["row"]
        while position < own.stop and rows[position] == rows[position - 1]:
            position += 1
        return position, int(rows[position - 1])

    offsets = range(first_number * step, size + step, step)
    for offset, ((start, row_before), (stop, last_row)) in zip(offsets, pairwise(map(cut_at, offsets)), strict=False):
        piece_size, other_lines = min(step, size - offset), last_row - row_before - (stop - start)
        where = Place(index, offset // step, piece_size, is_first=not offset, other_lines=other_lines)
        yield Piece(where, STORED_ROWS, SampleRange(*place, own.part, range(start, stop), row_before), piece_size)


def _measure(part: Part) -> Callable[[Any], Any]:
    """Return what gives the size of all the samples before a position. Map anew, so that pages do not add up."""
    prompts, texts = (map_array(offsets_path(part.path / name), np.int64) for name in _FIELDS)
    width = _BYTES_PER_TOKEN if part.head.identity.tokenizer else 1
    beside = _BYTES_PER_SAMPLE + part.string_bytes
    return lambda position: (prompts[position] + texts[position]) * width + position * beside


def _position_after(part: Part, start: int, size: int) -> int:
    """Return where the samples from `start` on reach that size."""
    measure = _measure(part)
    return bisect_left(range(len(part)), measure(start) + size, start, key=measure)


def _store_of(file: InputFile) -> tuple[str, str]:
    """Return the path and the fingerprint."""
    assert file.stored
    return os.path.abspath(os.path.join(file.folder, file.stored.store)), str(file.version)


@lru_cache(maxsize=8)
def _opened(path: str, fingerprint: str) -> _OpenStore:
    store = StoreParts(Path(path))
    if store.fingerprint != fingerprint:
        raise changed_store(store.path)
    return _OpenStore(store)


def _require_intact(part: Part) -> None:
    try:
        require_intact(checksums_of([part]))
    except TokenmillError as error:
        raise TokenmillError(f"{error} Then start this build again with --overwrite.") from None


def _require_text(store: StoreParts, name: str, allows_bad_rows: bool) -> None:
    """Refuse a store whose manifest shows that its ids cannot give the text back."""
    identity, statistics, cure = store.head.identity, store.head.statistics, "Build from the raw files"
    if identity.shard_range:
        problem, cure = "it is one part, whose rows have no numbers of their own", "Name the whole store"
    elif "mask" in store.head.layout.fields:
        problem = "its loss masks, and any chat template, belong to its own tokenizer"
    elif identity.settings.corpus == ADOPTED:
        problem = "it was adopted, and has no hashes of its texts"
    elif identity.tokenizer and not store.tokenizer_path:
        problem = "it has no copy of its tokenizer"
    elif identity.tokenizer and not kernel.IS_BUILT:
        problem, cure = "only the kernel decodes ids", kernel.HOW_TO_GET_IT.rstrip(".")
    elif statistics.unknown_tokens and not allows_bad_rows:
        problem = f"it has {counted(statistics.unknown_tokens, 'unknown token')}"
    elif statistics.cut_samples and not (allows_bad_rows or identity.selections):  # which may have removed them
        problem = f"--max-tokens has cut {counted(statistics.cut_samples, 'sample')}"
        cure += ", or set those samples aside with --max-bad-rows"
    else:
        return
    raise TokenmillError(f"The store {name} cannot give its text back: {problem}. {cure}.")
