"""Common Crawl's WET files: WARC whose records hold the text that was extracted from each page."""

import io
import re
from collections.abc import Iterator
from typing import Any

from tokenmill.workers.inputs.chunks import ChunkReader, Chunks, Malformed
from tokenmill.workers.inputs.formats.row_format import Row, Unreadable
from tokenmill.workers.inputs.input_options import InputOptions

_START = re.compile(rb"WARC/\d\.\d+\r?\n")
_KEYS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


def is_warc(head: bytes) -> bool:
    return bool(_START.match(head))


def wet_rows(chunks: Chunks, options: InputOptions) -> Iterator[tuple[list[Row], int]]:
    """Yield each page as a row, with its size."""
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    try:
        for record in WARCIterator(io.BufferedReader(ChunkReader(chunks)), no_record_parse=True):
            if not record.rec_headers.get_header("Content-Length"):
                raise Malformed("one of its records has no length, or is cut short")
            if record.rec_type not in ("warcinfo", "conversion"):
                cure = "Name the crawl's WET files, or extract the text first"
                raise Malformed(f"it is WARC with a {record.rec_type!r:.40} record, which is not read. {cure}")
            data = record.raw_stream.read(options.max_row_bytes + 1)
            if len(data) < min(record.length, options.max_row_bytes):
                raise Malformed("its last record is cut short")
            if record.rec_type == "conversion":
                yield [_row(record.rec_headers, data, options.max_row_bytes)], len(data)
    except ArchiveLoadFailed as error:
        raise Malformed(f"one of its records is not WARC: {str(error).strip():.100}") from None


def _row(headers: Any, data: bytes, max_row_bytes: int) -> Row:
    if len(data) > max_row_bytes:
        return Unreadable.too_large(data, max_row_bytes)
    try:
        return {"text": data.decode(), **{key: headers.get_header(name) for key, name in _KEYS.items()}}
    except UnicodeDecodeError:
        return Unreadable.undecodable(data)
