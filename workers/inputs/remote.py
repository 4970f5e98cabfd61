"""Inputs that are fsspec URLs, such as s3://, hf:// and https://."""

import io
import posixpath
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from tokenmill.core.errors import TokenmillError

RETRY_DELAYS_S = (0.2, 0.5, 1, 2, 4)
_URL = re.compile(r"[a-z][a-z0-9+]+://")


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def list_remote(url: str) -> list[tuple[str, str | None, int | None]]:
    """Return the URL and size of each file, with its relative name if it came from a folder or a glob."""
    with _explained(url):
        system, path = _file_system(url)
        # An HTTP URL is one file: its `?` starts a query, and its folders are only pages of links.
        is_glob = not is_http(url) and re.search(r"[*?[]", path)
        if not is_glob and (info := system.info(path))["type"] != "directory":
            return [(url, None, info["size"])]
        root = posixpath.dirname(path[: is_glob.start()]) if is_glob else path
        found = system.glob(path, detail=True) if is_glob else system.find(path, detail=True)
        files = sorted((name for name in found if found[name]["type"] == "file"), key=lambda name: name.split("/"))
        return [(system.unstrip_protocol(name), posixpath.relpath(name, root), found[name]["size"]) for name in files]


def base_name(url: str) -> str:
    return posixpath.basename(urlsplit(url).path if is_http(url) else url)


class RemoteFile(io.RawIOBase):
    """A remote file that reads on after a dropped connection. A lasting failure ends the run, and is no damage."""

    def __init__(self, url: str, size: int | None, block_bytes: int) -> None:
        self._url = url
        self._size = size
        self._block_bytes = block_bytes
        self._position = 0
        self._file: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._size is not None and self._position >= self._size:
            return 0
        with _explained(self._url):
            data = self._read_with_retries(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_with_retries(self, count: int) -> bytes:
        for delay_s in RETRY_DELAYS_S:
            try:
                return self._read(count)
            except Exception as error:  # each protocol's client has its own types
                self._file = None
                if isinstance(error, ValueError) and is_http(self._url):
                    self._block_bytes = 0  # the server has no ranges, so fsspec must stream
                else:
                    time.sleep(delay_s)
        return self._read(count)

    def _read(self, count: int) -> bytes:
        if self._file is None:
            system, path = _file_system(self._url)
            self._file = system.open(path, block_size=self._block_bytes)
        if self._block_bytes:
            self._file.seek(self._position)
        elif self._file.tell() > self._position:
            self._file = None
            return self._read(count)
        while (gap := self._position - self._file.tell()) and self._file.read(min(gap, 1 << 20)):
            pass
        data = self._file.read(count)
        if not data and (gap or self._size is not None):
            raise ConnectionError(f"it ended after {self._position:,} bytes")
        return data


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    return fsspec.core.url_to_fs(url)  # cached by process: a file system does not work after a fork


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        cure = " Install it with `pip install s3fs`, or tokenmill's `s3` extra." if url.startswith("s3") else ""
        raise TokenmillError(f"Cannot read {url}: {str(error).rstrip('.')}.{cure}") from None
    except Exception as error:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        problem = f"{type(cause).__name__}: {cause}".partition("\n")[0]
        raise TokenmillError(f"Cannot read {url} ({problem}). Check the URL, the network and your access.") from None
