"""A reader as a rule for the pipeline."""

import random
import sys
from collections.abc import Callable, Set
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tokenmill.core.columns import UTF8, type_name
from tokenmill.core.console import say
from tokenmill.core.errors import UsageError
from tokenmill.core.options import flag_of
from tokenmill.core.resources import SMALL_VOCAB_SIZE
from tokenmill.core.settings import Settings
from tokenmill.corpora.punctuation import punctuation_standardization
from tokenmill.corpora.returned import SampleMaker, split_document, split_masks, split_prompts
from tokenmill.corpora.state import Reader, RowNotes, is_ours, is_set_by_user, overrides, state_of, traits_of
from tokenmill.workers.filters.classify import MIN_SCORE, Model, classifier_filters, load_model, required_model
from tokenmill.workers.filters.filter import DownSample, Filter, MaxTokens, MinTokens, NoTokens, Timing
from tokenmill.workers.inputs import pieces
from tokenmill.workers.inputs.discovery import skip_rule
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.inputs.input_file import InputOptions
from tokenmill.workers.outcomes import Kept, Outcome
from tokenmill.workers.rule import Context, Rule
from tokenmill.workers.tokenizers.loading import vocabulary_size
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.identity import CUT_VERSION, CutRule

_ROW_METHODS = ("process_line", "document", "tokenize_worker")  # those that are given rows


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
        self.keeps_empty = self._traits.keeps_empty
        super().__init__(
            settings, tokenizer, _input_options(reader, settings), filters + [NoTokens()] * (not self.keeps_empty)
        )

        limits = [reader.TASK_QUEUE_LIMIT, reader.DONE_QUEUE_LIMIT]
        self.max_batches_in_flight = min((limit for limit in limits if limit and limit > 0), default=sys.maxsize)
        self.prepare_text = None if type(reader).reserve_punct else punctuation_standardization
        self._samples = SampleMaker(dtype == UTF8, tokenizer, self.prepare_text)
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
        is_unchanged = _can_skip_process_line(reader, dtype) and not (
            overrides(reader, "document") or self.prepare_text
        )
        if self._traits.takes_bare_text and is_unchanged:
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
        firsts, seconds, source = (split_masks if self._gives_masks else split_prompts)(reader, result)
        make = self._samples.masked if self._gives_masks else self._samples.prompted
        samples = list(map(make, firsts, seconds))
        notes.source = source or notes.source
        return (
            samples[0] if len(samples) == 1 and type(samples[0]) is str and not notes.source else notes.outcome(samples)
        )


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


def rule_class_for(reader: Reader, dtype: np.dtype) -> type[ReaderRule]:
    """Return the fastest rule that does what the reader's `process_line` would."""
    gives_documents = traits_of(type(reader)).gives == "documents"
    return DocumentRule if gives_documents and _can_skip_process_line(reader, dtype) else ReaderRule


def _can_skip_process_line(reader: Reader, dtype: np.dtype) -> bool:
    """Tell whether nothing of a user's lies between a row's text and its ids."""
    if overrides(reader, "process_line", "process_sample", "drop"):
        return False
    return type(reader.tokenizer) is Tokenizer if reader.tokenize else dtype == UTF8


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
        asked_keys=[key for key in settings.named_keys if key == settings.id_key or not settings.classifier_of(key)],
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
