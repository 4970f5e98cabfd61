"""Parquet and Arrow, which are cut into slices of the wanted columns."""

import io
import os
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.counts import Span
from tokenmill.core.errors import UsageError
from tokenmill.core.phrases import printable
from tokenmill.workers.inputs.chunks import MIN_REQUEST_BYTES, REQUEST_BYTES, Malformed
from tokenmill.workers.inputs.file_state import passing_cause
from tokenmill.workers.inputs.formats.table_rows import retyped, retyped_schema, type_at
from tokenmill.workers.inputs.input_file import InputFile, InputOptions
from tokenmill.workers.inputs.read_ahead import ReadAhead

# A row group's size is that of its encoded pages, which repeated values can make far smaller than its rows.
_MAX_ROWS_PER_DECODE = 1024
_READ_BYTES, _REMOTE_READ_BYTES = 1 << 20, 8 << 20  # at a time, or one huge row group would be read whole
_HELD_REQUESTS = 4

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# In nanoseconds, Spark's timestamps past the year 2262 would wrap around.
_PARQUET_TYPES = {"arrow_extensions_enabled": True, "coerce_int96_timestamp_unit": "us"}
_PARQUET_PAGES = {"pre_buffer": False, "page_checksum_verification": True, **_PARQUET_TYPES}
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)
_WITHOUT_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


class Slice(NamedTuple):
    """The rows of one piece of a table: their indices, their fraction of the file, and their bytes."""

    rows: range
    fraction: float
    data: pa.Buffer
    unread: tuple[str, ...] = ()  # the table's other columns
    damage: str | None = None  # to which these rows are lost
    span: Span | None = None  # of its whole row group, if it is the first slice of that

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
    offsets: list[int]  # where the bytes of each row group start in the file

    @classmethod
    def read(cls, file: pa.NativeFile | BinaryIO) -> "Footer":
        parquet = pq.ParquetFile(file, **_PARQUET_TYPES)
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        starts, sizes = [0, *accumulate(group.num_rows for group in groups)], [g.total_byte_size for g in groups]
        offsets = (_start_of(group.column(0)) if group.num_rows and group.num_columns else 0 for group in groups)
        return cls(parquet.metadata, parquet.schema_arrow, starts, sizes, sum(sizes), list(accumulate(offsets, max)))

    def ranges_of(self, names: list[str]) -> Iterator[tuple[int, int]]:
        """Yield where each row group has these columns."""
        prefixes = tuple(f"{name}." for name in names)
        for group in map(self.metadata.row_group, range(len(self.sizes))):
            for column in map(group.column, range(group.num_columns)):
                if f"{column.path_in_schema}.".startswith(prefixes):
                    yield _start_of(column), _start_of(column) + column.total_compressed_size

    def row_at(self, fraction: float) -> int:
        """Return the row before which about that fraction of the file's bytes lie."""
        left = round(fraction * self.total_bytes)
        for (start, stop), size in zip(pairwise(self.starts), self.sizes, strict=True):
            if left < size:
                return start + (stop - start) * left // size
            left -= size
        return self.starts[-1]

    def bytes_of(self, index: int) -> tuple[int, int]:
        """Return the range that stands for a row group. Together, the groups that have rows cover the whole file."""
        following = bisect_right(self.starts, self.starts[index + 1]) - 1
        stop = self.offsets[following] if following < len(self.sizes) else sys.maxsize
        return self.offsets[index] if self.starts[index] else 0, stop


def _start_of(column: pq.ColumnChunkMetaData) -> int:
    return column.dictionary_page_offset or column.data_page_offset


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


class _JoinedReads(io.BytesIO):
    """A remote file of which some ranges will be read. Those that lie near each other are fetched in one request."""

    def __init__(self, file: BinaryIO, ranges: Iterable[tuple[int, int]]) -> None:
        self._file, self._starts, self._stops, last_size = file, [0], [0], 0
        self.seek, self.tell = file.seek, file.tell  # type: ignore[method-assign]
        self._fetched = lru_cache(_HELD_REQUESTS)(self._fetch)
        for start, stop in sorted(ranges):
            is_near = start - self._stops[-1] <= max(MIN_REQUEST_BYTES, last_size // 4, (stop - start) // 4)
            if is_near and stop - self._starts[-1] <= REQUEST_BYTES:
                self._stops[-1] = stop
            elif stop - start <= REQUEST_BYTES:
                self._starts.append(start)
                self._stops.append(stop)
            last_size = stop - start

    def read(self, size: int | None = -1) -> bytes:
        start = self.tell()
        number = bisect_right(self._starts, start) - 1
        if size is None or not 0 <= size <= self._stops[number] - start:
            return self._file.read(-1 if size is None else size)
        data = self._fetched(number)[start - self._starts[number] : start - self._starts[number] + size]
        self.seek(start + len(data))
        return data

    def _fetch(self, number: int) -> bytes:
        self.seek(self._starts[number])
        return self._file.read(self._stops[number] - self._starts[number])


def table_slices(
    head: bytes, file: BinaryIO, options: InputOptions, rows: range, ahead: ReadAhead, local_path: str | None
) -> Iterator[Slice]:
    """Yield a table's slices. Of Parquet, only the row groups that hold some of `rows` are read.

    The row groups of a file with a `local_path` are decoded `ahead`, on threads.
    """
    file.seek(0)
    try:
        if head.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file, options=_ONE_THREAD)
            count = reader.num_record_batches
            yield from _slices_of_batches(((reader.get_batch(index), 1 / count) for index in range(count)), options)
        elif not head.startswith(b"PAR1"):
            yield from _slices_of_batches(_arrow_streams(file), options)
        elif local_path:
            opened = pa.OSFile(os.fsencode(local_path))
            hashed = InputFile(local_path, "", None) if options.hashes_files else None
            yield from ahead.chain(_row_groups(opened, local_footer(local_path), options, rows, hashed))
        else:  # a Python file has one position, and threads would move it under each other
            footer = Footer.read(pa.PythonFile(file, mode="r"))
            wanted, _ = _columns_to_read(footer.schema, options)
            opened = pa.PythonFile(_JoinedReads(file, footer.ranges_of(wanted)), mode="r")
            for slices, _ in _row_groups(opened, footer, options, rows):
                yield from slices
    except pa.ArrowException as error:
        if isinstance(error, MemoryError):
            raise
        raise Malformed(str(error)) from None


def _row_groups(
    file: pa.NativeFile, footer: Footer, options: InputOptions, rows: range, hashed: InputFile | None = None
) -> Iterator[tuple[Iterator[Slice], int]]:
    """Yield each row group's slices. Damage costs the rest of its group alone, since a shard may begin at any other."""
    starts, (wanted, unread) = footer.starts, _columns_to_read(footer.schema, options)
    read_bytes = _REMOTE_READ_BYTES if isinstance(file, pa.PythonFile) else _READ_BYTES

    def slices(index: int) -> Iterator[Slice]:
        parquet = pq.ParquetFile(file, metadata=footer.metadata, buffer_size=read_bytes, **_PARQUET_PAGES)
        row, stop, size = starts[index], starts[index + 1], footer.sizes[index]
        count, row_fraction = stop - row, size / max(footer.total_bytes, 1) / max(stop - row, 1)
        span = hashed.span(*footer.bytes_of(index)) if hashed and count and row >= rows.start else None
        step = min(count * options.cut_rule.piece_bytes // max(size, 1) + 1, _MAX_ROWS_PER_DECODE)
        try:
            for batch in parquet.iter_batches(step, [index], wanted, use_threads=False):
                for each in _slices_of(batch, row, len(batch) * row_fraction, options):
                    yield each._replace(unread=unread, span=span)
                    span = None
                row += len(batch)
            problem = "a row group has fewer rows than the file's index says"
        except MemoryError:
            raise
        except (pa.ArrowException, OSError) as error:
            if passing_cause(error):
                raise
            problem = str(error).partition("\n")[0].rstrip(". ")
        if row < stop:
            damage = f"rows {row + 1:,} to {stop:,} are lost ({problem})"
            yield Slice(range(row, stop), (stop - row) * row_fraction, pa.py_buffer(b""), damage=damage, span=span)

    for index in range(bisect_right(starts, rows.start) - 1, min(bisect_left(starts, rows.stop), len(footer.sizes))):
        yield slices(index), footer.sizes[index]


def frame_slices(frame: object, options: InputOptions) -> Iterator[Slice]:
    """Yield the slices of a table in memory, such as one of pandas, Polars or Arrow."""
    try:
        table = frame if hasattr(frame, "schema") else _from_pandas(frame, options)
        yield from _slices_of_batches(zip(pa.RecordBatchReader.from_stream(table), repeat(0)), options)
    except (pa.ArrowException, ValueError, OverflowError, Malformed) as error:
        why = printable("; ".join(map(str, error.args)), 300)
        raise UsageError(f"Cannot read the table: {why}. Leave that column out, or pass its rows as dicts.") from None


def _from_pandas(frame: Any, options: InputOptions) -> pa.Table:
    """Convert a DataFrame. A column of mixed objects is no obstacle unless it is read."""
    try:
        return pa.table(frame)
    except (pa.ArrowException, OverflowError):
        read, _ = _columns_to_read(pa.schema((str(name), pa.null()) for name in frame.columns), options)
        unread = [name for name, kind in frame.dtypes.items() if kind.kind == "O" and str(name) not in read]
        return pa.table(frame.astype(dict.fromkeys(unread, str)))  # kept, to be listed as unread


def _slices_of_batches(batches: Iterable[tuple[pa.RecordBatch, float]], options: InputOptions) -> Iterator[Slice]:
    """Slice batches, each of which comes with its fraction of the file."""
    row = 0
    for batch, fraction in batches:
        batch.validate()
        wanted, unread = _columns_to_read(batch.schema, options)
        yield from (each._replace(unread=unread) for each in _slices_of(batch.select(wanted), row, fraction, options))
        row += len(batch)


def _slices_of(batch: pa.RecordBatch, row: int, fraction: float, options: InputOptions) -> Iterator[Slice]:
    measured, row_fraction = _columns_with(batch.schema, options.columns), fraction / max(len(batch), 1)
    for whole in _unshared_parts(batch):
        size = sum(whole.column(name).nbytes for name in measured)
        step = max(1, len(whole) // max(1, round(size / options.cut_rule.piece_bytes)))
        for part in (whole.slice(start, step) for start in range(0, len(whole), step)):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, part.schema) as writer:
                writer.write_batch(part)
            yield Slice(range(row, row + len(part)), row_fraction * len(part), sink.getvalue())
            row += len(part)


def _arrow_streams(file: BinaryIO) -> Iterator[tuple[pa.RecordBatch, float]]:
    """Yield the batches of every stream. Arrow alone stops silently after the first, or at a cut between batches."""
    file_bytes, position = file.seek(0, io.SEEK_END), file.seek(0)
    while file.tell() < file_bytes:
        for batch in pa.ipc.open_stream(file, options=_ONE_THREAD):
            fraction, position = (file.tell() - position) / file_bytes, file.tell()
            yield batch, fraction
        file.seek(-len(_END_OF_STREAM), io.SEEK_CUR)
        if file.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise Malformed("its Arrow stream has no end-of-stream marker, so it is cut short")


def _columns_to_read(schema: pa.Schema, options: InputOptions) -> tuple[list[str], tuple[str, ...]]:
    """Return the columns to read, and the others."""
    if key := options.records_key:
        if not hasattr(type_at(schema, key, into_lists=False), "value_field"):
            names = printable(", ".join(schema.names), 200)
            raise Malformed(f"it has no list under the --records-key {key!r}. It has: {names}")
        wanted = _holders(schema, key)
    else:
        # For a key that nothing gives, all columns are read, so that a message can list them.
        given = {*options.folder_keys, *options.columns}
        asked = (_holders(schema, key) or ([] if key in given else schema.names) for key in options.asked_keys)
        wanted = list(dict.fromkeys(chain(_columns_with(schema, options.columns), *asked)))
    return wanted, tuple(name for name in schema.names if name not in wanted)


def _columns_with(schema: pa.Schema, keys: Sequence[str]) -> list[str]:
    """Return the columns that hold these keys; or all, if the first is missing, so that the error can list them."""
    if not (keys and _holders(schema, keys[0])):
        return schema.names
    return list(dict.fromkeys(name for key in keys for name in _holders(schema, key)))


def _holders(schema: pa.Schema, key: str) -> list[str]:
    return [name for name in schema.names if name in (key, key.partition(".")[0])]


def _unshared_parts(batch: pa.RecordBatch) -> Iterable[pa.RecordBatch]:
    """Return the batch without views or dictionaries, a slice of which would keep all of its table's data."""
    unshared, step = retyped_schema(batch.schema, _unshared), _MAX_ROWS_PER_DECODE
    if unshared.equals(batch.schema):
        return [batch]
    batch = batch.cast(retyped_schema(batch.schema, _with_plain_values))  # Arrow cannot look up a view
    return (batch.slice(start, step).cast(unshared) for start in range(0, len(batch), step))


def _unshared(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        values = retyped(kind.value_type, _unshared)
        return pa.large_string() if values == pa.string() else values
    return _WITHOUT_VIEWS.get(kind.id, kind)


def _with_plain_values(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _unshared(kind.value_type), kind.ordered)
    return kind
