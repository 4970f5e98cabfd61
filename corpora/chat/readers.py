"""The corpora of conversations."""

from collections.abc import Callable
from functools import partial

from tokenmill.core.errors import UsageError
from tokenmill.corpora.base import DataReader, MaskReader
from tokenmill.corpora.chat.conversation import from_alpaca, from_chat, without_nulls
from tokenmill.corpora.chat.masking import Masker, Record
from tokenmill.corpora.chat.nemo import NemoRecord
from tokenmill.corpora.chat.template_choice import TemplateChoice
from tokenmill.corpora.state import state_of, traits
from tokenmill.workers.inputs.formats.format import Row
from tokenmill.workers.keys import source_of
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

Pairs = list[tuple[TokenIds, TokenIds]]


def _prepare(reader: DataReader, with_template: bool) -> None:
    tokenizer, state = reader.tokenizer, state_of(reader)
    if not isinstance(tokenizer, Tokenizer):
        raise UsageError(
            "A conversation's mask needs a tokenizer from -t or load_tokenizer, not an object of your own."
        )
    tokenizer = tokenizer.variant(parse_special_tokens=type(reader).parse_special_tokens, reference_only=False)
    templates = TemplateChoice(tokenizer, state.settings) if with_template else None
    state.prepared = Masker(tokenizer, state.settings, templates)
    state.settings = templates.settings if templates else state.settings


def _process(reader: DataReader, row: Row, parse: Callable[[Row], Record]) -> Pairs:
    state = state_of(reader)
    key = state.settings.source_key
    state.notes.source = source = source_of(row if isinstance(row, dict) else {}, key) if key else None
    if state.context.format.is_table and isinstance(row, dict):
        row = {key: without_nulls(value) for key, value in row.items()}
    pair = state.prepared.mask(parse(row))
    return [pair] if pair else reader.drop("nothing_to_train_on", source)


@traits(
    flags=("source_key", "train_on", "chat_template", "chat_date"),
    reads_arrays=True,
    prepare=partial(_prepare, with_template=True),
)
class Chat(MaskReader):
    """OpenAI `messages` or ShareGPT through the chat template, trained on what the assistant says."""

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Pairs:
        return _process(self, data, from_chat)


class Alpaca(Chat):
    """`instruction`, `input` and `output` as a question and its answer, through the chat template."""

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Pairs:
        return _process(self, data, from_alpaca)


@traits(flags=("source_key", "train_on"), reads_arrays=True, prepare=partial(_prepare, with_template=False))
class NemoChat(MaskReader):
    """NeMo's SFT records, rendered and masked as NeMo does."""

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Pairs:
        return _process(self, data, NemoRecord.of)


def parser_of(reader_class: type) -> Callable[[Row], Record] | None:
    """Return the function that makes a record of a row, if the corpus is one of conversations."""
    if issubclass(reader_class, Chat):
        return from_alpaca if issubclass(reader_class, Alpaca) else from_chat
    return NemoRecord.of if issubclass(reader_class, NemoChat) else None


def ids_differ_from_first_release(reader: DataReader) -> bool:
    """Tell whether the first release gave other ids for a prepared reader's rows, with the same tokenizer.

    With a SentencePiece model, it doubled the space that a chat template writes after a special token.
    """
    masker = state_of(reader).prepared
    return isinstance(masker, Masker) and masker.skips_space_after_marker
