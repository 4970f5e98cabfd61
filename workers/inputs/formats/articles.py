"""WikiExtractor's `<doc>` blocks, which only look like XML. The producer puts each on one line, for the workers."""

import re

from tokenmill.core.errors import BadRow
from tokenmill.workers.inputs.chunks import Chunks
from tokenmill.workers.inputs.formats.lines import TextLines
from tokenmill.workers.inputs.formats.row_format import BLANK, Row, Unreadable

ARTICLE_START = b'<doc id="'

# Line ends hide behind a byte that UTF-8 never has.
_LF, _CR = b"\xfen", b"\xfer"
_HEADER = re.compile(r'<doc id="(?P<id>[^"]*)"(?: revid="[^"]*")?(?: url="(?P<url>.*?)")?.*>\r?\n')


def article_lines(chunks: Chunks) -> Chunks:
    """Yield the stream with one article on each line."""
    held = b""  # the end of the last chunk, where a `<doc` may begin
    for chunk in chunks:
        data = held + chunk.replace(b"\n", _LF).replace(b"\r", _CR)
        data = data.replace(_LF + ARTICLE_START, b"\n" + ARTICLE_START)
        end = max(len(data) - len(_LF + ARTICLE_START), 0)
        yield data[:end]
        held = data[end:]
    yield held


class Articles(TextLines):
    """Articles as `article_lines` gives them. As in WikiExtractor's older JSON, the text begins with the title."""

    def parse(self, row: Row) -> Row:
        article = super().parse(_restored(row))
        if article is BLANK:
            return BLANK
        header, article = _HEADER.match(article), article.rstrip()
        if not (header and article.endswith("\n</doc>")):
            raise BadRow("invalid_article", "it does not run from <doc ...> to </doc>. The file may be cut short.")
        text = article[header.end() :].removesuffix("</doc>").replace("\r\n", "\n")
        return {**header.groupdict(""), "title": text.partition("\n")[0], "text": text}

    def show(self, row: Row) -> str:
        return super().show(_restored(row.content if isinstance(row, Unreadable) else row))


ARTICLES = Articles()


def _restored(row: Row) -> Row:
    return row.replace(_LF, b"\n").replace(_CR, b"\r") if isinstance(row, bytes) else row
