"""Reads an input file as pieces. This runs in the producer, which touches no single row."""

import os
import re
from collections.abc import Iterator, Sequence
from pickle import PickleBuffer
from typing import NamedTuple

from tokenmill.corpora.formats import pieces
from tokenmill.corpora.formats.chunks import READ_ERRORS, Chunks, chunks_of, decompressed, peek
from tokenmill.corpora.formats.discovery import STDIN, InputFile
from tokenmill.corpora.formats.json_layouts import HEAD_BYTES, Malformed, as_json_lines
from tokenmill.corpora.formats.pieces import ByteRange, Piece, Syntax, cut
from tokenmill.writers.errors import TokenmillError

_FILE_ERRORS: tuple[type[Exception], ...] = (*READ_ERRORS, Malformed)
_TEXT_FILE_NAME = re.compile(r".*\.te?xt(\.(gz|zstd?|bz2|xz))?", re.I)
# On the first line or the second, in case the first is a broken row.
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*([^\n]*\n\s*)?(\[\s*)?\{\s*"')


class Expectation(NamedTuple):
    """What a reader can take: JSON, lines of plain text, or either."""

    json: bool
    text: bool


def read_pieces(files: Sequence[InputFile], expected: Expectation) -> Iterator[Piece]:
    for index, file in enumerate(files):
        try:
            with open(0 if file.path == STDIN else file.path, "rb", closefd=file.path != STDIN) as stream:
                yield from _pieces(index, file, _Tally(chunks_of(stream)), expected)
        except _FILE_ERRORS as error:
            problem = getattr(error, "strerror", None) or error
            raise TokenmillError(f"Cannot read {file.path}: {problem}. Fetch it again, or --exclude it.") from None


class _Tally(Iterator[bytes]):
    """Counts the bytes taken from the file itself, before decompression."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._bytes = 0

    def __next__(self) -> bytes:
        chunk = next(self._chunks)
        self._bytes += len(chunk)
        return chunk

    def take(self) -> int:
        count, self._bytes = self._bytes, 0
        return count


def _pieces(index: int, file: InputFile, raw: _Tally, expected: Expectation) -> Iterator[Piece]:
    chunks, was_compressed = decompressed(raw)
    head, chunks = peek(chunks, HEAD_BYTES)
    syntax = _syntax(file, head, expected)
    chunks, was_rewritten = as_json_lines(chunks) if syntax is Syntax.JSON else (chunks, False)
    if file.size is None or file.size <= HEAD_BYTES or was_compressed or was_rewritten:
        for number, data in cut(chunks):
            yield Piece(index, number, raw.take(), syntax, PickleBuffer(data))
        return
    path = os.path.abspath(file.path)
    for number, start in enumerate(range(0, file.size, pieces.PIECE_BYTES)):
        stop = min(start + pieces.PIECE_BYTES, file.size)
        yield Piece(index, number, stop - start, syntax, ByteRange(path, file.size, start, stop))


def _syntax(file: InputFile, head: bytes, expected: Expectation) -> Syntax:
    """Text needs a name that says so, or none. Else a file in some unknown format would be tokenized as it is."""
    if not expected.json:
        return Syntax.TEXT
    may_be_text = expected.text and (file.size is None or _TEXT_FILE_NAME.fullmatch(file.name))
    return Syntax.TEXT if may_be_text and not _JSON_OBJECT.match(head) else Syntax.JSON
