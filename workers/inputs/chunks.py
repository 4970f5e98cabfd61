"""A stream of bytes as an iterator of chunks, and its unpacking: decompression, transcoding, an archive's members."""

import bz2
import codecs
import io
import lzma
import re
import stat
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, cast

from isal import igzip_lib

from tokenmill.workers.inputs.file_state import passing_cause

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 1 << 18
MIN_REQUEST_BYTES, REQUEST_BYTES = 1 << 13, 16 << 20  # of a remote file
_MAX_HEADER_BYTES = 1 << 12
_TAR_BYTES = 1 << 16  # small, because `tarfile` gives nothing of a read that runs into the end of a truncated archive


class Malformed(Exception):
    """An error for a file that is not in the format that its first bytes show."""


_GZIP_ERROR = cast(type[Exception], igzip_lib.IsalError)  # its stub says an instance
READ_ERRORS = (
    *(OSError, EOFError, Malformed),
    *(_GZIP_ERROR, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile),
)

Chunks = Iterator[bytes]
Contents = Chunks | str  # of a member, which last until the next; or the reason to skip it
WhySkipped = Callable[[str], str | None]


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Chunks) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def file_of(chunks: Chunks) -> BinaryIO:
    """Return a file object over chunks, for the libraries that want one."""
    return io.BufferedReader(_ChunkReader(chunks))


def chunks_of(file: Any, size: int = CHUNK_BYTES) -> Chunks:
    return iter(partial(file.read1, size), b"")


def peek(chunks: Chunks, size: int) -> tuple[bytes, Chunks]:
    """Return the first `size` bytes, or all if there are fewer, and the stream again from its start."""
    held: list[bytes] = []
    try:
        while sum(map(len, held)) < size and (chunk := next(chunks, None)) is not None:
            held.append(chunk)
    except READ_ERRORS as error:
        if passing_cause(error):
            raise
        chunks = _raising(error)
    return b"".join(held)[:size], chain(held, chunks)


def skipping(chunks: Chunks, count: int) -> Chunks:
    """Yield the stream without its first `count` bytes."""
    for chunk in chunks:
        if len(chunk) > count:
            yield chunk[count:]
        count = max(count - len(chunk), 0)


@contextmanager
def spooled(chunks: Chunks, seekable: BinaryIO | None) -> Iterator[BinaryIO]:
    """Give the stream as a file, for a format that has its index at the end: `seekable`, or else a temporary copy."""
    if seekable:
        yield seekable
    else:
        with tempfile.TemporaryFile() as copy:
            copy.writelines(chunks)
            yield copy


def _raising(error: Exception) -> Chunks:
    yield from ()
    raise error


def _lz4_frames(chunks: Chunks) -> Chunks:
    import pyarrow as pa

    file = pa.CompressedInputStream(pa.PythonFile(file_of(chunks), mode="r"), "lz4")
    try:
        yield from iter(partial(file.read, 1 << 16), b"")
    except OSError as error:
        raise EOFError("the compressed data is cut short") if "Truncated" in str(error) else error from None


def _members(new_decompressor: Callable[[], Any], chunks: Chunks) -> Chunks:
    """Decompress member after member, with an empty chunk after each one's checksum has held.

    `bz2.open` and `lzma.open` take a damaged later member for the end, silently.
    """
    member = None
    for data in chunks:
        while data := data if member else data.lstrip(b"\0"):
            # ISA-L misreads a header that reaches it in two parts.
            while not member and len(data) < _MAX_HEADER_BYTES and (more := next(chunks, b"")):
                data += more
            member = member or new_decompressor()
            yield from filter(None, [member.decompress(data, CHUNK_BYTES)])
            while not (member.eof or member.needs_input):
                yield from filter(None, [member.decompress(b"", CHUNK_BYTES)])
            data = member.unused_data if member.eof else b""
            if member.eof:
                member = None
                yield b""
    if member:
        raise EOFError("the compressed data is cut short")


# `zstd.open` decodes 8 KB at a time, and threads would spend their time handing each other the GIL.
_zstd_frame = partial(zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31})
_DECOMPRESSORS: dict[re.Pattern[bytes], Callable[[Chunks], Chunks]] = {
    re.compile(rb"\x1f\x8b"): partial(_members, partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP)),
    # The second form is a skippable frame, which pzstd starts with.
    re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"): partial(_members, _zstd_frame),
    re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"): partial(_members, bz2.BZ2Decompressor),
    re.compile(rb"\xfd7zXZ\x00"): partial(_members, partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)),
    re.compile(rb"\x5d\0\0.[\0-\x60]", re.S): partial(_members, partial(lzma.LZMADecompressor, lzma.FORMAT_ALONE)),
    re.compile(rb"\x04\x22\x4d\x18"): _lz4_frames,
}
_ANY_COMPRESSION = re.compile(b"|".join(magic.pattern for magic in _DECOMPRESSORS), re.S)


def is_compressed(head: bytes) -> bool:
    return bool(_ANY_COMPRESSION.match(head))


def decompressed(chunks: Chunks) -> Chunks:
    """Return the stream's contents, compressed or not. A file's name is too often wrong to go by."""
    head, chunks = peek(chunks, 10)
    return next((unpack(chunks) for magic, unpack in _DECOMPRESSORS.items() if magic.match(head)), chunks)


def sound_length(chunks: Chunks) -> int:
    """Return how much of a compressed stream's contents lies before any corrupt member. A cut garbles nothing."""
    length = verified = 0
    try:
        for chunk in decompressed(chunks):
            length += len(chunk)
            verified = verified if chunk else length
    except READ_ERRORS as error:
        if passing_cause(error):
            raise
        return sys.maxsize if isinstance(error, EOFError) else verified
    return sys.maxsize


codecs.register_error("tokenmill.bad_byte", lambda error: ("\udcff", error.end))


def transcoded(chunks: Chunks, encoding: str) -> Chunks:
    """Yield the stream as UTF-8. What cannot be decoded becomes a byte that is not UTF-8, and fails that row alone."""
    try:
        for text in codecs.iterdecode(chunks, encoding, errors="tokenmill.bad_byte"):
            yield text.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise Malformed(f"it is not {encoding}: {error}. Check --encoding") from None


def tar_members(chunks: Chunks, why_skipped: WhySkipped) -> Iterator[tuple[str, Contents]]:
    stream = file_of(chunks)
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_TAR_BYTES, ignore_zeros=True, tarinfo=_StrictHeader) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # or they would all be kept
            if member.isdir():
                continue
            if reason := why_skipped(member.name):
                yield member.name, reason
            elif not (member.isfile() and member.size):
                yield member.name, "empty" if member.isfile() else "a link"
            else:
                yield member.name, chunks_of(tar.extractfile(member), _TAR_BYTES)


def zip_members(file: BinaryIO, why_skipped: WhySkipped, verifies_first: bool) -> Iterator[tuple[str, Contents, int]]:
    """Yield each member's name, its contents, and the compressed bytes that have been passed since the last."""
    with zipfile.ZipFile(file) as archive:
        if "[Content_Types].xml" in archive.namelist():
            raise Malformed("it is an Office document, which is not read. Save it as CSV or as text")
        size = 0
        for member in archive.infolist():
            size += member.compress_size
            if not member.is_dir():
                is_link = stat.S_ISLNK(member.external_attr >> 16)
                reason = why_skipped(member.filename) or ("a link" if is_link else "" if member.file_size else "empty")
                yield member.filename, reason or _unzipped(archive, member, verifies_first), size
                size = 0


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo, verifies_first: bool) -> Chunks:
    if member.flag_bits & 1:
        raise Malformed("it is encrypted. Unpack the zip archive first")
    try:
        with archive.open(member) as contents:
            if verifies_first:
                deque(chunks_of(contents), maxlen=0)
                contents.seek(0)
            yield from chunks_of(contents)
    except NotImplementedError as error:
        raise Malformed(f"{error}. Unpack the zip archive first") from None


class _StrictHeader(tarfile.TarInfo):
    """A header that raises when it is damaged or missing. `tarfile` would take that for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        after_end_block, archive.after_end_block = getattr(archive, "after_end_block", False), False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            archive.after_end_block = kind == "EOFHeaderError"
            if archive.after_end_block or (after_end_block and kind == "EmptyHeaderError"):
                raise
            raise Malformed(f"the archive is cut short or damaged at byte {archive.offset:,}") from None
