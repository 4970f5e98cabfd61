"""Text and JSON, whose rows are lines once the producer has put each on a line of its own.

Paragraphs, WikiExtractor's `<doc>` blocks, JSON arrays and pretty-printed objects are rewritten for that. A streaming
parser would do per-row work in the producer, refuse `NaN`, and lose the whole file to one bad byte. So NumPy only
finds where JSON's records end, and the workers parse each as they would a line of JSONL.
"""

import io
import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from jiter import from_json
from numpy.typing import NDArray

from tokenmill.core.errors import BadRow
from tokenmill.workers import kernel
from tokenmill.workers.inputs.chunks import Chunks, Malformed, peek, skipping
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

HEAD_BYTES = 1 << 16
_LONG_HEAD_BYTES = 4 << 20
_IF_NOT_JSON = "If the file is not one array, give --read-as lines or jsonl"
_NEVER_ENDS = "never ends: the file is cut short, or a quote or a bracket is missing"
_RECORDS = re.compile(rb'"RECORDS"\s*:\s*\[')
_TWO_ROWS = re.compile(rb"\s*[{\[].*[}\]]\s*\n\s*[{\[]")  # with no comma between
_KEY_BYTES = 1 << 10  # how far before a bracket its key may begin
_KEY = re.compile(rb'[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*$')
_IS_PUNCTUATION = bytes(byte in b'"[]{},\n\r' for byte in range(256))
_NESTING = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])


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


class _Scanned(NamedTuple):
    """A chunk with its quotes, brackets, commas and line ends. `depth` is the nesting just after each."""

    chunk: bytes
    positions: NDArray[np.intp]
    symbols: NDArray[np.uint8]
    in_string: NDArray[np.bool_]
    depth: NDArray[np.int64]

    @property
    def line_ends(self) -> NDArray[np.bool_]:
        return np.isin(self.symbols, list(b"\n\r"))

    def without(self, line_ends: NDArray[np.bool_]) -> NDArray[np.uint8]:
        result = np.frombuffer(self.chunk, np.uint8).copy()
        # Inside a string a raw line end is an error, which a space would hide. Another control character keeps it one.
        result[self.positions[line_ends]] = np.where(self.in_string[line_ends], ord("\v"), ord(" "))
        return result

    def elements_as_lines(self, depth: int) -> NDArray[np.uint8]:
        """Return the chunk with a line end for each comma at that depth, and with no others."""
        lines = self.without(self.line_ends)
        lines[self.positions[(self.symbols == ord(",")) & ~self.in_string & (self.depth == depth)]] = ord("\n")
        return lines

    def brackets(self, depth: int) -> Iterator[tuple[int, bool, int]]:
        """Yield the position of each bracket that has less than this depth around it, if it opens, and that depth."""
        nesting = _NESTING[self.symbols] * ~self.in_string
        around = self.depth - (nesting > 0)
        near = (nesting != 0) & (around < depth)
        return zip(self.positions[near].tolist(), (nesting[near] > 0).tolist(), around[near].tolist(), strict=True)


def _scan(chunks: Iterable[bytes], if_unclosed: str = "", depth: int = 0) -> Iterator[_Scanned]:
    """Find the punctuation of JSON chunk by chunk, and keep track of strings and nesting across chunks."""
    is_in_string = is_escaped = False
    for chunk in filter(None, chunks):
        unescaped = (b"_" + chunk[1:] if is_escaped else chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        is_escaped = unescaped.endswith(b"\\")
        positions = np.flatnonzero(np.frombuffer(unescaped.translate(_IS_PUNCTUATION), bool))
        symbols = np.frombuffer(unescaped, np.uint8)[positions]
        in_string = np.logical_xor.accumulate(symbols == ord('"')) ^ is_in_string
        depths = np.cumsum(_NESTING[symbols] * ~in_string) + depth
        if len(positions):
            is_in_string, depth = bool(in_string[-1]), int(depths[-1])
        yield _Scanned(chunk, positions, symbols, in_string, depths)
    if depth or is_in_string:
        raise Malformed(if_unclosed)


def as_json_lines(chunks: Chunks) -> tuple[Chunks, bool]:
    """Return the stream with one JSON value a line, and whether it had to be rewritten for that."""
    head, chunks = peek(chunks, HEAD_BYTES)
    start = len(head) - len(head.removeprefix(BOM_UTF8).lstrip())
    opener = head[start : start + 1]
    if opener not in (b"[", b"{"):
        return chunks, False
    if b"\n" not in head[start:] and (opener == b"[" or _RECORDS.search(head)):
        head, chunks = peek(chunks, _LONG_HEAD_BYTES)
    first_line, rest = [*re.split(rb"[\r\n]", head[start:], maxsplit=1), b""][:2]
    if rest.strip() and _depth_after(first_line) == 0:
        return chunks, False
    if opener == b"[" and first_line.strip() != b"[" and _TWO_ROWS.match(rest):
        return chunks, False  # JSONL with a broken first row
    if opener == b"[":
        return _array_lines(head[: start + 1], chunks), True
    for match in _RECORDS.finditer(head):
        if _depth_after(head[: match.start()]) == 1 and not _first_value(head[: match.start()]):
            return _array_lines(head[: match.end()], chunks), True
    # Otherwise it is JSONL, perhaps with a broken first row.
    is_indented = first_line.strip() == b"{" and rest.lstrip().startswith(b'"')
    if is_indented or (rest.strip() and _is_json(_first_value(head))):
        scans = _scan(chunks, f"its last JSON object {_NEVER_ENDS}")
        return (found.without(found.line_ends & (found.depth > 0)).tobytes() for found in scans), True
    return chunks, False


def _array_lines(opening: bytes, chunks: Chunks) -> Chunks:
    """Yield an array's elements as lines. The stream begins with `opening`, whose last byte is the array's `[`."""
    if_unclosed = f"its JSON array never ends: it is cut short, or a quote or a bracket is missing. {_IF_NOT_JSON}"
    for found in _scan(skipping(chunks, len(opening)), if_unclosed, depth=1):
        lines, closers = found.elements_as_lines(1), found.positions[found.depth < 1]
        if len(closers):
            yield lines[: closers[0]].tobytes() + b"\n"
            closing, rest = peek(chain([found.chunk[closers[0] :]], chunks), _LONG_HEAD_BYTES)
            # Reading on to the end is what checks a compressed file's checksum.
            if len(closing) == _LONG_HEAD_BYTES or not _is_json(opening + b"".join(rest)):
                raise Malformed(f"its JSON array is followed by {closing[1:].strip()[:40]!r}. {_IF_NOT_JSON}")
            return
        yield lines.tobytes()


def lines_under_key(chunks: Chunks, key: str) -> Chunks:
    """Yield as lines the elements of the list that the dotted `key` leads to, in each top-level object."""
    steps = ["", *key.split(".")]  # the first is into the top-level object
    depth, before, other_keys = len(steps), b"", dict[str, None]()
    steps_taken = objects = lists = 0
    for found in _scan(chunks, f"its JSON {_NEVER_ENDS}"):
        chunk, lines, start = found.chunk, found.elements_as_lines(depth), 0
        for position, opens, level in found.brackets(depth):
            if not opens and level < steps_taken:
                if steps_taken == depth:
                    yield lines[start:position].tobytes() + b"\n"
                steps_taken = level
            elif opens and level == steps_taken:
                objects += level == 0
                is_list = chunk[position] == ord("[")
                name = _last_key(before + chunk[max(position - _KEY_BYTES, 0) : position]) if level else ""
                if name == steps[level] and is_list == (level + 1 == depth):
                    steps_taken, start, lists = level + 1, position + 1, lists + is_list
                elif level and len(other_keys) < 10:
                    other_keys[".".join([*steps[1:level], name]) + " (an object)" * (not is_list)] = None
        if steps_taken == depth:
            yield lines[start:].tobytes()
        before = (before + chunk[-_KEY_BYTES:])[-_KEY_BYTES:]
    if lists < max(objects, 1):
        holder = f"{objects - lists:,} of its objects have" if lists else "it has"
        others = f". It has: {', '.join(other_keys)}" if other_keys else ""
        raise Malformed(f"{holder} no list under the --records-key {key!r}{others}")


def _last_key(text: bytes) -> str:
    match = _KEY.search(text[-_KEY_BYTES:])
    return from_json(match[1]) if match and _is_json(match[1]) else ""


def _depth_after(text: bytes) -> int | None:
    found = next(_scan([text]))
    return None if found.in_string[-1] else found.depth[-1]


def _first_value(text: bytes) -> bytes:
    """Return the array or object that the text starts with, or nothing if that does not end within the text."""
    found = next(_scan([text]))
    ends = found.positions[(found.depth == 0) & ~found.line_ends]
    return text[: ends[0] + 1] if len(ends) else b""


def _is_json(text: bytes) -> bool:
    try:
        from_json(text.removeprefix(BOM_UTF8))
    except ValueError:
        return False
    return True
