"""What the names in a dataset's folders say: which files are no data, their splits, and a partition's columns."""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tokenmill.core.counts import FileCounts
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import printable, some
from tokenmill.core.urls import without_secrets

EXCLUDED = "excluded"

_SCRATCH = "a job's own"
_NOT_DATA = re.compile(
    r"(?P<hidden>\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini)"
    r"|(?P<documentation>(?i:"
    r"(README|LICEN[SC]E|COPYING|NOTICE|CHANGELOG|CITATION)(([._-][\w-]{2,7})?\.(md|txt|rst|cff))?))"
    r"|(?P<checksum>(?i:.*\.(md5|sha\d+|crc)(sum)?(\.txt)?|((md5|sha\d+)(sums?)?|checksums?)(\.txt)?))"
    r"|(?P<metadata>_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|dataset_(infos?|dict)\.json"
    r"|.*\.tokenmill\.json)"
)
_ALWAYS_SCRATCH = ("_temporary", "_spark_metadata", "_delta_log")
_SAVED_BY_DATASETS = re.compile(r"state\.json|cache-\w+\.arrow")
_TELLING = {
    re.compile(r"part-"): "part-",
    re.compile(r"dataset_info\.json|data-\d+-of-\d+\.arrow"): "dataset_info.json",
}

COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".lzma", ".lz4")

_SPLIT = re.compile(r"(?<![^/_.=-])(train|test|validation|valid|val|dev|eval)(?![^/_.\d-])", re.I)
_MAX_PATTERNS = 20
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_SNAPSHOT = re.compile(r"/snapshots/[^/]+/")
_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)/")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class SkipRule(NamedTuple):
    """The patterns of `--exclude`, and whether each file is a document, as a README then is too."""

    exclude: Sequence[str] = ()
    files_are_documents: bool = False

    def by_name(self, basename: str, is_folder: bool = False) -> str | None:
        """Return why a file or a folder of this name is no data, wherever it lies."""
        match = _NOT_DATA.fullmatch(basename)
        if not match:
            return _SCRATCH if basename in _ALWAYS_SCRATCH else None
        if match.lastgroup == "documentation" and self.files_are_documents:
            return None
        return None if is_folder and match.lastgroup != "hidden" else match.lastgroup

    def by_neighbours(self, names: Collection[str]) -> dict[str, str]:
        """Return the entries of one folder that the others show to be no data."""
        reasons = {name: _SCRATCH for name in _ALWAYS_SCRATCH if name in names}
        if not self.files_are_documents and any(name.startswith("part-") or "=" in name for name in names):
            reasons |= {name: _SCRATCH for name in names if name.startswith("_") and "=" not in name}
        if "dataset_info.json" in names:
            reasons |= dict.fromkeys(filter(_SAVED_BY_DATASETS.fullmatch, names), "metadata")
        if "snapshots" in names and "blobs" in names:  # only the links in a snapshot have the files' real names
            reasons |= dict.fromkeys(("blobs", "refs"), "a Hub cache's own")
        return reasons

    def of_member(self, archive: str, telling: set[str], member: str) -> str | None:
        """Return why a member of an archive is skipped. The archive is like a folder, but is read as a stream.

        So of a member's neighbours only the earlier are known. `telling` gathers those of them that matter.
        """
        if self.matching_patterns(f"{archive}/{member}", member):
            return EXCLUDED
        *folders, basename = parts = [part for part in member.split("/") if part not in (".", "..")] or [member]
        telling |= {name for pattern, name in _TELLING.items() if pattern.match(basename)}
        reasons = self.by_neighbours([*telling, *parts]) if telling else {}
        by_name = [*(self.by_name(folder, is_folder=True) for folder in folders), self.by_name(basename)]
        return next(filter(None, [*by_name, *map(reasons.get, parts)]), None)

    def matching_patterns(self, path: str, name: str) -> list[str]:
        return [pattern for pattern in self.exclude if _matches(path, name, pattern)]


def excluded_members(counts: FileCounts) -> list[str]:
    """Return the members of an archive that `--exclude` left out."""
    ending = f" ({EXCLUDED})"
    return [each.removesuffix(ending) for each in counts.skipped_members if each.endswith(ending)]


def _matches(path: str, name: str, pattern: str) -> bool:
    """Tell whether `--exclude` matches: a bare pattern on a part of the name, one with a slash within the path."""
    pattern = os.path.normpath(pattern).removeprefix("**/")
    if "/" not in pattern:
        return any(fnmatchcase(part, pattern) for part in name.split("/"))
    return fnmatchcase(f"/{os.path.normpath(path)}/", f"*/{pattern.lstrip('/')}/*")


def require_each_row_once(argument: str, paths: Sequence[str], skipped: Collection[str]) -> None:
    """Refuse a folder or a glob whose files hold held-out rows, copies of rows, or rows that were deleted."""
    homes = (path.removesuffix("dataset_dict.json") for path in skipped if path.endswith("/dataset_dict.json"))
    for home in homes:
        splits = sorted({path[len(home) :].partition("/")[0] for path in paths if path.startswith(home)})
        if len(splits) > 1:
            raise _refusal(home, f"has the splits {some(splits)}. Name the folder of each that you want as an input")
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071, since they may be URLs
    require_one_split(argument, [path[shared:] for path in paths], "list them with --files-from")

    first_of = dict[str, str]()
    for path in paths if any(path.endswith(COMPRESSED) for path in paths) else ():
        twin = first_of.setdefault(path.rpartition(".")[0] if path.endswith(COMPRESSED) else path, path)
        if twin != path:
            cure = f"Leave one kind out, as with --exclude {shlex.quote('*' + os.path.splitext(path)[1])}"
            raise _refusal(path, f"has the name of {twin}, so its rows would be read twice. {cure}")
    snapshots = {path[: match.end()] for path in paths if "/snapshots/" in path and (match := _SNAPSHOT.search(path))}
    for one, other in pairwise(sorted(snapshots)):
        cache = one.rpartition("/snapshots/")[0]
        if other.startswith(f"{cache}/snapshots/") and (f"{cache}/blobs" in skipped or os.path.isdir(f"{cache}/blobs")):
            raise _refusal(cache, f"holds several revisions of one dataset. Name one as the input, such as {one}")
    folders = {str(above) for folder in set(map(os.path.dirname, paths)) for above in Path(folder, "-").parents}
    for name, kind in _TABLE_LOGS.items():
        logs = [path.partition(f"/{name}")[0] for path in skipped if f"/{name}" in path]
        for table in logs or sorted(folder for folder in folders if os.path.isdir(os.path.join(folder, name))):
            raise _refusal(
                table,
                f"is a {kind} table, whose files also hold rows that were deleted or replaced. Give --files-from "
                "a list of its current files, such as deltalake's DeltaTable(path).file_uris(), or export its rows",
            )


def require_one_split(holder: str, names: Sequence[str], to_take_all: str) -> None:
    """Refuse files of which some are named for training, and some as held out."""
    splits = {name: match for name in names if (match := _SPLIT.search(name))}
    held_out = {name: match for name, match in splits.items() if match[1].lower() != "train"}
    if held_out and len(held_out) < len(splits):
        patterns = sorted({_pattern_for(name, match) for name, match in held_out.items()})
        flags = " ".join(f"--exclude {shlex.quote(pattern)}" for pattern in patterns[:_MAX_PATTERNS])
        words = ", ".join(sorted({match[1].lower() for match in splits.values()}))
        raise _refusal(holder, f"has the splits {words}. Add {flags} or, to train on all its files, {to_take_all}")


def _pattern_for(name: str, match: re.Match[str]) -> str:
    """Return a pattern for the file or the folder that has the split in its name, and for those numbered like it."""
    before, after = name[: match.start()][-1:].strip("/"), name[match.end() :][:1].strip("/")
    return f"{before and '*'}{before}{match[1]}{'[0-9]' if after.isdigit() else after}{after and '*'}"


def _refusal(place: str, problem: str) -> TokenmillError:
    return TokenmillError(printable(without_secrets(f"{without_secrets(place)} {problem}.")))


def split_of(name: str) -> str | None:
    """Return the split that a file's name or folder says it is of."""
    match = _SPLIT.search(name)
    return match[1].lower() if match else None


def partition_columns(path: str) -> dict[str, str | None]:
    """Return the columns that Hive and Spark write as folders, as in `lang=en/part-0.parquet`."""
    pairs = _PARTITION.findall(os.path.normpath(path)) if "=" in path else []
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}
