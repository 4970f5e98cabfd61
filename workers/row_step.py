"""What the pipeline itself takes from a row: whether it meets `--where`, its id, and its `--source-name`."""

import os
from collections.abc import Callable, Iterable
from decimal import Decimal
from numbers import Integral
from uuid import UUID

from tokenmill.core.errors import BadRow
from tokenmill.core.phrases import printable
from tokenmill.workers.filters.where import Comparison
from tokenmill.workers.inputs.file_reading import stem_of
from tokenmill.workers.inputs.formats.lines import JSON
from tokenmill.workers.inputs.formats.row_format import BLANK, Row, RowFormat
from tokenmill.workers.outcomes import Dropped, Outcome, Verdict, as_text, describe, lookup, required, source_of
from tokenmill.workers.rule import Rule

_DROPPED = Dropped("where")


class RowStep:
    """Stands before the rule for one piece. `outcomes` is the list that the worker fills, so its length is the row."""

    def __init__(self, rule: Rule, comparisons: list[Comparison], format: RowFormat, outcomes: list[Verdict]) -> None:
        self.row_ids: dict[int, bytes] = {}
        self._rule, self._comparisons, self._format, self._outcomes = rule, comparisons, format, outcomes

    def before(self, apply: Callable[[Row], Outcome]) -> Callable[[Row], Outcome]:
        """Return `apply` with this step before it. The usual row costs no call in Python."""
        tests = [(each.key, each.plain_types, each.test, each) for each in self._comparisons]
        id_key, source_key = self._rule.settings.id_key, self._rule.settings.source_key
        row_ids, outcomes, holds = self.row_ids, self._outcomes, self._holds

        def step(row: Row) -> Outcome:
            record = row if type(row) is dict else keys_of(self._rule, self._format, row)
            for key, plain_types, test, comparison in tests:
                value = record.get(key)
                if not (test(value) if type(value) in plain_types else holds(comparison, record)):
                    return Dropped("where", source_of(record, source_key)) if source_key else _DROPPED
            if id_key:
                value = record.get(id_key)
                row_ids[len(outcomes)] = (value if type(value) is str and value else _id_in(record, id_key)).encode()
            return apply(row)

        return step

    def _holds(self, comparison: Comparison, record: dict[str, Row]) -> bool:
        value = lookup(record, comparison.key)
        return value is not None and comparison.holds_for(value, self._format.is_untyped(comparison.key))


def keys_of(rule: Rule, format: RowFormat, parsed: Row) -> dict[str, Row]:
    """Return the keys of a row that the rule does not take as a dict. Bare text has only those of its folders."""
    row = rule.row_behind(parsed)
    if isinstance(row, str) and not rule.input_options.json and row.lstrip().startswith("{"):
        row = JSON.parse(row.encode())  # for a reader that parses its lines itself
    return {**format.folder_columns, **(row if hasattr(row, "keys") else {})}


def absent_keys(rule: Rule, format: RowFormat, records: Iterable[dict[str, Row]]) -> tuple[tuple[str, str], ...]:
    """Return a notice for each key that is asked for and that no row of a piece has. Mostly, the first has all."""
    columns_apply = format.is_table or not rule.input_options.has_own_columns
    absent = [(kind, key) for kind, key in rule.sought_keys if kind != "absent" or columns_apply]
    first: dict[str, Row] | None = None
    for record in records if absent else ():
        first = record if first is None else first
        # Bare text has no keys, and the corpus that takes it looks for none.
        absent = [
            (kind, key) for kind, key in absent if lookup(record, key, BLANK) is BLANK and (record or kind == "where")
        ]
        if not absent:
            break
    keys = printable(", ".join(map(str, first or ())), 200) or "no key"
    return () if first is None else tuple((f"{kind}:{key}", keys) for kind, key in absent)


def _id_in(record: dict[str, Row], key: str) -> str:
    value = required(record, key, "Check --id-key.")
    if value is None or (isinstance(value, str | bytes) and not value):
        raise BadRow("missing_key", f"its id, {key!r}, is empty.")
    if isinstance(value, str | bytes):
        return as_text(value, key)
    if isinstance(value, Integral | UUID | Decimal) and not isinstance(value, bool):
        return str(value)
    kind = "a fraction" if isinstance(value, float) else describe(value)
    raise BadRow("wrong_type", f"its {key!r} is {kind}. Point --id-key at a string or an integer.")


def source_named(pattern: str, path: str, member: str | None) -> str:
    """Fill in `{file}` and `{folder}`. An archive stands for a folder, and a name is taken without its extensions."""
    if "{" not in pattern:
        return pattern
    folder, file = os.path.split(os.path.normpath(f"{stem_of(path)}/{member}" if member else path))
    return pattern.format(folder=os.path.basename(folder), file=stem_of(file))
