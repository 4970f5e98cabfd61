"""Expands files, folders, globs, URLs and stores into the ordered list of inputs."""

import glob
import json
import os
import re
import stat
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import StrPath
from tokenmill.core.phrases import printable
from tokenmill.core.settings import Settings
from tokenmill.core.urls import is_http, is_url, local_path, without_secrets
from tokenmill.workers.inputs.file_state import FileState, unreadable
from tokenmill.workers.inputs.input_file import FIXED_LIST_KEY, STDIN, InputFile, Inputs
from tokenmill.workers.inputs.layouts import EXCLUDED, SkipRule, require_each_row_once
from tokenmill.workers.inputs.stores import files_of_store
from tokenmill.writers.store.folder import is_store

_GLOB_SYNTAX = re.compile(r"[*?[]")


class _Found(NamedTuple):
    """A file that an argument names, with any reason to skip it. All names of one file have the same `identity`."""

    file: InputFile
    reason: str | None = None
    identity: Hashable = None


def skip_rule(settings: Settings) -> SkipRule:
    return SkipRule(list(settings.exclude), files_are_documents=settings.read_as == "files")


def read_file_list(path: StrPath) -> list[str] | Inputs:
    """Return the inputs that a `--files-from` list names, one a line. `submit` writes its list already expanded."""
    listing = sys.stdin.buffer.read() if path == STDIN else local_path(path).read_bytes()
    if listing.startswith(b'{"%s"' % FIXED_LIST_KEY.encode()):
        return Inputs.from_json(json.loads(listing))
    return [line for line in map(os.fsdecode, listing.removeprefix(b"\xef\xbb\xbf").splitlines()) if line.strip()]


def find_inputs(arguments: Iterable[StrPath], settings: Settings) -> Inputs:
    """Expand the arguments in the order given, each folder or glob sorted. A file that has two names is read once."""
    rule = skip_rule(settings)
    inputs, seen = Inputs(exclude=dict.fromkeys(rule.exclude, False)), set[Hashable]()
    hub_folders: dict[str, dict[str, FileState]] = {}
    for argument in [os.fspath(each) for each in arguments]:
        first, skipped, place = len(inputs.files), dict[str, str](), argument.removeprefix("file://")
        is_stored = not is_url(place) and os.path.isdir(place) and is_store(Path(place))
        for file, reason, identity in _stored(place, settings) if is_stored else _expand(place, rule, hub_folders):
            if rule.exclude and (patterns := rule.matching_patterns(file.path, file.name)):
                reason = EXCLUDED
                inputs.exclude |= dict.fromkeys(patterns, True)
            elif not reason and identity in seen:
                reason = "named twice"
            if reason:
                skipped[file.path] = reason
            else:
                seen.add(identity)
                inputs.files.append(file)
        inputs.skipped |= skipped
        paths = [file.path for file in inputs.files[first:]]
        is_named = len(paths) == 1 and paths[0] == without_secrets(place)
        if paths and not (is_named or is_stored or rule.files_are_documents):
            require_each_row_once(argument, paths, skipped)
    if not inputs.files:
        listing = "".join(f"\n  skipped {printable(path)} ({why})" for path, why in list(inputs.skipped.items())[:10])
        raise TokenmillError(f"There is no input file to read. Check the inputs and --exclude.{listing}")
    if len({not file.stored for file in inputs.files}) > 1:
        raise TokenmillError("The inputs are stores or files, not both. Build each kind on its own, and merge the two.")
    return inputs


def _stored(store: str, settings: Settings) -> Iterator[_Found]:
    real_path = os.path.realpath(store)
    for number, file in enumerate(
        files_of_store(store, bool(settings.max_bad_count), skip_rule(settings).matching_patterns)
    ):
        yield _Found(file, identity=(real_path, number))


def _expand(argument: str, rule: SkipRule, hub_folders: dict[str, dict[str, FileState]]) -> Iterator[_Found]:
    if is_url(argument):
        yield from _expand_url(argument, rule, hub_folders)
    elif os.path.isdir(argument):
        yield from _walk(argument, "", rule, ancestors=())
    elif argument == STDIN:
        yield _Found(InputFile(STDIN, STDIN, None), identity=STDIN)
    elif os.path.exists(argument):
        found = _local_file(argument, os.path.basename(argument), os.path.realpath(argument), os.stat(argument))
        yield found._replace(reason=None)
    elif matches := sorted(glob.glob(os.path.expanduser(argument), recursive=True), key=lambda path: path.split("/")):
        root = os.path.join("", *takewhile(lambda part: not _GLOB_SYNTAX.search(part), Path(argument).parts))
        _require_listable(Path(argument).expanduser().parts)
        yield from _expand_glob(matches, os.path.expanduser(root or "."), rule)
    else:
        problem = "matches no file" if _GLOB_SYNTAX.search(argument) else "does not exist"
        name = printable(without_secrets(argument))
        raise TokenmillError(f"The input {name} {problem}. Name a file, a folder, a glob, or - for stdin.")


def _require_listable(pattern: Sequence[str]) -> None:
    """Require that each folder which a glob enters can be listed. `glob` itself would pass over it."""
    first = next((depth for depth, part in enumerate(pattern) if _GLOB_SYNTAX.search(part)), len(pattern))
    for depth in range(first + 1, len(pattern) + (pattern[-1] == "**")):
        for folder in glob.iglob(os.path.join(*pattern[:depth], ""), recursive=True):
            try:
                os.scandir(folder).close()
            except OSError as error:
                raise unreadable(folder, error) from None


def _expand_glob(matches: Sequence[str], root: str, rule: SkipRule) -> Iterator[_Found]:
    reasons_in, real_path = cache(lambda folder: rule.by_neighbours(os.listdir(folder or "."))), cache(os.path.realpath)

    @cache
    def is_passed_over(folder: Path) -> bool:
        return folder.name in reasons_in(str(folder.parent)) or is_store(folder)

    covered: tuple[str, ...] = ()
    for match in matches:
        if not match.startswith(covered):  # `**` matches both a folder and what it holds
            name = os.path.relpath(match, root)
            # A glob reaches into a store, or a job's own folder, without a visit to that folder.
            above = reversed(Path(match).parents[: name.count("/")])
            match = next(map(str, filter(is_passed_over, above)), match)
            folder, basename = os.path.split(match)
            reason = _by_name(rule, match, basename) or reasons_in(folder).get(basename)
            yield from _visit(match, "" if name == "." else name, reason, f"{real_path(folder)}/{basename}", rule, ())
            covered = (os.path.join(match, ""),)


def _expand_url(argument: str, rule: SkipRule, hub_folders: dict[str, dict[str, FileState]]) -> Iterator[_Found]:
    from tokenmill.workers.inputs.remote import list_remote

    listing = list_remote(argument, hub_folders)
    if not listing:
        raise TokenmillError(f"The input {printable(without_secrets(argument))} matches no file.")
    entries = defaultdict(set)
    for _, name, _ in listing:
        for folder, basename in _steps(name):
            entries[folder].add(basename)
    reasons_in = {folder: rule.by_neighbours(names) for folder, names in entries.items()}
    for url, name, state in listing:
        reasons = (
            rule.by_name(basename, is_folder=os.path.join(folder, basename) != name) or reasons_in[folder].get(basename)
            for folder, basename in _steps(name)
        )
        reason = next(filter(None, reasons), "empty" if name and state.size == 0 else None)
        name = name or os.path.basename(urlsplit(url).path if is_http(url) else without_secrets(url))
        yield _Found(InputFile.at(url, name, state), reason, url)


def _steps(name: str | None) -> Iterator[tuple[str, str]]:
    """Yield each part of a relative name, with the folder that it lies in."""
    parts = name.split("/") if name else []
    return (("/".join(parts[:depth]), part) for depth, part in enumerate(parts))


def _walk(folder: str, name: str, rule: SkipRule, ancestors: tuple[str, ...]) -> Iterator[_Found]:
    real_folder, entries = os.path.realpath(folder), sorted(os.listdir(folder))
    reasons, ancestors = rule.by_neighbours(entries), (*ancestors, real_folder)
    folder, name = os.path.join(folder, ""), os.path.join(name, "")
    for entry in entries:
        reason = _by_name(rule, folder + entry, entry) or reasons.get(entry)
        yield from _visit(folder + entry, name + entry, reason, f"{real_folder}/{entry}", rule, ancestors)


def _by_name(rule: SkipRule, path: str, basename: str) -> str | None:
    return rule.by_name(basename) and rule.by_name(basename, os.path.isdir(path))


def _visit(
    path: str, name: str, reason: str | None, real_path: str, rule: SkipRule, ancestors: tuple[str, ...]
) -> Iterable[_Found]:
    """Return the files at or below a path. `real_path` has every link resolved but its last part."""
    if reason:
        return [_Found(InputFile(path, name, None), reason)]
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        if not os.path.exists(path):  # which is reported when it is read
            return [_Found(InputFile(path, name, status.st_size), identity=real_path)]
        status, real_path = os.stat(path), os.path.realpath(path)
    if not stat.S_ISDIR(status.st_mode):
        found = _local_file(path, name, real_path, status)
        # Reading one would wait for a writer. A glob may be meant to name pipes, unless its files are documents.
        is_stray = found.file.is_pipe and (ancestors or rule.files_are_documents)
        return [found._replace(reason="a pipe or a device") if is_stray else found]
    if is_store(Path(path)):
        return [_Found(InputFile(path, name, None), "a store")]
    if real_path in ancestors:
        return [_Found(InputFile(path, name, None), "a link to a folder above it")]
    return _walk(path, name, rule, ancestors)


def _local_file(path: str, name: str, real_path: str, status: os.stat_result) -> _Found:
    size, version = (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else (None, None)
    # Not the inode alone, since some network file systems give the same to many files.
    identity = (status.st_dev, status.st_ino) if status.st_nlink > 1 else real_path
    file = InputFile(path, name, size, version, changed_at=status.st_ctime_ns)
    return _Found(file, "empty" if size == 0 else None, identity)
