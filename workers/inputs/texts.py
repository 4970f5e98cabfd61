"""Tells the text in a row from its metadata, well enough to warn of text that a corpus does not read."""

from collections.abc import Iterator

MIN_UNREAD_CHARS = 200  # a shorter string is taken for metadata


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def may_be_prose(text: str) -> bool:
    return bool(text) and not (text.startswith(('{"', "{'", "http://", "https://")) or text.isspace())
