"""GLM's command tokens, with the ids that GLM gives them."""

from typing import NamedTuple

from tokenmill.workers.tokenizers.references import Reference, SentencePieceReference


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


def command_tokens(reference: Reference, roles: dict[str, str]) -> dict[str, CommandToken]:
    """Return the tokenizer's own token for each command where it has one, and otherwise an id past its vocabulary."""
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
