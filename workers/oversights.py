"""Warnings about what a run may have got wrong without failing: a flag that matched nothing, or text left unread."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenmill.core.counts import FileCounts, Notice, Notices, Statistics
from tokenmill.core.options import flag_of
from tokenmill.core.phrases import counted, printable
from tokenmill.core.settings import Settings
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.layouts import describe_splits
from tokenmill.workers.inputs.skipping import SkipRule, excluded_members
from tokenmill.workers.outcomes import Kept, RowNotice, Verdict

Files = Sequence[tuple[str, FileCounts]]  # each input's path, and what it gave

_MIN_UNREAD_SHARE = 0.01  # of all rows; below it, a long string beside a short text is taken for metadata
_MIN_FILE_ROWS = 10  # fewer may lack a key by chance
_MAX_UNREAD_KEYS = 10
_MAX_NOTICES_OF_RULE = 20  # rows may have any number of keys
_ASKERS = {"absent": "the corpus reads", "where": "--where compares"}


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
