"""The patterns by which byte-level tokenizers cut a text into words, and how a `tokenizer.json` writes their bytes."""

# The kernel has a splitter for each of these, and knows it by this spelling, which is the makers' own.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT_2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
LLAMA_3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
QWEN = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
O200K = (
    rf"{_LEAD}{UPPER}*{LOWER}+{_CONTRACTION}?|{_LEAD}{UPPER}+{LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
)
TEKKEN = rf"{_LEAD}{UPPER}*{LOWER}+|{_LEAD}{UPPER}+{LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"

_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# The characters that a tokenizer.json writes for the other bytes.
_STAND_INS = {byte: 0x100 + n for n, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTED)))}
_STOOD_FOR = {stand_in: byte for byte, stand_in in _STAND_INS.items()} | _STAND_INS


def as_characters(data: bytes) -> str:
    """Return bytes as a `tokenizer.json` writes them."""
    return data.decode("latin-1").translate(_STAND_INS)


def as_bytes(token: str) -> bytes:
    """Undo `as_characters`. Raise ValueError for a string that it cannot have given."""
    return token.translate(_STOOD_FOR).encode("latin-1")
