"""Plain text whose rows span lines: paragraphs, and whole files."""

import re
from codecs import BOM_UTF8
from itertools import chain

from tokenmill.workers.inputs.chunks import Chunks, peek
from tokenmill.workers.inputs.formats.lines import TextLines
from tokenmill.workers.inputs.formats.row_format import BLANK, Row, RowFormat, Unreadable

_HIDDEN_LF = b"\xfe"  # a byte that UTF-8 never has
_BLANK_LINES = re.compile(rb"\xfe(?:[ \t\f\v]*\xfe)+")
_KEPT_OF_A_BINARY_FILE_BYTES = 100


def paragraph_lines(chunks: Chunks) -> Chunks:
    """Yield the stream with each paragraph on one line, and its blank lines as they are."""
    head, chunks = peek(chunks, len(BOM_UTF8))
    chunks = chain([next(chunks, b"").removeprefix(BOM_UTF8)], chunks) if head == BOM_UTF8 else chunks
    held, skip = [b"\n"], 1  # as if a line had just ended, so that a first line can be seen to be blank
    for chunk in chunks:
        if body := chunk.rstrip():  # up to its last run of whitespace, which may go on in the next chunk
            yield _with_hidden_line_ends(b"".join([*held, body]))[skip:]
            held, skip = [], 0
        held.append(chunk[len(body) :])
    yield _with_hidden_line_ends(b"".join([*held, b"\n\n"]))[skip:-1]


def _with_hidden_line_ends(text: bytes) -> bytes:
    text = text.replace(_HIDDEN_LF, b"\xff").replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\n", _HIDDEN_LF)
    return _BLANK_LINES.sub(lambda blank: b"\n" * blank[0].count(_HIDDEN_LF), text)


class Paragraphs(TextLines):
    """Paragraphs as `paragraph_lines` gives them. Each stands at its first line, and `BLANK` at each of its others."""

    def split(self, data: bytes, max_row_bytes: int) -> list[Row]:
        rows: list[Row] = []
        for line in data.splitlines():
            text = line.replace(_HIDDEN_LF, b"\n")
            rows.append(Unreadable.too_large(text, max_row_bytes) if len(text) > max_row_bytes else text)
            rows += [BLANK] * text.count(b"\n")
        return rows


def whole_file(chunks: Chunks, max_row_bytes: int) -> bytes:
    """Return a file's contents, or enough of them to show that they are over the limit."""
    held, size = [], 0
    for chunk in chunks:
        held.append(chunk)
        size += len(chunk)
        if size > max_row_bytes + len(BOM_UTF8):
            break
    return b"".join(held)


class WholeFiles(RowFormat):
    """A file as one row, with its line ends as they are."""

    def split(self, data: bytes, max_row_bytes: int) -> list[Row]:
        if b"\0" in data:
            problem = "it is a binary file. Leave it out with --exclude or, if it is UTF-16, add --encoding utf-16."
            return [Unreadable("binary_file", problem, data[:_KEPT_OF_A_BINARY_FILE_BYTES])]
        if len(data) > max_row_bytes:
            return [Unreadable.too_large(data, max_row_bytes)]
        try:
            return [data.decode()]
        except UnicodeDecodeError:
            return [Unreadable.undecodable(data)]


PARAGRAPHS, WHOLE_FILES = Paragraphs(), WholeFiles()
