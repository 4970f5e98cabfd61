"""Rewrites a JSON array, a list under a key or pretty-printed objects as one record a line.

A streaming parser would do per-row work in the producer, refuse `NaN`, and lose the whole file to one bad byte.
So this only finds where records end, with NumPy, and the workers parse each as they would a line of JSONL.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import jiter
import numpy as np
from numpy.typing import NDArray

from tokenmill.workers.inputs.chunks import Chunks, Malformed, peek, skipping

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
    return jiter.from_json(match[1]) if match and _is_json(match[1]) else ""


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
        jiter.from_json(text.removeprefix(BOM_UTF8))
    except ValueError:
        return False
    return True
