"""Decides whether a build starts, resumes, appends or has nothing to do. Nothing here changes a store.

A store's inputs are known again though they be moved or renamed.
"""

import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, compress, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tokenmill.core.counts import UNKNOWN_SOURCE, FileCounts, Ledger, Position, Span
from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import flag_of
from tokenmill.core.phrases import printable
from tokenmill.core.urls import is_http, is_url
from tokenmill.workers.inputs.file_reading import END, read_pieces
from tokenmill.workers.inputs.file_state import unreadable
from tokenmill.workers.inputs.input_file import InputFile, InputOptions, Inputs
from tokenmill.workers.inputs.pieces import batched
from tokenmill.workers.rule import Rule
from tokenmill.workers.run import Run
from tokenmill.writers.store.checkpoint import Checkpoint, read_checkpoint
from tokenmill.writers.store.folder import is_flat_store, is_glm_store, is_unfinished
from tokenmill.writers.store.identity import Aspect, BuildIdentity, ForcedResume, InputRecord, differences, name_inputs
from tokenmill.writers.store.integrity import Memo
from tokenmill.writers.store.manifest import Layout, Manifest, read_manifest
from tokenmill.writers.store.parts import Part

OTHER_RULES = "it was begun under other rules for its rows: by another release of tokenmill, or with other COLUMNS"

_THREADS = 4
_COMPARED_SAMPLES = 256  # of each file
_MAX_STRANGERS = 256  # files that are compared although no input of the store has their name
_MIN_SHARED_SAMPLES = 10  # fewer may be shared with such a file by chance


class Start(NamedTuple):
    """Where a run begins. There is no checkpoint if it has nothing to do, or if `changes` forbid it."""

    checkpoint: Checkpoint | None = None
    changes: Sequence[str] = ()
    files: Sequence[InputFile] = ()  # the checkpoint's inputs, without those of a store that is appended to
    is_new: bool = False  # whatever is in the folder is to be cleared
    begins_append: bool = False


def new_start(wanted: BuildIdentity, options: InputOptions, inputs: Inputs) -> Start:
    return Start(Checkpoint(wanted, Layout(), Ledger(), options.cut_rule), files=inputs.files, is_new=True)


def choose_start(folder: Path, wanted: BuildIdentity, options: InputOptions, inputs: Inputs) -> Start:
    """Compare a build, or a shard of one, with what is in its folder."""
    if is_glm_store(folder):
        return Start(changes=["GLM or a LazyWriter wrote it"])
    if not is_flat_store(folder):
        return new_start(wanted, options, inputs)
    if is_unfinished(folder):
        begun = read_checkpoint(folder)
        # A shard may have been stopped before its first row, because another met the wrong --text-key first.
        is_empty_shard = begun and wanted.shard_range and not begun.ledger.input_bytes
        if not begun or (is_empty_shard and begun.conflicts(wanted, Aspect.SETTINGS)):
            return new_start(wanted, options, inputs)
        return _resume(folder, begun, wanted, options, inputs, held=0)

    manifest = read_manifest(folder)
    if manifest.identity.selections:
        return Start(changes=["it is a selection, which new rows would not have been through. Select from both stores"])
    if wanted.settings.append:
        return _append(folder, manifest, wanted, options, inputs)
    end = Checkpoint.at_end_of(manifest)
    changes = end.conflicts(wanted, Aspect.ALL & ~Aspect.CODE)
    changes += differences(manifest.identity, wanted, Aspect.CODE)  # which --force-resume cannot mend any more
    if changes and wanted.shard_range and not manifest.files:  # an idle shard has nothing to lose
        return new_start(wanted, options, inputs)
    return Start(changes=changes or _edits(folder, end, options, inputs, held=0))


def _append(folder: Path, manifest: Manifest, named: BuildIdentity, options: InputOptions, inputs: Inputs) -> Start:
    end, held = replace(Checkpoint.at_end_of(manifest), cut_rule=options.cut_rule), len(manifest.files)
    aspects = Aspect.ALL & ~Aspect.INPUTS & ~Aspect.CODE
    if changes := [*end.conflicts(named, aspects), *_changed_members(end, options, inputs)]:
        return Start(changes=changes)
    wanted, new_inputs = _with_new_inputs(folder, manifest, named, inputs)
    # An interrupted append of other files is given up, since the store does not need it.
    if new_inputs.files and (interrupted := read_checkpoint(folder)) and interrupted.follows(options.cut_rule):
        before, now = (replace(each, inputs=each.inputs[held:]) for each in (interrupted.identity, wanted))
        if not differences(before, now, Aspect.INPUTS):
            return _resume(folder, interrupted, wanted, options, new_inputs, held)
    if (changes := end.conflicts(wanted, Aspect.CODE)) or not new_inputs.files:
        return Start(changes=changes)
    return Start(_continued_as(end, wanted), files=new_inputs.files, begins_append=True)


def _resume(
    folder: Path, begun: Checkpoint, wanted: BuildIdentity, options: InputOptions, inputs: Inputs, held: int
) -> Start:
    """Go on from a checkpoint. The `inputs` follow the `held` files of the store that is appended to."""
    if not begun.follows(options.cut_rule):
        return Start(changes=[OTHER_RULES])
    # The last file's rows are read again if it may have been corrupt, or if it was refused.
    is_in_doubt = options.skip_bad_files or "exclude" in begun.named_flags
    if begun.fallback and (is_in_doubt or _is_last_file_replaced(folder, begun, inputs, held)):
        begun = begun.fallback
    if "source_key" in begun.named_flags and not (wanted.settings.source_key or wanted.settings.sample or held):
        begun = _without_source_key(begun)
    changes = begun.conflicts(wanted, Aspect.ALL & ~Aspect.INPUTS if held else Aspect.ALL)
    changes = changes or _edits(folder, begun, options, inputs, held)
    if changes and not held and all(change.startswith(tuple(map(flag_of, begun.named_flags))) for change in changes):
        return new_start(wanted, options, inputs)  # the cure was taken, and it makes the stored rows wrong
    return Start(changes=changes) if changes else Start(_continued_as(begun, wanted), files=inputs.files)


def _without_source_key(begun: Checkpoint) -> Checkpoint:
    """Return what the build would have done without a `--source-key`, if no row had it."""
    settings, before = begun.identity.settings, begun.ledger.statistics
    if before.rows_by_source.keys() != {UNKNOWN_SOURCE}:
        return begun
    name = settings.corpus
    sources = dict.fromkeys([name], before.sources[UNKNOWN_SOURCE]) if before.sources else {}
    statistics = replace(before, sources=sources, rows_by_source={name: before.rows_by_source[UNKNOWN_SOURCE]})
    return replace(
        begun,
        identity=replace(begun.identity, settings=dataclasses.replace(settings, source_key=None)),
        layout=replace(begun.layout, source_names=list(sources)),
        ledger=replace(begun.ledger, statistics=statistics),
    )


def _is_last_file_replaced(folder: Path, begun: Checkpoint, inputs: Inputs, held: int) -> bool:
    index = begun.ledger.position.file
    if index - held >= len(inputs.files):
        return False
    file, record, counts = inputs.files[index - held], begun.identity.inputs[index], begun.ledger.files[index]
    has_other_ends = (file.size, file.hash_of_ends()) != (record.size, record.hash)
    return has_other_ends or bool(_edited_files(folder, [(file, record, counts)]))


def _edits(folder: Path, stored: Checkpoint, options: InputOptions, inputs: Inputs, held: int) -> list[str]:
    """List the changes within inputs whose sizes and ends are as they were."""
    files = zip(inputs.files, stored.identity.inputs[held:], stored.ledger.files[held:], strict=False)
    edited = [file.name for file in _edited_files(folder, files)]
    return [*name_inputs(edited, "has changed in the part that is stored"), *_changed_members(stored, options, inputs)]


def _continued_as(checkpoint: Checkpoint, wanted: BuildIdentity) -> Checkpoint:
    """Give the checkpoint the new run's identity, with a record of the place if the reader's code has changed."""
    before, ledger = checkpoint.identity, checkpoint.ledger
    forced = list(before.forced_resumes)
    if before.reader_code != wanted.reader_code:
        lines = sum(counts.lines for counts in ledger.files[ledger.position.file :])
        forced.append(ForcedResume(ledger.statistics.samples, ledger.position.file, lines + 1, before.reader_code))
    return replace(checkpoint, identity=replace(wanted, forced_resumes=forced))


def _edited_files(store: Path, stored: Iterable[tuple[InputFile, InputRecord, FileCounts]]) -> list[InputFile]:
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


def _changed_members(begun: Checkpoint, options: InputOptions, inputs: Inputs) -> Iterator[str]:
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


def _with_new_inputs(
    folder: Path, manifest: Manifest, wanted: BuildIdentity, inputs: Inputs
) -> tuple[BuildIdentity, Inputs]:
    """Return the identity of an append, whose inputs are the store's own and then the new ones; and those."""
    old = manifest.identity.inputs
    unclaimed = defaultdict[tuple[int | None, str | None], list[int]](list)
    for index, record in enumerate(old):
        unclaimed[record.size, record.hash] += [index] if record.hash else []
    with_rows = [index for index, record in enumerate(old) if record.hash and manifest.files[index].rows.read]
    # Two URLs may differ only in a query, which is not recorded.
    held_paths = {os.path.abspath(old[index].place) for index in with_rows if not is_http(old[index].place)}
    named, fresh, known = zip(inputs.files, wanted.inputs, strict=True), [], []
    # Those at a known path claim their match first, or a copy elsewhere would take it.
    for file, record in sorted(named, key=lambda pair: os.path.abspath(pair[1].place) not in held_paths):
        twins = unclaimed[record.size, record.hash]
        same = next((index for index in twins if _is_moved(old[index], record)), None)
        if same is not None:
            twins.remove(same)
            known.append((file, old[same], manifest.files[same]))
        elif record.hash and os.path.abspath(record.place) in held_paths:
            raise _changed(record.place)
        else:
            fresh.append((file, record))
    for edited in _edited_files(folder, known):
        raise _changed(edited.path)

    gone, new = defaultdict(list), [record for _, record in fresh]
    for index in {index for twins in unclaimed.values() for index in twins}.intersection(with_rows):
        gone[_stem(old[index].name)].append(old[index])
    for record in new:
        if any(_has_grown(each, record) for each in gone[_stem(record.name)]):
            raise _changed(record.path)
    identity = replace(wanted, inputs=old + new, skipped=manifest.identity.skipped | wanted.skipped)
    return identity, Inputs([file for file, _ in fresh], exclude=inputs.exclude)


def require_new_rows(folder: Path, rule: Rule, files: list[InputFile], held: list[FileCounts]) -> None:
    """Refuse a new file whose beginning shares half of its samples with an input of the store, or half of those."""
    stems = {_stem(file.name) for file in files[: len(held)]}
    is_comparable = rule.settings.read_as != "files"  # where an edited file is another document
    added = enumerate(files[len(held) :], len(held))
    new = [index for index, file in added if file.size and (is_comparable or file.is_archive)]
    chosen = sorted({*new[:_MAX_STRANGERS], *(index for index in new if _stem(files[index].name) in stems)})
    beginnings = _beginnings(rule, files, chosen) if chosen else {}
    holders = _inputs_with(Part(folder), [each for _, hashes in beginnings.values() for each in hashes])
    for index, (samples, hashes) in beginnings.items():
        for holder, hits in Counter(holder for each in hashes for holder in holders[each]).most_common(1):
            is_namesake = _stem(files[holder].name) == _stem(files[index].name)
            shared, fewer = hits * samples / len(hashes), min(samples, held[holder].samples)
            if shared >= max(fewer / 2, min(2, fewer) if is_namesake else _MIN_SHARED_SAMPLES):
                raise _changed(files[index].path, f" as {printable(files[holder].path)}, or is a copy")


def _beginnings(rule: Rule, files: list[InputFile], chosen: list[int]) -> dict[int, tuple[int, list[int]]]:
    """Return, for each chosen file, how many samples its first batch has, and the hashes of some of them."""
    options, hashes = rule.input_options, defaultdict[int, list[np.ndarray]](list)
    firsts = (next(batched(read_pieces(files[: index + 1], options, Position(index))), []) for index in chosen)
    with closing(Run(rule, Inputs(files)).results(chain.from_iterable(firsts))) as results:
        for result in results:
            origins = result.samples.origins
            for index in np.unique(origins["file"]).tolist():
                hashes[index].append(origins["hash"][origins["file"] == index])
    joined = ((index, np.concatenate(parts)) for index, parts in hashes.items())
    return {index: (len(own), own[:: len(own) // _COMPARED_SAMPLES + 1].tolist()) for index, own in joined}


def _inputs_with(store: Part, hashes: Sequence[int]) -> defaultdict[int, set[int]]:
    """Return, for each of the hashes, the inputs that gave the store a sample of it."""
    holders, wanted = defaultdict[int, set[int]](set), np.array(hashes, np.uint64)
    for origins in store.read_origins() if hashes else ():
        for index, text_hash in np.unique(origins[np.isin(origins["hash"], wanted)][["file", "hash"]]).tolist():
            holders[text_hash].add(index)
    return holders


def _is_moved(old: InputRecord, new: InputRecord) -> bool:
    """Tell whether a file with the contents of an old input is that input, and not a copy that is meant to count."""
    if os.path.basename(old.name) == os.path.basename(new.name) or not os.path.exists(old.path):
        return True
    return os.path.exists(new.path) and os.path.samefile(old.path, new.path)


def _has_grown(old: InputRecord, new: InputRecord) -> bool:
    """Tell whether `new` begins with all of `old`. Samples would not show that, if the reader draws at random."""
    is_larger = (old.size or 0) < (new.size or 0) and not new.store
    return is_larger and InputFile(new.path, new.name, old.size).hash_of_ends() == old.hash


def _stem(name: str) -> str:
    """Return the name without its folders and extensions, which stays if a file is compressed or converted."""
    return os.path.basename(name).partition(".")[0]


def _changed(path: str, detail: str = "") -> TokenmillError:
    return TokenmillError(
        f"{printable(path)} has changed since the store took it in{detail}, and appending it would repeat rows. "
        "Put new rows in a new file and --exclude this one, or build again with --overwrite. "
        "If the repeats are meant, build it as a store of its own, and merge the two."
    )
