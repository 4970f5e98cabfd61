"""Tells URLs from paths, and takes the secrets out of them."""

import os
import re
from pathlib import Path

from tokenmill.core.errors import UsageError

_SCHEME = r"([a-z][a-z0-9+]+::)*[a-z][a-z0-9+]+:"
_URL = re.compile(_SCHEME + "//")
_URL_AS_PATH = re.compile(_SCHEME + "/")  # `Path` drops the second slash
# Azure writes the container before an @, so only a web server's lone user name is taken for a token.
_LOGIN = re.compile(r"(https?://)[^/\s]*@|(://)[^/\s:]*:[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?((?:[^\s'\"]|['\"](?=[\w%&]))*=(?:[^\s'\"]|['\"](?=[\w%&]))*)")
# A signature may go by any name, so it is the harmless parameters that are listed.
_HARMLESS = re.compile(r"(alt|dl|download|export|format|raw|ref|versionId)=.*")


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_secrets(text: str) -> str:
    """Return the text with no login in its URLs, and none of their query but what is known to be harmless."""
    if "://" not in text:
        return text
    return _QUERY.sub(_with_harmless_query, _LOGIN.sub(r"\1\2", text))


def _with_harmless_query(match: re.Match[str]) -> str:
    query = "&".join(filter(_HARMLESS.fullmatch, match[2].split("&")))
    return f"{match[1]}?{query}" if query else match[1]


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return the path of a store or an output. A URL is refused, since it would be taken for a local folder."""
    name = os.fspath(path)
    if _URL_AS_PATH.match(name):
        url = without_secrets(re.sub(r":/+", "://", name, count=1))
        raise UsageError(
            f"{url} is a URL, and only a build's inputs may be. Name a local path, and copy to or from there with a "
            "tool such as `aws s3 sync` or rclone."
        )
    return Path(path)
