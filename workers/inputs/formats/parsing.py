"""Turns an unparsed row into what `process_line` gets. This runs in the workers."""

import json
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from jiter import from_json

from tokenmill.core.errors import BadRow
from tokenmill.workers.inputs.formats.articles import ARTICLE_START, article_fields, restored

_KEPT_OF_A_LARGE_ROW_BYTES = 1000


class Unreadable(NamedTuple):
    """Stands in a piece for a row that was found to be bad before parsing."""

    reason: str
    problem: str
    content: bytes

    @classmethod
    def too_large(cls, content: bytes, max_row_bytes: int) -> "Unreadable":
        problem = f"it is over {max_row_bytes / 2**20:g} MB. If it really is one document, raise --max-row-mb."
        return cls("too_large", problem, content[:_KEPT_OF_A_LARGE_ROW_BYTES])


class Syntax(Enum):
    JSON = auto()
    TEXT = auto()
    ARTICLE = auto()
    ARROW = auto()
    PARSED = auto()


class _Marker(Enum):
    BLANK = "a blank line, which is not a row"


BLANK: Any = _Marker.BLANK


def undecodable(content: bytes) -> Unreadable:
    problem = "it has a byte that is not text. If the file is not UTF-8, name its encoding with --encoding."
    return Unreadable("invalid_utf8", problem, content)


def parsed(row: Any) -> Any:
    if isinstance(row, Unreadable):
        raise BadRow(row.reason, row.problem)
    return row


def parse_text(line: Any) -> Any:
    if not isinstance(line, bytes):
        return parsed(line)
    try:
        text = line.decode().removesuffix("\n")
    except UnicodeDecodeError:
        return parsed(undecodable(line))
    return text if text and not text.isspace() else BLANK


def parse_json(line: Any) -> Any:
    try:
        return from_json(line, cache_mode="keys")
    except TypeError:
        return parsed(line)
    except ValueError as error:
        problem = str(error).replace("line 1 column", "column")
    text = parse_text(line)
    if text is BLANK:
        return BLANK
    if text.startswith("\ufeff"):  # as `cat` leaves one between files
        return parse_json(text.lstrip("\ufeff").encode())
    if "recursion limit" in problem:
        raise BadRow("too_deep", "it is nested more than 200 levels deep.")
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        raise BadRow("invalid_json", f"{problem}. Mend it, or check that the file is of this corpus.") from None
    if "hex escape" in problem:
        raise BadRow("lone_surrogate", f"it has half of a surrogate pair, which is not text: {problem}.")
    raise BadRow("invalid_json", f"{problem}.")


def parse_article(line: Any) -> Any:
    text = parse_text(restored(line) if isinstance(line, bytes) else line)
    return BLANK if text is BLANK else article_fields(text)


PARSERS: dict[Syntax, Callable[[Any], Any]] = {
    Syntax.JSON: parse_json,
    Syntax.TEXT: parse_text,
    Syntax.ARTICLE: parse_article,
    Syntax.ARROW: parsed,
    Syntax.PARSED: parsed,
}


def row_as_text(row: Any) -> str:
    """A row as a user would recognize it, whatever state it is in."""
    if isinstance(row, Unreadable):
        row = row.content
    if isinstance(row, bytes):
        return (
            (restored(row) if row.startswith(ARTICLE_START) else row).rstrip(b"\r\n").decode(errors="backslashreplace")
        )
    return row if isinstance(row, str) else json.dumps(row, ensure_ascii=False, default=str)
