"""Finds stored rows that their input no longer gives, although its name, its size and its ends are those recorded."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import compress, takewhile
from pathlib import Path

from tokenmill.core.counts import FileCounts, Position, Span
from tokenmill.core.phrases import printable
from tokenmill.core.urls import is_url
from tokenmill.workers.inputs.file_reading import END, read_pieces
from tokenmill.workers.inputs.file_state import unreadable
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.inputs.input_options import InputOptions
from tokenmill.writers.store.checkpoint import Checkpoint
from tokenmill.writers.store.identity import InputRecord
from tokenmill.writers.store.integrity import Memo

_THREADS = 4


def edited_files(store: Path, stored: Iterable[tuple[InputFile, InputRecord, FileCounts]]) -> list[InputFile]:
    """Return the files whose stored bytes have changed. Only one with a new stamp is read."""
    spans, edited = dict[InputFile, Span](), []
    for file, record, counts in stored:
        if file.stamp == record.stamp or not counts.pieces:
            continue
        if counts.hashed:
            spans[file] = counts.hashed
        elif record.stamp and is_url(record.path):  # a remote table is fetched in part, so its version must do
            edited.append(file)

    def differs(file: InputFile) -> bool:
        try:
            return file.span(spans[file].start, spans[file].stop) != spans[file]
        except OSError as error:
            raise unreadable(file.path, error) from None

    def check(files: list[InputFile]) -> list[InputFile]:
        with ThreadPoolExecutor(_THREADS) as threads:
            return list(compress(files, threads.map(differs, files)))

    return edited + Memo.for_output(store).failing({file: (file.stamp, span) for file, span in spans.items()}, check)


def changed_members(begun: Checkpoint, options: InputOptions, inputs: Inputs) -> Iterator[str]:
    """List the members of stored archives about which another `--exclude` decides otherwise."""
    if begun.identity.exclude == list(inputs.exclude):
        return
    named, position = {(file.name, file.size): file for file in inputs.files}, begun.ledger.position
    for index, (record, counts) in enumerate(zip(begun.identity.inputs, begun.ledger.files, strict=False)):
        if counts.pieces and record.hash and (file := named.get((record.name, record.size))):
            skipped = _skipped_members(file, position.piece if index == position.file else END, options)
            for name in sorted(skipped.symmetric_difference(counts.skipped_members)):
                now = "now" if name in skipped else "no longer"
                yield f"in {printable(file.path)}, the member {printable(name)} is {now} skipped"


def _skipped_members(file: InputFile, stop: int, options: InputOptions) -> set[str]:
    places = (piece.place for piece in read_pieces([file], options, Position()))
    stored = takewhile(lambda place: place.member is not None and place.number < stop, places)
    return {f"{place.member} ({place.skipped})" for place in stored if place.skipped}
