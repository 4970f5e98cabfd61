"""`verify --deep`: compares a store with what the reference tokenizer gives for some of its input."""

import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from tokenmill.building.identity import identify
from tokenmill.building.preparing import prepare_rule
from tokenmill.core.counts import Position
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.phrases import printable
from tokenmill.core.samples import SampleDict
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.registry import NAMED_CORPORA, find_corpus
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.inputs.discovery import InputFile, Inputs
from tokenmill.workers.inputs.files import read_pieces
from tokenmill.workers.inputs.pieces import Piece
from tokenmill.workers.run import Run
from tokenmill.writers.store.identity import Aspect, InputRecord, differences
from tokenmill.writers.store.manifest import Manifest
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store

DEEP_PIECES = 16


def compare_with_input(path: Path, corpus: str | type[DataReader] | None, tokenizer: object) -> int:
    """Run some pieces of the input again, require that the store has their samples, and return how many those are."""
    store, whole = Store(path), StoreParts(path)
    rule, records = _rule_of(whole, corpus, tokenizer), whole.manifest.identity.inputs
    chosen = _choose_pieces(whole.manifest)
    for index in chosen:
        _require_unchanged(records[index])

    # Every input keeps its position, which seeds a reader's own draws.
    inputs = list(map(InputFile.recorded_as, records))

    def chosen_pieces() -> Iterator[Piece]:
        for file, wanted in chosen.items():
            in_file = islice(read_pieces(inputs[: file + 1], rule.input_options, Position(file)), max(wanted) + 1)
            yield from (piece for position, piece in enumerate(in_file) if position in wanted)

    run = Run(rule, Inputs(inputs))
    expected: dict[tuple[int, int], int] = {}
    with closing(run.results(chosen_pieces())) as results:
        for result in results:
            keys = result.samples.origins[["file", "hash"]].tolist()
            expected.update(zip(keys, map(_digest, result.samples), strict=True))

    stored = _stored_positions(whole, expected)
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


def _digest(sample: SampleDict) -> int:
    return hash((tuple(sample["tokens"]), tuple(sample["loss_masks"])))


def _rule_of(store: StoreParts, corpus: str | type[DataReader] | None, tokenizer: object) -> ReaderRule:
    """Return the rule that built the store, on the reference tokenizer."""
    built = store.head.identity
    if corpus is None and (built.reader_code or built.settings.corpus not in NAMED_CORPORA):
        # Never imported on a manifest's word: checking a store from elsewhere must not run its maker's code.
        raise UsageError(f"{printable(built.settings.corpus)} built this store. Name that reader with --corpus.")
    if tokenizer is None and built.tokenizer:
        tokenizer = store.tokenizer_path
        if tokenizer is None:
            name = printable(built.tokenizer.name)
            raise UsageError(f"The store has no copy of its tokenizer, {name}. Name it with -t.")
    settings = replace(
        built.settings, tokenize=bool(built.tokenizer), dtype="int32", engine="reference", max_bad_rows="all"
    )
    rule = prepare_rule(find_corpus(corpus or settings.corpus), tokenizer, settings)
    changes = differences(built, identify(rule, Inputs()), Aspect.TOKENIZER | Aspect.LANGUAGE_MODEL)
    if changes:
        raise TokenmillError(f"Cannot repeat the build: {'; '.join(changes)}.")
    return rule


def _choose_pieces(manifest: Manifest) -> dict[int, list[int]]:
    """Return which pieces of which inputs to run: a seeded draw over the pieces of all files that gave samples."""
    files = zip(manifest.identity.inputs, manifest.files, strict=True)
    counts = np.array([file.pieces if file.samples and record.hash else 0 for record, file in files])
    if not counts.any():
        raise TokenmillError("This store was read from a stream, so there is no input to compare it with.")
    ends = counts.cumsum()
    chosen = defaultdict(list)
    for draw in sorted(random.Random(0).sample(range(ends[-1]), min(DEEP_PIECES, int(ends[-1])))):
        index = int(ends.searchsorted(draw, side="right"))
        chosen[index].append(int(draw - ends[index] + counts[index]))
    return dict(chosen)


def _require_unchanged(recorded: InputRecord) -> None:
    file = InputFile.recorded_as(recorded)
    if file.hash_of_ends() != recorded.hash or (file.is_local and Path(file.path).stat().st_size != file.size):
        raise TokenmillError(
            f"The input {printable(file.path)} is missing or has changed. "
            "--deep needs the inputs as they were, and the working folder of the build."
        )


def _stored_positions(store: StoreParts, keys: dict[tuple[int, int], int]) -> dict[tuple[int, int], list[int]]:
    hashes = np.array([text_hash for _, text_hash in keys], np.uint64)
    positions, start = defaultdict(list), 0
    for part, placement in zip(store.parts, store.placements, strict=True):
        for origins in part.read_origins() if len(part) else ():
            hits = np.flatnonzero(np.isin(origins["hash"], hashes))
            for position, (file, text_hash) in zip(
                (hits + start).tolist(), origins[["file", "hash"]][hits].tolist(), strict=True
            ):
                positions[placement.first_input + file, text_hash].append(position)
            start += len(origins)
    return positions
