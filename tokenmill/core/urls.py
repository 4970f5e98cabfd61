"""Tells URLs from paths, and takes the secrets out of them."""

import os
import re
from pathlib import Path

from tokenmill.core.errors import UsageError

_SCHEME = r"([a-z][a-z0-9+]+::)*[a-z][a-z0-9+]+:"
_URL = re.compile(_SCHEME + "//")
_URL_AS_PATH = re.compile(_SCHEME + "/")  # `Path` drops the second slash
_URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+]+://\S*[^\s'\".,:;)]")
# Azure writes the container before an @, so only a web server's lone user name is taken for a token.
_LOGIN = re.compile(r"(https?://)[^/?]*@|(://)[^/:]*:[^/]*@")
_SESSION = re.compile(r";\w*sess\w*=[^/]*", re.I)
# A signature may go by any name, so it is the harmless parameters that are listed.
_HARMLESS = re.compile(r"(alt|dl|download|export|format|raw|ref|versionId)=.*")
_SIGNED = re.compile(r"(sig|token|key|secret|pass)[\w-]*=", re.I)


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_secrets(text: str) -> str:
    """Return the text with no login in its URLs, and none of their query but what is known to be harmless."""
    if "://" not in text:
        return text
    return _without_secrets(text) if is_url(text) else _URL_IN_TEXT.sub(lambda url: _without_secrets(url[0]), text)


def _without_secrets(url: str) -> str:
    place, mark, query = _LOGIN.sub(r"\1\2", url).partition("?")
    if not (re.search(r"https?://", place) or _SIGNED.search(query)):  # elsewhere, a ? is part of a name or a glob
        return place + mark + query
    query = "&".join(filter(_HARMLESS.fullmatch, query.split("&")))
    return _SESSION.sub("", place) + ("?" + query if query else "")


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
