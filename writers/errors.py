"""The errors that every layer raises, and how users' text gets into a message."""


class TokenmillError(Exception):
    """A failure whose message says what went wrong, where, and what to do about it."""


class UsageError(TokenmillError, ValueError):
    """Arguments that cannot work, whatever the input holds."""


def printable(text: str, max_chars: int | None = None) -> str:
    """Escape whatever a terminal would act on, and cut the text to `max_chars`."""
    if max_chars is not None and len(text) > max_chars:
        text = text[:max_chars] + "..."
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
