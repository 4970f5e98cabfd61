"""Reads a tar archive's members in place, as a stream."""

import io
import tarfile
from collections.abc import Iterator
from typing import Any

from tokenmill.workers.inputs.chunks import ChunkReader, Chunks, Malformed, chunks_of
from tokenmill.workers.inputs.discovery import why_not_data

# Small, because `tarfile` gives nothing of a read that runs into the end of a truncated archive.
_READ_BYTES = 1 << 16


def is_tar(head: bytes) -> bool:
    return head[257:265] in (b"ustar\x0000", b"ustar  \x00")


def tar_members(chunks: Chunks) -> Iterator[tuple[str, Chunks | str]]:
    """Yield each member's name, with its contents or the reason to skip it. Contents last until the next member."""
    stream = io.BufferedReader(ChunkReader(chunks))
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_READ_BYTES, ignore_zeros=True, tarinfo=_StrictHeader) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # or they would all be kept
            if member.isdir():
                continue
            reasons = (why_not_data(part) for part in member.name.split("/") if part not in (".", ".."))
            reason = next(filter(None, reasons), None)
            if reason:
                yield member.name, reason
            elif not (member.isfile() and member.size):
                yield member.name, "empty" if member.isfile() else "a link"
            else:
                yield member.name, chunks_of(tar.extractfile(member), _READ_BYTES)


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
