"""Inputs that are URLs: those of fsspec, such as s3://, and those of web servers and the Hugging Face Hub.

It is imported only once there is a URL, since fsspec and aiohttp would slow every start.
"""

import io
import posixpath
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, count
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.core import url_to_fs
from fsspec.utils import glob_translate

from tokenmill.core.console import warn
from tokenmill.core.errors import TokenmillError, install_hint
from tokenmill.core.phrases import printable
from tokenmill.core.urls import is_http, without_secrets
from tokenmill.workers.inputs.chunks import CHUNK_BYTES, MIN_REQUEST_BYTES, REQUEST_BYTES, Chunks
from tokenmill.workers.inputs.file_state import FileState, changed
from tokenmill.workers.inputs.http_file import Busy, WebFile

RETRY_DELAYS_S = (0.2, 0.5, 1, 2, 4)
MAX_TOLD_WAIT_S = 3600.0  # in all, for one request to a server that says when to come back
_FIRST_REQUEST_BYTES = 1 << 16  # which show the format: of Parquet, no more of the start may be needed
_OVERLAP_BYTES = 1 << 10
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime")
_WILDCARD = re.compile(r"[*?[]")
_ON_HUB = re.compile(
    r"(?P<root>hf://(?:(?P<kind>datasets|spaces)/)?(?P<repository>(?!buckets/)[^/@*?[]+/[^/@*?[]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>.*))?",
    re.S,
)

Answer = TypeVar("Answer")
Listing = dict[str, FileState]
# A file's URL, its name within the folder or glob that gave it (None if it was named itself), and its state.
Listed = tuple[str, str | None, FileState]


def list_remote(url: str, hub_folders: dict[str, Listing]) -> list[Listed]:
    """Return the files that a URL names. An HTTP URL is one: its `?` starts a query, and its folders are only pages."""
    with _explained(url):
        if is_http(url):
            return [(url, None, _with_retries(WebFile(url).state, url))]
        if _ON_HUB.fullmatch(url):
            return _Repository(url).listed(hub_folders)
        system, path = url_to_fs(url)
        lister = _strict_lister(system)
        wildcard = None if "://" in path else _WILDCARD.search(path)
        if wildcard and not system.exists(path):
            root, found = posixpath.dirname(path[: wildcard.start()]), lister.glob(path, detail=True)
            for name in [] if path.endswith("**") else [name for name in found if _may_be_folder(found[name])]:
                found |= _files_in(lister, name)
        else:
            info = system.info(path)
            root, found = path, _files_in(lister, path) if _may_be_folder(info) else {}
            if not found and (info["type"] == "file" or not _may_be_folder(info)):
                return [(url, None, _state_in(info))]
        files = {name: _state_in(info) for name, info in found.items() if info["type"] == "file"}
        return _in_order(files, root, lambda name: _url_of(name, url, path, system))


def _in_order(files: Listing, root: str, url_of: Callable[[str], str]) -> list[Listed]:
    names = sorted(files, key=lambda name: name.split("/"))
    return [(url_of(name), posixpath.relpath(f"/{name}", f"/{root}"), files[name]) for name in names]


def _strict_lister(system: Any) -> Any:
    """Return what lists a file system's trees. fsspec's generic `find` leaves out a folder that it cannot list."""

    class Lister(AbstractFileSystem):  # type: ignore[misc]
        cachable = False
        _strip_protocol, info = staticmethod(system._strip_protocol), staticmethod(system.info)  # noqa: SLF001

        def ls(self, path: str, **options: object) -> Any:
            try:
                return system.ls(path, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                return []
            except OSError as error:
                raise RuntimeError(f"its folder {path} cannot be listed: {error}") from None

    inner = type(getattr(system, "fs", None) or system)  # a cache or a folder of another leaves the listing to that
    find = getattr(inner, "_find", inner.find)
    return Lister() if find in (AbstractFileSystem.find, AsyncFileSystem._find) else system  # noqa: SLF001


def _may_be_folder(info: dict[str, Any]) -> bool:
    return info["type"] == "directory" or info.get("size") == 0  # some tools mark a folder with an empty object


def _files_in(system: Any, folder: str) -> dict[str, Any]:
    found = system.find(folder.rstrip("/") + "/", detail=True)
    return {name: info for name, info in found.items() if name.strip("/") != folder.strip("/")}


def _url_of(name: str, url: str, path: str, system: Any) -> str:
    """Put a listed name in the place of the URL's path. fsspec's own way loses the host, and the rest of a chain."""
    if not path.strip("/"):
        first, link, rest = url.partition("::")
        return f"{first.removesuffix('/')}/{name.lstrip('/')}{link}{rest}"
    before, found, after = url.rpartition(path.strip("/"))
    return before + name.lstrip("/") + after.lstrip("/") if found else str(system.unstrip_protocol(name))


class _Repository:
    """The repository of an hf:// URL, which leads to a path in it.

    The Hub limits calls to its API, and fsspec makes some for each file. Here only listing a folder does.
    """

    def __init__(self, url: str) -> None:
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        match = _ON_HUB.fullmatch(url)
        assert match
        self._url, self._home, self._path = url, match["root"], (match["path"] or "").strip("/")
        kind, name, revision = match["kind"], match["repository"], quote(unquote(match["revision"] or "main"), safe="")
        self._tree = f"{constants.ENDPOINT}/api/{kind or 'models'}/{name}/tree/{revision}"
        self._files = f"{constants.ENDPOINT}/{f'{kind}/' if kind else ''}{name}/resolve/{revision}"
        self._headers = build_hf_headers(library_name="tokenmill")

    def open(self) -> WebFile:
        return WebFile(f"{self._files}/{quote(self._path)}", self._headers)

    def listed(self, folders: dict[str, Listing]) -> list[Listed]:
        """Return the files that the URL names. `folders` keeps the listings, for other files that are named in them."""
        path, home = self._path, self._home
        wildcard = _WILDCARD.search(path)
        root = posixpath.dirname(path[: wildcard.start()] if wildcard else path)
        if path and not wildcard:
            if f"{home}/{root}" not in folders:
                folders[f"{home}/{root}"] = self._files_in(root, recursive=False)
            if state := folders[f"{home}/{root}"].get(path):
                return [(self._url, None, state)]
            root = path
        pattern = re.compile(glob_translate(path or "**"))
        files = {
            name: state
            for name, state in self._files_in(root, recursive=True).items()
            if any(map(pattern.match, accumulate(name.split("/"), posixpath.join)))  # or one of its folders does
        }
        return _in_order(files, root, lambda name: f"{home}/{name}")

    def _files_in(self, folder: str, recursive: bool) -> Listing:
        """List a folder, page by page. A file's version is the hash of its contents."""
        files = Listing()
        url: str | None = f"{self._tree}/{quote(folder, safe='')}".rstrip("/") + f"?recursive={recursive}&expand=False"
        while url:
            entries, url = _with_retries(WebFile(url, self._headers).page, self._home)
            files |= {each["path"]: FileState(each["size"], each["oid"]) for each in entries if each["type"] == "file"}
        return files


def hash_on_hub(url: str, version: object) -> str | None:
    """Return the hash of all of a file's bytes that the Hub lists, or None if the file is elsewhere."""
    return str(version or list_remote(url, {})[0][2].version) if _ON_HUB.fullmatch(url) else None


class RemoteFile(io.BufferedIOBase):
    """A remote file that reads on after a dropped connection. A lasting failure ends the run, and is no damage.

    `read` fetches just the bytes that it is asked for, and `read1` fetches ahead.
    """

    def __init__(self, url: str, state: FileState) -> None:
        self.state, self._url, self._position = state, url, 0
        is_on_hub = _ON_HUB.fullmatch(url)
        self._source = WebFile(url) if is_http(url) else _Repository(url).open() if is_on_hub else _StoredFile(url)
        self._chunks: Chunks = iter(())
        self._held = memoryview(b"")
        self._last_bytes = b""  # those just before the position

    @property
    def has_ranges(self) -> bool:
        """Whether reading can begin anywhere, without fetching all that lies before. It is known after a first read."""
        return self._source.has_ranges

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.state.size or 0)[whence]
        if position != self._position:
            self._hang_up()
            self._position, self._last_bytes = position, b""
        return position

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(self.read1, b""))
        parts = []
        while size and (part := self._read_some(size, size)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def read1(self, size: int = CHUNK_BYTES) -> bytes:
        return self._read_some(size, REQUEST_BYTES if self._position else _FIRST_REQUEST_BYTES)

    def close(self) -> None:
        self._hang_up()
        self._source.close()
        super().close()

    def _read_some(self, size: int, request_bytes: int) -> bytes:
        if self.state.size is not None and self._position >= self.state.size:
            return b""
        if not self._held:
            # A client may drop what it has buffered when a connection breaks, so each try asks for less.
            sizes = (max(request_bytes >> 3 * tries, min(request_bytes, MIN_REQUEST_BYTES)) for tries in count())
            with _explained(self._url):
                self._held = memoryview(_with_retries(lambda: self._next_chunk(next(sizes)), self._url))
        data, self._held = bytes(self._held[:size]), self._held[size:]
        self._position += len(data)
        self._last_bytes = (self._last_bytes + data[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
        return data

    def _next_chunk(self, request_bytes: int) -> bytes:
        chunk = next(self._chunks, b"")  # which has ended if it has failed, so that the next try makes a new request
        if not chunk and self._position != self.state.size:
            self._chunks = self._fetch(request_bytes)
            chunk = next(self._chunks, b"")
            if not chunk and self._position != self.state.size:
                raise ConnectionError(f"it ended after {self._position:,} bytes")
        return chunk

    def _fetch(self, request_bytes: int) -> Chunks:
        """Yield the bytes from the position on. Some are fetched again: not every server says that a file changed."""
        known, size = self._last_bytes, self.state.size
        stop = None if size is None else min(self._position + request_bytes, size)
        with self._source.fetch(self._position - len(known), stop) as (state, chunks):
            self.state.require(state, self._url)
            self.state = FileState(size, self.state.version or state.version)
            for chunk in chunks:
                if chunk[: len(known)] != known[: len(chunk)]:
                    raise changed(self._url)
                chunk, known = chunk[len(known) :], known[len(chunk) :]
                if chunk:
                    yield chunk
        if size is None:
            self.state = self.state._replace(size=self._position)

    def _hang_up(self) -> None:
        self._chunks, self._held = iter(()), memoryview(b"")  # to drop the generator ends its request


class _StoredFile:
    """A file of any fsspec file system but HTTP's."""

    has_ranges = True

    def __init__(self, url: str) -> None:
        self._url = url
        self._file: Any = None

    @contextmanager
    def fetch(self, start: int, stop: int | None) -> Iterator[tuple[FileState, Chunks]]:
        file, self._file = self._file, None  # after a failure, it is opened anew
        if file is None:
            system, path = url_to_fs(self._url)  # cached by process: a file system does not work after a fork
            system.invalidate_cache(path)
            self._state = _state_in(system.info(path))
            file = system.open(path, "rb", cache_type="none")
        if start != file.tell():
            file.seek(start)
        chunks = iter(partial(file.read, CHUNK_BYTES), b"") if stop is None else iter([file.read(stop - start)])
        self._file = file if stop else None
        yield self._state, chunks

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _state_in(info: dict[str, Any]) -> FileState:
    return FileState(info.get("size"), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None))


def _with_retries(request: Callable[[], Answer], url: str) -> Answer:
    delays_s, told_s = list(RETRY_DELAYS_S), 0.0
    while True:
        try:
            return request()
        except (TokenmillError, ImportError, PermissionError, FileNotFoundError):
            raise
        except Exception as error:  # each protocol's client has its own types
            wait_s = error.wait_s if isinstance(error, Busy) else None
            told_s += wait_s or 0
            if told_s > MAX_TOLD_WAIT_S or not (wait_s or delays_s):
                raise
            if wait_s and wait_s > RETRY_DELAYS_S[-1]:
                warn(f"Waiting {wait_s:,.0f} s for {printable(without_secrets(url))}, as its server asks.")
            time.sleep(wait_s or delays_s.pop(0))


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except TokenmillError:
        raise
    except Exception as error:
        problem, cure = str(error).partition("\n")[0].rstrip("."), "Check the URL, the network and your access."
        if isinstance(error, ImportError):
            cure = install_hint("s3") if "s3" in problem.lower() else ""
        elif isinstance(error, FileNotFoundError):
            problem = "there is no such file"
        elif isinstance(error, TimeoutError):
            problem = "the server has stopped answering"
        message = f"Cannot read {without_secrets(url)} ({without_secrets(problem) or type(error).__name__}). {cure}"
        raise TokenmillError(printable(message.rstrip())) from None
