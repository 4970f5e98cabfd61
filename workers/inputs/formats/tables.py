"""Parquet and Arrow, which are decoded in slices of rows."""

import io
import os
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.phrases import printable
from tokenmill.workers.inputs.chunks import Chunks, Malformed
from tokenmill.workers.inputs.formats.format import Format, Row, Unreadable
from tokenmill.workers.inputs.options import InputOptions
from tokenmill.workers.inputs.read_ahead import ReadAhead

# A row group's size is that of its encoded pages, which repeated values can make far smaller than its rows.
_MAX_ROWS_PER_DECODE = 1024
_READ_BYTES = 1 << 20

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


class Slice(NamedTuple):
    """The rows of one piece of a table: their indices, their fraction of the file, and their bytes."""

    rows: range
    fraction: float
    data: pa.Buffer
    notes: tuple[str, ...]  # about the table's columns

    @property
    def size(self) -> int:
        return len(self.data)


class Footer(NamedTuple):
    """A Parquet file's index. `starts` has each row group's first row and then the end, and `sizes` their bytes."""

    metadata: pq.FileMetaData
    schema: pa.Schema
    starts: list[int]
    sizes: list[int]
    total_bytes: int

    @classmethod
    def read(cls, file: pa.NativeFile | BinaryIO) -> "Footer":
        parquet = pq.ParquetFile(file)
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        starts, sizes = [0, *accumulate(group.num_rows for group in groups)], [g.total_byte_size for g in groups]
        return cls(parquet.metadata, parquet.schema_arrow, starts, sizes, sum(sizes))


def local_footer(path: str) -> Footer:
    """Return a local file's footer. The last is kept, because a worker comes back to a file for many row groups."""
    status = os.stat(path)
    try:
        return _last_footer(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except pa.ArrowInvalid as error:
        raise Malformed(str(error)) from None


@lru_cache(maxsize=1)
def _last_footer(path: str, version: object) -> Footer:
    with pa.OSFile(os.fsencode(path)) as file:
        return Footer.read(file)


def table_slices(
    head: bytes,
    chunks: Chunks,
    seekable: BinaryIO | None,
    options: InputOptions,
    rows: range,
    ahead: ReadAhead,
    local_path: str | None,
) -> Iterator[Slice]:
    """Yield a table's slices. Of Parquet, only the row groups that hold some of `rows` are read.

    The row groups of a file with a `local_path` are decoded `ahead`, on threads.
    """
    with ExitStack() as stack:
        if seekable is None:  # Parquet has its index at the end
            seekable = stack.enter_context(tempfile.TemporaryFile())
            seekable.writelines(chunks)
        seekable.seek(0)
        try:
            if head[:4] != b"PAR1":
                yield from _arrow(seekable, head, options)
            elif local_path:
                file = pa.OSFile(os.fsencode(local_path))
                yield from ahead.chain(_row_groups(file, local_footer(local_path), options, rows))
            else:  # a Python file has one position, and threads would move it under each other
                file = pa.PythonFile(seekable, mode="r")
                for slices, _ in _row_groups(file, Footer.read(file), options, rows):
                    yield from slices
        except pa.ArrowException as error:
            if isinstance(error, MemoryError):
                raise
            raise Malformed(str(error)) from None


def _row_groups(
    file: pa.NativeFile, footer: Footer, options: InputOptions, rows: range
) -> Iterator[tuple[Iterator[Slice], int]]:
    starts, (wanted, notes) = footer.starts, _columns_to_read(footer.schema, options)

    def slices(index: int) -> Iterator[Slice]:
        # Buffered, or one huge row group would be read whole.
        parquet = pq.ParquetFile(
            file, metadata=footer.metadata, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        row, count, size = starts[index], starts[index + 1] - starts[index], footer.sizes[index]
        step = min(count * options.cut_rule.piece_bytes // max(size, 1) + 1, _MAX_ROWS_PER_DECODE)
        for batch in parquet.iter_batches(step, [index], wanted, use_threads=False):
            yield from _slices_of(batch, row, len(batch) / count * size / max(footer.total_bytes, 1), options, notes)
            row += len(batch)

    for index in range(bisect_right(starts, rows.start) - 1, min(bisect_left(starts, rows.stop), len(footer.sizes))):
        yield slices(index), footer.sizes[index]


def _arrow(file: BinaryIO, head: bytes, options: InputOptions) -> Iterator[Slice]:
    file_bytes = file.seek(0, io.SEEK_END)
    file.seek(0)
    row = position = 0
    for batch in _arrow_file(file) if head.startswith(b"ARROW1") else _arrow_streams(file, file_bytes):
        batch.validate()
        fraction, position = max(file.tell() - position, 0) / file_bytes, file.tell()
        wanted, notes = _columns_to_read(batch.schema, options)
        yield from _slices_of(batch.select(wanted), row, fraction, options, notes)
        row += len(batch)


def _slices_of(
    batch: pa.RecordBatch, row: int, fraction: float, options: InputOptions, notes: tuple[str, ...]
) -> Iterator[Slice]:
    measured = _columns_with(batch.schema, options.cut_columns)
    size = sum(
        column.nbytes for name, column in zip(batch.schema.names, batch.columns, strict=True) if name in measured
    )
    step = max(1, len(batch) // max(1, round(size / options.cut_rule.piece_bytes)))
    for start in range(0, len(batch), step):
        part = batch.slice(start, step)
        yield Slice(
            range(row + start, row + start + len(part)), fraction * len(part) / len(batch), _serialize(part), notes
        )


def _arrow_file(file: BinaryIO) -> Iterator[pa.RecordBatch]:
    reader = pa.ipc.open_file(file, options=_ONE_THREAD)
    return map(reader.get_batch, range(reader.num_record_batches))


def _arrow_streams(file: BinaryIO, file_bytes: int) -> Iterator[pa.RecordBatch]:
    """Yield the batches of every stream. Arrow alone stops silently after the first, or at a cut between batches."""
    while file.tell() < file_bytes:
        yield from pa.ipc.open_stream(file, options=_ONE_THREAD)
        file.seek(-len(_END_OF_STREAM), io.SEEK_CUR)
        if file.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise Malformed("its Arrow stream has no end-of-stream marker, so it is cut short")


def _columns_to_read(schema: pa.Schema, options: InputOptions) -> tuple[list[str], tuple[str, ...]]:
    """Return the columns to read, and what the user should know about that choice."""
    wanted = _columns_with(schema, options.columns)
    wanted += [name for name in _columns_with(schema, options.cut_columns) if name not in wanted]
    if not options.reports_columns:
        return wanted, ()
    missing = [key for key in options.columns if not _holders(schema, key)]
    notes = [f"Warning: COLUMNS names {key!r}, but a table has only {_names(schema.names)}." for key in missing]
    unread = [name for name in schema.names if name not in wanted]
    if unread and not options.quiet:
        notes.append(f"Not reading {_names(unread)}, which COLUMNS leaves out.")
    return wanted, tuple(notes)


def _columns_with(schema: pa.Schema, keys: Sequence[str]) -> list[str]:
    """Return the columns that hold these keys; or all, if the first is missing, so that the error can list them."""
    if not (keys and _holders(schema, keys[0])):
        return schema.names
    return list(dict.fromkeys(name for key in keys for name in _holders(schema, key)))


def _holders(schema: pa.Schema, key: str) -> list[str]:
    return [name for name in schema.names if name in (key, key.partition(".")[0])]


def _names(columns: list[str]) -> str:
    return printable(", ".join(columns), 200)


def _serialize(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


class Table(Format):
    """A slice of a Parquet or Arrow file, in Arrow's stream format."""

    is_table = True

    def split(self, data: bytes, max_row_bytes: int) -> list[Row]:
        batch = pa.ipc.open_stream(data).read_next_batch()
        if len(data) <= max_row_bytes:
            with suppress(ValueError, OverflowError):  # one row's fault, which must not cost the others
                return batch.to_pylist(maps_as_pydicts="lossy")
        return [_table_row(batch.slice(index, 1), max_row_bytes) for index in range(len(batch))]


TABLE = Table()


def _table_row(row: pa.RecordBatch, max_row_bytes: int) -> Row:
    if row.nbytes > max_row_bytes:
        return Unreadable.too_large(row.to_string().encode(errors="replace"), max_row_bytes)
    try:
        return row.to_pylist(maps_as_pydicts="lossy")[0]
    except UnicodeDecodeError as error:
        return Unreadable("invalid_utf8", "one of its strings is not UTF-8.", error.object)
    except (ValueError, OverflowError) as error:
        return Unreadable("wrong_type", f"it has a value that Python cannot hold: {error}", row.to_string().encode())


def parquet_row_at(file: BinaryIO, fraction: float) -> int:
    """Return the row before which about that fraction of the file's bytes lie."""
    footer = Footer.read(file)
    left = round(fraction * footer.total_bytes)
    for (start, stop), size in zip(pairwise(footer.starts), footer.sizes, strict=True):
        if left < size:
            return start + (stop - start) * left // size
        left -= size
    return footer.starts[-1]
