"""The corpora of conversations."""

from collections.abc import Callable
from functools import partial

from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.corpora.base import DataReader, MaskReader
from tokenmill.corpora.chat.conversation import REASONING_KEYS, without_nulls
from tokenmill.corpora.chat.masking import Masker, Pair, Record
from tokenmill.corpora.chat.nemo import NemoRecord
from tokenmill.corpora.chat.shapes import RowShape, from_alpaca, from_chat, from_completion, is_unwanted, renamed
from tokenmill.corpora.chat.template_choice import TemplateChoice
from tokenmill.corpora.chat.unread import require_clear_flags, require_read
from tokenmill.corpora.state import state_of, traits
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import source_of
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

Pairs = list[Pair]

_TEMPLATE_FLAGS = ("chat_template", "chat_date", "template_arg", "system", "reasoning")


def _prepare(reader: DataReader, shape: RowShape | None) -> None:
    tokenizer, state = reader.tokenizer, state_of(reader)
    if not isinstance(tokenizer, Tokenizer):
        raise UsageError(
            "A conversation's mask needs a tokenizer from -t or load_tokenizer, not an object of your own."
        )
    if shape and (unknown := state.settings.column.keys() - shape.names):
        raise UsageError(f"--column names {min(unknown)!r}. This corpus reads: {', '.join(shape.names)}.")
    if not shape and state.settings.train_on == "each":
        raise UsageError("--train-on each is for a chat template, and NeMo's records have none.")
    tokenizer = tokenizer.variant(parse_special_tokens=type(reader).parse_special_tokens, reference_only=False)
    templates: TemplateChoice | TokenmillError | None = None
    try:
        if shape:
            templates = TemplateChoice(tokenizer, state.settings)
            templates.require_fit(tokenizer)
    except TokenmillError as error:
        if shape is not from_completion or state.settings.chat_template:
            raise
        templates = error  # which strings do not mind
    state.prepared = Masker(tokenizer, state.settings, templates)
    state.settings = templates.settings if isinstance(templates, TemplateChoice) else state.settings


def _process(reader: DataReader, row: Row, shape: RowShape | None) -> Pairs:
    state = state_of(reader)
    settings, context = state.settings, state.context
    key, columns = settings.source_key, settings.column
    state.notes.source = source = source_of(row if isinstance(row, dict) else {}, key) if key else None
    if context.format.is_table and isinstance(row, dict):
        row = {key: without_nulls(value) for key, value in row.items()}
    if shape is None:
        state.notes.prompt = (nemo_record := NemoRecord.of(row)).prompt
        return state.prepared.mask(nemo_record, context) or reader.drop("nothing_to_train_on", source)
    rest = renamed(row, columns)
    if is_unwanted(rest):
        return reader.drop("unwanted_answer", source)
    record = shape.read(rest, columns)
    state.notes.prompt = record.prompt or record.text
    if rest:
        ignored = {key, settings.id_key, *settings.ignore_key, *(REASONING_KEYS * (settings.reasoning == "drop"))}
        require_read({name: rest[name] for name in rest if str(name).strip() not in ignored}, record, shape.names)
        require_clear_flags(rest, [*settings.ignore_key, *context.asked_keys])
        read = {*columns, *(each.partition(".")[0] for each in columns.values())}
        context.unread.update(str(name).strip() for name in rest if name not in read)
    pairs = state.prepared.mask(record, context)
    return pairs or reader.drop("nothing_to_train_on", source)


@traits(
    flags=("source_key", "train_on", "column", *_TEMPLATE_FLAGS),
    reads_arrays=True,
    prepare=partial(_prepare, shape=from_chat),
)
class Chat(MaskReader):
    """OpenAI `messages` or ShareGPT through the chat template, trained on what the assistant says."""

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Pairs:
        return _process(self, data, from_chat)


@traits(prepare=partial(_prepare, shape=from_alpaca))
class Alpaca(Chat):
    """`instruction`, `input` and `output` as a question and its answer, through the chat template."""

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Pairs:
        return _process(self, data, from_alpaca)


@traits(prepare=partial(_prepare, shape=from_completion))
class PromptCompletion(Chat):
    """`prompt` and `completion`, as strings or as lists of messages, trained on the completion."""

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Pairs:
        return _process(self, data, from_completion)


@traits(flags=("source_key", "train_on"), reads_arrays=True, prepare=partial(_prepare, shape=None))
class NemoChat(MaskReader):
    """NeMo's SFT records, rendered and masked as NeMo does."""

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Pairs:
        return _process(self, data, None)


def parser_of(reader_class: type) -> Callable[[Row], Record] | None:
    """Return the function that makes a record of a row, if the corpus is one of conversations."""
    parsers: dict[type, Callable[[Row], Record]] = {
        Alpaca: from_alpaca,
        PromptCompletion: from_completion,
        Chat: from_chat,
        NemoChat: NemoRecord.of,
    }
    return next((parser for base, parser in parsers.items() if issubclass(reader_class, base)), None)
