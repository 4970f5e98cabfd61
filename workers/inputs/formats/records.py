"""CSV, TSV and WET. Only a parser can tell where a record ends, so here alone the producer works row by row."""

import csv
import io
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from tokenmill.workers.inputs.chunks import Chunks, Malformed, file_of
from tokenmill.workers.inputs.formats.row_format import BLANK, Row, Unreadable, text_of
from tokenmill.workers.inputs.input_file import InputOptions

_EXCEL_HINT = re.compile(r"sep=(.)\r?\n")
_MAX_TITLE_LINES = 50
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")

WARC_START = re.compile(rb"WARC/\d\.\d+\r?\n")
# Common Crawl's WET is WARC whose records hold the text of each page.
_WET_KEYS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


class _TooLarge(Exception):
    """Ends the csv module's work on a record that is over the limit."""


class Delimited:
    """The records of a CSV or TSV file. A bad record costs only its own lines."""

    def __init__(self, chunks: Chunks, delimiter: str, options: InputOptions) -> None:
        self._text = io.TextIOWrapper(file_of(chunks), "utf-8-sig", "surrogateescape", "")
        self._max_row_bytes = options.max_row_bytes
        self._delimiter = delimiter
        self._keys, self._asked_keys = options.columns, options.asked_keys
        self._is_spaced = False
        self._waiting: deque[str] = deque()
        self._taken: list[str] = []
        self._taken_chars = 0

    def __iter__(self) -> Iterator[tuple[list[Row], int]]:
        """Yield each record's rows and its size. It stands at its first line, and `BLANK` at each of its others."""
        csv.field_size_limit(sys.maxsize)  # the limit is on whole records
        header = self._read_header()
        if self._taken:
            yield self._end_record(BLANK)
        while header:
            try:
                for cells in self._parse(self._lines()):
                    yield self._end_record(self._row(header, cells))
                return
            except _TooLarge:
                yield self._end_record(self._skip_large_record())
            except csv.Error as error:
                yield self._end_record(self._after_error(header, error))

    def _parse(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._is_spaced, strict=True)

    def _lines(self) -> Iterator[str]:
        while line := self._next_line():
            self._taken.append(line)
            self._taken_chars += len(line)
            if self._taken_chars > self._max_row_bytes + len("\r\n"):
                raise _TooLarge
            yield line

    def _next_line(self) -> str:
        return self._waiting.popleft() if self._waiting else self._text.readline(self._max_row_bytes + len("\r\n_"))

    def _end_record(self, row: Row) -> tuple[list[Row], int]:
        lines, self._taken, self._taken_chars = self._taken, [], 0
        return [row, *[BLANK] * (len(lines) - 1)], sum(map(len, lines))

    def _skip_large_record(self) -> Unreadable:
        """Read on until the quotes balance at a line end, or the rest of a cell would pass for rows."""
        row, part = Unreadable.too_large(self._raw(), self._max_row_bytes), self._taken[-1]
        quotes = sum(line.count('"') for line in self._taken)
        while quotes % 2 or not part.endswith(("\n", "\r")):
            self._taken += [""] * part.endswith(("\n", "\r"))  # only the count of lines matters now
            part = self._next_line()
            if not part:
                if quotes % 2:
                    raise Malformed("it has a quote that is never closed")
                break
            quotes += part.count('"')
        return row

    def _read_header(self) -> list[str]:
        try:
            lines = self._lines()
            first = next(filter(str.strip, lines), "")
            if hint := _EXCEL_HINT.fullmatch(first):
                self._delimiter, first = hint[1], next(lines, "")
            elif self._delimiter not in first:  # as spreadsheets write CSV where the comma is the decimal point
                self._delimiter = next((each for each in "\t;,|" if each in first), self._delimiter)
            # A space after a delimiter is skipped only if the header has one too. Otherwise it is part of the text.
            self._is_spaced = 0 < first.count(self._delimiter) == first.count(self._delimiter + " ")
            header = [name.strip() for name in next(self._parse(chain([first], lines)), [])]
        except (_TooLarge, csv.Error):
            problem = "its first line is not a header of column names. If it is plain text, add --read-as lines"
            raise Malformed(problem) from None
        if _ESCAPED_BYTE.search(first):
            raise Malformed("its header is not UTF-8. Name its encoding with --encoding")
        absent = {key.lower(): key for key in [*self._asked_keys, *self._keys] if key not in header}
        # A spreadsheet's `Text` serves for `text`.
        header = [name if name in self._keys else absent.get(name.lower(), name) for name in header]
        if self._keys and self._keys[0].partition(".")[0] not in header and self._keys[0] not in header:
            self._refuse_title_lines()
        repeated = [name for position, name in enumerate(header) if name and name in header[:position]]
        if repeated:
            raise Malformed(f"its header has the column {repeated[0]!r} twice")
        return header

    def _refuse_title_lines(self) -> None:
        """Look for the header in the next lines, since the first lacks the corpus's key."""
        self._waiting += list(islice(iter(self._next_line, ""), _MAX_TITLE_LINES))
        key = re.compile(rf"""(^|[,;|\t])\s*"?{re.escape(self._keys[0])}"?\s*([,;|\t]|$)""", re.I)
        for number, line in enumerate(self._waiting, len(self._taken) + 1):
            if key.search(line):
                raise Malformed(
                    f"its header seems to be on line {number}. Remove the lines above it, as `tail -n +{number}` does"
                )

    def _row(self, header: list[str], cells: list[str]) -> Row:
        if len(self._taken) == 1 and self._taken[0].isspace():
            return BLANK
        try:
            size = len("".join(self._taken).encode())
        except UnicodeEncodeError:
            return Unreadable.undecodable(self._raw())
        if size > self._max_row_bytes:
            return Unreadable.too_large(self._raw(), self._max_row_bytes)
        if len(cells) < len(header) or any(cells[len(header) :]):
            problem = f"it has {len(cells)} cells, and the header {len(header)}. Check its quotes and separators."
            return Unreadable("invalid_csv", problem, self._raw())
        if self._may_be_unquoted_rows(len(header)):
            problem = (
                "it is either one record with a quoted cell or several with stray quotes. Convert the file to JSONL."
            )
            return Unreadable("invalid_csv", problem, self._raw())
        return dict(zip(header, cells, strict=False))

    def _may_be_unquoted_rows(self, columns: int) -> bool:
        if self._delimiter != "\t" or len(self._taken) < 2 or columns < 2:
            return False
        rows = (line.split("\t") for line in self._taken)
        return all(len(cells) == columns and all(cell.strip('"\r\n') for cell in cells) for cells in rows)

    def _after_error(self, header: list[str], error: csv.Error) -> Row:
        """Blame the first line alone and read the others again: a stray quote must not swallow good rows."""
        self._waiting.extendleft(reversed(self._taken[1:]))
        del self._taken[1:]
        if self._delimiter == "\t":  # much TSV is written with no quoting at all
            return self._row(header, self._taken[0].rstrip("\r\n").split("\t"))
        return Unreadable("invalid_csv", f"a quote in it is out of place or never closed ({error}).", self._raw())

    def _raw(self) -> bytes:
        return "".join(self._taken).encode(errors="surrogateescape")


def wet_rows(chunks: Chunks, options: InputOptions) -> Iterator[tuple[list[Row], int]]:
    """Yield each page as a row, with its size."""
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    try:
        for record in WARCIterator(file_of(chunks), no_record_parse=True):
            if not record.rec_headers.get_header("Content-Length"):
                raise Malformed("one of its records has no length, or is cut short")
            if record.rec_type not in ("warcinfo", "conversion"):
                cure = "Name the crawl's WET files, or extract the text first"
                raise Malformed(f"it is WARC with a {record.rec_type!r:.40} record, which is not read. {cure}")
            data = record.raw_stream.read(options.max_row_bytes + 1)
            if len(data) < min(record.length, options.max_row_bytes):
                raise Malformed("its last record is cut short")
            if record.rec_type == "conversion":
                text = text_of(data, options.max_row_bytes)
                about = {key: record.rec_headers.get_header(name) for key, name in _WET_KEYS.items()}
                yield [text if isinstance(text, Unreadable) else {"text": text, **about}], len(data)
    except ArchiveLoadFailed as error:
        raise Malformed(f"one of its records is not WARC: {str(error).strip():.100}") from None
