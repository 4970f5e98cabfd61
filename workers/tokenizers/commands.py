"""The tokens that have a role: start, end, padding and unknown, and GLM's commands with the ids that GLM gives them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tokenmill.workers.tokenizers.references import Reference, SentencePieceReference

_DEEPSEEK_TOKEN = "<\uff5c{}\u2581of\u2581sentence\uff5c>"
# A role's stand-in, as BERT has them; and its usual tokens, for a bare tokenizer.json, which names no roles.
_STAND_INS = {"bos": "cls", "eos": "sep"}
USUAL_TOKENS = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]", _DEEPSEEK_TOKEN.format("begin")),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]", _DEEPSEEK_TOKEN.format("end")),
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
}


def token_of_role(role: str, roles: Mapping[str, str], special_tokens: Collection[str]) -> str | None:
    named = [roles[name] for name in (role, _STAND_INS.get(role, role)) if name in roles]
    usual = [token for token in USUAL_TOKENS[role] if token in special_tokens and not roles]
    return next(iter(named or usual), None)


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
