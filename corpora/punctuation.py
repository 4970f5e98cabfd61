"""What GLM does to punctuation before it tokenizes."""

_PLAIN_PUNCTUATION = {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2013": "-"}


def punctuation_standardization(string: str) -> str:
    """Replace curly quotes and the en dash with their ASCII forms."""
    if not string.isascii():
        for curly, plain in _PLAIN_PUNCTUATION.items():  # many times faster than `translate`
            string = string.replace(curly, plain)
    return string
