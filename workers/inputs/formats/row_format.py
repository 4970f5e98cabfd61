"""What a worker needs to know of a format: how to split a piece into rows, and how to parse one."""

import json
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from tokenmill.core.errors import BadRow
from tokenmill.workers.kernel import Scan

Row = Any  # a row as a rule gets it: a JSON value, a line of text, a table's record, or a caller's own object

_KEPT_OF_A_LARGE_ROW_BYTES = 1000


class Blank(Enum):
    BLANK = "a blank line, which is not a row"


BLANK = Blank.BLANK


class Unreadable(NamedTuple):
    """A row that was found to be bad before parsing."""

    reason: str
    problem: str
    content: bytes

    @classmethod
    def too_large(cls, content: bytes, max_row_bytes: int) -> "Unreadable":
        problem = f"it is over {max_row_bytes / 2**20:g} MB. If it really is one document, raise --max-row-mb."
        if re.match(rb'\s*{.*?"\s*:\s*\[\s*{', content[:_KEPT_OF_A_LARGE_ROW_BYTES]):
            problem += " If it holds a list of rows, name that with --records-key."
        return cls("too_large", problem, content[:_KEPT_OF_A_LARGE_ROW_BYTES])

    @classmethod
    def undecodable(cls, content: bytes) -> "Unreadable":
        problem = "it has a byte that is not text. If the file is not UTF-8, name its encoding with --encoding."
        return cls("invalid_utf8", problem, content)


def text_of(data: bytes, max_row_bytes: int) -> str | Unreadable:
    if len(data) > max_row_bytes:
        return Unreadable.too_large(data, max_row_bytes)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Unreadable.undecodable(data)


class RowFormat:
    """A format whose rows reach the workers parsed already, as a caller's own do."""

    is_table = False  # its records have every column, with nulls for what a row lacks
    has_types = True
    folder_columns: Mapping[str, str | None] = {}

    def is_untyped(self, key: str) -> bool:
        """Tell whether the format gives this key's value as a string, whatever it stands for."""
        return not self.has_types or key in self.folder_columns

    def narrow_float(self, content: object, key: str) -> str | None:
        """Return NumPy's name for this key's type in a piece, if that is a float of fewer than 64 bits."""
        return None

    def split(self, data: bytes, max_row_bytes: int) -> list[Row]:
        """Return the unparsed rows of a piece, blank lines included."""
        raise NotImplementedError

    def scan(self, data: bytes, text_key: str, other_keys: Sequence[str]) -> Scan | None:
        """Return the same rows as columns, if the format can give these keys so."""
        return None

    def parse(self, row: Row) -> Row:
        """Return the row as a rule gets it, or BLANK. Raise BadRow if it cannot be parsed."""
        if isinstance(row, Unreadable):
            raise BadRow(row.reason, row.problem)
        return row

    def show(self, row: Row) -> str:
        """Return a row, parsed or not, as a user would recognize it."""
        if isinstance(row, Unreadable):
            row = row.content
        if isinstance(row, bytes):
            return row.rstrip(b"\r\n").decode(errors="backslashreplace")
        return row if isinstance(row, str) else json.dumps(row, ensure_ascii=False, default=str)


class CsvRecords(RowFormat):
    """The records of CSV or TSV, in which every value is a string."""

    has_types = False


RECORDS, CSV_RECORDS = RowFormat(), CsvRecords()


class Partition(RowFormat):
    """Another format's rows, with the columns that their file's folders give. A row's own key comes first."""

    def __init__(self, format: RowFormat, columns: Mapping[str, str | None]) -> None:
        self._format, self.folder_columns = format, columns
        self.is_table, self.has_types = format.is_table, format.has_types

    def narrow_float(self, content: object, key: str) -> str | None:
        return self._format.narrow_float(content, key)

    def split(self, data: bytes, max_row_bytes: int) -> list[Row]:
        return self._format.split(data, max_row_bytes)

    def scan(self, data: bytes, text_key: str, other_keys: Sequence[str]) -> Scan | None:
        if not self.folder_columns.keys().isdisjoint([text_key, *other_keys]):
            return None
        scan = self._format.scan(data, text_key, other_keys)
        return scan and scan._replace(keys=[*scan.keys, *self.folder_columns])

    def parse(self, row: Row) -> Row:
        parsed = self._format.parse(row)
        return {**parsed, **self.folder_columns, **parsed} if type(parsed) is dict else parsed

    def show(self, row: Row) -> str:
        return self._format.show(row)
