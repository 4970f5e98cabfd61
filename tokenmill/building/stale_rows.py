"""Finds stored rows that the same input would no longer give, although its files and the settings are those recorded.

That is so after an edit in the middle of a file, with another `--exclude` for an archive, and where a release has
corrected a fault. A store that holds such rows is not gone on with, since it would be a mix of two builds.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from tokenmill.building.stale_conversations import changed_conversations
from tokenmill.core.counts import FileCounts, Position
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import bulleted, printable
from tokenmill.corpora.chat.readers import ids_differ_from_first_release
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.inputs.files import read_pieces
from tokenmill.workers.inputs.formats.format import Partition
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.inputs.options import InputOptions
from tokenmill.workers.inputs.pieces import Piece, digest_of
from tokenmill.workers.inputs.skipping import EXCLUDED
from tokenmill.writers.store.checkpoint import Checkpoint
from tokenmill.writers.store.manifest import REVISION

_MAX_REASONS = 5
_LENGTHS_PER_STEP = 1 << 22
_ONCE_UNREAD = (b"PK\x03\x04", b"\x04\x22\x4d\x18", b"\x5d\0\0")  # zip, lz4 and lzma


def require_current_rows(folder: Path, begun: Checkpoint, rule: ReaderRule, inputs: Inputs) -> None:
    """Require that the rows in a store, or in a part, are those that this run would store for their input."""
    is_old = begun.revision < REVISION
    if not is_old and begun.identity.exclude == list(inputs.exclude):
        return
    reasons = list(islice(_reasons(folder, begun, rule, inputs), _MAX_REASONS))
    if reasons:
        cause = "An earlier tokenmill stored them" if is_old else "--exclude has changed"
        raise TokenmillError(
            f"{folder} holds rows that would now be different. {cause}:{bulleted(reasons)}\n"
            "It still opens as it is, but old rows and new are not mixed. Build it again with --overwrite."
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


def _reasons(folder: Path, begun: Checkpoint, rule: ReaderRule, inputs: Inputs) -> Iterator[str]:
    is_old, ledger = begun.revision < REVISION, begun.ledger
    if is_old and not rule.keeps_empty and _has_empty_samples(folder, ledger.statistics.samples):
        yield "it has samples of no tokens, which are now dropped"
    if is_old and ledger.statistics.samples and ids_differ_from_first_release(rule.reader):
        yield "its conversations have an extra space symbol after special tokens"
    elif is_old:
        yield from changed_conversations(folder, begun, rule, inputs)
    options, named = rule.input_options._replace(cut_rule=begun.cut_rule), {(f.name, f.size): f for f in inputs.files}
    for index, (record, counts) in enumerate(zip(begun.identity.inputs, ledger.files, strict=False)):
        file = named.get((record.name, record.size))
        if not (counts.pieces and record.hash and (file or is_old)):
            continue
        if is_old and (why := _why_skipped(record.path, inputs)):
            yield f"{printable(record.path)} is now skipped ({why})"
            continue
        file, stop = (
            file or InputFile.recorded_as(record),
            ledger.position.piece if index == ledger.position.file else None,
        )
        with suppress(TokenmillError, OSError):  # a file that is gone cannot be judged
            for problem in islice(_changes_in(file, counts, stop, options, is_old), 1):
                yield f"{printable(file.path)}: {problem}"


def _why_skipped(path: str, inputs: Inputs) -> str | None:
    """Return why the file, or a folder that it lies in, is passed over without the user's asking."""
    reasons = (inputs.skipped.get(str(each)) for each in [path, *Path(path).parents])
    reason = next(filter(None, reasons), None)
    return (
        None if reason in (EXCLUDED, "empty") or any(file.path == path for file in inputs.files if reason) else reason
    )


def _has_empty_samples(folder: Path, count: int) -> bool:
    with suppress(OSError), (folder / "lengths").open("rb") as file:  # a store with no samples has no such file
        steps = (min(left, _LENGTHS_PER_STEP) for left in range(count, 0, -_LENGTHS_PER_STEP))
        return not all(np.fromfile(file, np.int32, step).all() for step in steps)
    return False


def _changes_in(
    file: InputFile, counts: FileCounts, stop: int | None, options: InputOptions, is_old: bool
) -> Iterator[str]:
    """Yield how the stored part of a file is now read in another way. Of an archive, all of that part is read."""
    if is_old and (counts.damage or counts.rows.bad):
        with file.open() as opened:
            if opened.read(4).startswith(_ONCE_UNREAD):
                yield "its format was not read"
    skipped, recorded = set(), set(counts.skipped_members)
    for piece in takewhile(
        lambda piece: stop is None or piece.place.number < stop, read_pieces([file], options, Position())
    ):
        place = piece.place
        if is_old:
            yield from _corrections_to(piece, counts, options)
        if place.member is None:
            return
        if place.skipped:
            skipped.add(f"{place.member} ({place.skipped})")
    yield from (f"its member {printable(name)} is now skipped" for name in sorted(skipped - recorded))
    yield from (f"its member {printable(name)} is no longer skipped" for name in sorted(recorded - skipped))


def _corrections_to(piece: Piece, counts: FileCounts, options: InputOptions) -> Iterator[str]:
    if isinstance(piece.format, Partition):
        yield "its folders' names are now columns"
    elif piece.format.is_table:
        from tokenmill.workers.inputs.formats.arrow_types import is_binary, is_json
        from tokenmill.workers.inputs.formats.tables import types_in

        types, bad = types_in(piece.load(options.max_row_bytes)), counts.rows.bad
        if any(map(is_json, types)):
            yield "its cells of JSON were taken for text"
        if options.is_built_in and any(map(is_binary, types)) and (bad or options.asked_keys):
            yield "its bytes are now read as text"
        if "too_large" in bad or counts.damage:
            yield "it lost rows that may now be read"
