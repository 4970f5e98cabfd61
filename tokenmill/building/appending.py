"""Which files an append adds. One that the store has taken in is known again, though it be moved, renamed or edited."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tokenmill.core.counts import Position
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import printable
from tokenmill.core.urls import is_http
from tokenmill.workers.inputs.files import read_pieces
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.rule import Rule
from tokenmill.workers.run import Run
from tokenmill.writers.store.identity import BuildIdentity, InputRecord
from tokenmill.writers.store.manifest import Manifest
from tokenmill.writers.store.parts import Part

_COMPARED_SAMPLES = 256  # of each file


class Addition(NamedTuple):
    """The identity of a store after an append, and for each new input the old ones that it may once have been."""

    identity: BuildIdentity
    namesakes: dict[int, list[int]]


def with_new_inputs(manifest: Manifest, wanted: BuildIdentity) -> Addition:
    """Return the store's own inputs, and then those that it does not hold yet."""
    old = manifest.identity.inputs
    unclaimed = defaultdict[tuple[int | None, str | None], list[int]](list)
    for index, file in enumerate(old):
        unclaimed[file.size, file.hash] += [index] if file.hash else []
    with_rows = [index for index, file in enumerate(old) if file.hash and manifest.files[index].rows.read]
    # Two URLs may differ only in a query, which is not recorded.
    held_paths = {os.path.abspath(old[index].path) for index in with_rows if not is_http(old[index].path)}
    fresh = []
    # Those at a known path claim their match first, or a copy elsewhere would take it.
    for file in sorted(wanted.inputs, key=lambda file: os.path.abspath(file.path) not in held_paths):
        twins = unclaimed[file.size, file.hash]
        same = next((place for place, index in enumerate(twins) if _is_moved(old[index], file)), None)
        if same is not None:
            del twins[same]
        elif file.hash and os.path.abspath(file.path) in held_paths:
            raise _changed(file.path, "has changed since the store took it in")
        else:
            fresh.append(file)
    by_stem, missing = defaultdict(list), {index for twins in unclaimed.values() for index in twins}
    for index in missing.intersection(with_rows):
        by_stem[_stem(old[index])].append(index)
    namesakes = {index: by_stem[_stem(file)] for index, file in enumerate(fresh, len(old)) if file.hash}
    for index, file in enumerate(fresh, len(old)):
        if any(_has_grown(old[each], file) for each in namesakes.get(index, ())):
            raise _changed(file.path, "has changed since the store took it in")
    identity = replace(wanted, inputs=old + fresh, skipped=manifest.identity.skipped | wanted.skipped)
    return Addition(identity, {index: found for index, found in namesakes.items() if found})


def require_new_rows(folder: Path, rule: Rule, files: list[InputFile], namesakes: dict[int, list[int]]) -> None:
    """Refuse a file if most of its first samples are in the store already, from an input of its name."""
    if not namesakes or rule.settings.read_as == "files":  # an edited document is another document
        return
    firsts = (
        piece
        for index in namesakes
        for piece in islice(
            (each for each in read_pieces(files[: index + 1], rule.input_options, Position(index)) if each.size), 1
        )
    )
    hashes = defaultdict[int, list[int]](list)
    with closing(Run(rule, Inputs(files)).results(firsts)) as results:
        for result in results:
            for index, text_hash in result.samples.origins[["file", "hash"]].tolist():
                hashes[index] += [text_hash] if len(hashes[index]) < _COMPARED_SAMPLES else []
    holders = _inputs_with(Part(folder), [each for some in hashes.values() for each in some])
    for index, own in hashes.items():
        found = Counter(holder for each in own for holder in holders[each].intersection(namesakes[index]))
        for holder, count in found.most_common(1):
            if 2 * count >= len(own):
                problem = f"has changed since the store took it in as {printable(files[holder].path)}"
                raise _changed(files[index].path, problem)


def _inputs_with(store: Part, hashes: Sequence[int]) -> defaultdict[int, set[int]]:
    """Return, for each of the hashes, the inputs that gave the store a sample of it."""
    holders, wanted = defaultdict[int, set[int]](set), np.array(hashes, np.uint64)
    for origins in store.read_origins():
        for index, text_hash in np.unique(origins[np.isin(origins["hash"], wanted)][["file", "hash"]]).tolist():
            holders[text_hash].add(index)
    return holders


def _is_moved(old: InputRecord, new: InputRecord) -> bool:
    """Tell whether a file with the contents of an old input is that input, and not a copy that is meant to count."""
    return os.path.basename(old.name) == os.path.basename(new.name) or not os.path.exists(old.path)


def _has_grown(old: InputRecord, new: InputRecord) -> bool:
    """Tell whether `new` begins with all of `old`. Samples would not show that, if the reader draws at random."""
    return (old.size or 0) < (new.size or 0) and InputFile(new.path, new.name, old.size).hash_of_ends() == old.hash


def _stem(file: InputRecord) -> str:
    """Return the name without its folders and extensions, which stays if a file is compressed or converted."""
    return os.path.basename(file.name).partition(".")[0]


def _changed(path: str, problem: str) -> TokenmillError:
    return TokenmillError(
        f"{printable(path)} {problem}, and appending it would repeat rows. "
        "Put new rows in a file of another name and --exclude this one, or build again with --overwrite."
    )
