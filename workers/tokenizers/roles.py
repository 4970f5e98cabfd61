"""Which token is the start, end, padding or unknown token."""

from collections.abc import Collection, Mapping

_DEEPSEEK_TOKEN = "<\uff5c{}\u2581of\u2581sentence\uff5c>"
# A role's stand-in, as BERT has them; and its usual tokens, for a bare tokenizer.json, which names no roles.
_STAND_INS = {"bos": "cls", "eos": "sep"}
_USUAL_TOKENS = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]", _DEEPSEEK_TOKEN.format("begin")),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]", _DEEPSEEK_TOKEN.format("end")),
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
}


def token_of_role(role: str, roles: Mapping[str, str], special_tokens: Collection[str]) -> str | None:
    named = [roles[name] for name in (role, _STAND_INS.get(role, role)) if name in roles]
    usual = [token for token in _USUAL_TOKENS[role] if token in special_tokens and not roles]
    return next(iter(named or usual), None)
