"""The corpora of conversations."""

from collections.abc import Callable
from typing import Any

from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.corpora.base import DataReader, MaskReader
from tokenmill.corpora.chat import shapes
from tokenmill.corpora.chat.conversation import REASONING_KEYS
from tokenmill.corpora.chat.masking import ChatTemplates, Masker, Pair, Record
from tokenmill.corpora.chat.nemo import NemoRecord
from tokenmill.corpora.state import state_of, traits
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import source_of
from tokenmill.workers.tokenizers.tokenizer import Tokenizer


def _prepare(reader: DataReader) -> None:
    tokenizer, state, shape = reader.tokenizer, state_of(reader), _shape_of(type(reader))
    if not isinstance(tokenizer, Tokenizer):
        raise UsageError(
            "A conversation's mask needs a tokenizer from -t or load_tokenizer, not an object of your own."
        )
    if shape and (unknown := state.settings.column.keys() - shape.names):
        raise UsageError(f"--column names {min(unknown)!r}. This corpus reads: {', '.join(shape.names)}.")
    if not shape and state.settings.train_on == "each":
        raise UsageError("--train-on each is for a chat template, and NeMo's records have none.")
    tokenizer = tokenizer.variant(parse_special_tokens=type(reader).parse_special_tokens, reference_only=False)
    templates: ChatTemplates | TokenmillError | None = None
    try:
        if shape:
            templates = ChatTemplates(tokenizer, state.settings)
            templates.require_fit()
    except TokenmillError as error:
        if shape is not shapes.from_completion or state.settings.chat_template:
            raise
        templates = error  # which strings do not mind
    state.prepared = shape, Masker(tokenizer, state.settings, templates)
    state.settings = templates.settings if isinstance(templates, ChatTemplates) else state.settings


def _without_nulls(value: Any) -> Any:
    """Remove nulls at any depth. A table fills in every key of every row, and a model must not learn to write those."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


@traits(flags=("source_key", "train_on"), reads_arrays=True, prepare=_prepare)
class _ConversationReader(MaskReader):
    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> list[Pair]:
        state = state_of(self)
        settings, context, (shape, masker) = state.settings, state.context, state.prepared
        key, columns = settings.source_key, settings.column
        state.notes.source = source = source_of(data if isinstance(data, dict) else {}, key) if key else None
        if context.format.is_table and isinstance(data, dict):
            data = {key: _without_nulls(value) for key, value in data.items()}
        if shape is None:
            state.notes.prompt = (nemo_record := NemoRecord.of(data)).prompt
            return masker.mask(nemo_record, context) or self.drop("nothing_to_train_on", source)
        rest = shapes.renamed(data, columns)
        if shapes.is_unwanted(rest):
            return self.drop("unwanted_answer", source)
        record = shape.read(rest, columns)
        state.notes.prompt = record.prompt or record.text
        if rest:
            ignored = {key, settings.id_key, *settings.ignore_key, *(REASONING_KEYS * (settings.reasoning == "drop"))}
            left = {name: value for name, value in rest.items() if str(name).strip() not in ignored}
            shapes.require_read(left, record, shape.names)
            shapes.require_clear_flags(rest, [*settings.ignore_key, *context.asked_keys])
            read = {*columns, *(each.partition(".")[0] for each in columns.values())}
            context.unread.update(str(name).strip() for name in rest if name not in read)
        return masker.mask(record, context) or self.drop("nothing_to_train_on", source)


@traits(flags=("source_key", "train_on", "column", "chat_template", "chat_date", "template_arg", "system", "reasoning"))
class Chat(_ConversationReader):
    """OpenAI `messages` or ShareGPT through the chat template, trained on what the assistant says."""


class Alpaca(Chat):
    """`instruction`, `input` and `output` as a question and its answer, through the chat template."""


class PromptCompletion(Chat):
    """`prompt` and `completion`, as strings or as lists of messages, trained on the completion."""


class NemoChat(_ConversationReader):
    """NeMo's SFT records, rendered and masked as NeMo does."""


def _shape_of(reader_class: type) -> shapes.RowShape | None:
    by_base = {Alpaca: shapes.from_alpaca, PromptCompletion: shapes.from_completion, Chat: shapes.from_chat}
    return next((shape for base, shape in by_base.items() if issubclass(reader_class, base)), None)


def parser_of(reader_class: type) -> Callable[[Row], Record] | None:
    """Return the function that makes a record of a row, if the corpus is one of conversations."""
    return NemoRecord.of if issubclass(reader_class, NemoChat) else _shape_of(reader_class)
