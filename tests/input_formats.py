"""The same rows in every input format."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
from helpers import jsonl, tar

from tokenmill.workers.inputs.chunks import zstd


def warc(*records):
    headers = "WARC/1.0\r\nWARC-Type: {}\r\nWARC-Target-URI: https://example.org/{}\r\nWARC-Record-ID: <urn:{}>\r\n"
    return b"".join(
        headers.format(kind, n, n).encode() + b"Content-Length: %d\r\n\r\n%s\r\n\r\n" % (len(body), body)
        for n, (kind, body) in enumerate(records)
    )


def parquet(rows, schema=None, **options):
    sink = io.BytesIO()
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows, schema), sink, **options)
    return sink.getvalue()


def arrow(rows, new=pa.ipc.new_stream):
    table, sink = pa.Table.from_pylist(rows), io.BytesIO()
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=150)
    return sink.getvalue()


def delimited(rows, **dialect):
    sink = io.StringIO()
    writer = csv.DictWriter(sink, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return sink.getvalue().encode()


FORMATS = {
    "a.jsonl": jsonl,
    "a.json": lambda rows: json.dumps(rows, indent=1).encode(),
    "records.json": lambda rows: json.dumps({"RECORDS": rows}).encode(),
    "a.csv": delimited,
    "excel.csv": lambda rows: b"\xef\xbb\xbf" + delimited(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "a.tsv": lambda rows: delimited(rows, delimiter="\t"),
    "a.parquet": lambda rows: parquet(rows, row_group_size=7),
    "large.parquet": lambda rows: parquet(rows, pa.schema({key: pa.large_string() for key in rows[0]})),
    "stream.arrow": arrow,
    "file.arrow": lambda rows: arrow(rows, pa.ipc.new_file),
    "a.tar": lambda rows: tar({"a.jsonl.zst": zstd.compress(jsonl(rows[:1])), "README.md": b"?", "b": jsonl(rows[1:])}),
    "tables.tar": lambda rows: tar({"d/a.parquet": parquet(rows)}),
}
