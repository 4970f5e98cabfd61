"""Checks what a reader returned, and turns it into columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.corpora.errors import BadRow
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.field import UTF8, Column

_NO_IDS = TokenIds.of(())


class Sample(NamedTuple):
    """`prompt` and `text` are ids or UTF-8. `content` is what is hashed: `source_text` if known, else the ids."""

    prompt: Any
    text: Any
    mask: TokenIds | None
    source_text: str | None
    content: bytes


class Encoding:
    """How samples are stored: as ids of `dtype`, or as text where that is UTF8."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.is_text = dtype == UTF8

    def prompt_sample(self, prompt: Any, text: Any) -> Sample:
        if self.is_text:
            prompt_bytes, text_bytes = _utf8(prompt), _utf8(text)
            return Sample(prompt_bytes, text_bytes, None, prompt + text, prompt_bytes + text_bytes)
        if type(prompt) is not TokenIds:
            prompt = _ids(prompt)
        if type(text) is not TokenIds:
            text = _ids(text)
        if text.text and not prompt:  # most samples, so it is worth the short cut
            return Sample(prompt, text, None, text.text, text.text.encode())
        return _sample(prompt, text, None)

    def masked_sample(self, text: Any, mask: Any) -> Sample:
        if self.is_text:
            raise TokenmillError("This corpus writes loss masks, which count tokens. It needs a tokenizer.")
        text, runs = _ids(text), _ids(mask)
        if sum(runs) != len(text) or min(runs, default=0) < 0:
            problem = f"its mask's runs, {runs!r:.80}, must add up to the length of its text, {len(text)}."
            raise BadRow("invalid_result", problem)
        return _sample(_NO_IDS, text, runs)

    def column(self, items: Sequence[Any]) -> Column:
        return Column(np.frombuffer(b"".join(items), UTF8 if self.is_text else np.int32), lengths_of(items))

    def narrowed(self, column: Column) -> tuple[Column, int]:
        """The column in the store's type, and its largest id."""
        if self.is_text or not len(column.data):
            return Column(column.data.astype(self.dtype, copy=False), column.lengths), -1
        largest = int(column.data.max())
        if self.dtype != np.int32:
            limits = np.iinfo(self.dtype)
            for extreme in (largest, int(column.data.min())):
                if not limits.min <= extreme <= limits.max:
                    raise TokenmillError(f"The id {extreme:,} does not fit in {self.dtype}. Use --dtype int32.")
        return Column(column.data.astype(self.dtype, copy=False), column.lengths), largest


def lengths_of(items: Sequence[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(len, items), np.int64, len(items))


def _sample(prompt: TokenIds, text: TokenIds, mask: TokenIds | None) -> Sample:
    source_text = prompt.text + text.text
    if prompt.knows_its_text and text.knows_its_text and (source_text or not (prompt or text)):
        return Sample(prompt, text, mask, source_text, source_text.encode())
    return Sample(prompt, text, mask, None, prompt.tobytes() + text.tobytes())


def _ids(value: Any) -> TokenIds:
    if isinstance(value, dict) and "text" in value:  # as `LazyWriter.write` takes it
        value = value["text"]
    if isinstance(value, TokenIds):
        return value
    if isinstance(value, str | bytes) and value:
        raise BadRow("invalid_result", f"the reader gave the text {value!r:.60}. Pass it through self.process_sample.")
    try:
        return TokenIds.of(iter(value))
    except (TypeError, OverflowError):
        raise BadRow("invalid_result", f"the reader gave {value!r:.60} where int32 ids were expected.") from None


def _utf8(value: Any) -> bytes:
    if not isinstance(value, str):
        raise BadRow("invalid_result", f"the reader gave {value!r:.60} where text was expected.")
    return value.encode()
