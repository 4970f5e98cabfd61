"""A file on a web server. fsspec's own file cannot go on from a byte, or tell that the file has changed."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import aiohttp
import fsspec
from fsspec.asyn import sync

from tokenmill.workers.inputs.chunks import CHUNK_BYTES, Chunks
from tokenmill.workers.inputs.file_state import FileState

MAX_IDLE_S = 120.0
UNTOLD_WAIT_S = 2.0  # after a 429 that names no time
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class Busy(ConnectionError):
    """A server's answer that it may do better later, and after how long, if it says."""

    def __init__(self, problem: str, wait_s: float | None) -> None:
        super().__init__(problem)
        self.wait_s = wait_s


class WebFile:
    """One URL, fetched with fsspec's session and so with the user's settings for it."""

    def __init__(self, url: str, hub_headers: Mapping[str, str] | None = None) -> None:
        self._hub_headers = hub_headers
        self._redirected: str | None = None  # to the Hub's storage, where requests are not limited
        self._url = quote(url, safe="%/:=&?~#+!$,;'@()*[]|")  # what is escaped already is sent as it was typed
        self.has_ranges = True  # until the server ignores one

    def state(self) -> FileState:
        """Ask for the first byte. HEAD is refused for a signed URL, and some servers answer it with a length of 0."""
        with self._get(0, 1) as response:
            state = _state_in(response)
        if state.size is None and response.status == 206:
            with self._get(0, None) as response:
                return _state_in(response)
        return state

    @contextmanager
    def fetch(self, start: int, stop: int | None) -> Iterator[tuple[FileState, Chunks]]:
        """Give the bytes from `start` on. A server without ranges sends all, and then they go on past `stop`."""
        with self._get(start, stop) as response:
            self.has_ranges = stop is not None and response.status != 200
            state = _state_in(response)  # of which the Hub's ETag is not the version that it lists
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
        system = _file_system()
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
                raise Busy(problem, _seconds_to_wait(response))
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


def _file_system() -> Any:
    client = {
        "trust_env": True,  # for http_proxy and .netrc
        "requote_redirect_url": False,
        "auto_decompress": False,  # offsets count the bytes that are sent, and those are decompressed as any file's are
        "timeout": aiohttp.ClientTimeout(total=None, sock_connect=MAX_IDLE_S, sock_read=MAX_IDLE_S),
        **fsspec.config.conf.get("http", {}).get("client_kwargs", {}),
        **fsspec.config.conf.get("https", {}).get("client_kwargs", {}),
    }
    return fsspec.filesystem("http", encoded=True, client_kwargs=client)


def _state_in(response: Any) -> FileState:
    headers = response.headers
    size = headers.get("Content-Length" if response.status == 200 else "Content-Range", "").rpartition("/")[2]
    return FileState(int(size) if size.isdigit() else None, headers.get("ETag") or headers.get("Last-Modified"))


def _body(response: Any, skip: int) -> Chunks:
    loop = _file_system().loop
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
