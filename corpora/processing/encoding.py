"""Checks what a reader returned, and turns it into columns."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.core.columns import UTF8, Column, lengths_of
from tokenmill.core.errors import BadRow, TokenmillError
from tokenmill.workers.tokenizers.ids import TokenIds

_NO_IDS = TokenIds.of(())


class Sample(NamedTuple):
    """`prompt` and `text` are UTF-8, or copies of ids, since a reader may use its own again for the next row.

    `content` is what is hashed: `source_text` if that is known, and otherwise the ids.
    """

    prompt: Any
    text: Any
    mask: Any
    source_text: str | None
    content: bytes


class Encoded(NamedTuple):
    """A batch's columns, and for each sample what the statistics need. `texts` are those that are known."""

    fields: dict[str, Column]
    lengths: NDArray[np.int32]
    trained: NDArray[np.int64]
    text_bytes: NDArray[np.int64]
    hashes: NDArray[np.uint64]
    texts: list[str]
    largest_id: int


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
            return Sample(_NO_IDS, array("i", text), None, text.text, text.text.encode())
        return _sample(prompt, text, None)

    def masked_sample(self, text: Any, mask: Any) -> Sample:
        if self.is_text:
            raise TokenmillError("This corpus writes loss masks, which count tokens. It needs a tokenizer.")
        text, runs = _ids(text), _ids(mask)
        if sum(runs) != len(text) or min(runs, default=0) < 0:
            problem = f"its mask's runs, {runs!r:.80}, must add up to the length of its text, {len(text)}."
            raise BadRow("invalid_result", problem)
        return _sample(_NO_IDS, text, runs)

    def of_samples(self, samples: list[Sample]) -> Encoded:
        prompts, texts, masks, source_texts, contents = zip(*samples, strict=True)
        item_type = UTF8 if self.is_text else np.int32
        prompt, text = Column.of(prompts, item_type), Column.of(texts, item_type)
        if masks[0] is None:
            return self._encoded({"prompt": prompt, "text": text}, text.lengths, source_texts, contents)
        trained = np.array([sum(runs[1::2]) for runs in masks])
        return self._encoded({"text": text, "mask": Column.of(masks, np.int32)}, trained, source_texts, contents)

    def of_documents(self, ids: Column, texts: Sequence[str]) -> Encoded:
        no_prompts = Column(ids.data[:0], np.zeros_like(ids.lengths))
        return self._encoded({"prompt": no_prompts, "text": ids}, ids.lengths, texts, list(map(str.encode, texts)))

    def _encoded(
        self, fields: dict[str, Column], trained: Any, source_texts: Sequence[str | None], contents: Sequence[bytes]
    ) -> Encoded:
        tokens = {name: column for name, column in fields.items() if name != "mask"}
        largest_id = -1 if self.is_text else max(int(column.data.max(initial=-1)) for column in tokens.values())
        text_bytes = lengths_of(contents)
        if None in source_texts:
            text_bytes *= np.array([text is not None for text in source_texts])
        return Encoded(
            fields={**fields, **{name: self._narrowed(column) for name, column in tokens.items()}},
            lengths=np.sum([column.lengths for column in tokens.values()], axis=0, dtype=np.int32),
            trained=trained,
            text_bytes=text_bytes,
            hashes=np.fromiter(map(xxh3_64_intdigest, contents), np.uint64, len(contents)),
            texts=list(filter(None, source_texts)),
            largest_id=largest_id,
        )

    def _narrowed(self, column: Column) -> Column:
        data = column.data.astype(self.dtype, copy=False)
        if data is not column.data and len(misfits := column.data[data != column.data]):
            raise TokenmillError(f"The id {misfits[0]:,} does not fit in {self.dtype}. Use --dtype int32.")
        return Column(data, column.lengths)


def _sample(prompt: TokenIds, text: TokenIds, mask: TokenIds | None) -> Sample:
    source_text = prompt.text + text.text
    ids = array("i", prompt), array("i", text), None if mask is None else array("i", mask)
    if prompt.knows_its_text and text.knows_its_text and (source_text or not (prompt or text)):
        return Sample(*ids, source_text, source_text.encode())
    return Sample(*ids, None, prompt.tobytes() + text.tobytes())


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
