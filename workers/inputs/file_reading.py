"""Reads input files as pieces, choosing each one's format."""

import io
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pickle import PickleBuffer
from typing import BinaryIO

from tokenmill.core.counts import Position, Span
from tokenmill.core.settings import TEXT_FORMATS
from tokenmill.workers.inputs.chunks import (
    READ_ERRORS,
    Chunks,
    Malformed,
    chunks_of,
    decompressed,
    is_compressed,
    peek,
    sound_length,
    spooled,
    tar_members,
    transcoded,
    zip_members,
)
from tokenmill.workers.inputs.file_state import require_damage
from tokenmill.workers.inputs.formats.lines import HEAD_BYTES, WHOLE_FILES, as_lines, kind_of_text, whole_file
from tokenmill.workers.inputs.formats.records import WARC_START, Delimited, wet_rows
from tokenmill.workers.inputs.formats.row_format import CSV_RECORDS, RECORDS, Partition, Row, RowFormat
from tokenmill.workers.inputs.input_file import InputFile, InputOptions
from tokenmill.workers.inputs.layouts import partition_columns, split_of
from tokenmill.workers.inputs.pieces import ByteRange, Piece, Place, cut
from tokenmill.workers.inputs.read_ahead import ReadAhead
from tokenmill.workers.inputs.stores import pieces_of_stored

_SUFFIX = re.compile(r"(\.\w+?)?(\.(gz|zstd?|bz2|xz|lzma|lz4))?$")
_MAGIC_BYTES = 10
_TABLE_MAGIC = (b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff")
_TAR_MAGIC, _ZIP_MAGIC = (b"ustar\x0000", b"ustar  \x00"), b"PK\x03\x04"
_LFS_POINTER = b"version https://git-lfs"
_UTF16 = re.compile(rb"\xff\xfe|\xfe\xff|.\0.\0|\0.\0.", re.S)
_DELIMITERS = {"csv": ",", "tsv": "\t"}
END = sys.maxsize  # a number past every piece

# Files that are not read, by their first bytes, so that an error can say what they are.
_UNPACK, _CONVERT = "Unpack it first", "Convert it to JSONL or Parquet"
_FOREIGN = [
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    (rb"\x1f\x9d", "compressed with Unix compress", _UNPACK),
    (rb"LZIP\x01", "compressed with lzip", _UNPACK),
    (rb"\x89LZO", "compressed with lzop", _UNPACK),
    (rb"\x02\x21\x4c\x18", "in the legacy format of lz4", _UNPACK),
    (rb"\xff\x06\0\0sNaPpY|\x82SNAPPY", "compressed with Snappy", _UNPACK),
    (rb"Obj\x01", "Avro", _CONVERT),
    (rb"ORC[\0-\x08\x0b-\x1f]|ORC.{0,2}\0", "ORC", _CONVERT),
    (rb"FEA1.*\0", "Feather of version 1", _CONVERT),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"\x89HDF", "HDF5", _CONVERT),
    (rb"\x93NUMPY", "a NumPy array", _CONVERT),
    (rb"\x80[\x04\x05]\x95|\x80[\x02\x03][\]}(c]", "a pickle", _CONVERT),
    (rb"\xd0\xcf\x11\xe0", "an Office document", "Save it as CSV or as text"),
    (rb"%PDF-", "a PDF", "Extract its text first"),
]
_FOREIGN_MAGIC = re.compile(b"|".join(b"(%s)" % magic for magic, _, _ in _FOREIGN), re.S)
_FOREIGN_SUFFIXES = {".br": "Brotli", ".snappy": "Snappy"}  # which have no magic bytes


def read_pieces(files: Sequence[InputFile], options: InputOptions, start: Position) -> Iterator[Piece]:
    """Yield the files' pieces from `start` on, all in this thread."""
    ahead = ReadAhead(workers=1)
    for index in range(start.file, len(files)):
        numbers = range(start.piece if index == start.file else 0, END)
        yield from FileReader(index, files[index], options, numbers, ahead).pieces()


def plain_document(index: int, file: InputFile, options: InputOptions) -> Piece | None:
    """Return the one piece that `FileReader` would give for a small file of plain text, in a third of the time."""
    is_plain = options.read_as == "files" and not (options.encoding or options.asked_keys or file.stored)
    if not (is_plain and file.size and file.size <= HEAD_BYTES):
        return None
    try:
        data = file.read_at_once(file.size, checks_state=True)
    except OSError:
        return None
    if len(data) < file.size or b"\0" in data or is_compressed(data) or data.startswith(_LFS_POINTER):
        return None  # an archive has a NUL too
    place = Place(index, 0, file.size, is_first=True, is_last=True, span=Span.of(data))
    return Piece(place, WHOLE_FILES, data, file.size)


def import_formats(files: Sequence[InputFile]) -> None:
    """Import Arrow if the files' names call for it. Before the fork, that is done once, and its pages are shared."""
    if any(file.name.endswith((".parquet", ".arrow")) and not file.stored for file in files):
        import tokenmill.workers.inputs.formats.tables  # noqa: F401


class FileReader:
    """Reads one file as pieces. Those before `numbers` are passed over unread where the format allows.

    `numbers` may stop before `END` only between the row groups of a local Parquet file.
    """

    def __init__(self, index: int, file: InputFile, options: InputOptions, numbers: range, ahead: ReadAhead) -> None:
        self._index, self._file, self._options, self._numbers, self._ahead = index, file, options, numbers, ahead
        self._span, self._new_bytes = Span(), 0  # what has been read, and how much of it no piece has counted yet
        self._member: str | None = None
        self._member_base = self._next_number = 0
        self._is_stream = bool(options.hashes_files and file.size and not file.stored)  # so one span covers it
        self._is_unverified = False

    def pieces(self) -> Iterator[Piece]:
        """Yield at least one piece. The file's last has `is_last` set, so that a resume need not open it again."""
        wanted = (piece for piece in self._read_file() if piece.place.number >= self._numbers.start)
        held = next(wanted, None if self._numbers.start else Piece(Place(self._index, 0)))
        if held is None:
            return
        for piece in wanted:
            yield held
            held = piece
        place = held.place._replace(is_last=self._numbers.stop == END)
        if self._is_stream and place.is_last and (self._options.skip_bad_files or not place.damage):
            place = place._replace(span=self._hash_the_rest())  # such as what follows the end of a tar
        yield replace(held, place=place)

    def _hash_the_rest(self) -> Span:
        if self._is_stream and self._span.stop < (size := self._file.size or 0):
            try:
                self._span = self._span.joined(self._file.span(self._span.stop, size))
            except OSError as error:
                require_damage(error, self._file.path)
        return self._span

    def _count(self, chunk: bytes) -> bytes:
        self._span, self._new_bytes = self._span.extended(chunk), self._new_bytes + len(chunk)
        return chunk

    def _read_file(self) -> Iterator[Piece]:
        file = self._file
        if file.stored:
            yield from pieces_of_stored(self._index, file, self._options, self._numbers.start)
            return
        try:
            with file.open() as stream:
                found = self._read(file.name, map(self._count, chunks_of(stream)), stream if file.size else None)
                yield from self._while_unchanged(found, stream) if file.size and file.is_local else found
        except READ_ERRORS as error:
            yield self._damage(error)

    def _while_unchanged(self, found: Iterator[Piece], stream: BinaryIO) -> Iterator[Piece]:
        """Pass on each piece that was read from the file as it was found. Nor is a change taken for damage."""
        check = partial(self._file.state.require_of, stream.fileno(), self._file.path)
        try:
            for piece in found:
                check()
                yield piece
        except READ_ERRORS:
            check()
            raise
        check()

    def _read(self, name: str, chunks: Chunks, seekable: BinaryIO | None) -> Iterator[Piece]:
        """Yield the pieces of a file or a member. `seekable` is the file itself, if `chunks` are its own bytes."""
        options, is_document = self._options, self._options.read_as == "files"
        head, chunks = peek(chunks, _MAGIC_BYTES)
        if was_compressed := is_compressed(head):
            self._is_unverified = not options.skip_bad_files
            chunks = self._sound_part(chunks, bool(seekable)) if options.skip_bad_files else decompressed(chunks)
        head, chunks = peek(chunks, HEAD_BYTES)
        seekable = seekable if getattr(seekable, "has_ranges", True) and not was_compressed else None
        local = seekable if self._file.is_local else None
        text = transcoded(chunks, options.encoding) if options.encoding else chunks
        why_skipped = partial(options.skip_rule.of_member, self._file.path, set())
        if head[257:265] in _TAR_MAGIC:
            for member, contents in tar_members(chunks, why_skipped):
                yield from self._read_member(member, contents)
        elif head.startswith(_ZIP_MAGIC) and (name.lower().endswith(".zip") or not is_document):  # a .docx is a zip too
            with spooled(chunks, local) as file:
                if local:
                    self._hash_the_rest()  # since its members may lie anywhere
                self._is_unverified = not options.skip_bad_files
                for member, contents, size in zip_members(file, why_skipped, options.skip_bad_files):
                    self._new_bytes += size if local else 0
                    yield from self._read_member(member, contents)
        elif head.startswith(_TABLE_MAGIC) and b"\0" in head and not is_document:
            is_fetched = not local and len(head) == self._file.size and seekable
            with spooled(chunks, io.BytesIO(head) if is_fetched else seekable) as file:
                yield from self._read_table(head, file, is_in_place=seekable is not None)
        elif head.startswith(_LFS_POINTER):
            raise Malformed("it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`")
        elif is_document:
            format = self._with_folder_columns(WHOLE_FILES) if options.asked_keys else WHOLE_FILES
            yield self._piece(0, format, whole_file(text, options.max_row_bytes))
        else:
            _refuse_foreign(name, head)
            yield from self._read_text(name, text, in_place=local is not None and not options.encoding)

    def _sound_part(self, chunks: Chunks, can_reopen: bool) -> Chunks:
        """Decompress a stream without any corrupt member. Only a member's end shows that, so it is read twice."""
        with self._file.open() if can_reopen else spooled(chunks, None) as file:
            file.seek(0)
            length = sound_length(chunks_of(file))
            file.seek(0)
            # What follows the sound part is read too, for the error that ends it.
            for chunk in decompressed(chunks if can_reopen else chunks_of(file)):
                if length > 0:
                    yield chunk[:length]
                length -= len(chunk)

    def _read_member(self, name: str, contents: Chunks | str) -> Iterator[Piece]:
        self._member, self._member_base = name, self._next_number
        if isinstance(contents, str):
            yield Piece(self._place(0)._replace(skipped=contents))
        else:
            try:
                split = self._options.read_as != "files" and split_of(name)
                for piece in self._read(name, contents, None):
                    notices = (*piece.place.notices, (f"split:{split}", name))
                    yield replace(piece, place=piece.place._replace(notices=notices)) if split else piece
            except READ_ERRORS as error:
                yield self._damage(error)
        self._member = None

    def _read_table(self, head: bytes, file: BinaryIO, is_in_place: bool) -> Iterator[Piece]:
        from tokenmill.workers.inputs.formats.table_rows import Table
        from tokenmill.workers.inputs.formats.tables import table_slices

        options = self._options._replace(folder_keys=self._folder_columns())
        format = self._with_folder_columns(Table(options))
        wanted = self._numbers if self._member is None else range(END)
        path = self._file.absolute_path if is_in_place and self._file.is_local else None
        if path and not head.startswith(b"PAR1"):
            self._hash_the_rest()  # since Arrow's batches do not say where they lie
        # Parquet is hashed by row groups; and of a remote table, only some columns are ever fetched.
        has_own_spans = is_in_place and (head.startswith(b"PAR1") or not path)
        for rows, fraction, data, unread, damage, span in table_slices(head, file, options, wanted, self._ahead, path):
            self._is_stream &= not has_own_spans
            place = self._place(rows.start)._replace(unread=unread)
            place = place._replace(span=span) if span else place
            if self._member is None:  # so damage has the number of the first lost row, and falls to that row's shard
                self._next_number = rows.stop
            if is_in_place:
                place = place._replace(input_bytes=round(fraction * (self._file.size or 0)))
            if damage:
                yield Piece(place._replace(damage=damage, other_lines=len(rows)))
            else:
                yield Piece(place, format, PickleBuffer(data), len(data))

    def _read_text(self, name: str, chunks: Chunks, in_place: bool) -> Iterator[Piece]:
        options = self._options
        head, chunks = peek(chunks, HEAD_BYTES)
        if _UTF16.match(head):
            raise Malformed("it is not UTF-8. If it is UTF-16, add --encoding utf-16")
        if WARC_START.match(head) and not options.read_as:
            yield from self._pieces_of_records(RECORDS, wet_rows(chunks, options))
            return
        # The extension before that of any compression. A pipe with none may hold text.
        suffix = next(_SUFFIX.finditer(name.lower()))[1] or (".txt" if self._file.is_pipe and not self._member else "")
        kind = options.read_as or kind_of_text(head, suffix, options)
        if kind in _DELIMITERS:
            yield from self._pieces_of_records(CSV_RECORDS, Delimited(chunks, _DELIMITERS[kind], options))
            return
        format, chunks, was_rewritten = as_lines(kind, chunks, options)
        format = self._with_folder_columns(format) if kind not in TEXT_FORMATS or options.asked_keys else format
        if in_place and not was_rewritten and (self._file.size or 0) > HEAD_BYTES:
            yield from self._byte_ranges(format, self._file.size or 0)
        else:
            for number, data in cut(chunks, options.cut_rule.piece_bytes, options.max_row_bytes):
                yield self._piece(number, format, data)

    def _pieces_of_records(self, format: RowFormat, records: Iterable[tuple[list[Row], int]]) -> Iterator[Piece]:
        """Gather records that only the producer can tell apart. If the stream breaks, its whole rows come first."""
        format = self._with_folder_columns(format)
        rows, size, numbers = list[Row](), 0, count()
        try:
            for more, more_bytes in records:
                rows += more
                size += more_bytes
                if size >= self._options.cut_rule.piece_bytes:
                    yield Piece(self._place(next(numbers)), format, rows, size)
                    rows, size = [], 0
        except Exception:
            yield Piece(self._place(next(numbers)), format, rows, size)
            raise
        yield Piece(self._place(next(numbers)), format, rows, size)

    def _folder_columns(self) -> dict[str, str | None]:
        """Return the columns that the file's folders give. Those above the input count only if they are asked for."""
        member, asked = f"/{self._member}" if self._member else "", {*self._options.columns, *self._options.asked_keys}
        columns = partition_columns(self._file.absolute_path + member)
        if columns and not self._options.columns:
            asked |= partition_columns(self._file.name + member).keys()
        return {key: value for key, value in columns.items() if key in asked}

    def _with_folder_columns(self, format: RowFormat) -> RowFormat:
        columns = self._folder_columns()
        return Partition(format, columns) if columns else format

    def _piece(self, number: int, format: RowFormat, data: bytes) -> Piece:
        content = PickleBuffer(data) if len(data) > HEAD_BYTES else data  # only a large one is worth a slot
        return Piece(self._place(number), format, content, len(data))

    def _byte_ranges(self, format: RowFormat, file_bytes: int) -> Iterator[Piece]:
        path, step = self._file.absolute_path, self._options.cut_rule.piece_bytes
        self._is_stream = False
        for start in range(self._numbers.start * step, file_bytes, step):
            size = min(step, file_bytes - start)
            place = self._place(start // step)._replace(input_bytes=size)
            yield Piece(place, format, ByteRange(path, self._file.state, start, start + size), size)

    def _damage(self, error: Exception) -> Piece:
        require_damage(error, self._file.path)
        problem = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        # Pieces that a resume passes over are not counted, and the report of damage must not be passed over too.
        number = self._next_number if self._member else max(self._next_number, self._numbers.start)
        other_lines = 0 if self._numbers.stop == END else self._numbers.stop - number  # other row groups follow
        return Piece(self._place(number - self._member_base)._replace(damage=problem, other_lines=other_lines))

    def _place(self, number_in_member: int) -> Place:
        number = self._member_base + number_in_member
        self._next_number = number + 1
        place, self._new_bytes = (self._index, number, self._new_bytes, self._member), 0
        span = self._span if self._is_stream else None
        return Place(*place, is_first=number_in_member == 0, span=span, is_unverified=self._is_unverified)


def _refuse_foreign(name: str, head: bytes) -> None:
    if match := _FOREIGN_MAGIC.match(head[:32]):
        _, kind, cure = _FOREIGN[(match.lastindex or 1) - 1]
        raise Malformed(f"it is {kind}, which is not read. {cure}")
    if (codec := _FOREIGN_SUFFIXES.get(name[name.rfind(".") :])) and re.search(rb"[\0-\x08]", head):
        raise Malformed(f"it is compressed with {codec}, which is not read. {_UNPACK}")


def stem_of(name: str) -> str:
    """Return a file's name without the extensions of its format and its compression."""
    return name[: next(_SUFFIX.finditer(name.lower())).start()] or name
