"""Reads the members of an archive in place: those of a tar as a stream, and those of a zip by its index."""

import stat
import tarfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from tokenmill.workers.inputs.chunks import Chunks, Malformed, Tally, chunks_of, file_of

# Small, because `tarfile` gives nothing of a read that runs into the end of a truncated archive.
_READ_BYTES = 1 << 16

# Each member's name, with its contents or the reason to skip it. Contents last until the next member.
Members = Iterator[tuple[str, Chunks | str]]
WhySkipped = Callable[[str], str | None]


def tar_members(chunks: Chunks, why_skipped: WhySkipped) -> Members:
    stream = file_of(chunks)
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_READ_BYTES, ignore_zeros=True, tarinfo=_StrictHeader) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # or they would all be kept
            if member.isdir():
                continue
            if reason := why_skipped(member.name):
                yield member.name, reason
            elif not (member.isfile() and member.size):
                yield member.name, "empty" if member.isfile() else "a link"
            else:
                yield member.name, chunks_of(tar.extractfile(member), _READ_BYTES)


def zip_members(file: BinaryIO, why_skipped: WhySkipped, tally: Tally | None, verifies_first: bool) -> Members:
    with zipfile.ZipFile(file) as archive:
        if "[Content_Types].xml" in archive.namelist():
            raise Malformed("it is an Office document, which is not read. Save it as CSV or as text")
        for member in archive.infolist():
            if tally:
                tally.new_bytes += member.compress_size
            if not member.is_dir():
                is_link = stat.S_ISLNK(member.external_attr >> 16)
                reason = why_skipped(member.filename) or ("a link" if is_link else "" if member.file_size else "empty")
                yield member.filename, reason or _unzipped(archive, member, verifies_first)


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
