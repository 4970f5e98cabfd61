"""Rewrites a JSON array, a list under a key or pretty-printed objects as one record a line.

A streaming parser would do per-row work in the producer, refuse `NaN`, and lose the whole file to one bad byte.
So this only finds where records end, with NumPy, and the workers parse each as they would a line of JSONL.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import jiter
import numpy as np
from numpy.typing import NDArray

from tokenmill.workers.inputs.chunks import Chunks, Malformed, peek

HEAD_BYTES = 1 << 16
_LONG_HEAD_BYTES = 4 << 20
_IF_NOT_JSON = "If the file is not one array, give --read-as lines or jsonl"
_RECORDS = re.compile(rb'"RECORDS"\s*:\s*\[')
_TWO_ROWS = re.compile(rb"\s*[{\[].*[}\]]\s*\n\s*[{\[]")  # with no comma between
_KEY_BYTES = 1 << 10  # how far before a bracket its key may begin
_KEY = re.compile(rb'[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*$')
_IS_PUNCTUATION = bytes(byte in b'"[]{},\n\r' for byte in range(256))
_NESTING = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])


class _Punctuation(NamedTuple):
    """A chunk's quotes, brackets, commas and line ends. `depth` is the nesting just after each."""

    positions: NDArray[np.intp]
    symbols: NDArray[np.uint8]
    in_string: NDArray[np.bool_]
    depth: NDArray[np.int64]

    @property
    def line_ends(self) -> NDArray[np.bool_]:
        return np.isin(self.symbols, list(b"\n\r"))


class _Scanner:
    """Finds the punctuation of JSON chunk by chunk, and keeps track of strings and nesting across chunks."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = self._escaped = False

    def scan(self, chunk: bytes) -> _Punctuation:
        unescaped = (b"_" + chunk[1:] if self._escaped else chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = unescaped.endswith(b"\\")
        positions = np.flatnonzero(np.frombuffer(unescaped.translate(_IS_PUNCTUATION), bool))
        symbols = np.frombuffer(unescaped, np.uint8)[positions]
        in_string = np.logical_xor.accumulate(symbols == ord('"')) ^ self.in_string
        depth = np.cumsum(_NESTING[symbols] * ~in_string) + self.depth
        if len(positions):
            self.in_string, self.depth = bool(in_string[-1]), int(depth[-1])
        return _Punctuation(positions, symbols, in_string, depth)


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
        return _object_lines(chunks), True
    return chunks, False


def _array_lines(opening: bytes, chunks: Chunks) -> Chunks:
    """Yield an array's elements as lines. The stream begins with `opening`, whose last byte is the array's `[`."""
    scanner = _Scanner()
    skip = len(opening)
    for chunk in chunks:
        chunk, skip = chunk[skip:], max(0, skip - len(chunk))
        if not chunk:
            continue
        found = scanner.scan(chunk)
        lines = _elements_as_lines(chunk, found, 0)
        closers = found.positions[found.depth < 0]
        if len(closers):
            yield lines[: closers[0]].tobytes() + b"\n"
            closing, rest = peek(chain([chunk[closers[0] :]], chunks), _LONG_HEAD_BYTES)
            # Reading on to the end is what checks a compressed file's checksum.
            if len(closing) == _LONG_HEAD_BYTES or not _is_json(opening + b"".join(rest)):
                raise Malformed(f"its JSON array is followed by {closing[1:].strip()[:40]!r}. {_IF_NOT_JSON}")
            return
        yield lines.tobytes()
    raise Malformed(f"its JSON array never ends: it is cut short, or a quote or a bracket is missing. {_IF_NOT_JSON}")


def lines_under_key(chunks: Chunks, key: str) -> Chunks:
    """Yield as lines the elements of the list that the dotted `key` leads to, in each top-level object."""
    scanner, route = _Scanner(), _Route(key)
    for chunk in filter(None, chunks):
        found = scanner.scan(chunk)
        lines = _elements_as_lines(chunk, found, route.depth)
        for start, stop, is_end in route.stretches(chunk, found):
            yield lines[start:stop].tobytes() + b"\n" * is_end
    if scanner.depth or scanner.in_string:
        raise Malformed("its JSON never ends: the file is cut short, or a quote or a bracket is missing")
    route.require_found()


class _Route:
    """Follows the brackets of a stream into the lists that one dotted key leads to, and out again."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._steps = ["", *key.split(".")]  # the first is into the top-level object
        self.depth = len(self._steps)
        self._steps_taken = 0
        self._before = b""
        self._objects = self._lists = 0
        self._other_keys: dict[str, None] = {}

    def stretches(self, chunk: bytes, found: _Punctuation) -> Iterator[tuple[int, int, bool]]:
        """Yield each stretch of the next chunk that lies within such a list, and whether the list ends there."""
        nesting = _NESTING[found.symbols] * ~found.in_string
        outside = found.depth - (nesting > 0)  # the depth around a bracket
        near, start = (nesting != 0) & (outside < self.depth), 0
        for position, step, level in zip(
            *(each[near].tolist() for each in (found.positions, nesting, outside)), strict=True
        ):
            if step < 0 and level < self._steps_taken:
                if self._steps_taken == self.depth:
                    yield start, position, True
                self._steps_taken = level
            elif step > 0 and level == self._steps_taken and self._leads_on(chunk, position):
                self._steps_taken, start = level + 1, position + 1
        if self._steps_taken == self.depth:
            yield start, len(chunk), False
        self._before = (self._before + chunk[-_KEY_BYTES:])[-_KEY_BYTES:]

    def _leads_on(self, chunk: bytes, position: int) -> bool:
        level, is_list = self._steps_taken, chunk[position] == ord("[")
        if not level:
            self._objects += 1
            return not is_list
        match = _KEY.search((self._before + chunk[max(position - _KEY_BYTES, 0) : position])[-_KEY_BYTES:])
        key = jiter.from_json(match[1]) if match and _is_json(match[1]) else ""
        if key == self._steps[level] and is_list == (level + 1 == self.depth):
            self._lists += is_list
            return True
        if len(self._other_keys) < 10:
            self._other_keys[".".join([*self._steps[1:level], key]) + " (an object)" * (not is_list)] = None
        return False

    def require_found(self) -> None:
        if self._lists < max(self._objects, 1):
            holder = f"{self._objects - self._lists:,} of its objects have" if self._lists else "it has"
            others = f". It has: {', '.join(self._other_keys)}" if self._other_keys else ""
            raise Malformed(f"{holder} no list under the --records-key {self._key!r}{others}")


def _elements_as_lines(chunk: bytes, found: _Punctuation, depth: int) -> NDArray[np.uint8]:
    """Return the chunk with a line end for each comma at that depth, and with no others."""
    lines = _without_line_ends(chunk, found, found.line_ends)
    lines[found.positions[(found.symbols == ord(",")) & ~found.in_string & (found.depth == depth)]] = ord("\n")
    return lines


def _object_lines(chunks: Chunks) -> Chunks:
    scanner = _Scanner()
    for chunk in filter(None, chunks):
        found = scanner.scan(chunk)
        yield _without_line_ends(chunk, found, found.line_ends & (found.depth > 0)).tobytes()
    if scanner.depth or scanner.in_string:
        raise Malformed("its last JSON object never ends: the file is cut short, or a quote or a bracket is missing")


def _without_line_ends(chunk: bytes, found: _Punctuation, which: NDArray[np.bool_]) -> NDArray[np.uint8]:
    result = np.frombuffer(chunk, np.uint8).copy()
    # Inside a string a raw line end is an error, and a space would hide it. Another control character keeps it one.
    result[found.positions[which]] = np.where(found.in_string[which], ord("\v"), ord(" "))
    return result


def _depth_after(text: bytes) -> int | None:
    scanner = _Scanner()
    scanner.scan(text)
    return None if scanner.in_string else scanner.depth


def _first_value(text: bytes) -> bytes:
    """Return the array or object that the text starts with, or nothing if that does not end within the text."""
    found = _Scanner().scan(text)
    ends = found.positions[(found.depth == 0) & ~found.line_ends]
    return text[: ends[0] + 1] if len(ends) else b""


def _is_json(text: bytes) -> bool:
    try:
        jiter.from_json(text.removeprefix(BOM_UTF8))
    except ValueError:
        return False
    return True
