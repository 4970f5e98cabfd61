"""Inputs that are URLs: those of fsspec, such as s3://, and those of web servers and the Hugging Face Hub."""

import io
import posixpath
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import accumulate, count
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from tokenmill.core.errors import TokenmillError, install_hint
from tokenmill.core.phrases import printable
from tokenmill.core.urls import is_http, without_secrets
from tokenmill.workers.inputs.chunks import CHUNK_BYTES, Chunks
from tokenmill.workers.inputs.file_state import FileState, changed
from tokenmill.workers.inputs.retrying import with_retries

_FIRST_REQUEST_BYTES = 1 << 16  # which show the format: of Parquet, no more of the start may be needed
_MIN_REQUEST_BYTES, _REQUEST_BYTES = 1 << 13, 16 << 20
_HELD_REQUESTS = 4
_OVERLAP_BYTES = 1 << 10
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime")

if TYPE_CHECKING:
    from tokenmill.workers.inputs.http_file import WebFile

_PLACE = re.compile(
    r"(?P<root>hf://(?:(?P<kind>datasets|spaces)/)?(?P<repository>(?!buckets/)[^/@*?[]+/[^/@*?[]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>.*))?",
    re.S,
)


class Listed(NamedTuple):
    """A remote file. `name` is relative to the folder or glob that gave it, and None if it was named itself."""

    url: str
    name: str | None
    state: FileState


def list_remote(url: str, folders: dict[str, dict[str, FileState]] | None = None) -> list[Listed]:
    """Return the files that a URL names. An HTTP URL is one: its `?` starts a query, and its folders are only pages."""
    with _explained(url):
        if is_http(url):
            return [Listed(url, None, with_retries(_source(url).state, url))]
        if is_on_hub(url):
            return _list_on_hub(url, {} if folders is None else folders)
        system, path = _file_system(url)
        lister = _strict_lister(system)
        wildcard = None if "://" in path else re.search(r"[*?[]", path)
        if wildcard and not system.exists(path):
            root, found = posixpath.dirname(path[: wildcard.start()]), lister.glob(path, detail=True)
            for name in [] if path.endswith("**") else [name for name in found if _may_be_folder(found[name])]:
                found |= _files_in(lister, name)
        elif _may_be_folder(info := system.info(path)) and (
            (found := _files_in(lister, path)) or info["type"] != "file"
        ):
            root = path
        else:
            return [Listed(url, None, _state_in(info))]
        files = sorted((name for name in found if found[name]["type"] == "file"), key=lambda name: name.split("/"))
        return [
            Listed(_url_of(name, url, path, system), posixpath.relpath(f"/{name}", f"/{root}"), _state_in(found[name]))
            for name in files
        ]


def _list_on_hub(url: str, folders: dict[str, dict[str, FileState]]) -> list[Listed]:
    """`folders` keeps the listings, for the other files that are named in them."""
    from fsspec.utils import glob_translate

    repository = Repository(url)
    path, home = repository.path, repository.root
    wildcard = re.search(r"[*?[]", path)
    root = posixpath.dirname(path[: wildcard.start()] if wildcard else path)
    if path and not wildcard:
        if f"{home}/{root}" not in folders:
            folders[f"{home}/{root}"] = repository.files_in(root, recursive=False)
        if state := folders[f"{home}/{root}"].get(path):
            return [Listed(url, None, state)]
        root = path
    files, pattern = repository.files_in(root, recursive=True), re.compile(glob_translate(path or "**"))
    return [
        Listed(f"{home}/{name}", posixpath.relpath(f"/{name}", f"/{root}"), files[name])
        for name in sorted(files, key=lambda name: name.split("/"))
        if any(map(pattern.match, accumulate(name.split("/"), posixpath.join)))  # or one of its folders does
    ]


def _strict_lister(system: Any) -> Any:
    """Return what lists a file system's trees. fsspec's generic `find` leaves out a folder that it cannot list."""
    from fsspec import AbstractFileSystem
    from fsspec.asyn import AsyncFileSystem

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


def base_name(url: str) -> str:
    return posixpath.basename(urlsplit(url).path if is_http(url) else without_secrets(url))


class RemoteFile(io.BufferedIOBase):
    """A remote file that reads on after a dropped connection. A lasting failure ends the run, and is no damage.

    `read` fetches just the bytes that it is asked for, and `read1` fetches ahead.
    """

    def __init__(self, url: str, state: FileState) -> None:
        self.state, self._url, self._source = state, url, _source(url)
        self._position = 0
        self._request = ExitStack()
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
        return self._read_some(size, _REQUEST_BYTES if self._position else _FIRST_REQUEST_BYTES)

    def close(self) -> None:
        self._hang_up()
        self._source.close()
        super().close()

    def _read_some(self, size: int, request_bytes: int) -> bytes:
        if self.state.size is not None and self._position >= self.state.size:
            return b""
        if not self._held:
            # A client may drop what it has buffered when a connection breaks, so each try asks for less.
            sizes = (max(request_bytes >> 3 * tries, min(request_bytes, _MIN_REQUEST_BYTES)) for tries in count())
            with _explained(self._url):
                self._held = memoryview(with_retries(lambda: self._next_chunk(next(sizes)), self._url))
        data, self._held = bytes(self._held[:size]), self._held[size:]
        self._position += len(data)
        self._last_bytes = (self._last_bytes + data[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
        return data

    def _next_chunk(self, request_bytes: int) -> bytes:
        chunks, self._chunks = self._chunks, iter(())  # so that a try after a failure makes a new request
        chunk = next(chunks, b"")
        if not chunk and self._position != self.state.size:
            chunks = self._fetch(request_bytes)
            chunk = next(chunks, b"")
            if not chunk and self._position != self.state.size:
                raise ConnectionError(f"it ended after {self._position:,} bytes")
        self._chunks = chunks
        return chunk

    def _fetch(self, request_bytes: int) -> Chunks:
        """Yield the bytes from the position on. Some are fetched again: not every server says that a file changed."""
        self._hang_up()
        known, size = self._last_bytes, self.state.size
        stop = None if size is None else min(self._position + request_bytes, size)
        state, chunks = self._request.enter_context(self._source.fetch(self._position - len(known), stop))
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
        self._request.close()
        self._chunks, self._held = iter(()), memoryview(b"")


class JoinedReads(io.BytesIO):
    """A remote file of which some ranges will be read. Those that lie near each other are fetched in one request."""

    def __init__(self, file: BinaryIO, ranges: Iterable[tuple[int, int]]) -> None:
        self._file, self._starts, self._stops, last_size = file, [0], [0], 0
        self.seek, self.tell = file.seek, file.tell  # type: ignore[method-assign]
        self._fetched = lru_cache(_HELD_REQUESTS)(self._fetch)
        for start, stop in sorted(ranges):
            is_near = start - self._stops[-1] <= max(_MIN_REQUEST_BYTES, last_size // 4, (stop - start) // 4)
            if is_near and stop - self._starts[-1] <= _REQUEST_BYTES:
                self._stops[-1] = stop
            elif stop - start <= _REQUEST_BYTES:
                self._starts.append(start)
                self._stops.append(stop)
            last_size = stop - start

    def read(self, size: int | None = -1) -> bytes:
        start = self.tell()
        number = bisect_right(self._starts, start) - 1
        if size is None or not 0 <= size <= self._stops[number] - start:
            return self._file.read(-1 if size is None else size)
        data = self._fetched(number)[start - self._starts[number] : start - self._starts[number] + size]
        self.seek(start + len(data))
        return data

    def _fetch(self, number: int) -> bytes:
        self.seek(self._starts[number])
        return self._file.read(self._stops[number] - self._starts[number])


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
            system, path = _file_system(self._url)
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


def _source(url: str) -> Any:
    if not is_http(url):
        return Repository(url).open() if is_on_hub(url) else _StoredFile(url)
    from tokenmill.workers.inputs.http_file import WebFile

    return WebFile(url)


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    return fsspec.core.url_to_fs(url)  # cached by process: a file system does not work after a fork


def _state_in(info: dict[str, Any]) -> FileState:
    return FileState(info.get("size"), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None))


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


def is_on_hub(url: str) -> bool:
    return bool(_PLACE.fullmatch(url))


class Repository:
    """The repository of an hf:// URL, which leads to `path` in it.

    The Hub limits calls to its API, and fsspec makes some for each file. Here only listing a folder does.
    """

    def __init__(self, url: str) -> None:
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        match = _PLACE.fullmatch(url)
        assert match
        self.root, self.path = match["root"], (match["path"] or "").strip("/")
        kind, name, revision = match["kind"], match["repository"], quote(unquote(match["revision"] or "main"), safe="")
        self._tree = f"{constants.ENDPOINT}/api/{kind or 'models'}/{name}/tree/{revision}"
        self._files = f"{constants.ENDPOINT}/{f'{kind}/' if kind else ''}{name}/resolve/{revision}"
        self._headers = build_hf_headers(library_name="tokenmill")

    def open(self) -> "WebFile":
        from tokenmill.workers.inputs.http_file import WebFile

        return WebFile(f"{self._files}/{quote(self.path)}", self._headers)

    def files_in(self, folder: str, recursive: bool) -> dict[str, FileState]:
        """List a folder, page by page. A file's version is the hash of its contents."""
        from tokenmill.workers.inputs.http_file import WebFile

        files = dict[str, FileState]()
        url: str | None = f"{self._tree}/{quote(folder, safe='')}".rstrip("/") + f"?recursive={recursive}&expand=False"
        while url:
            entries, url = with_retries(WebFile(url, self._headers).page, self.root)
            files |= {each["path"]: FileState(each["size"], each["oid"]) for each in entries if each["type"] == "file"}
        return files
