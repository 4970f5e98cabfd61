"""WikiExtractor's `<doc>` blocks, which only look like XML. The producer puts each on one line, for the workers."""

import re

from tokenmill.core.errors import BadRow
from tokenmill.workers.inputs.chunks import Chunks

ARTICLE_START = b'<doc id="'

# Line ends hide behind a byte that UTF-8 never has.
_LF, _CR = b"\xfen", b"\xfer"
_HEADER = re.compile(r'<doc id="(?P<id>[^"]*)"(?: revid="[^"]*")?(?: url="(?P<url>.*?)")?.*>\r?\n')


def article_lines(chunks: Chunks) -> Chunks:
    held = b""  # what may be the beginning of a start
    for chunk in chunks:
        data = held + chunk.replace(b"\n", _LF).replace(b"\r", _CR)
        data = data.replace(_LF + ARTICLE_START, b"\n" + ARTICLE_START)
        end = max(len(data) - len(_LF + ARTICLE_START), 0)
        yield data[:end]
        held = data[end:]
    yield held


def restored(line: bytes) -> bytes:
    return line.replace(_LF, b"\n").replace(_CR, b"\r")


def article_fields(article: str) -> dict[str, str]:
    """As older releases' JSON mode has them: the text begins with the title's line."""
    header, article = _HEADER.match(article), article.rstrip()
    if not (header and article.endswith("\n</doc>")):
        raise BadRow("invalid_article", "it does not run from <doc ...> to </doc>. The file may be cut short.")
    text = article[header.end() :].removesuffix("</doc>").replace("\r\n", "\n")
    return {**header.groupdict(""), "title": text.partition("\n")[0], "text": text}
