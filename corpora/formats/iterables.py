"""Cuts a caller's own rows into pieces."""

from collections.abc import Iterable, Iterator
from typing import Any

from tokenmill.corpora.formats.pieces import Piece, Syntax

_MAX_ROWS = 256
_MAX_CHARS = 1 << 19


def batches_of_rows(rows: Iterable[Any], syntax: Syntax) -> Iterator[list[Piece]]:
    """Batches start at one row and double, so that a slow source yields its first samples early."""
    held: list[Any] = []
    number = chars = 0
    limit = 1
    for row in rows:
        held.append(row)
        chars += _chars(row)
        if len(held) == limit or chars >= _MAX_CHARS:
            yield [Piece(0, number, chars, syntax, held)]
            held, number, chars, limit = [], number + 1, 0, min(2 * limit, _MAX_ROWS)
    if held:
        yield [Piece(0, number, chars, syntax, held)]


def _chars(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list | tuple):
        return sum(map(_chars, value.values() if isinstance(value, dict) else value))
    return 0
