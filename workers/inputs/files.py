"""Reads input files as pieces, choosing each one's format."""

import os
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pickle import PickleBuffer
from typing import BinaryIO

from tokenmill.core.counts import Position
from tokenmill.workers.inputs.chunks import (
    READ_ERRORS,
    Chunks,
    Malformed,
    Tally,
    chunks_of,
    decompressed,
    peek,
    transcoded,
)
from tokenmill.workers.inputs.discovery import InputFile, OpenFile
from tokenmill.workers.inputs.formats.archives import is_tar, tar_members
from tokenmill.workers.inputs.formats.articles import ARTICLE_START, ARTICLES, article_lines
from tokenmill.workers.inputs.formats.delimited import delimited_rows
from tokenmill.workers.inputs.formats.format import RECORDS, Format
from tokenmill.workers.inputs.formats.json_layouts import HEAD_BYTES, as_json_lines
from tokenmill.workers.inputs.formats.lines import JSON, TEXT
from tokenmill.workers.inputs.options import InputOptions
from tokenmill.workers.inputs.pieces import ByteRange, Piece, Place, cut, require_size
from tokenmill.workers.inputs.read_ahead import ReadAhead

_SUFFIX = re.compile(r"(\.\w+?)?(\.(gz|zstd?|bz2|xz))?$")
# An object, or an array of objects or strings, perhaps after the tail of a broken row.
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*([^\n]*}\r?\n)?((\[\s*)?{\s*"|\[\s*"([^"\\]|\\.)*"\s*[,\]])')
_TABLE_MAGIC = (b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff")
_NOT_TEXT = {
    re.compile(rb"version https://git-lfs"): "it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`",
    re.compile(rb"PK\x03\x04"): "it is a zip archive. Unpack it first",
    re.compile(rb"\xff\xfe|\xfe\xff|.\0.\0|\0.\0.", re.S): "it is not UTF-8. If it is UTF-16, add --encoding utf-16",
}
END = sys.maxsize  # a number past every piece


def read_pieces(files: Sequence[InputFile | OpenFile], options: InputOptions, start: Position) -> Iterator[Piece]:
    """Yield the files' pieces from `start` on, all in this thread."""
    ahead = ReadAhead(workers=1)
    for index in range(start.file, len(files)):
        numbers = range(start.piece if index == start.file else 0, END)
        yield from FileReader(index, files[index], options, numbers, ahead).pieces()


def import_formats(files: Sequence[InputFile]) -> None:
    """Import Arrow if the files' names call for it. Before the fork, that is done once, and its pages are shared."""
    if any(file.name.endswith((".parquet", ".arrow")) for file in files):
        import tokenmill.workers.inputs.formats.tables  # noqa: F401


class FileReader:
    """Reads one file as pieces. Those before `numbers` are passed over unread where the format allows.

    `numbers` may stop before `END` only between the row groups of a local Parquet file.
    """

    def __init__(
        self, index: int, file: InputFile | OpenFile, options: InputOptions, numbers: range, ahead: ReadAhead
    ) -> None:
        self._ahead = ahead
        self._index = index
        self._file = file
        self._options = options
        self._numbers = numbers
        self._tally = Tally(iter(()))
        self._member: str | None = None
        self._member_base = self._next_number = 0

    def pieces(self) -> Iterator[Piece]:
        """Yield at least one piece. The file's last has `is_last` set, so that a resume need not open it again."""
        wanted = (piece for piece in self._read_file() if piece.place.number >= self._numbers.start)
        held = next(wanted, None if self._numbers.start else Piece(Place(self._index, 0)))
        if held is None:
            return
        for piece in wanted:
            yield held
            held = piece
        is_last = self._numbers.stop == END or held.place.damage is not None
        yield replace(held, place=held.place._replace(is_last=is_last))

    def _read_file(self) -> Iterator[Piece]:
        try:
            with self._file.open() as stream:
                self._tally = Tally(chunks_of(stream))
                yield from self._read(self._file.name, self._tally, stream if self._file.size else None)
        except READ_ERRORS as error:
            yield self._damage(error)

    def _read(self, name: str, chunks: Chunks, seekable: BinaryIO | None) -> Iterator[Piece]:
        """Yield the pieces of a file or a member. `seekable` is the file itself, if `chunks` are its own bytes."""
        chunks, was_compressed = decompressed(chunks)
        head, chunks = peek(chunks, HEAD_BYTES)
        seekable = None if was_compressed else seekable
        if is_tar(head):
            yield from self._read_tar(chunks)
        elif head.startswith(_TABLE_MAGIC) and b"\0" in head:
            yield from self._read_table(head, chunks, seekable)
        elif self._options.encoding:
            yield from self._read_text(name, transcoded(chunks, self._options.encoding), in_place=False)
        else:
            yield from self._read_text(name, chunks, in_place=seekable is not None and self._file.is_local)

    def _read_tar(self, chunks: Chunks) -> Iterator[Piece]:
        for name, contents in tar_members(chunks):
            self._member, self._member_base = name, self._next_number
            if isinstance(contents, str):
                yield Piece(self._place(0)._replace(skipped=contents))
            else:
                try:
                    yield from self._read(name, contents, None)
                except READ_ERRORS as error:
                    yield self._damage(error)
            self._member = None

    def _read_table(self, head: bytes, chunks: Chunks, seekable: BinaryIO | None) -> Iterator[Piece]:
        from tokenmill.workers.inputs.formats.tables import TABLE, table_slices

        wanted = self._numbers if self._member is None else range(END)
        path = self._file.path if seekable and self._file.is_local else None
        if seekable and path:
            require_size(seekable, path, self._file.size or 0)
        for rows, fraction, data, notes in table_slices(
            head, chunks, seekable, self._options, wanted, self._ahead, path
        ):
            place = self._place(rows.start)._replace(notes=notes)
            if self._member is None:  # so damage has the number of the first lost row, and falls to that row's shard
                self._next_number = rows.stop
            if seekable and self._file.size:
                place = place._replace(input_bytes=round(fraction * self._file.size))
            yield Piece(place, TABLE, PickleBuffer(data), len(data))

    def _read_text(self, name: str, chunks: Chunks, in_place: bool) -> Iterator[Piece]:
        head, chunks = peek(chunks, HEAD_BYTES)
        for pattern, problem in _NOT_TEXT.items():
            if pattern.match(head):
                raise Malformed(problem)
        options = self._options
        suffix = _suffix(name, is_pipe=self._file.is_pipe and not self._member)
        looks_like_json = _JSON_START.match(head)
        if options.json and not looks_like_json and suffix in (".csv", ".tsv"):
            records = delimited_rows(chunks, suffix, options)
            for number, (rows, size) in enumerate(records):
                yield Piece(self._place(number), RECORDS, rows, size)
            return
        # Text needs a name that says so. Otherwise a file in some unknown format would be tokenized as it is.
        is_text = options.text and not looks_like_json and suffix in (".txt", ".text")
        format: Format = TEXT if is_text or not options.json else JSON
        # A file of one line that is an array may be one row or many, and only its name can tell.
        is_one_row = options.arrays and suffix in (".jsonl", ".ndjson") and b"\n" not in head.strip()
        was_rewritten = False
        if options.json and head.removeprefix(BOM_UTF8).lstrip().startswith(ARTICLE_START):
            format, chunks, was_rewritten = ARTICLES, article_lines(chunks), True
        elif format is JSON and not is_one_row:
            chunks, was_rewritten = as_json_lines(chunks)
        if in_place and not was_rewritten and (self._file.size or 0) > HEAD_BYTES:
            yield from self._byte_ranges(format, self._file.size or 0)
        else:
            for number, data in cut(chunks, options.cut_rule.piece_bytes, options.max_row_bytes):
                content = PickleBuffer(data) if len(data) > HEAD_BYTES else data  # only a large one is worth a slot
                yield Piece(self._place(number), format, content, len(data))

    def _byte_ranges(self, format: Format, file_bytes: int) -> Iterator[Piece]:
        path, step = os.path.abspath(self._file.path), self._options.cut_rule.piece_bytes
        for start in range(self._numbers.start * step, file_bytes, step):
            size = min(step, file_bytes - start)
            place = self._place(start // step)._replace(input_bytes=size)
            yield Piece(place, format, ByteRange(path, file_bytes, start, start + size), size)

    def _damage(self, error: Exception) -> Piece:
        problem = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        # Pieces that a resume passes over are not counted, and the report of damage must not be passed over too.
        number = self._next_number if self._member else max(self._next_number, self._numbers.start)
        return Piece(self._place(number - self._member_base)._replace(damage=problem))

    def _place(self, number_in_member: int) -> Place:
        number = self._member_base + number_in_member
        self._next_number = number + 1
        return Place(self._index, number, self._tally.take(), self._member, is_first=number_in_member == 0)


def _suffix(name: str, is_pipe: bool) -> str | None:
    """Return the name's extension before that of any compression. A pipe with none may hold text."""
    match = _SUFFIX.search(name.lower())
    return (match and match[1]) or (".txt" if is_pipe else None)
