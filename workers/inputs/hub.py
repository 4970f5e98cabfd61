"""Repositories on the Hugging Face Hub, which limits the calls to its API.

fsspec's file system for it asks the API about each file that it opens. Here a folder is listed once, and its files are
fetched as from any web server.
"""

import re
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from tokenmill.workers.inputs.file_state import FileState
from tokenmill.workers.inputs.retrying import with_retries

if TYPE_CHECKING:
    from tokenmill.workers.inputs.http_file import WebFile

_PLACE = re.compile(
    r"(?P<root>hf://(?:(?P<kind>datasets|spaces)/)?(?P<repository>(?!buckets/)[^/@*?[]+/[^/@*?[]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>.*))?",
    re.S,
)


def is_on_hub(url: str) -> bool:
    return bool(_PLACE.fullmatch(url))


class Repository:
    """The repository of an hf:// URL, which leads to `path` in it."""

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
