"""Finds what a built-in corpus would pass over in silence: a key that no row has, and text under another key.

A few rows of each piece are looked at, and all of them only if those few are suspect.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from tokenmill.core.counts import Notice, Notices
from tokenmill.core.errors import BadRow
from tokenmill.core.phrases import printable
from tokenmill.workers.inputs.formats.row_format import BLANK, Row, RowFormat
from tokenmill.workers.inputs.input_options import InputOptions
from tokenmill.workers.inputs.texts import MIN_UNREAD_CHARS, may_be_prose, strings_in
from tokenmill.workers.outcomes import Verdict

_PROBED_ROWS = 6


def notices_about(
    rows: Sequence[Row], outcomes: Sequence[Verdict], format: RowFormat, options: InputOptions
) -> Notices:
    """Return the notices about a piece's unparsed rows, given their outcomes."""
    if options.expected_keys is None or not outcomes or type(rows[0]) is str:
        return {}
    expected = () if format.is_table else options.expected_keys  # a table's absent columns are known from its schema

    def findings(numbers: Iterable[int]) -> Iterator[tuple[int, Row, list[str]]]:
        for number in numbers:
            outcome = outcomes[number]
            if outcome is BLANK or isinstance(outcome, BadRow):
                continue
            try:
                row = None if not expected and _is_mostly_read(rows[number], outcome) else format.parse(rows[number])
            except BadRow:  # GLM's hooks find that out later
                continue
            yield (
                number,
                row,
                [*_absent(row, expected), *_unread(row, [*options.columns, *options.asked_keys])]
                if type(row) is dict
                else [],
            )

    probed = list(findings(range(0, len(outcomes), len(outcomes) // _PROBED_ROWS + 1))) or list(
        findings(range(len(outcomes)))
    )
    hits = Counter(name for _, _, names in probed for name in names)
    suspect = {
        name for name, count in hits.items() if count >= min(len(probed), 2 if "unread:" in name else _PROBED_ROWS)
    }
    notices: Notices = {}
    for number, row, names in findings(range(len(outcomes))) if suspect else ():
        for name in suspect.intersection(names):
            first = notices.get(name) or Notice(0, number + 1, printable(", ".join(map(str, row)), 200))
            notices[name] = replace(first, rows=first.rows + 1)
    return dict(sorted(notices.items()))


def _is_mostly_read(row: Row, outcome: Verdict) -> bool:
    """Tell, without parsing a row again, that nothing else in it can outweigh its text."""
    return type(outcome) is str and type(row) is bytes and 2 * len(outcome) > len(row)


def _absent(row: dict[str, Row], keys: Sequence[str]) -> Iterator[str]:
    for key in keys:
        value: Row = row
        for step in [key] if key in row else key.split("."):
            value = value.get(step, BLANK) if isinstance(value, dict) else BLANK
        if value is BLANK:
            yield f"absent:{key}"


def _unread(row: dict[str, Row], read: Sequence[str]) -> Iterator[str]:
    values = dict(_flattened(row, read))
    read_chars = sum(len(text) for key in read for text in strings_in(values.get(key)))
    for key, value in values.items():
        if key not in read and _chars_of_text(value, read) > max(read_chars, MIN_UNREAD_CHARS):
            yield f"unread:{key}"


def _flattened(row: dict[str, Row], read: Sequence[str], prefix: str = "") -> Iterator[tuple[str, Row]]:
    """Yield the row's keys and values. An object of which only a part is read is taken apart."""
    for name, value in row.items():
        if isinstance(value, dict) and any(key.startswith(f"{prefix}{name}.") for key in read):
            yield from _flattened(value, read, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _chars_of_text(value: Row, read: Sequence[str]) -> int:
    """Count the characters of long strings; or of all, in a list of strings or of rows like those of the corpus."""
    first = value[0] if isinstance(value, list) and value else None
    is_list_of_texts = (isinstance(first, str) and " " in first) or (isinstance(first, dict) and read[0] in first)
    min_chars = 0 if is_list_of_texts else MIN_UNREAD_CHARS
    return sum(len(text) for text in strings_in(value) if len(text) > min_chars and may_be_prose(text))
