"""The formats that have a row on each line: plain text and JSONL."""

import io
import json

from jiter import from_json

from tokenmill.core.errors import BadRow
from tokenmill.workers.inputs.formats.row_format import BLANK, Row, RowFormat, Unreadable


class TextLines(RowFormat):
    """Plain text. As in Python's text mode, a lone CR ends a line too."""

    def split(self, data: bytes, max_row_bytes: int) -> list[Row]:
        if len(data) <= max_row_bytes:
            return data.splitlines() if b"\r" in data else io.BytesIO(data).readlines()  # 5 times faster
        lines: list[bytes | Unreadable] = []
        for line in io.BytesIO(data):
            too_large = len(line) - line[-2:].count(b"\r") - line.endswith(b"\n") > max_row_bytes
            lines += [Unreadable.too_large(line, max_row_bytes)] if too_large else line.splitlines()
        return lines

    def parse(self, row: Row) -> Row:
        if not isinstance(row, bytes):
            return super().parse(row)
        try:
            text = row.decode().removesuffix("\n")
        except UnicodeDecodeError:
            return super().parse(Unreadable.undecodable(row))
        return text if text and not text.isspace() else BLANK


class JsonLines(TextLines):
    """JSONL, and any other layout of JSON once the producer has put each record on a line."""

    def parse(self, row: Row) -> Row:
        try:
            return from_json(row, cache_mode="keys")
        except TypeError:
            return super().parse(row)
        except ValueError as error:
            problem = str(error).replace("line 1 column", "column")
        text = super().parse(row)
        if text is BLANK:
            return BLANK
        if text.startswith("\ufeff"):  # as `cat` leaves one between files
            return self.parse(text.lstrip("\ufeff").encode())
        if "recursion limit" in problem:
            raise BadRow("too_deep", "it is nested more than 200 levels deep.")
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            raise BadRow("invalid_json", f"{problem}. {_why_not_json(text)}") from None
        if "hex escape" in problem:
            raise BadRow("lone_surrogate", f"it has half of a surrogate pair, which is not text: {problem}.")
        raise BadRow("invalid_json", f"{problem}.")


def _why_not_json(line: str) -> str:
    if line.lstrip().startswith('{"'):
        return "Mend it, or check that the file is of this corpus."
    return "If the file is not JSONL, give --read-as lines, or paragraphs, files, json, csv or tsv."


TEXT, JSON = TextLines(), JsonLines()
