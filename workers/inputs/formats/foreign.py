"""Files that are not read, known by their first bytes, so that an error can say what they are."""

import re

from tokenmill.workers.inputs.chunks import Malformed

_UNPACK, _CONVERT = "Unpack it first", "Convert it to JSONL or Parquet"
_FORMATS = [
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
_MAGIC = re.compile(b"|".join(b"(%s)" % magic for magic, _, _ in _FORMATS), re.S)
_BY_SUFFIX = {".br": "Brotli", ".snappy": "Snappy"}  # which have no magic bytes


def refuse_foreign(name: str, head: bytes) -> None:
    if match := _MAGIC.match(head[:32]):
        _, kind, cure = _FORMATS[(match.lastindex or 1) - 1]
        raise Malformed(f"it is {kind}, which is not read. {cure}")
    if name.endswith(tuple(_BY_SUFFIX)) and re.search(rb"[\0-\x08]", head):
        raise Malformed(f"it is compressed with {_BY_SUFFIX[name[name.rindex('.') :]]}, which is not read. {_UNPACK}")
