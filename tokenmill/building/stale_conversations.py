"""Finds conversations that the first release stored in another way, as when it trained on an unwanted answer."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.building.identity import identify
from tokenmill.core.counts import Position
from tokenmill.core.errors import BadRow, TokenmillError
from tokenmill.core.phrases import printable
from tokenmill.core.samples import ORIGIN
from tokenmill.corpora.chat.readers import Alpaca, Chat
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.inputs.files import read_pieces
from tokenmill.workers.inputs.formats.format import BLANK
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.outcomes import Kept, Sample
from tokenmill.workers.rule import Context
from tokenmill.writers.store.checkpoint import Checkpoint
from tokenmill.writers.store.identity import Aspect


def changed_conversations(folder: Path, begun: Checkpoint, rule: ReaderRule, inputs: Inputs) -> Iterator[str]:
    """Yield a line for each input of which a stored sample has a hash and a length that none of its rows now gives."""
    count = begun.ledger.statistics.samples
    if not count or type(rule.reader) not in (Chat, Alpaca):
        return
    if begun.conflicts(identify(rule, Inputs()), Aspect.TOKENIZER | Aspect.SETTINGS):
        return  # which has an error of its own
    origins, lengths = np.fromfile(folder / "origins", ORIGIN, count), np.fromfile(folder / "lengths", np.int32, count)
    named = {(file.name, file.size): file for file in inputs.files}
    for index in np.unique(origins["file"]).tolist():
        record, is_own = begun.identity.inputs[index], origins["file"] == index
        with suppress(TokenmillError, OSError):  # a file that is gone cannot be judged
            file = named.get((record.name, record.size)) or InputFile.recorded_as(record)
            stored = zip(origins["hash"][is_own].tolist(), lengths[is_own].tolist(), strict=True)
            if record.hash and not set(_hashes_and_lengths(file, rule)).issuperset(stored):
                yield f"{printable(file.path)}: some of its conversations are now trained in another way, or left out"


def _hashes_and_lengths(file: InputFile, rule: ReaderRule) -> Iterator[tuple[int, float]]:
    options, limit = rule.input_options, rule.settings.max_tokens or np.inf
    for piece in read_pieces([file], options, Position()):
        parse = rule.begin(Context(file.name, piece.format))
        for unparsed in piece.rows(options.max_row_bytes):
            with suppress(BadRow, ValueError):
                outcome = BLANK if (row := parse(unparsed)) is BLANK else rule.apply(row)
                for sample in outcome.samples if isinstance(outcome, Kept) else ():
                    assert isinstance(sample, Sample)
                    yield xxh3_64_intdigest(str(sample.source_text).encode()), min(len(sample.text), limit)
