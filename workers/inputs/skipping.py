"""Which of the files in a folder, a glob or an archive are not to be read, and why."""

import os
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from tokenmill.core.counts import FileCounts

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
