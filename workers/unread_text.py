"""Finds what a built-in corpus would pass over in silence: a key that no row has, and text under another key.

One row of a piece is looked at, and the others only if that one is suspect. A table is judged by its columns instead.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from tokenmill.core.counts import Notice, Notices
from tokenmill.core.errors import BadRow
from tokenmill.core.phrases import printable
from tokenmill.workers.inputs.formats.format import BLANK, Format, Row
from tokenmill.workers.inputs.options import MIN_UNREAD_CHARS, InputOptions
from tokenmill.workers.outcomes import Verdict


def notices_about(rows: Sequence[Row], outcomes: Sequence[Verdict], format: Format, options: InputOptions) -> Notices:
    """Return the notices about a piece's unparsed rows, given their outcomes."""
    if options.expected_keys is None or format.is_table or not outcomes:
        return {}
    if not options.expected_keys and _is_mostly_read(rows[0], outcomes[0]):
        return {}
    judged = (row for row, outcome in enumerate(outcomes) if not (outcome is BLANK or isinstance(outcome, BadRow)))
    notices: Notices = {}
    for row in judged:
        try:
            parsed = format.parse(rows[row])
        except BadRow:  # GLM's hooks find that out later
            continue
        names = list(chain(_absent(parsed, options), _unread(parsed, options))) if type(parsed) is dict else []
        if not (names or notices):
            break
        for name in names:
            first = notices.get(name) or Notice(0, row + 1, printable(", ".join(map(str, parsed)), 200))
            notices[name] = replace(first, rows=first.rows + 1)
    return notices


def _is_mostly_read(row: Row, outcome: Verdict) -> bool:
    """Tell, without parsing a row again, that nothing else in it can outweigh its text."""
    return type(row) is str or (type(outcome) is str and type(row) is bytes and 2 * len(outcome) > len(row))


def _absent(row: dict[str, Row], options: InputOptions) -> Iterator[str]:
    for key in options.expected_keys or ():
        value: Row = row
        for step in [key] if key in row else key.split("."):
            value = value.get(step, BLANK) if isinstance(value, dict) else BLANK
        if value is BLANK:
            yield f"absent:{key}"


def _unread(row: dict[str, Row], options: InputOptions) -> Iterator[str]:
    read = {name for key in options.columns for name in (key, key.partition(".")[0])}
    read_chars = sum(len(text) for key in read for text in _strings(row.get(key)))
    for key, value in row.items():
        if key not in read and sum(map(len, filter(_is_prose, _strings(value)))) > read_chars:
            yield f"unread:{key}"


def _strings(value: Row) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _is_prose(text: str) -> bool:
    return len(text) > MIN_UNREAD_CHARS and not (text.startswith(('{"', "http://", "https://")) or text.isspace())
