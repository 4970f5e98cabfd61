"""The tokenizer that readers see: GLM's protocol over whichever engine is fastest and exact."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from tokenmill.core.columns import Column, column_of_texts, texts_in
from tokenmill.workers.tokenizers.guard import Guard, guarded_engine
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.references import (
    Engine,
    Reference,
    SentencePieceReference,
    TokenizersReference,
    pattern_of,
)


class CommandToken(NamedTuple):
    name: str
    token: str
    Id: int


class _Command(NamedTuple):
    string: str
    roles: tuple[str, ...]
    other_spellings: tuple[str, ...]
    sentencepiece_offset: int


# In the order in which GLM numbers those that a vocabulary lacks.
_COMMANDS = {
    "sop": _Command("<|startofpiece|>", (), (), 6),
    "eop": _Command("<|endofpiece|>", (), (), 7),
    "ENC": _Command("[CLS]", ("cls",), ("<s>",), 2),
    "MASK": _Command("[MASK]", ("mask",), ("<mask>",), 3),
    "sep": _Command("[SEP]", ("sep",), ("</s>",), 1),
    "unk": _Command("[UNK]", (), ("<unk>",), 4),
    "gMASK": _Command("[gMASK]", (), (), 9),
    "sMASK": _Command("[sMASK]", (), (), 8),
    "dBLOCK": _Command("[dBLOCK]", (), (), 10),
    "eos": _Command("<|endoftext|>", ("eos", "pad"), ("<|end_of_text|>", "</s>", "<eos>", "[PAD]"), 0),
}


@dataclass
class Tokenization:
    """What GLM's `EncodeAsIds` returns: a list of ids, and their text."""

    tokenization: list[int]
    text: str

    def __len__(self) -> int:
        return len(self.tokenization)

    def __iter__(self) -> Iterator[int]:
        return iter(self.tokenization)

    def __getitem__(self, index: Any) -> Any:
        return self.tokenization[index]


@dataclass(eq=False, repr=False)
class Tokenizer:
    """A tokenizer, as `load_tokenizer` returns it. `roles` maps names such as `eos` to its own strings for them."""

    name: str
    reference: Reference
    roles: dict[str, str]
    fast: InitVar[bool]
    parse_special_tokens: bool
    chat_template: str | dict[str, str] | None = None

    def __post_init__(self, fast: bool) -> None:
        self.engine: Engine = self.reference
        self.why_not_fast: str | None = "as asked"
        try:
            if fast:
                self.engine, self.why_not_fast = guarded_engine(self.reference), None
        except ValueError as error:
            self.why_not_fast = f"no fast engine can run it: {error}"
        self.num_tokens, self.unknown_id = self.reference.vocab_size, self.reference.unknown_id

    def __reduce__(self) -> tuple[object, ...]:
        fast = self.why_not_fast is None
        return Tokenizer, (self.name, self.reference, self.roles, fast, self.parse_special_tokens, self.chat_template)

    def __copy__(self) -> "Tokenizer":
        twin = object.__new__(Tokenizer)  # by way of `__reduce__`, it would load the engines again
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return f"<Tokenizer {self.name}: {self.num_tokens:,} tokens, on {self.engine.name}>"

    def __len__(self) -> int:
        return self.num_tokens

    def encode(self, text: str, parse_special_tokens: bool = False) -> TokenIds:
        """Return the ids of `text`, with nothing added at either end."""
        ids = TokenIds("i", self.engine.encode(text, parse_special_tokens or self.parse_special_tokens))
        ids.text = text
        return ids

    def encode_batch(self, texts: Sequence[str] | Column) -> Column:
        """Return the ids of some strings, or of a column of UTF-8, as a ragged array."""
        return self.engine.encode_batch(_as_column(texts), self.parse_special_tokens)

    def EncodeAsIds(self, text: str, process_fn: Callable[[str], str] | None = None) -> Tokenization:
        text = text if process_fn is None else process_fn(text)
        return Tokenization(self.encode(text).tolist(), text)

    __call__ = EncodeAsIds

    def DecodeIds(self, ids: Iterable[int]) -> str:
        return "".join(
            self.reference.decode(list(run)) if in_vocabulary else "".join(map(self.IdToToken, run))
            for in_vocabulary, run in groupby(map(int, ids), key=lambda token_id: token_id < self.num_tokens)
        )

    def IdToToken(self, Id: int) -> str:
        if 0 <= Id < self.num_tokens:
            return self.reference.id_to_token(int(Id))
        return {command.Id: command.token for command in self._commands.values()}[Id]

    def TokenToId(self, token: str | CommandToken) -> int:
        if isinstance(token, CommandToken):
            return token.Id
        found = self.reference.token_to_id(token)
        return {command.token: command.Id for command in self._commands.values()}[token] if found is None else found

    def get_command(self, name: str) -> CommandToken:
        return self._commands[name]

    @cached_property
    def start_ids(self) -> list[int]:
        """The ids that its maker puts before a text for the model, as Llama's does and GPT-2's does not."""
        if isinstance(self.reference, TokenizersReference):
            return self.reference.start_ids
        return [self.TokenToId(self.roles["bos"])] if "bos" in self.roles else []

    def variant(self, *, parse_special_tokens: bool, reference_only: bool) -> "Tokenizer":
        """Return a copy with either setting switched on. It shares the loaded engines."""
        twin = copy.copy(self)
        twin.parse_special_tokens |= parse_special_tokens
        if reference_only:
            twin.engine, twin.why_not_fast = self.reference, "as asked"
        return twin

    def count_special_strings(self, texts: list[str] | Column) -> list[int]:
        """Count the special tokens' strings in each text that has any."""
        if isinstance(self.engine, Guard) and self.engine.kernel:
            counts = self.engine.kernel.count_special_strings(_as_column(texts))
            return counts[counts > 0].tolist()
        texts = texts_in(texts) if isinstance(texts, Column) else texts
        # Looking for one character is ten times faster than the pattern, and few texts have both `<` and `|`.
        for character in self._common_characters:
            texts = [text for text in texts if character in text]
        return list(filter(None, map(len, map(self.special_pattern.findall, texts))))

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return pattern_of(self.reference.special_tokens)

    @cached_property
    def _common_characters(self) -> list[str]:
        return [character for character in "<[|" if all(character in token for token in self.reference.special_tokens)]

    @cached_property
    def _commands(self) -> dict[str, CommandToken]:
        """Its own token for each of GLM's commands where it has one, and otherwise an id past its vocabulary."""
        reference, roles = self.reference, self.roles
        is_sentencepiece = isinstance(reference, SentencePieceReference)
        commands: dict[str, CommandToken] = {}
        next_id = reference.vocab_size
        for name, command in _COMMANDS.items():
            spellings = []
            if not is_sentencepiece:  # GLM gives a SentencePiece model new tokens even where it has its own
                spellings += [roles[role] for role in command.roles if role in roles]
                spellings += filter(reference.special_tokens.__contains__, [command.string, *command.other_spellings])
            spellings.append(command.string)
            own = [(token, token_id) for token in spellings if (token_id := reference.token_to_id(token)) is not None]
            if own:
                commands[name] = CommandToken(name, *own[0])
            elif is_sentencepiece:
                commands[name] = CommandToken(name, command.string, reference.vocab_size + command.sentencepiece_offset)
            else:
                commands[name] = CommandToken(name, command.string, next_id)
                next_id += 1
        commands["pad"] = commands["eos"]._replace(name="pad")
        return commands


def _as_column(texts: Sequence[str] | Column) -> Column:
    return texts if isinstance(texts, Column) else column_of_texts(texts)
