"""Refuses a run that would be wrong without failing: a flag that matches nothing, or a file that lacks a key."""

import shlex
from collections.abc import Collection, Sequence

from tokenmill.core.counts import UNKNOWN_SOURCE, FileCounts, Statistics
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import printable
from tokenmill.core.settings import Settings
from tokenmill.workers.inputs.layouts import require_one_split

Files = Sequence[tuple[str, FileCounts]]  # each input's path, and what it gave

_MIN_FILE_ROWS = 10  # fewer may lack a key by chance


def require_sound_file(path: str, counts: FileCounts, is_whole: bool) -> None:
    """Refuse an archive of several splits, and a whole file of which no row has a key that is asked for."""
    notices = {tuple(name.split(":", 1)): notice for name, notice in counts.notices.items() if notice.rows}
    require_one_split(path, [notice.detail for (kind, _), notice in notices.items() if kind == "split"], "unpack it")
    for (kind, key), notice in notices.items() if is_whole and counts.rows.judged_count >= _MIN_FILE_ROWS else ():
        if kind in ("where", "absent") and counts.all_lack(f"{kind}:{key}"):
            asker, cure = "--where compares", "Check its spelling"
            if kind == "absent":
                asker, cure = "the corpus reads", f"Check --corpus, accept that with --ignore-key {shlex.quote(key)}"
            raise TokenmillError(
                f"No row of {printable(path)} has the key {key!r}, which {asker}. The first has: {notice.detail}. "
                f"{cure}, or leave the file out with --exclude."
            )


def require_used_flags(settings: Settings, statistics: Statistics, files: Files) -> None:
    """Refuse a flag that no row of the whole input has answered to."""
    sources = [name for name, rows in statistics.rows_by_source.items() if rows.judged_count]
    if not sources:
        return
    if settings.source_key and sources == [UNKNOWN_SOURCE]:
        raise TokenmillError(f"No row has the --source-key {settings.source_key!r}. Mend it, or leave it out.")
    require_known_sources(settings, sources)
    for key in settings.column.values():
        if all(counts.all_lack(f"column:{key}") for _, counts in files):
            raise TokenmillError(f"No row has the key {key!r} of --column. Mend it, or leave it out.")


def require_known_sources(settings: Settings, sources: Collection[str]) -> None:
    if unknown := settings.sample.keys() - sources:
        raise TokenmillError(
            f"--sample names the source {min(unknown)!r}, which no row has. The sources are: "
            f"{printable(', '.join(sorted(sources)), 1000)}. Mend it, or leave it out."
        )
