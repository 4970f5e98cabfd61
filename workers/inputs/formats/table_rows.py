"""How a slice of a table becomes rows of Python values, or columns."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from jiter import from_json

from tokenmill.core.columns import UTF8, Column
from tokenmill.workers.inputs.formats.row_format import Row, RowFormat, Unreadable
from tokenmill.workers.inputs.input_file import InputOptions
from tokenmill.workers.kernel import Scan

_NARROW_FLOATS = {pa.float16(): "float16", pa.float32(): "float32"}
_OFFSET_TYPES = {pa.string(): np.int32, pa.large_string(): np.int64}
_IS_BINARY = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view, pa.types.is_fixed_size_binary)
Converter = Callable[[Any], Any]
Retyping = Callable[[pa.DataType], pa.DataType]


def type_at(schema: pa.Schema, key: str, into_lists: bool = True) -> pa.DataType | None:
    """Return the type of a key's values. Dots in the key may lead into structs, maps and lists."""
    kind = pa.struct(schema)
    for step in [key] if key in schema.names else key.split("."):
        if pa.types.is_map(kind):
            kind = kind.item_type
        elif into_lists and hasattr(kind, "value_field") and step.isdecimal():
            kind = kind.value_type
        elif pa.types.is_struct(kind) and (index := kind.get_field_index(step)) >= 0:
            kind = kind.field(index).type
        else:
            return None
    return kind


def _batch_in(data: bytes) -> pa.RecordBatch:
    """Read a slice, with its times cut to what Python's types hold. Nanoseconds can be read only with pandas."""
    batch = pa.ipc.open_stream(data).read_next_batch()
    schema = retyped_schema(batch.schema, _without_nanoseconds)
    return batch if schema.equals(batch.schema) else batch.cast(schema, safe=False)


def _without_nanoseconds(kind: pa.DataType) -> pa.DataType:
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")


@lru_cache(maxsize=16)
def retyped_schema(schema: pa.Schema, change: Retyping) -> pa.Schema:
    return pa.schema(retyped(pa.struct(schema), change))


def retyped(kind: pa.DataType, change: Retyping) -> pa.DataType:
    """Return the type with `change` made to each of the types in it that are no struct, map or list."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(retyped(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), getattr(kind, "list_size", -1))
    return change(kind)


@lru_cache(maxsize=16)
def _row_converter(schema: pa.Schema, decodes_bytes: bool) -> Converter | None:
    """Return what parses the JSON cells of a row from `to_pylist`, and decodes its bytes; or None if it has neither."""
    return _converter(pa.struct(schema), decodes_bytes)


def _converter(kind: pa.DataType, decodes_bytes: bool) -> Converter | None:
    if isinstance(kind, pa.JsonType):
        return lambda text: text and from_json(text.encode())
    if any(test(kind) for test in _IS_BINARY):
        return _decoded if decodes_bytes else None
    if pa.types.is_struct(kind):
        inner = {field.name: convert for field in kind if (convert := _converter(field.type, decodes_bytes))}
        return (lambda row: row and row | {name: inner[name](row[name]) for name in inner}) if inner else None
    if pa.types.is_map(kind):
        value = _converter(kind.item_type, decodes_bytes)
        return value and (lambda pairs: pairs and {key: value(each) for key, each in pairs.items()})
    element = _converter(kind.value_field.type, decodes_bytes) if hasattr(kind, "value_field") else None
    return element and (lambda elements: elements and list(map(element, elements)))


def _decoded(data: bytes | None) -> str | bytes | None:
    """Return the text that the bytes are. Others stay bytes, since the corpus may have no use for them."""
    with suppress(UnicodeDecodeError):
        return None if data is None else data.decode()
    return data


class Table(RowFormat):
    """A slice of a Parquet or Arrow file, in Arrow's stream format. A built-in corpus takes its bytes for text."""

    is_table = True

    def __init__(self, options: InputOptions) -> None:
        self.decodes_bytes, self.records_key = options.is_built_in, options.records_key

    def narrow_float(self, content: object, key: str) -> str | None:
        schema = pa.ipc.open_stream(content).schema
        if self.records_key:
            record = type_at(schema, self.records_key).value_type  # type: ignore[union-attr]
            schema = pa.schema(record if pa.types.is_struct(record) else [])
        kind: Any = type_at(schema, key)
        while hasattr(kind, "value_field"):  # a list's items are compared
            kind = kind.value_type
        return _NARROW_FLOATS.get(kind)

    def split(self, data: bytes, max_row_bytes: int) -> list[Row]:
        rows, key = self._rows_of(data, max_row_bytes), self.records_key
        return [each for row in rows for each in _list_at(row, key)] if key else rows

    def scan(self, data: bytes, text_key: str, other_keys: Sequence[str]) -> Scan | None:
        batch = _batch_in(data)
        names = batch.schema.names
        is_plain = len(set(names)) == len(names) and not _row_converter(batch.schema, self.decodes_bytes)
        if self.records_key or text_key not in names or not is_plain:
            return None
        with suppress(ValueError, OverflowError):  # some row is bad, and `split` will find which
            texts = _as_column(batch[text_key])
            others = (name for name in names if name != text_key or name in other_keys)
            cells = {name: batch[name].to_pylist(maps_as_pydicts="lossy") for name in others}
            return Scan(texts, {key: _values_at(cells, key, len(batch)) for key in other_keys}, names)
        return None

    def _rows_of(self, data: bytes, max_row_bytes: int) -> list[Row]:
        batch = _batch_in(data)
        convert = _row_converter(batch.schema, self.decodes_bytes)
        if len(data) <= max_row_bytes:
            with suppress(ValueError, OverflowError):  # one row's fault, which must not cost the others
                rows = batch.to_pylist(maps_as_pydicts="lossy")
                return list(map(convert, rows)) if convert else rows
        return [_table_row(batch.slice(index, 1), convert, max_row_bytes) for index in range(len(batch))]


def _as_column(strings: pa.Array) -> Column:
    """Return Arrow's own buffers, in which a null is empty. Raise ValueError if they do not hold such UTF-8."""
    if strings.type not in _OFFSET_TYPES or not len(strings):
        raise ValueError("not strings")
    strings.validate(full=True)
    validity, offsets, data = strings.buffers()
    rows = slice(strings.offset, strings.offset + len(strings))
    bounds = np.frombuffer(offsets, _OFFSET_TYPES[strings.type], rows.stop + 1)[rows.start :].astype(np.int64)
    lengths = np.diff(bounds)
    if strings.null_count:
        is_valid = np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")[rows]
        if lengths[is_valid == 0].any():
            raise ValueError("a null that has bytes")
    return Column(np.frombuffer(data, UTF8)[bounds[0] : bounds[-1]], lengths)


def _values_at(cells: dict[str, list[Any]], key: str, count: int) -> list[Any]:
    first, *steps = [key] if key in cells else key.split(".")
    values = cells.get(first, [None] * count)
    for step in steps:
        values = [value.get(step) if type(value) is dict else None for value in values]
    return values


def _list_at(row: Row, key: str) -> list[Row]:
    if isinstance(row, Unreadable):
        return [row]
    for step in [key] if key in row else key.split("."):
        row = row and row.get(step)
    return row or []


def _table_row(batch: pa.RecordBatch, convert: Converter | None, max_row_bytes: int) -> Row:
    if batch.nbytes > max_row_bytes:
        return Unreadable.too_large(batch.to_string().encode(errors="replace"), max_row_bytes)
    try:
        (row,) = batch.to_pylist(maps_as_pydicts="lossy")
    except UnicodeDecodeError as error:
        return Unreadable("invalid_utf8", "one of its strings is not UTF-8.", error.object)
    except (ValueError, OverflowError) as error:
        return Unreadable("wrong_type", f"it has a value that Python cannot hold: {error}", batch.to_string().encode())
    try:
        return convert(row) if convert else row
    except ValueError as error:
        return Unreadable("invalid_json", f"a cell of the type JSON does not parse: {error}.", repr(row).encode())
