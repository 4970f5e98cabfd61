"""Inputs that are URLs: those of fsspec, such as s3://, and those of web servers and the Hugging Face Hub.

It is imported only once there is a URL, since fsspec and aiohttp would slow every start.
"""

import io
import json
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from itertools import accumulate, count
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import aiohttp
import fsspec
from fsspec.asyn import AsyncFileSystem, sync
from fsspec.core import url_to_fs
from fsspec.utils import glob_translate

from tokenmill.core.console import warn
from tokenmill.core.errors import TokenmillError, install_hint
from tokenmill.core.phrases import printable
from tokenmill.core.urls import is_http, without_secrets
from tokenmill.workers.inputs.chunks import CHUNK_BYTES, MIN_REQUEST_BYTES, REQUEST_BYTES, Chunks
from tokenmill.workers.inputs.file_state import FileState, changed

RETRY_DELAYS_S = (0.2, 0.5, 1, 2, 4)
MAX_TOLD_WAIT_S = 3600.0  # in all, for one request to a server that says when to come back
MAX_IDLE_S = 120.0
UNTOLD_WAIT_S = 2.0  # after a 429 that names no time
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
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


class _Busy(ConnectionError):
    """A server's answer that it may do better later, and after how long, if it says."""

    def __init__(self, problem: str, wait_s: float | None) -> None:
        super().__init__(problem)
        self.wait_s = wait_s


class _WebFile:
    """A file on a web server, fetched with fsspec's session and so with the user's settings for it.

    fsspec's own file cannot go on from a byte, or tell that the file has changed.
    """

    def __init__(self, url: str, hub_headers: Mapping[str, str] | None = None) -> None:
        self._hub_headers = hub_headers
        self._redirected: str | None = None  # to the Hub's storage, where requests are not limited
        self._url = quote(url, safe="%/:=&?~#+!$,;'@()*[]|")  # what is escaped already is sent as it was typed
        self.has_ranges = True  # until the server ignores one

    def state(self) -> FileState:
        """Ask for the first byte. HEAD is refused for a signed URL, and some servers answer it with a length of 0."""
        with self._get(0, 1) as response:
            state = _state_in_headers(response)
        if state.size is None and response.status == 206:
            with self._get(0, None) as response:
                return _state_in_headers(response)
        return state

    @contextmanager
    def fetch(self, start: int, stop: int | None) -> Iterator[tuple[FileState, Chunks]]:
        """Give the bytes from `start` on. A server without ranges sends all, and then they go on past `stop`."""
        with self._get(start, stop) as response:
            self.has_ranges = stop is not None and response.status != 200
            state = _state_in_headers(response)  # of which the Hub's ETag is not the version that it lists
            body = _body(response, skip=0 if self.has_ranges else start)
            yield state._replace(version=None) if self._hub_headers else state, body

    def page(self) -> tuple[Any, str | None]:
        """Return a page of JSON, and the URL of the next."""
        with self._get(0, None) as response:
            following = response.links.get("next")
            return json.loads(b"".join(_body(response, skip=0))), following and str(following["url"])

    def close(self) -> None:
        """Do nothing: the connections belong to the session."""

    @contextmanager
    def _get(self, start: int, stop: int | None) -> Iterator[Any]:
        system = _web_system()
        options = dict(system.kwargs)
        redirected, self._redirected = self._redirected, None  # until it has worked again, since it expires
        login = {} if redirected else self._hub_headers or {}
        headers = {**options.pop("headers", {}), **login, "Accept-Encoding": "identity"}
        if stop is not None:
            headers["Range"] = f"bytes={start}-{stop - 1}"

        async def request() -> Any:
            session = await system.set_session()
            return await session.get(system.encode_url(redirected or self._url), headers=headers, **options)

        response = sync(system.loop, request)
        try:
            problem = f"the server answers {response.status} {response.reason}"
            if response.status in _PASSING_STATUSES or (redirected and not response.ok):
                raise _Busy(problem, _seconds_to_wait(response))
            asked_url = (response.history[0] if response.history else response).url
            if self._hub_headers and (redirected or response.url.origin() != asked_url.origin()):
                self._redirected = str(response.url)
            if response.status not in (200, 206, 416):
                raise PermissionError(problem)
            sent_range = response.headers.get("Content-Range")
            if response.status == 206 and sent_range is not None and not sent_range.startswith(f"bytes {start}-"):
                raise PermissionError("the server sends other bytes than were asked for")
            yield response
        finally:
            system.loop.call_soon_threadsafe(response.release)


def _web_system() -> Any:
    client = {
        "trust_env": True,  # for http_proxy and .netrc
        "requote_redirect_url": False,
        "auto_decompress": False,  # offsets count the bytes that are sent, and those are decompressed as any file's are
        "timeout": aiohttp.ClientTimeout(total=None, sock_connect=MAX_IDLE_S, sock_read=MAX_IDLE_S),
        **fsspec.config.conf.get("http", {}).get("client_kwargs", {}),
        **fsspec.config.conf.get("https", {}).get("client_kwargs", {}),
    }
    return fsspec.filesystem("http", encoded=True, client_kwargs=client)


def _state_in_headers(response: Any) -> FileState:
    headers = response.headers
    size = headers.get("Content-Length" if response.status == 200 else "Content-Range", "").rpartition("/")[2]
    return FileState(int(size) if size.isdigit() else None, headers.get("ETag") or headers.get("Last-Modified"))


def _body(response: Any, skip: int) -> Chunks:
    loop = _web_system().loop
    while response.status != 416 and (chunk := sync(loop, response.content.read, CHUNK_BYTES)):
        chunk, skip = chunk[skip:], max(skip - len(chunk), 0)
        if chunk:
            yield chunk
    if skip:
        raise ConnectionError("it ended too soon")


def _seconds_to_wait(response: Any) -> float | None:
    if limit := re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", response.headers.get("RateLimit", "")):
        return max(int(limit[1]), 1)
    retry_after = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(float(retry_after), 0)
    with suppress(ValueError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return UNTOLD_WAIT_S if response.status == 429 else None


def list_remote(url: str, hub_folders: dict[str, Listing]) -> list[Listed]:
    """Return the files that a URL names. An HTTP URL is one: its `?` starts a query, and its folders are only pages."""
    with _explained(url):
        if is_http(url):
            return [(url, None, _with_retries(_WebFile(url).state, url))]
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

    class Lister(fsspec.AbstractFileSystem):  # type: ignore[misc]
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
    return Lister() if find in (fsspec.AbstractFileSystem.find, AsyncFileSystem._find) else system  # noqa: SLF001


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

    def open(self) -> _WebFile:
        return _WebFile(f"{self._files}/{quote(self._path)}", self._headers)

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
            entries, url = _with_retries(_WebFile(url, self._headers).page, self._home)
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
        self._source = _WebFile(url) if is_http(url) else _Repository(url).open() if is_on_hub else _StoredFile(url)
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
        if size is None and not known:  # or it has ended before the bytes that an earlier try gave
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
            wait_s = error.wait_s if isinstance(error, _Busy) else None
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
