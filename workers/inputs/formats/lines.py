"""Plain text and JSONL, whose rows are lines, paragraphs, whole files or WikiExtractor's `<doc>` blocks."""

import io
import json
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from itertools import chain

from jiter import from_json

from tokenmill.core.errors import BadRow
from tokenmill.workers import kernel
from tokenmill.workers.inputs.chunks import Chunks, peek
from tokenmill.workers.inputs.formats.json_layouts import as_json_lines, lines_under_key
from tokenmill.workers.inputs.formats.row_format import BLANK, Row, RowFormat, Unreadable, text_of
from tokenmill.workers.inputs.input_file import InputOptions
from tokenmill.workers.kernel import Scan

# An object, or an array of objects or strings, perhaps after the tail of a broken row.
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*([^\n]*}\r?\n)?((\[\s*)?{\s*"|\[\s*"([^"\\]|\\.)*"\s*[,\]])')
# Within a paragraph or an article, line ends hide behind a byte that UTF-8 never has.
_HIDDEN_LF, _LF, _CR = b"\xfe", b"\xfen", b"\xfer"
_BLANK_LINES = re.compile(rb"\xfe(?:[ \t\f\v]*\xfe)+")
_KEPT_OF_A_BINARY_FILE_BYTES = 100

ARTICLE_START = b'<doc id="'
_HEADER = re.compile(r'<doc id="(?P<id>[^"]*)"(?: revid="[^"]*")?(?: url="(?P<url>.*?)")?.*>\r?\n')


class TextLines(RowFormat):
    """Plain text. As in Python's text mode, a lone CR ends a line too."""

    def split(self, data: bytes, max_row_bytes: int) -> list[Row]:
        if len(data) <= max_row_bytes:
            return data.splitlines() if b"\r" in data else io.BytesIO(data).readlines()  # 5 times faster
        lines: list[bytes | Unreadable] = []
        for line in io.BytesIO(data):
            too_large = len(line) - line[-2:].count(b"\r") - line.endswith(b"\n") > max_row_bytes
            lines += [Unreadable.too_large(line, max_row_bytes)] if too_large else line.splitlines()
        return lines

    def parse(self, row: Row) -> Row:
        if not isinstance(row, bytes):
            return super().parse(row)
        try:
            text = row.decode().removesuffix("\n")
        except UnicodeDecodeError:
            return super().parse(Unreadable.undecodable(row))
        return text if text and not text.isspace() else BLANK


class JsonLines(TextLines):
    """JSONL, and any other layout of JSON once the producer has put each record on a line."""

    def scan(self, data: bytes, text_key: str, other_keys: Sequence[str]) -> Scan | None:
        if not kernel.IS_BUILT:
            return None
        try:
            scan = kernel.scan_json_lines(data, text_key, other_keys)
        except ValueError:
            return None
        # A key with a dot in its name comes before the nested one. And the kernel does not end a line at a lone CR.
        has_dotted_name = any("." in key and key in scan.keys for key in [text_key, *other_keys])
        has_lone_cr = not scan.texts.lengths.all() and b"\r" in data and data.count(b"\r") > data.count(b"\r\n")
        return None if has_dotted_name or has_lone_cr else scan

    def parse(self, row: Row) -> Row:
        try:
            return from_json(row, cache_mode="keys")
        except TypeError:
            return super().parse(row)
        except ValueError as error:
            problem = str(error).replace("line 1 column", "column")
        text = super().parse(row)
        if text is BLANK:
            return BLANK
        if text.startswith("\ufeff"):  # as `cat` leaves one between files
            return self.parse(text.lstrip("\ufeff").encode())
        if "recursion limit" in problem:
            raise BadRow("too_deep", "it is nested more than 200 levels deep.")
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            cure = "If the file is not JSONL, give --read-as lines, or paragraphs, files, json, csv or tsv."
            if text.lstrip().startswith('{"'):
                cure = "Mend it, or check that the file is of this corpus."
            raise BadRow("invalid_json", f"{problem}. {cure}") from None
        if "hex escape" in problem:
            raise BadRow("lone_surrogate", f"it has half of a surrogate pair, which is not text: {problem}.")
        raise BadRow("invalid_json", f"{problem}.")


def paragraph_lines(chunks: Chunks) -> Chunks:
    """Yield the stream with each paragraph on one line, and its blank lines as they are."""
    head, chunks = peek(chunks, len(BOM_UTF8))
    chunks = chain([next(chunks, b"").removeprefix(BOM_UTF8)], chunks) if head == BOM_UTF8 else chunks
    held, skip = [b"\n"], 1  # as if a line had just ended, so that a first line can be seen to be blank
    for chunk in chunks:
        if body := chunk.rstrip():  # up to its last run of whitespace, which may go on in the next chunk
            yield _with_hidden_line_ends(b"".join([*held, body]))[skip:]
            held, skip = [], 0
        held.append(chunk[len(body) :])
    yield _with_hidden_line_ends(b"".join([*held, b"\n\n"]))[skip:-1]


def _with_hidden_line_ends(text: bytes) -> bytes:
    text = text.replace(_HIDDEN_LF, b"\xff").replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\n", _HIDDEN_LF)
    return _BLANK_LINES.sub(lambda blank: b"\n" * blank[0].count(_HIDDEN_LF), text)


class Paragraphs(TextLines):
    """Paragraphs as `paragraph_lines` gives them. Each stands at its first line, and `BLANK` at each of its others."""

    def split(self, data: bytes, max_row_bytes: int) -> list[Row]:
        rows: list[Row] = []
        for line in data.splitlines():
            text = line.replace(_HIDDEN_LF, b"\n")
            rows.append(Unreadable.too_large(text, max_row_bytes) if len(text) > max_row_bytes else text)
            rows += [BLANK] * text.count(b"\n")
        return rows


def whole_file(chunks: Chunks, max_row_bytes: int) -> bytes:
    """Return a file's contents, or enough of them to show that they are over the limit."""
    held, size = [], 0
    for chunk in chunks:
        held.append(chunk)
        size += len(chunk)
        if size > max_row_bytes + len(BOM_UTF8):
            break
    return b"".join(held)


class WholeFiles(RowFormat):
    """A file as one row, with its line ends as they are."""

    def split(self, data: bytes, max_row_bytes: int) -> list[Row]:
        if b"\0" in data:
            problem = "it is a binary file. Leave it out with --exclude or, if it is UTF-16, add --encoding utf-16."
            return [Unreadable("binary_file", problem, data[:_KEPT_OF_A_BINARY_FILE_BYTES])]
        return [text_of(data, max_row_bytes)]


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


TEXT, JSON, PARAGRAPHS, WHOLE_FILES = TextLines(), JsonLines(), Paragraphs(), WholeFiles()


def _restored(row: Row) -> Row:
    return row.replace(_LF, b"\n").replace(_CR, b"\r") if isinstance(row, bytes) else row


def kind_of_text(head: bytes, suffix: str, options: InputOptions) -> str:
    """Return the format of a text file, under the name that `--read-as` has for it, or "articles"."""
    looks_like_json = _JSON_START.match(head)
    if not (options.json or options.records_key):
        return "lines"
    if suffix in (".csv", ".tsv") and not looks_like_json:
        return suffix[1:]
    if options.records_key:
        return "json"
    if head.removeprefix(BOM_UTF8).lstrip().startswith(ARTICLE_START):
        return "articles"
    # Text needs a name that says so. Otherwise a file in some unknown format would be tokenized as it is.
    if options.text and suffix in (".txt", ".text") and not looks_like_json:
        return "lines"
    # A file of one line that is an array may be one row or many, and only its name can tell.
    return "jsonl" if options.arrays and suffix in (".jsonl", ".ndjson") and b"\n" not in head.strip() else "json"


def as_lines(kind: str, chunks: Chunks, options: InputOptions) -> tuple[RowFormat, Chunks, bool]:
    """Return the format of the rows, the stream with one on each line, and whether it was rewritten for that."""
    if options.records_key:
        return JSON, lines_under_key(chunks, options.records_key), True
    if kind == "json":
        return JSON, *as_json_lines(chunks)
    if kind == "articles":
        return Articles(), article_lines(chunks), True
    if kind == "paragraphs":
        return PARAGRAPHS, paragraph_lines(chunks), True
    return TEXT if kind == "lines" else JSON, chunks, False
