"""`verify --deep`: compares a store with what the reference tokenizer gives for some of its input."""

import glob
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from tokenmill.building.identifying import identify
from tokenmill.building.preparing import prepare_rule
from tokenmill.core.counts import Position
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.phrases import printable
from tokenmill.core.samples import SampleDict
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.registry import NAMED_CORPORA, find_corpus
from tokenmill.corpora.rules import ReaderRule
from tokenmill.curation.passes import removed_rows
from tokenmill.workers.inputs import pieces
from tokenmill.workers.inputs.file_reading import read_pieces
from tokenmill.workers.inputs.input_file import InputFile, InputOptions, Inputs
from tokenmill.workers.inputs.layouts import excluded_members
from tokenmill.workers.inputs.pieces import Piece
from tokenmill.workers.inputs.stores import files_of_store
from tokenmill.workers.run import Run
from tokenmill.writers.store.identity import ADOPTED, SEVERAL_CORPORA, Aspect, InputRecord, differences
from tokenmill.writers.store.manifest import REVISION, Manifest
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store

DEEP_PIECES, MAX_DEEP_PIECES = 16, 4096  # the second if they are small
_ROW_BITS = 36

Place = tuple[int, int]  # of a row: its input, and its number there


def compare_with_input(path: Path, corpus: str | type[DataReader] | None, tokenizer: object) -> int:
    """Run some pieces of the input again, require that the store has just their samples, and count those."""
    store, whole = Store(path), StoreParts(path)
    rule, records = _rule_of(whole, corpus, tokenizer), whole.manifest.identity.inputs
    stores = {record.store for record in records if record.store}
    older = {file.hash_of_ends(): file for each in stores for file in files_of_store(each, True, lambda *_: False)}
    # Each keeps its position, which seeds a reader's own draws.
    files = [older.get(record.hash) or InputFile.recorded_as(record) for record in records]
    chosen: list[tuple[Piece, range]] = []
    for index, wanted in _choose_pieces(whole.manifest).items():
        _require_unchanged(files[index], records[index])
        chosen += _pieces_with_rows(files[: index + 1], wanted, _options_for(whole.manifest, index, rule))

    made, distinct = defaultdict[Place, list[tuple[int, int]]](list), set()
    first_rows = (rows.start for _, rows in chosen)
    with closing(Run(rule, Inputs(files)).results(piece for piece, _ in chosen)) as results:
        for result in results:
            samples = zip(result.samples.origins[["file", "row", "hash"]].tolist(), result.samples, strict=True)
            for report, first_row in zip(result.pieces, first_rows, strict=False):
                for (file, row, text_hash), sample in islice(samples, report.samples):
                    made[file, first_row + row - 1].append((text_hash, _digest(sample, sample.get("id"))))
                    distinct.add((file, text_hash))

    stored = _stored_positions(whole, [(piece.place.file, rows) for piece, rows in chosen])
    compared = {(files[file].path, row) for file, row in made}
    removed = Counter(place for place in removed_rows(whole) if place in compared)
    for file, row in sorted(made.keys() | stored.keys()):
        expected, positions, origin = made[file, row], stored[file, row], f"{printable(files[file].path)}, row {row}"
        found = [(store.origin(at).hash, _digest(store[at], store.id(at))) for at in positions]
        lacking = Counter(text_hash for text_hash, _ in expected) - Counter(text_hash for text_hash, _ in found)
        if lacking.total() > removed[files[file].path, row]:
            raise TokenmillError(f"{store.path} lacks a sample that {origin} gives now.")
        if len(positions) > len(expected):
            raise TokenmillError(f"{store.path} has a sample that {origin} no longer gives: sample {positions[-1]:,}.")
        in_order = iter(expected)
        for position, each in zip(positions, found, strict=True):
            if each not in in_order:  # which passes over any that a selection has removed
                raise TokenmillError(
                    f"Sample {position:,} of {store.path} is not what the reference tokenizer gives for {origin}. "
                    "Build again with --engine reference --overwrite."
                )
    return len(distinct)


def _options_for(manifest: Manifest, index: int, rule: ReaderRule) -> InputOptions:
    """Return how the build read that input: without the members that it excluded."""
    options, path = rule.input_options, manifest.identity.inputs[index].path
    exclude = [glob.escape(f"{path}/{member}") for member in excluded_members(manifest.files[index])]
    return options._replace(skip_rule=options.skip_rule._replace(exclude=exclude))


def _pieces_with_rows(
    files: list[InputFile], wanted: list[int], options: InputOptions
) -> Iterator[tuple[Piece, range]]:
    """Yield the wanted pieces of the last file, each with the numbers of its rows."""
    first_row = 1
    for position, piece in enumerate(islice(read_pieces(files, options, Position(len(files) - 1)), max(wanted) + 1)):
        if piece.format.is_table and piece.place.member is None and not options.records_key:
            first_row = piece.place.number + 1  # which is what numbers a table's piece
            if position not in wanted:
                continue
        rows = range(first_row, first_row + len(piece.rows(options.max_row_bytes)) + piece.place.other_lines)
        if position in wanted:
            yield piece, rows
        first_row = rows.stop


def _digest(sample: SampleDict, row_id: str | None) -> int:
    return hash((tuple(sample["tokens"]), tuple(sample["loss_masks"]), row_id or None))


def _rule_of(store: StoreParts, corpus: str | type[DataReader] | None, tokenizer: object) -> ReaderRule:
    """Return the rule that built the store, on the reference tokenizer."""
    built = store.head.identity
    if built.settings.corpus == ADOPTED:
        raise UsageError(f"--deep repeats a build, and {store.path} is not of one. Verify it without --deep.")
    if store.head.run.revision < REVISION and built.settings.lang and built.settings.corpus != "openwebtext":
        raise UsageError(
            f"An earlier release built {store.path}, by another rule for --lang. Verify it without --deep."
        )
    if corpus is None and built.settings.corpus == SEVERAL_CORPORA:
        raise UsageError(
            f"--deep repeats one build, and {store.path} was made of stores with different settings. "
            "Use --deep on each of those, and verify this one without it."
        )
    if corpus is None and (built.reader_code or built.settings.corpus not in NAMED_CORPORA):
        # Never imported on a manifest's word: checking a store from elsewhere must not run its maker's code.
        raise UsageError(f"{printable(built.settings.corpus)} built this store. Name that reader with --corpus.")
    if tokenizer is None and built.tokenizer:
        tokenizer = store.tokenizer_path
        if tokenizer is None:
            name = printable(built.tokenizer.name)
            raise UsageError(f"The store has no copy of its tokenizer, {name}. Name it with -t.")
    is_of_an_earlier_chat = store.head.run.revision < REVISION and built.settings.chat_template
    settings = replace(
        built.settings,
        train_on=built.settings.train_on or ("assistant" if is_of_an_earlier_chat else None),
        tokenize=bool(built.tokenizer),
        dtype="int32",
        engine="reference",
        max_bad_rows="all",
    )
    rule = prepare_rule(find_corpus(corpus or settings.corpus), tokenizer, settings)
    changes = differences(built, identify(rule), Aspect.TOKENIZER | Aspect.MODELS)
    if changes:
        raise TokenmillError(f"Cannot repeat the build: {'; '.join(changes)}.")
    return rule


def _choose_pieces(manifest: Manifest) -> dict[int, list[int]]:
    """Return which pieces of which inputs to run: a seeded draw over the pieces of all files that gave samples."""
    files = zip(manifest.identity.inputs, manifest.files, strict=True)
    counts = np.array([file.pieces if file.rows.read and record.hash else 0 for record, file in files])
    if not counts.any():
        raise TokenmillError("This store was read from a stream, so there is no input to compare it with.")
    ends = counts.cumsum()
    # Compressed pieces are small on the disk, so the text that was kept is a measure too.
    size = max(sum(record.size or 0 for record in manifest.identity.inputs), manifest.statistics.text_bytes)
    wanted = min(
        max(DEEP_PIECES * pieces.PIECE_BYTES * int(ends[-1]) // size, DEEP_PIECES), MAX_DEEP_PIECES, int(ends[-1])
    )
    chosen = defaultdict(list)
    for draw in sorted(random.Random(0).sample(range(ends[-1]), wanted)):
        index = int(ends.searchsorted(draw, side="right"))
        chosen[index].append(int(draw - ends[index] + counts[index]))
    return dict(chosen)


def _require_unchanged(file: InputFile, recorded: InputRecord) -> None:
    is_on_disk = file.is_local and not recorded.store
    if file.hash_of_ends() != recorded.hash or (is_on_disk and Path(file.path).stat().st_size != file.size):
        raise TokenmillError(
            f"The input {printable(recorded.place)} is missing or has changed. "
            "--deep needs the inputs as they were, and the working folder of the build."
        )


def _stored_positions(store: StoreParts, stretches: list[tuple[int, range]]) -> defaultdict[Place, list[int]]:
    """Return the samples that the store has of each row in these stretches of its inputs, which are in order."""
    edges = np.array(
        [file << _ROW_BITS | row for file, rows in stretches for row in (rows.start, rows.stop)], np.uint64
    )
    positions = defaultdict[Place, list[int]](list)
    for own, origins in store.read_origins():
        is_within = edges.searchsorted(origins["file"].astype(np.uint64) << _ROW_BITS | origins["row"], "right") % 2
        for hit in np.flatnonzero(is_within).tolist():
            positions[origins[["file", "row"]][hit].item()].append(own.start + hit)
    return positions
