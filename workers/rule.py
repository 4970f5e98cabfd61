"""A rule: what the pipeline knows of a corpus. It says, for one row, which samples that gives or why it gives none."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tokenmill.core.settings import Settings
from tokenmill.workers.filters.filter import Filter
from tokenmill.workers.inputs.formats.row_format import RECORDS, Row, RowFormat
from tokenmill.workers.inputs.input_file import InputOptions
from tokenmill.workers.outcomes import Outcome


@dataclass(slots=True)
class Context:
    """Where the rows at hand come from. `seed` is the same for a piece whichever worker or shard gets it."""

    file_name: str = ""
    format: RowFormat = RECORDS
    seed: int = 0
    asked_keys: Sequence[str] = ()
    # What the rule has to add to the summary: keys that it has not read, and for each remark the number of rows.
    unread: set[str] = field(default_factory=set)
    remarks: Counter[str] = field(default_factory=Counter)


class Rule:
    """Turns rows into samples. A worker calls `begin`, then `apply` for each row of a piece, and then `end`.

    `settings.corpus` is the source of the rows that name none, and `settings.dtype` is how samples are stored.
    """

    # An ordered rule's outcomes are provisional: the consumer passes each to `finish`, in input order.
    is_ordered = False
    max_batches_in_flight = sys.maxsize
    # If the rule takes a row's non-empty string under this key as its text, as it is, and `--source-key` as its source,
    # then the worker need not ask it about such a row.
    text_key: str | None = None
    remark = ""  # for the summary, about what the rule does to text

    def __init__(
        self, settings: Settings, tokenizer: object, input_options: InputOptions, filters: Sequence[Filter]
    ) -> None:
        self.settings, self.input_options, self.filters = settings, input_options, filters
        self.tokenizer = tokenizer  # None if the text itself is stored
        self.prepare_text: Callable[[str], str] | None = None  # applied before encoding, and not to what is hashed
        # The keys that some row must have, each with the kind of notice for rows that lack it.
        self.sought_keys = [("where", each.key) for each in settings.row_conditions]
        self.sought_keys += [("column", key) for key in [*settings.column.values(), *settings.row_columns]]
        self.sought_keys += [("absent", key) for key in input_options.expected_keys]

    def setup(self) -> None:
        """Get ready in a new worker."""

    def begin(self, context: Context) -> Callable[[Row], Row]:
        """Start on a piece, and return the function that parses its rows."""
        return context.format.parse

    def row_behind(self, parsed: Row) -> Row:
        """Return the row as its format parses it, given what this rule's own parser made of it."""
        return parsed

    def apply(self, row: Row) -> Outcome:
        """Return what becomes of a row. An exception makes the row bad."""
        raise NotImplementedError

    def end(self) -> None:
        """Finish a piece."""

    def finish(self, provisional: Row) -> Outcome:
        """Settle an ordered rule's outcome, in the consumer."""
        raise NotImplementedError

    def close(self) -> None:
        """Conclude in the consumer, after the last row."""
