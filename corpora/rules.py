"""A reader as a rule for the pipeline, which calls it for each row, checks its result and makes samples of that."""

import random
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, Sized
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.core.columns import UTF8, type_name
from tokenmill.core.console import say
from tokenmill.core.errors import BadRow, TokenmillError, UsageError
from tokenmill.core.options import flag_of
from tokenmill.core.resources import SMALL_VOCAB_SIZE
from tokenmill.core.settings import Settings
from tokenmill.corpora.punctuation import punctuation_standardization
from tokenmill.corpora.state import Reader, RowNotes, is_ours, is_set_by_user, overrides, state_of, traits_of
from tokenmill.workers.filters.classify import MIN_SCORE, Model, classifier_filters, load_model, required_model
from tokenmill.workers.filters.filter import DownSample, Filter, MaxTokens, MinTokens, NoTokens, Timing
from tokenmill.workers.inputs import pieces
from tokenmill.workers.inputs.discovery import skip_rule
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.inputs.input_file import InputOptions
from tokenmill.workers.outcomes import Kept, Outcome, Sample
from tokenmill.workers.rule import Context, Rule
from tokenmill.workers.tokenizers.deferred_ids import DeferredIds
from tokenmill.workers.tokenizers.ids import IntArray, TokenIds
from tokenmill.workers.tokenizers.loading import vocabulary_size
from tokenmill.workers.tokenizers.references import require_unicode
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.identity import CUT_VERSION, CutRule

_ROW_METHODS = ("process_line", "document", "tokenize_worker")  # those that are given rows
_LISTS = (tuple, list)
_HOW_TO_DROP = "To leave a row out, return self.drop(reason)."
_MAX_RUNS_OF_ONE = 8  # a longer mask of only ones was meant to have an item for each token


class ReaderRule(Rule):
    """Calls `process_line` for each row."""

    def __init__(self, reader: Reader, name: str, dtype: np.dtype) -> None:
        self.reader = reader
        self._state = state = state_of(reader)
        self._traits = traits_of(type(reader))
        if self._traits.prepare:
            self._traits.prepare(reader)
        self._tokenizer = reader.tokenizer  # which `process_line` gets even where nothing is tokenized
        if type(reader).parse_special_tokens and isinstance(reader.tokenizer, Tokenizer):
            self._tokenizer = reader.tokenizer.variant(parse_special_tokens=True, reference_only=False)
        tokenizer = self._tokenizer if reader.tokenize else None
        if isinstance(tokenizer, Tokenizer) and len(tokenizer) > SMALL_VOCAB_SIZE and not is_ours(type(reader)):
            tokenizer.IdToToken(0)  # loads the reference, or each worker would if the reader asks it about a token
        settings = replace(state.settings, corpus=name, dtype=type_name(dtype))
        if settings.lang and settings.lang_min_score is None and not self._traits.filters_language:
            settings = replace(settings, lang_min_score=MIN_SCORE)
        language_model = state.prepared if self._traits.filters_language else _language_model(settings)
        filters = _filters_for(settings, tokenizer, language_model)
        self.has_own_filters = bool(filters)
        if not self._traits.keeps_empty:
            filters.append(NoTokens())
        super().__init__(settings, tokenizer, _input_options(reader, settings), filters)

        limits = [reader.TASK_QUEUE_LIMIT, reader.DONE_QUEUE_LIMIT]
        self.max_batches_in_flight = min((limit for limit in limits if limit and limit > 0), default=sys.maxsize)
        self.prepare_text = None if type(reader).reserve_punct else punctuation_standardization
        self._samples = _SampleMaker(dtype == UTF8, tokenizer, self.prepare_text)
        self._gives_masks = self._traits.gives == "masks"
        if tokenizer is not None and self.prepare_text and not is_set_by_user(reader, "reserve_punct"):
            cure = "" if is_ours(type(reader)) else " To keep them, set reserve_punct = True in the class."
            self.remark = f"{name} makes curly quotes and en dashes ASCII, as in GLM.{cure}"
        if settings.add_token:
            self.remark += (
                f"{' ' * bool(self.remark)}With --add-token, the tokenizer has {vocabulary_size(tokenizer):,} tokens. "
                "Load it from the store's `tokenizer` folder, and resize the model's embeddings if they are fewer."
            )
        self._may_draw = not isinstance(self, DocumentRule) or not is_ours(type(reader))
        changes_text = self.is_ordered or self.prepare_text or overrides(reader, "document")
        if self._traits.takes_bare_text and _is_plain(reader, dtype) and not changes_text:
            self.text_key = settings.text_key or "text"

    def setup(self) -> None:
        self.reader.setup()

    def begin(self, context: Context) -> Callable[[Row], Row]:
        self._state.context = context
        if self._may_draw:  # our document corpora never do, and seeding is a fifth of the work on a one-row file
            random.seed(context.seed)
            np.random.seed([context.seed >> 32, context.seed & 0xFFFFFFFF])
        return context.format.parse

    def apply(self, row: Row) -> Outcome:
        reader, notes = self.reader, self._state.notes
        notes.drop = notes.source = notes.prompt = None
        result = reader.process_line(row, self._tokenizer, reader.tokenize)
        if not (notes.source or self._gives_masks) and (text := self._samples.lone_text(result)):
            return text  # which the steps below would come to, in twice the time
        firsts, seconds, source = (_split_masks if self._gives_masks else split_prompts)(reader, result)
        make = self._samples.masked if self._gives_masks else self._samples.prompted
        samples = list(map(make, firsts, seconds))
        notes.source = source or notes.source
        if len(samples) == 1 and type(samples[0]) is str and not notes.source:
            return samples[0]
        return notes.outcome(samples)


class DocumentRule(ReaderRule):
    """Calls `document` for each row, and hands its text over as it is. That is what `process_line` would come to."""

    def apply(self, row: Row) -> Outcome:
        result = self.reader.document(row)
        if type(result) is str and result:
            return result
        if type(result) is tuple and len(result) == 2 and type(result[0]) is type(result[1]) is str and result[0]:
            return Kept(result[:1], result[1])  # the usual text and source, without the checks below
        text, source = split_document(self.reader, result)
        if text is None:
            notes, self._state.notes = self._state.notes, RowNotes()
            return notes.outcome(())
        return Kept((text,), str(source) if source else None)


def rule_without_hooks(reader: Reader, name: str, dtype: np.dtype) -> ReaderRule:
    gives_documents = traits_of(type(reader)).gives == "documents"
    return (DocumentRule if gives_documents and _is_plain(reader, dtype) else ReaderRule)(reader, name, dtype)


def _is_plain(reader: Reader, dtype: np.dtype) -> bool:
    """Tell whether nothing of a user's lies between a document and its ids, so that `process_line` can be skipped."""
    is_own = type(reader.tokenizer) is Tokenizer if reader.tokenize else dtype == UTF8
    return is_own and not overrides(reader, "process_line", "process_sample", "drop")


def _filters_for(settings: Settings, tokenizer: object, language_model: Model | None) -> list[Filter]:
    """Return the filters that the settings ask for, the cheapest first."""
    if (settings.min_tokens or settings.max_tokens) and tokenizer is None:
        raise UsageError("--min-tokens and --max-tokens count tokens, so they cannot go with --no-tokenize.")
    filters: list[Filter] = []
    if settings.max_tokens:
        filters.append(MaxTokens(settings.max_tokens))
    if settings.min_tokens:
        filters.append(MinTokens(settings.min_tokens))
    filters += classifier_filters(settings, tokenizer, language_model)
    if settings.sample:  # which needs each sample's source
        place = len(filters) if settings.classifier_of(settings.source_key) else 0
        filters.insert(place, DownSample(settings.sample, settings.seed))
    for before, after in pairwise(filters):  # what a classifier drops is not encoded, unless tokens are counted first
        after.timing = Timing.TOKENS if before.timing is Timing.TOKENS else after.timing
    return filters


def _language_model(settings: Settings) -> Model | None:
    if settings.lang:
        return required_model(load_model(settings.lang_model) if settings.lang_model else None)
    if spare := sorted(settings.given().keys() & {"lang_model", "lang_chars", "lang_min_score"}):
        raise UsageError(f"{flag_of(spare[-1])} needs --lang, the label of the language to keep, such as en.")
    return None


def _input_options(reader: Reader, settings: Settings) -> InputOptions:
    own_traits, is_built_in = traits_of(type(reader)), is_ours(type(reader))
    columns, has_own_columns = _columns(reader, settings), is_set_by_user(reader, "COLUMNS")
    # Without the key of its text, a row of the `text` corpus is bad, and --source-key has a check of its own.
    optional = columns if "text_key" in own_traits.flags and not has_own_columns else own_traits.optional_keys
    source_key = settings.row_source_key if "source_key" in own_traits.flags else None
    return InputOptions(
        json=reader.is_json or not reader.split_row,
        text="text_key" in own_traits.flags and not (settings.text_key or source_key),
        arrays=reader.split_row and (own_traits.reads_arrays or overrides(reader, *_ROW_METHODS)),
        columns=columns,
        encoding=settings.encoding,
        max_row_bytes=settings.max_row_bytes,
        cut_rule=CutRule(CUT_VERSION, pieces.PIECE_BYTES, () if is_built_in else columns),
        is_built_in=is_built_in,
        has_own_columns=has_own_columns,
        skip_bad_files=settings.skip_bad_files,
        read_as=settings.read_as,
        records_key=settings.records_key,
        asked_keys=list(dict.fromkeys(filter(None, [source_key, settings.id_key, *settings.row_keys]))),
        expected_keys=[key for key in columns if key not in [*optional, *settings.ignore_key, source_key]],
        skip_rule=skip_rule(settings),
    )


def _columns(reader: Reader, settings: Settings) -> tuple[str, ...]:
    """Return the keys that the reader takes of a table's rows, or none for all."""
    columns = sorted(reader.COLUMNS, key=str) if isinstance(reader.COLUMNS, Set) else reader.COLUMNS
    if not (isinstance(columns, list | tuple) and all(isinstance(key, str) for key in columns)):
        if columns is not None:  # which is no error, since a reader may have had such an attribute before we did
            say(f"{type(reader).__name__}.COLUMNS is not a list of names, so all columns are read.", once=True)
        return ()
    # A built-in corpus's list says nothing about what the methods of a subclass read.
    if not columns or (overrides(reader, *_ROW_METHODS, "process_sample") and not is_set_by_user(reader, "COLUMNS")):
        return ()
    flags = traits_of(type(reader)).flags
    text_key = settings.text_key if "text_key" in flags else None
    source_key = settings.row_source_key if "source_key" in flags else None
    return *(text_key or key if key == "text" else key for key in columns), *filter(None, [source_key])


def split_prompts(reader: Reader, result: object) -> tuple[Sequence[Sized], Sequence[Sized], object]:
    """Return the prompts, the texts and the source in what a `PromptReader` returned."""
    if isinstance(result, _LISTS) and 2 <= len(result) <= 3:
        prompts, texts = result[0], result[1]
        if isinstance(prompts, _LISTS) and isinstance(texts, _LISTS):
            if len(prompts) == len(texts):
                return prompts, texts, result[2] if len(result) == 3 else None
            counts = f"{len(prompts)} prompts and {len(texts)} texts"
            raise _returned(reader, "process_line", f"{counts}. The lists must be of equal length.")
    expected = "two lists, (prompts, texts), or those and a source"
    raise _returned(reader, "process_line", f"{result!r:.80}. It must return {expected}. {_HOW_TO_DROP}")


def split_document(reader: Reader, result: object) -> tuple[str, object] | tuple[None, Any]:
    """Return the text and the source that a `DocumentReader` gave; or None, and the result of its `drop`."""
    text, source = result if type(result) is tuple and len(result) == 2 else (result, None)
    if isinstance(text, str):
        if text or traits_of(type(reader)).keeps_empty:
            return str.__str__(text), source  # a plain string, even if this one is of a subclass
        return None, reader.drop("empty", source)
    if isinstance(result, _LISTS) and (tuple(result[:2]) == ([], []) or overrides(reader, "drop")):
        return None, result
    expected = "a text, or a text and its source"
    raise _returned(reader, "document", f"{result!r:.80}. It must return {expected}. {_HOW_TO_DROP}")


def split_source(result: Any) -> tuple[Any, str | None]:
    """Return the pairs and the source in what a `MaskReader` returned."""
    has_source = isinstance(result, _LISTS) and len(result) == 2 and isinstance(result[1], str)
    return (result[0], result[1]) if has_source else (result, None)


def _split_masks(reader: Reader, result: object) -> tuple[Sequence[Sized], Sequence[Sized], object]:
    """Return the texts, the masks and the source in what a `MaskReader` returned."""
    pairs, source = split_source(result)
    try:
        samples = [(text, mask) for text, mask in filter(None, pairs)]
    except (TypeError, ValueError):
        raise _returned(reader, "process_line", f"{result!r:.80}, not pairs of ids and a mask.") from None
    return [text for text, _ in samples], [mask for _, mask in samples], source


def _returned(reader: Reader, method: str, what: str) -> BadRow:
    return BadRow("invalid_result", f"{type(reader).__name__}.{method} returned {what}")


class _SampleMaker:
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
    is_array_of_booleans = str(getattr(items, "dtype", "")).endswith("bool")  # of NumPy or torch
    if is_array_of_booleans or (isinstance(items, _LISTS) and bool in map(type, items)):
        raise BadRow("invalid_result", "the reader gave booleans where ids or run lengths were expected.")
    try:
        return TokenIds.of(iter(items))
    except (TypeError, OverflowError):
        cure = "process_sample makes ids only of a string."
        raise BadRow("invalid_result", f"the reader gave {value!r:.60} where int32 ids were expected. {cure}") from None


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise BadRow("invalid_result", f"the reader gave {value!r:.60} where text was expected.")
    require_unicode(value)
    return value
