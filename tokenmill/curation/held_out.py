"""Reads the items of `--drop-overlap`: the texts of each row of some test sets."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tokenmill.building.preparing import prepare_for_text
from tokenmill.core.columns import UTF8, texts_in
from tokenmill.core.console import reporting
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import as_tuple
from tokenmill.core.settings import SelectOptions, Settings
from tokenmill.corpora.base import DataReader, DocumentReader
from tokenmill.corpora.chat.conversation import INSTRUCTING_ROLES, Completion, Conversation
from tokenmill.corpora.chat.masking import Record
from tokenmill.corpora.chat.readers import parser_of
from tokenmill.corpora.named import Text
from tokenmill.corpora.registry import find_corpus
from tokenmill.corpora.state import traits
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import as_text, lookup, required
from tokenmill.workers.results import Result
from tokenmill.workers.run import Run

MAX_HELD_OUT_BYTES = 400_000_000

_ROLE_KEYS = ("role", "from")
_SYSTEM_KEYS = ("system", "system_prompt")


class Item(NamedTuple):
    """A row of a test set. Its `choices` are the texts that stand in a list."""

    file: int
    row: int
    texts: list[str]
    choices: list[str]


@traits(flags=("text_key", "source_key"))
class _Rows(DocumentReader):
    """Reads whatever the corpus `text` does, with all columns."""


def read_items(options: SelectOptions) -> tuple[list[Item], list[str]]:
    """Return the items, and the paths of their files."""
    keys, corpus = as_tuple(options.text_key), find_corpus(options.corpus)
    parse = parser_of(corpus)
    is_by_keys = corpus is Text or (parse is not None and not keys)
    settings = Settings.of(options, overwrite=False, dry_run=False, where=(), text_key=next(iter(keys), None))
    if len(keys) > 1 and corpus is not Text:
        raise UsageError("Only --corpus text takes several --text-key.")
    run = Run(*prepare_for_text(options.drop_overlap, _reader(corpus, parse, keys) if is_by_keys else corpus, settings))
    items, unseen = list[Item](), set(keys) if is_by_keys else set()

    def take(result: Result) -> None:
        run.warn_of_losses(result)
        if run.ledger.statistics.text_bytes > MAX_HELD_OUT_BYTES:
            raise TokenmillError(
                f"--drop-overlap takes up to {MAX_HELD_OUT_BYTES:,} bytes of text. Select once for each part of it."
            )
        fields = (each for name, each in result.samples.fields.items() if name != "mask")
        columns = (texts_in(each._replace(data=each.data.astype(UTF8))) for each in fields)
        for (file, row), *own in zip(result.samples.origins[["file", "row"]].tolist(), *columns, strict=True):
            seen, texts, choices = json.loads(own[-1]) if is_by_keys else ((), own, [])
            items.append(Item(file, row, list(filter(None, texts)), choices))
            unseen.difference_update(seen)

    with reporting(quiet=True):
        run.into(take)
        run.report()
    if items and unseen:
        raise UsageError(f"No row for --drop-overlap has {min(unseen)!r}. Check that --text-key.")
    if not any(item.texts or item.choices for item in items):
        raise TokenmillError(f"The input of --drop-overlap gives no text. {run.ledger.statistics.rows}.")
    return items, run.paths


def _reader(corpus: type[DataReader], parse: Callable[[Row], Record] | None, keys: Sequence[str]) -> type[DataReader]:
    """Return a reader whose document is JSON: the keys that a row has, its texts, and its choices."""

    class held_out(_Rows):
        PATH = corpus.PATH

        def document(self, row: Row) -> str:
            seen = [key for key in keys if lookup(row, key, self) is not self]
            if keys and not seen:
                required(row, keys[0], "Name the texts' keys with --text-key, or leave it out for all.")
            values = [_named(row, key) for key in seen] if keys else _said(parse(row)) if parse else [row]
            found = [
                each for value in values for each in _texts_in(value, isinstance(value, list) and value is not row)
            ]
            texts, choices = ([text for text, is_choice in found if is_choice == kind] for kind in (False, True))
            return json.dumps([seen, texts, choices], ensure_ascii=False)

    return held_out


def _named(row: Row, key: str) -> object:
    value = lookup(row, key)
    if isinstance(value, int | float):  # such as an answer
        return str(value)
    return value if isinstance(value, list | dict) else as_text(value, key)


def _said(record: Record) -> Sequence[object]:
    if isinstance(record, Conversation):
        return record.messages
    return record if isinstance(record, Completion) else [turn.value for turn in record.turns]


def _texts_in(value: object, is_choice: bool) -> Iterator[tuple[str, bool]]:
    """Yield the strings at any depth, apart from system turns and roles, and whether each is a choice."""
    if isinstance(value, str):
        yield value, is_choice
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts_in(each, is_choice)
    elif isinstance(value, dict):
        role = next((value[key].lower() for key in _ROLE_KEYS if isinstance(value.get(key), str)), None)
        for key, each in () if role in INSTRUCTING_ROLES else value.items():
            if key not in (*_ROLE_KEYS, *_SYSTEM_KEYS):
                yield from _texts_in(each, role is None and (is_choice or isinstance(each, list)))
