"""Which columns of a table are read, and what a user should know about the others."""

from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa

from tokenmill.core.phrases import printable
from tokenmill.workers.inputs.formats.arrow_types import may_hold_text
from tokenmill.workers.inputs.input_options import InputOptions
from tokenmill.workers.inputs.texts import MIN_UNREAD_CHARS

_COLUMN_OVERHEAD_BYTES = 400  # a page's header holds the least and the greatest value


def columns_to_read(schema: pa.Schema, options: InputOptions) -> tuple[list[str], tuple[str, ...]]:
    """Return the columns to read, and what the user should know about that choice."""
    wanted = columns_with(schema, options.columns)
    asked = [
        name for key in options.asked_keys for name in _holders(schema, key) or _all_unless_given(schema, key, options)
    ]
    wanted = list(dict.fromkeys([*wanted, *asked]))
    if not options.reports_columns:
        return wanted, ()
    missing = [key for key in options.columns if not (_holders(schema, key) or key in options.folder_keys)]
    notes = [f"Warning: COLUMNS names {key!r}, but a table has only {_names(schema.names)}." for key in missing]
    unread = [name for name in schema.names if name not in wanted]
    if unread:
        notes.append(f"Not reading {_names(unread)}, which COLUMNS leaves out.")
    return wanted, tuple(notes)


def column_notices(
    schema: pa.Schema,
    rows: int,
    options: InputOptions,
    measure: Callable[[], Mapping[str, int]],
    is_text: Callable[[str], bool],
) -> tuple[tuple[str, str], ...]:
    """Return a notice for each expected column that is absent, and each of text that outweighs those that are read."""
    if options.expected_keys is None:
        return ()
    absent = [key for key in options.expected_keys if not (_holders(schema, key) or key in options.folder_keys)]
    notices = [(f"absent:{key}", _names(schema.names)) for key in absent]
    read = {name for key in [*options.columns, *options.asked_keys] for name in _holders(schema, key)}
    if unread := [field.name for field in schema if field.name not in read and may_hold_text(field.type)]:
        sizes = measure()
        limit = max(sum(sizes[name] for name in read), rows * MIN_UNREAD_CHARS) + _COLUMN_OVERHEAD_BYTES
        notices += [(f"unread:{name}", "") for name in unread if rows and sizes[name] > limit and is_text(name)]
    return tuple(notices)


def columns_with(schema: pa.Schema, keys: Sequence[str]) -> list[str]:
    """Return the columns that hold these keys; or all, if the first is missing, so that the error can list them."""
    if not (keys and _holders(schema, keys[0])):
        return schema.names
    return list(dict.fromkeys(name for key in keys for name in _holders(schema, key)))


def _all_unless_given(schema: pa.Schema, key: str, options: InputOptions) -> list[str]:
    """Return the columns to read for a key that the table lacks, so that a message can list them."""
    return [] if key in options.folder_keys or key in options.columns else schema.names


def _holders(schema: pa.Schema, key: str) -> list[str]:
    return [name for name in schema.names if name in (key, key.partition(".")[0])]


def _names(columns: list[str]) -> str:
    return printable(", ".join(columns), 200)
