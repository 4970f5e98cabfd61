"""Checks what a reader returned, and makes samples of it."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, Sized
from operator import countOf
from typing import Any

from tokenmill.core.errors import BadRow, TokenmillError
from tokenmill.corpora.state import Reader, overrides, traits_of
from tokenmill.workers.outcomes import Sample
from tokenmill.workers.tokenizers.deferred_ids import DeferredIds
from tokenmill.workers.tokenizers.ids import IntArray, TokenIds
from tokenmill.workers.tokenizers.references import require_unicode

_LISTS = (tuple, list)
_MAX_RUNS_OF_ONE = 8  # a longer mask of only ones was meant to have an item for each token


def split_prompts(reader: Reader, result: object) -> tuple[Sequence[Sized], Sequence[Sized], object]:
    """Return the prompts, the texts and the source in what a `PromptReader` returned."""
    if isinstance(result, _LISTS) and 2 <= len(result) <= 3:
        prompts, texts = result[0], result[1]
        if isinstance(prompts, _LISTS) and isinstance(texts, _LISTS):
            if len(prompts) == len(texts):
                return prompts, texts, result[2] if len(result) == 3 else None
            raise BadRow(
                "invalid_result",
                f"{type(reader).__name__}.process_line returned {len(prompts)} prompts and {len(texts)} texts. "
                "The lists must be of equal length.",
            )
    raise BadRow(
        "invalid_result",
        f"{type(reader).__name__}.process_line returned {result!r:.80}. It must return two lists, "
        "(prompts, texts), or those and a source. To leave a row out, return self.drop(reason).",
    )


def split_document(reader: Reader, result: object) -> tuple[str, object] | tuple[None, Any]:
    """Return the text and the source that a `DocumentReader` gave; or None, and the result of its `drop`."""
    text, source = result if type(result) is tuple and len(result) == 2 else (result, None)
    if isinstance(text, str):
        if text or traits_of(type(reader)).keeps_empty:
            return str.__str__(text), source  # a plain string, even if this one is of a subclass
        return None, reader.drop("empty", source)
    if isinstance(result, _LISTS) and (tuple(result[:2]) == ([], []) or overrides(reader, "drop")):
        return None, result
    raise BadRow(
        "invalid_result",
        f"{type(reader).__name__}.document returned {result!r:.80}. It must return a text, or a text and its "
        "source. To leave a row out, return self.drop(reason).",
    )


def split_source(result: Any) -> tuple[Any, str | None]:
    """Return the pairs and the source in what a `MaskReader` returned."""
    has_source = isinstance(result, _LISTS) and len(result) == 2 and isinstance(result[1], str)
    return (result[0], result[1]) if has_source else (result, None)


def split_masks(reader: Reader, result: object) -> tuple[Sequence[Sized], Sequence[Sized], object]:
    """Return the texts, the masks and the source in what a `MaskReader` returned."""
    pairs, source = split_source(result)
    try:
        samples = [(text, mask) for text, mask in filter(None, pairs)]
    except (TypeError, ValueError):
        problem = f"{type(reader).__name__}.process_line returned {result!r:.80}, not pairs of ids and a mask."
        raise BadRow("invalid_result", problem) from None
    return [text for text, _ in samples], [mask for _, mask in samples], source


class SampleMaker:
    """Makes samples of a reader's items. It copies ids, since a reader may use its own again for the next row.

    Ids that `process_sample` has put off stay text, if the worker would encode that with the same `tokenizer` and
    `prepare`.
    """

    def __init__(self, stores_text: bool, tokenizer: object, prepare: Callable[[str], str] | None) -> None:
        self._stores_text, self._tokenizer, self._prepare = stores_text, tokenizer, prepare

    def lone_text(self, result: Any) -> str | None:
        """Return the text, if a `PromptReader` gave the usual result: one sample, with no prompt and no source."""
        if type(result) is tuple and len(result) == 2:
            prompts, texts = result
            if type(prompts) is type(texts) is list and len(prompts) == len(texts) == 1:
                prompt, text = prompts[0], texts[0]
                if type(text) is DeferredIds and type(prompt) is TokenIds and not (prompt or prompt.text):
                    return text.pending_text(self._tokenizer, self._prepare)
        return None

    def prompted(self, prompt: object, text: object) -> str | Sample:
        if self._stores_text:
            first, second = _string(prompt), _string(text)
            return second if type(second) is str and not first else Sample(first, second, None, first + second)
        prompt_part, text_part = self._text_or_ids(prompt), self._text_or_ids(text)
        if type(text_part) is str and type(prompt_part) is TokenIds and not (prompt_part or prompt_part.text):
            return text_part  # most samples
        source_text = _source_text(prompt_part, text_part)
        if source_text is None:
            prompt_part, text_part = _ids(prompt), _ids(text)
        return Sample(_copied(prompt_part), _copied(text_part), None, source_text, _source_text(prompt_part))

    def masked(self, text: object, mask: object) -> Sample:
        if self._stores_text:
            raise TokenmillError("This corpus writes loss masks, which count tokens. It needs a tokenizer.")
        ids, runs = _ids(text), _ids(mask)
        if sum(runs) != len(ids) or min(runs, default=0) < 0 or _MAX_RUNS_OF_ONE < len(runs) == runs.count(1):
            raise BadRow(
                "invalid_result",
                f"its mask is {reprlib.repr(runs.tolist())}. A mask has run lengths, not an item for each token. They "
                f"must add up to the length of its text: [0, {len(ids)}] would train on all of it.",
            )
        return Sample(IntArray("i"), IntArray("i", ids), IntArray("i", runs), ids.text or _source_text(ids))

    def _text_or_ids(self, value: object) -> str | TokenIds:
        return (type(value) is DeferredIds and value.pending_text(self._tokenizer, self._prepare)) or _ids(value)


def _source_text(*parts: str | TokenIds) -> str | None:
    """Return the text that the parts stand for, or None if some ids have lost track of theirs."""
    text = "".join([part if isinstance(part, str) else part.text for part in parts])
    is_known = all(isinstance(part, str) or part.knows_its_text for part in parts)
    return text if is_known and (text or not any(parts)) else None


def _copied(part: str | TokenIds) -> str | IntArray:
    return part if isinstance(part, str) else IntArray("i", part)


def _ids(value: Any) -> TokenIds:
    if type(value) is TokenIds:
        return value
    if type(value) is DeferredIds:
        return value.encoded()
    if isinstance(value, dict) and "text" in value:  # as `LazyWriter.write` takes it
        return _ids(value["text"])
    if isinstance(value, str | bytes) and value:
        raise BadRow("invalid_result", f"the reader gave the text {value!r:.60}. Pass it through self.process_sample.")
    if isinstance(value, Mapping | Set):
        raise BadRow("invalid_result", f"the reader gave a {type(value).__name__} where a list of ids was expected.")
    items = list(value) if isinstance(value, Iterator) else value
    if _has_booleans(items):
        raise BadRow("invalid_result", "the reader gave booleans where ids or run lengths were expected.")
    try:
        return TokenIds.of(iter(items))
    except (TypeError, OverflowError):
        raise BadRow(
            "invalid_result",
            f"the reader gave {value!r:.60} where int32 ids were expected. process_sample makes ids only of a string.",
        ) from None


def _has_booleans(items: object) -> bool:
    if isinstance(items, _LISTS):
        return countOf(map(type, items), bool) > 0
    return str(getattr(items, "dtype", "")).endswith("bool")  # of NumPy or torch


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise BadRow("invalid_result", f"the reader gave {value!r:.60} where text was expected.")
    require_unicode(value)
    return value
