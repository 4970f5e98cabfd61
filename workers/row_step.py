"""What the pipeline itself takes from a row: whether it meets `--where`, its id, and its `--source-name`."""

import os
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from numbers import Integral
from uuid import UUID

from tokenmill.core.counts import Notice, Notices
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
        self._absences = Counter[str]()
        self._first_absence: dict[str, tuple[int, str]] = {}

    def before(self, apply: Callable[[Row], Outcome]) -> Callable[[Row], Outcome]:
        """Return `apply` with this step before it. The usual row costs no call in Python."""
        tests = [(each.key, each.plain_types, each.test, each) for each in self._comparisons]
        id_key, source_key = self._rule.settings.id_key, self._rule.settings.source_key
        row_ids, outcomes, holds = self.row_ids, self._outcomes, self._holds

        def step(row: Row) -> Outcome:
            record = row if type(row) is dict else self._record_of(row)
            for key, plain_types, test, comparison in tests:
                value = record.get(key)
                if not (test(value) if type(value) in plain_types else holds(comparison, record)):
                    return Dropped("where", source_of(record, source_key)) if source_key else _DROPPED
            if id_key:
                value = record.get(id_key)
                row_ids[len(outcomes)] = (value if type(value) is str and value else _id_in(record, id_key)).encode()
            return apply(row)

        return step

    @property
    def notices(self) -> Notices:
        """For each key of a condition that some rows lack, how many those are."""
        return {f"where:{key}": Notice(rows, *self._first_absence[key]) for key, rows in self._absences.items()}

    def _holds(self, comparison: Comparison, record: dict[str, Row]) -> bool:
        key = comparison.key
        value = lookup(record, key, BLANK)
        if value is not BLANK:
            return comparison.holds_for(value, self._format.is_untyped(key))
        self._absences[key] += 1
        if key not in self._first_absence:
            self._first_absence[key] = len(self._outcomes) + 1, printable(", ".join(map(str, record)), 200)
        return False

    def _record_of(self, row: Row) -> dict[str, Row]:
        """Return the keys of a row that the rule does not take as a dict. Bare text has only those of its folders."""
        row = self._rule.row_behind(row)
        if isinstance(row, str) and not self._rule.input_options.json and row.lstrip().startswith("{"):
            row = JSON.parse(row.encode())  # for a reader that parses its lines itself
        return {**self._format.folder_columns, **(row if hasattr(row, "keys") else {})}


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
