"""What a dataset's folders say about its rows: their splits, and the columns of a partitioned table."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import unquote

from tokenmill.core.phrases import counted, printable
from tokenmill.workers.inputs.input_file import InputFile

_SPLIT = re.compile(r"(?<![^/_.=-])(train|test|validation|valid|val|dev|eval)(?![^/_.-])")
_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)/")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def describe_layout(argument: str, files: Sequence[InputFile], skipped: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each way in which the files of one folder or glob may hold rows that are not wanted."""
    splits = _splits(files, skipped)
    if len(splits) > 1:
        listing = ", ".join(f"{printable(split)} ({counted(count, 'file')})" for split, count in splits.items())
        yield (
            f"Warning: {printable(argument)} has the splits {listing}, and they all go into one store. "
            "Name one split as the input, or --exclude the others."
        )
    if log := next((path for path in skipped if "/_delta_log" in path), None):
        yield (
            f"Warning: {printable(log.partition('/_delta_log')[0])} is a Delta table. All its files are read, also "
            "any that it has replaced. Vacuum it first, or list the current ones with --files-from."
        )


def _splits(files: Sequence[InputFile], skipped: Mapping[str, str]) -> Counter[str]:
    """Count the files of each split: of a saved `DatasetDict`, or of a training set and what is held out from it."""
    for home in (path.removesuffix("dataset_dict.json") for path in skipped if path.endswith("/dataset_dict.json")):
        saved = Counter(file.path[len(home) :].partition("/")[0] for file in files if file.path.startswith(home))
        if len(saved) > 1:
            return saved
    named = Counter(match[1] for file in files if (match := _SPLIT.search(file.name)))
    return named if "train" in named else Counter()


def partition_columns(path: str) -> dict[str, str | None]:
    """Return the columns that Hive and Spark write as folders, as in `lang=en/part-0.parquet`."""
    pairs = _PARTITION.findall(os.path.normpath(path)) if "=" in path else []
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}
