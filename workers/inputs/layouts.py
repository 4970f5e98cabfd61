"""What a dataset's folders say about its rows: their splits, and the columns of a partitioned table."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import unquote

from tokenmill.core.phrases import counted, printable
from tokenmill.workers.inputs.input_file import InputFile

COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".lzma", ".lz4")

_SPLIT = re.compile(r"(?<![^/_.=-])(train|test|validation|valid|val|dev|eval)(?![^/_.\d-])")
_SNAPSHOT = re.compile(r"/snapshots/[^/]+/")
_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)/")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def describe_layout(files: Sequence[InputFile], skipped: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each way in which the files may hold rows that are not wanted."""
    paths = [file.path for file in files]
    if len(splits := _splits(paths, skipped)) > 1:
        yield describe_splits({split: counted(count, "file") for split, count in splits.items()})
    known = set(paths)
    if twins := [path for path in paths if path.endswith(COMPRESSED) and path.rpartition(".")[0] in known]:
        yield (
            f"Warning: {counted(len(twins), 'file')} may be read twice, compressed and not. The first is "
            f"{printable(twins[0])}. Leave one kind out with --exclude."
        )
    snapshots = {path[: match.end()] for path in paths if "/snapshots/" in path and (match := _SNAPSHOT.search(path))}
    for cache, count in Counter(each.rpartition("/snapshots/")[0] for each in sorted(snapshots)).items():
        if count > 1 and f"{cache}/blobs" in skipped:
            yield f"Warning: all {count:,} revisions in {printable(cache)}/snapshots are read. Name one as the input."
    if log := next((path for path in skipped if "/_delta_log" in path), None):
        yield (
            f"Warning: {printable(log.partition('/_delta_log')[0])} is a Delta table. All its files are read, also "
            "any that it has replaced. Vacuum it first, or list the current ones with --files-from."
        )


def describe_splits(sizes: Mapping[str, str]) -> str:
    listing = ", ".join(f"{printable(split)} ({size})" for split, size in sizes.items())
    return f"Warning: the input has the splits {listing}, and they all go into one store. --exclude those to hold out."


def split_of(name: str) -> str | None:
    """Return the split that a file's name or folder says it is of."""
    match = _SPLIT.search(name.lower())
    return match[1] if match else None


def _splits(paths: list[str], skipped: Mapping[str, str]) -> Counter[str]:
    """Count the files of each split: of a saved `DatasetDict`, or of a training set and what is held out from it."""
    for home in (path.removesuffix("dataset_dict.json") for path in skipped if path.endswith("/dataset_dict.json")):
        saved = Counter(path[len(home) :].partition("/")[0] for path in paths if path.startswith(home))
        if len(saved) > 1:
            return saved
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071, since they may be URLs
    named = Counter(filter(None, (split_of(path[shared:]) for path in paths)))
    return named if "train" in named else Counter()


def partition_columns(path: str) -> dict[str, str | None]:
    """Return the columns that Hive and Spark write as folders, as in `lang=en/part-0.parquet`."""
    pairs = _PARTITION.findall(os.path.normpath(path)) if "=" in path else []
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}
