"""Phrases for messages: users' text made safe for a terminal, counts and lists."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import groupby

_MAX_LISTED_FILES = 20


def printable(text: str, max_chars: int | None = None) -> str:
    """Escape whatever a terminal would act on, and cut the text to `max_chars`."""
    if max_chars is not None and len(text) > max_chars:
        text = text[:max_chars] + "..."
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(lines: list[str]) -> list[str]:
    shown, rest = list(map(printable, lines[:_MAX_LISTED_FILES])), len(lines) - _MAX_LISTED_FILES
    return [*shown, f"... and {rest:,} more in the manifest."] if rest > 0 else shown


def reasons(counts: Mapping[str, int]) -> str:
    """List counts by reason, the largest first."""
    return ", ".join(f"{printable(reason)} {count:,}" for reason, count in Counter(counts).most_common())


def table(rows: Iterable[Sequence[object]], headers: Sequence[str], texts: Container[int] = (0,)) -> str:
    """Lay out a table whose columns are all numbers, apart from `texts`."""
    from tabulate import tabulate

    alignments = ["left" if column in texts else "right" for column in range(len(headers))]
    return tabulate(rows, headers, disable_numparse=True, colalign=alignments)


def bulleted(lines: Iterable[str]) -> str:
    return "".join(f"\n  - {line}" for line in lines)


def ranges(numbers: Iterable[int]) -> str:
    """Write numbers as in `0-3,7`, which is also how Slurm takes them."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def some(names: Sequence[str]) -> str:
    return printable(", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1:,} more")
