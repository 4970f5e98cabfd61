"""Finds what a run may have got wrong without failing: a flag that matched nothing, or text left unread.

A few rows of each piece are looked at, and all of them only if those few are suspect.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tokenmill.core.counts import FileCounts, Notice, Notices, Statistics
from tokenmill.core.errors import BadRow
from tokenmill.core.options import flag_of
from tokenmill.core.phrases import counted, printable
from tokenmill.core.settings import Settings
from tokenmill.workers.inputs.formats.row_format import BLANK, Row, RowFormat
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.input_options import InputOptions
from tokenmill.workers.inputs.layouts import describe_splits
from tokenmill.workers.inputs.skipping import SkipRule, excluded_members
from tokenmill.workers.inputs.texts import MIN_UNREAD_CHARS, may_be_prose, strings_in
from tokenmill.workers.outcomes import Kept, RowNotice, Verdict

Files = Sequence[tuple[str, FileCounts]]  # each input's path, and what it gave

_MIN_UNREAD_SHARE = 0.01  # of all rows; below it, a long string beside a short text is taken for metadata
_MIN_FILE_ROWS = 10  # fewer may lack a key by chance
_MAX_UNREAD_KEYS = 10
_MAX_NOTICES_OF_RULE = 20  # rows may have any number of keys
_ASKERS = {"absent": "the corpus reads", "where": "--where compares"}

_PROBED_ROWS = 6


class _Finding(NamedTuple):
    """A notice about one file. `is_of_all` says that it holds for every row of the file that is not bad."""

    path: str
    notice: Notice
    is_of_all: bool


def notices_of_rule(outcomes: Sequence[Verdict]) -> Notices:
    """Count the rows of a piece about which the rule has said each thing."""
    rows = defaultdict[RowNotice, list[int]](list)
    for number, outcome in enumerate(outcomes, 1):
        if type(outcome) is Kept and outcome.notices:
            for notice in dict.fromkeys(outcome.notices):
                rows[notice].append(number)
    return {
        f"{'always' if notice.only_if_always else 'rule'}:{notice.problem}": Notice(len(own), own[0], notice.cure)
        for notice, own in sorted(rows.items(), key=lambda item: -len(item[1]))[:_MAX_NOTICES_OF_RULE]
    }


def describe_oversights(settings: Settings, inputs: Inputs, statistics: Statistics, files: Files) -> list[str]:
    """Return all the warnings of a run, other than those about bad rows and damaged files."""
    return [*describe_inputs(inputs, files), *_unused_flags(settings, inputs, statistics), *describe_notices(files)]


def describe_inputs(inputs: Inputs, files: Files = ()) -> list[str]:
    """Return the warnings about the choice of inputs. A pattern may match a member of one of `files`."""
    unmatched = [pattern for pattern, has_matched in inputs.exclude.items() if not has_matched]
    for path, counts in files if unmatched else ():
        for member in excluded_members(counts):
            matching = SkipRule(unmatched).matching_patterns(f"{path}/{member}", member)
            unmatched = [pattern for pattern in unmatched if pattern not in matching]
    return [*inputs.warnings, *(f"Warning: --exclude {pattern!r} matches nothing." for pattern in unmatched)]


def _unused_flags(settings: Settings, inputs: Inputs, statistics: Statistics) -> Iterator[str]:
    if not inputs.shard_range:  # one shard may well lack a source
        for source in sorted(settings.sample.keys() - statistics.rows_by_source.keys()):
            yield f"Warning: --sample names the source {source!r}, which no row has."
    if settings.source_key and statistics.sources.keys() == {"unknown"}:
        yield f"Warning: no row has the --source-key {settings.source_key!r}."


def describe_notices(files: Files) -> list[str]:
    """Return a warning for each kind of notice that is more than a corpus's usual unevenness."""
    findings = defaultdict[str, list[_Finding]](list)
    for path, counts in files:
        for name, notice in counts.notices.items():
            if notice.rows:
                findings[name].append(_Finding(path, notice, notice.rows >= counts.rows.judged_count))
    all_rows = sum(counts.rows.judged_count for _, counts in files) if findings else 0
    warnings, unread, splits, of_rule = [], [], {}, Counter[str]()
    for name, found in sorted(findings.items()):
        kind, _, subject = name.partition(":")
        rows = sum(each.notice.rows for each in found)
        # A whole file may be of another shape than the corpus expects, however small it is among the others.
        whole = [each for each in found if each.is_of_all and (each.notice.rows >= _MIN_FILE_ROWS or rows >= all_rows)]
        if kind == "split":
            splits[subject] = counted(rows, "row")
        elif kind == "ignored" and rows >= all_rows:
            warnings.append(f"Warning: {flag_of(subject)} means nothing for the format of {_place(found[0])}.")
        elif kind in _ASKERS and whole:
            where = "" if rows >= all_rows else f" of {counted(len(whole), 'file')}"
            warnings.append(
                f"Warning: no row{where} has the key {subject!r}, which {_ASKERS[kind]}. "
                f"The first, in {_place(whole[0])}, has: {whole[0].notice.detail}."
            )
        elif kind == "rule" or (kind == "always" and rows >= sum(counts.rows.kept for _, counts in files)):
            place, cure = _place(found[0]), found[0].notice.detail
            of_rule[printable(f"Warning: {subject}, in {counted(rows, 'row')}. The first is in {place}. {cure}")] = rows
        elif kind == "unread" and (whole or rows >= all_rows * _MIN_UNREAD_SHARE):
            unread.append(
                f"Warning: the key {printable(subject, 80)!r} has more text than was read, "
                f"in {counted(rows, 'row')} or more. The first that was seen is in {_place(found[0])}. "
                "Check --corpus and --text-key."
            )
    if "train" in splits and len(splits) > 1:  # among the members of archives
        warnings.append(describe_splits(splits))
    warnings += [warning for warning, _ in of_rule.most_common(_MAX_NOTICES_OF_RULE)]
    return warnings + unread[:_MAX_UNREAD_KEYS]


def _place(finding: _Finding) -> str:
    notice = finding.notice
    within = f", member {notice.member}" if notice.member else f", row {notice.first_row}" * (notice.first_row > 1)
    return printable(finding.path + within)


def notices_about(
    rows: Sequence[Row], outcomes: Sequence[Verdict], format: RowFormat, options: InputOptions
) -> Notices:
    """Return the notices about a piece's unparsed rows, given their outcomes."""
    if options.expected_keys is None or not outcomes or type(rows[0]) is str:
        return {}
    expected = () if format.is_table else options.expected_keys  # a table's absent columns are known from its schema

    def findings(numbers: Iterable[int]) -> Iterator[tuple[int, Row, list[str]]]:
        for number in numbers:
            outcome = outcomes[number]
            if outcome is BLANK or isinstance(outcome, BadRow):
                continue
            try:
                row = None if not expected and _is_mostly_read(rows[number], outcome) else format.parse(rows[number])
            except BadRow:  # GLM's hooks find that out later
                continue
            yield (
                number,
                row,
                [*_absent(row, expected), *_unread(row, [*options.columns, *options.asked_keys])]
                if type(row) is dict
                else [],
            )

    probed = list(findings(range(0, len(outcomes), len(outcomes) // _PROBED_ROWS + 1))) or list(
        findings(range(len(outcomes)))
    )
    hits = Counter(name for _, _, names in probed for name in names)
    suspect = {
        name for name, count in hits.items() if count >= min(len(probed), 2 if "unread:" in name else _PROBED_ROWS)
    }
    notices: Notices = {}
    for number, row, names in findings(range(len(outcomes))) if suspect else ():
        for name in suspect.intersection(names):
            first = notices.get(name) or Notice(0, number + 1, printable(", ".join(map(str, row)), 200))
            notices[name] = replace(first, rows=first.rows + 1)
    return dict(sorted(notices.items()))


def _is_mostly_read(row: Row, outcome: Verdict) -> bool:
    """Tell, without parsing a row again, that nothing else in it can outweigh its text."""
    return type(outcome) is str and type(row) is bytes and 2 * len(outcome) > len(row)


def _absent(row: dict[str, Row], keys: Sequence[str]) -> Iterator[str]:
    for key in keys:
        value: Row = row
        for step in [key] if key in row else key.split("."):
            value = value.get(step, BLANK) if isinstance(value, dict) else BLANK
        if value is BLANK:
            yield f"absent:{key}"


def _unread(row: dict[str, Row], read: Sequence[str]) -> Iterator[str]:
    values = dict(_flattened(row, read))
    read_chars = sum(len(text) for key in read for text in strings_in(values.get(key)))
    for key, value in values.items():
        if key not in read and _chars_of_text(value, read) > max(read_chars, MIN_UNREAD_CHARS):
            yield f"unread:{key}"


def _flattened(row: dict[str, Row], read: Sequence[str], prefix: str = "") -> Iterator[tuple[str, Row]]:
    """Yield the row's keys and values. An object of which only a part is read is taken apart."""
    for name, value in row.items():
        if isinstance(value, dict) and any(key.startswith(f"{prefix}{name}.") for key in read):
            yield from _flattened(value, read, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _chars_of_text(value: Row, read: Sequence[str]) -> int:
    """Count the characters of long strings; or of all, in a list of strings or of rows like those of the corpus."""
    first = value[0] if isinstance(value, list) and value else None
    is_list_of_texts = (isinstance(first, str) and " " in first) or (isinstance(first, dict) and read[0] in first)
    min_chars = 0 if is_list_of_texts else MIN_UNREAD_CHARS
    return sum(len(text) for text in strings_in(value) if len(text) > min_chars and may_be_prose(text))
