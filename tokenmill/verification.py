"""`verify`: is a store what was written, and is that what the reference tokenizer gives?"""

import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.building.recipe import changed_settings, make_recipe
from tokenmill.corpora.formats.discovery import InputFile, Inputs, StrPath
from tokenmill.corpora.formats.files import read_pieces
from tokenmill.corpora.formats.pieces import Piece
from tokenmill.corpora.options import OPTION_NAMES
from tokenmill.corpora.processing.run import Run, make_job, reading_of
from tokenmill.corpora.reader import DataReader
from tokenmill.corpora.registry import NAMED_CORPORA, find_corpus
from tokenmill.readers import make_reader, stored_type
from tokenmill.workers.results import Position
from tokenmill.writers.errors import TokenmillError, UsageError, printable
from tokenmill.writers.integrity import find_damage
from tokenmill.writers.manifest import is_sharded
from tokenmill.writers.sharded.joining import joined_manifest
from tokenmill.writers.sharded.shards import open_parts
from tokenmill.writers.store import Store, load

DEEP_PIECES = 16


def verify(
    path: StrPath, *, deep: bool = False, corpus: str | type[DataReader] | None = None, tokenizer: Any = None
) -> int:
    """Check a store's checksums, lengths, masks and ids, and raise `TokenmillError` naming what is wrong.

    `deep` also runs some pieces of the input again on the reference tokenizer, and compares. A `corpus` or a
    `tokenizer` of your own must then be given again. Returns the number of samples compared.
    """
    for folder in [part.path for part in open_parts(Path(path))] if is_sharded(Path(path)) else [Path(path)]:
        if problems := list(find_damage(folder)):
            raise TokenmillError(f"{folder} is damaged:" + "".join(f"\n  - {problem}" for problem in problems))
    return _compare_with_input(load(path), corpus, tokenizer) if deep else 0


def _compare_with_input(store: Store, corpus: str | type[DataReader] | None, tokenizer: Any) -> int:
    reader = _reader_of(store, corpus, tokenizer)
    chosen = _choose_pieces(store.manifest["inputs"])
    for index in chosen:
        _require_unchanged(store.manifest["inputs"][index])

    # Every input keeps its position, which seeds a reader's own draws.
    inputs = [InputFile.from_json(file) for file in store.manifest["inputs"]]

    def chosen_pieces() -> Iterator[Piece]:
        for file, wanted in chosen.items():
            in_file = islice(read_pieces(inputs[: file + 1], reading_of(reader), Position(file)), max(wanted) + 1)
            yield from (piece for position, piece in enumerate(in_file) if position in wanted)

    run = Run(make_job(reader, stored_type(reader, "int32")), Inputs(inputs), quiet=True)
    expected: dict[tuple[int, int], int] = {}
    with closing(run.results(chosen_pieces())) as results:
        for result in results:
            keys = result.samples.origins[["file", "hash"]].tolist()
            expected.update(zip(keys, map(_digest, result.samples), strict=True))

    stored = _stored_positions(store, expected)
    for (file, text_hash), digest in expected.items():
        positions = stored[file, text_hash]
        if not positions:
            raise TokenmillError(f"{store.path} lacks a sample that {printable(inputs[file].path)} gives now.")
        if all(_digest(store[position]) != digest for position in positions):
            origin = store.origin(positions[0])
            raise TokenmillError(
                f"Sample {positions[0]:,} of {store.path} is not what the reference tokenizer gives for "
                f"{printable(origin.file)}, row {origin.row}. Build again with --engine reference --overwrite."
            )
    return len(expected)


def _digest(sample: dict[str, Any]) -> int:
    return hash((tuple(sample["tokens"]), tuple(sample["loss_masks"])))


def _reader_of(store: Store, corpus: str | type[DataReader] | None, tokenizer: Any) -> DataReader:
    settings, described = store.manifest["settings"], store.manifest["tokenizer"]
    if corpus is None and (store.manifest["reader_code"] or settings["corpus"] not in NAMED_CORPORA):
        # Never imported on a manifest's word: checking a store from elsewhere must not run its maker's code.
        raise UsageError(f"{printable(settings['corpus'])} built this store. Name that reader with --corpus.")
    if tokenizer is None and described:
        if store.tokenizer_path is None:
            raise UsageError(
                f"The store has no copy of its tokenizer, {printable(described['name'])}. Name it with -t."
            )
        tokenizer = store.tokenizer_path
    options = {name: settings[name] for name in OPTION_NAMES & settings.keys()}
    options["max_bad_rows"] = "all"
    reader_class = find_corpus(corpus or settings["corpus"])
    reader = make_reader(
        reader_class, True, tokenizer, bool(described), "reference", settings["special_tokens"], options
    )
    recipe = make_recipe(reader, Inputs(), np.dtype(np.int32))
    recipe["settings"] = {}
    if changes := list(changed_settings(store.manifest, recipe, store.statistics)):
        raise TokenmillError(f"Cannot repeat the build: {'; '.join(changes)}.")
    return reader


def _choose_pieces(inputs: list[dict[str, Any]]) -> dict[int, list[int]]:
    """For some inputs, which of their pieces to run: a seeded draw over all the pieces that gave samples."""
    counts = np.array([file["pieces"] if file["samples"] and file["hash"] else 0 for file in inputs])
    if not counts.any():
        raise TokenmillError("This store was read from a stream, so there is no input to compare it with.")
    ends = counts.cumsum()
    chosen = defaultdict(list)
    for draw in sorted(random.Random(0).sample(range(ends[-1]), min(DEEP_PIECES, int(ends[-1])))):
        index = int(ends.searchsorted(draw, side="right"))
        chosen[index].append(int(draw - ends[index] + counts[index]))
    return dict(chosen)


def _require_unchanged(recorded: dict[str, Any]) -> None:
    file = InputFile.from_json(recorded)
    if file.hash_of_ends() != recorded["hash"] or (file.is_local and Path(file.path).stat().st_size != file.size):
        raise TokenmillError(
            f"The input {printable(file.path)} is missing or has changed. "
            "--deep needs the inputs as they were, and the working folder of the build."
        )


def _stored_positions(store: Store, keys: dict[tuple[int, int], int]) -> dict[tuple[int, int], list[int]]:
    hashes = np.array([text_hash for _, text_hash in keys], np.uint64)
    positions, start = defaultdict(list), 0
    for part, placement in zip(store._parts, joined_manifest(store._parts)[1], strict=True):
        for origins in part.read_origins() if len(part) else ():
            hits = np.flatnonzero(np.isin(origins["hash"], hashes))
            for position, (file, text_hash) in zip(
                (hits + start).tolist(), origins[["file", "hash"]][hits].tolist(), strict=True
            ):
                positions[placement.first_input + file, text_hash].append(position)
            start += len(origins)
    return positions
