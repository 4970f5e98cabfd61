"""What a dry run finds in a batch, beside its counts: the scores, and an example of each reason for a drop."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tokenmill.core.cells import typed_cell
from tokenmill.core.errors import BadRow
from tokenmill.core.phrases import printable
from tokenmill.workers.candidates import Candidates
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import Dropped, Kept, as_scalar, lookup
from tokenmill.workers.results import Findings, JudgedPiece
from tokenmill.workers.row_step import keys_of
from tokenmill.workers.rule import Rule

_SHOWN_CHARS = 200
_ROWS_PER_PIECE = 500  # whose own scores are looked up. More would distort the estimate of the time


def findings_of(pieces: Sequence[JudgedPiece], candidates: Candidates, rule: Rule) -> Findings:
    keys = rule.settings.row_keys
    rows = [(piece, row) for piece in pieces for row in range(len(piece.outcomes))]
    judged = [(piece, row) for piece, row in rows if isinstance(piece.outcomes[row], str | Kept | Dropped)]
    step = len(judged) // (_ROWS_PER_PIECE * len(pieces) or 1) + 1
    own = [_values(rule, *each, keys) for each in judged[::step]] if keys else []
    scores = {key: [values.get(key) for values in own] for key in keys}
    scores |= {key: cells.objects().tolist() for key, cells in candidates.scores.items()}
    examples = {}
    for piece, row in judged:
        if isinstance(outcome := piece.outcomes[row], Dropped) and outcome.reason not in examples:
            examples[outcome.reason] = _example(rule, piece, row, _values(rule, piece, row, keys))
    for reason, (number, columns) in candidates.first_drops.items():
        examples[reason] = _example(rule, *rows[number], {key: cells.objects()[0] for key, cells in columns.items()})
    return Findings(scores, examples)


def _record(rule: Rule, piece: JudgedPiece, row: int) -> dict[str, Row]:
    parsed = piece.format.parse(piece.unparsed(row, rule.input_options.max_row_bytes))
    return parsed if isinstance(parsed, dict) else {} if rule.is_ordered else keys_of(rule, piece.format, parsed)


def _values(rule: Rule, piece: JudgedPiece, row: int, keys: Sequence[str]) -> dict[str, Any]:
    with suppress(BadRow):
        record = _record(rule, piece, row)
        values = {key: as_scalar(lookup(record, key), key) for key in keys}
        return {
            key: typed_cell(value) if isinstance(value, str) and piece.format.is_untyped(key) else value
            for key, value in values.items()
        }
    return {}


def _example(rule: Rule, piece: JudgedPiece, row: int, values: Mapping[str, Any]) -> str:
    """Return some values of a row, and its text or else the row as it is."""
    text = None
    with suppress(BadRow):
        text = rule.text_key and lookup(_record(rule, piece, row), rule.text_key)
    shown = text if text and isinstance(text, str) else piece.show(row, rule.input_options.max_row_bytes)
    pairs = ", ".join(f"{key} {printable(spelled(value), 40)}" for key, value in values.items())
    return f"({pairs}) " * bool(pairs) + printable(shown, _SHOWN_CHARS)


def spelled(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)
