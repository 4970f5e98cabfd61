"""What a rule can make of a row."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from tokenmill.core.errors import BadRow
from tokenmill.workers.inputs.formats.row_format import Blank
from tokenmill.workers.tokenizers.ids import IntArray


class Sample(Struct, gc=False):
    """One sample. Its prompt and its text are each either ids, or a string that is encoded with the rest of the batch.

    `source_text` is what the sample says, for its hash and for the filters. If that is unknown, both must be ids.
    """

    prompt: str | IntArray
    text: str | IntArray
    mask: IntArray | None  # run lengths that alternate untrained and trained, in place of a prompt
    source_text: str | None


class RowNotice(NamedTuple):
    """Something that a rule wants said about a row: a clause, and a sentence on what to do about it."""

    problem: str
    cure: str
    only_if_always: bool = False  # it is worth saying only if it holds for every row that is kept


class Kept(Struct, gc=False):
    """A row that gives samples. A bare string is a sample of that text with no prompt."""

    samples: Sequence[str | Sample]
    source: str | None = None
    notices: Sequence[RowNotice] = ()


class Dropped(Struct, gc=False):
    """A row that is left out on purpose."""

    reason: str
    source: str | None = None


# A bare string is a row of one text that names no source. Most rows are, and this spares them an object each.
Outcome = str | Kept | Dropped
# What the worker finds for a line: the rule's outcome, or that the line is bad or blank.
Verdict = Outcome | BadRow | Blank
