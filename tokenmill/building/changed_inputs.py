"""Finds stored rows that their input no longer gives, although its name and its size are those recorded."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from tokenmill.core.counts import FileCounts, Position
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import printable
from tokenmill.workers.inputs.files import END, read_pieces
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.inputs.options import InputOptions
from tokenmill.workers.inputs.pieces import digest_of
from tokenmill.writers.store.checkpoint import Checkpoint


def require_same_members(folder: Path, begun: Checkpoint, options: InputOptions, inputs: Inputs) -> None:
    """Require that another `--exclude` leaves out the same members of the archives that are stored."""
    if begun.identity.exclude == list(inputs.exclude):
        return
    named, position = {(file.name, file.size): file for file in inputs.files}, begun.ledger.position
    for index, (record, counts) in enumerate(zip(begun.identity.inputs, begun.ledger.files, strict=False)):
        if counts.pieces and (file := named.get((record.name, record.size))):
            stop = position.piece if index == position.file else END
            for change in _changed_members(file, counts, stop, options):
                raise TokenmillError(
                    f"--exclude has changed, and in {printable(file.path)}, which {folder} holds, {change}. "
                    "Undo that, or build it again with --overwrite."
                )


def require_same_beginning(folder: Path, start: Checkpoint, files: list[InputFile], options: InputOptions) -> None:
    """Require that a file which is stored in part still begins with that part. It is read only if it was touched."""
    begun, position = start.ledger.begun_file, start.ledger.position
    if not begun or (version := files[position.file].version) == begun.version is not None:
        return
    found = read_pieces(files[: position.file + 1], options, Position(position.file, begun.first_piece))
    stored = takewhile(lambda piece: piece.position < position, found)
    if sum(digest_of(piece.load(options.max_row_bytes)) for piece in stored) % 2**64 != begun.digest:
        raise TokenmillError(
            f"Cannot resume {folder}: the input {printable(files[position.file].path)} has changed in the part that is "
            "stored.\nUndo that, or start again with --overwrite. Nothing was touched."
        )
    begun.version = version


def _changed_members(file: InputFile, counts: FileCounts, stop: int, options: InputOptions) -> Iterator[str]:
    places = (piece.place for piece in read_pieces([file], options, Position()))
    stored = takewhile(lambda place: place.member is not None and place.number < stop, places)
    skipped, recorded = (
        {f"{each.member} ({each.skipped})" for each in stored if each.skipped},
        set(counts.skipped_members),
    )
    yield from (f"the member {printable(name)} is now skipped" for name in sorted(skipped - recorded))
    yield from (f"the member {printable(name)} is no longer skipped" for name in sorted(recorded - skipped))
