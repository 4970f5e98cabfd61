"""Chooses the rule for a reader, and runs one into the caller's own writers."""

import os
from collections.abc import Mapping

import numpy as np

from tokenmill.core.columns import UTF8
from tokenmill.core.errors import UsageError
from tokenmill.corpora.glm_hooks import HOOKS, HookRule
from tokenmill.corpora.rules import ReaderRule, rule_class_for
from tokenmill.corpora.state import Reader, overrides, state_of, traits_of
from tokenmill.workers.inputs.discovery import find_inputs
from tokenmill.workers.results import Result
from tokenmill.workers.run import Run
from tokenmill.workers.tokenizers.enlarging import with_added_tokens
from tokenmill.workers.tokenizers.loading import load_tokenizer
from tokenmill.writers.glm.lazy import LazyWriter


def make_rule(reader: Reader, name: str, dtype: np.dtype) -> ReaderRule:
    """Return the rule for a reader that goes by `name`, and whose samples are stored as `dtype`."""
    return (HookRule if _uses_hooks(reader) else rule_class_for(reader, dtype))(reader, name, dtype)


def process_into_writers(reader: Reader, name: str) -> None:
    """Run the pipeline over the reader's `PATH`, with its writers as the sink."""
    writers = reader.writers

    def write(result: Result) -> None:
        run.warn_of_losses(result)
        for field, column in result.samples.fields.items():
            writers[field].field_writer.extend(column, result.samples.crc32s.get(field), result.lease)

    try:
        if reader.tokenize and reader.tokenizer is None:
            raise UsageError("tokenize=True needs a tokenizer: pass tokenizer=tokenmill.load_tokenizer(name).")
        if isinstance(reader.tokenizer, str | os.PathLike):
            reader.tokenizer = load_tokenizer(reader.tokenizer)
        if added := state_of(reader).settings.add_token:
            reader.tokenizer = with_added_tokens(reader.tokenizer, added)
        if state_of(reader).settings.id_key:
            raise UsageError("A reader's own writers have no place for ids. Use tokenmill.build with id_key.")
        dtype = None if _uses_hooks(reader) else _column_type(reader, writers)
        rule = HookRule(reader, name, UTF8, writers) if dtype is None else make_rule(reader, name, dtype)
        run = Run(rule, find_inputs([reader.PATH], rule.settings))
        run.announce()
        run.into(write)
    except BaseException:
        for writer in writers.values():
            if isinstance(writer, LazyWriter):  # or a `close` in the caller's `finally` would make it look finished
                writer.field_writer.can_finish = False
        raise
    run.report()


def _uses_hooks(reader: Reader) -> bool:
    return traits_of(type(reader)).gives == "anything" or overrides(reader, *HOOKS)


def _column_type(reader: Reader, writers: Mapping[str, LazyWriter]) -> np.dtype | None:
    """Return the type in which the writers take whole columns, or None if they must get each item through `write`."""
    gives_masks = traits_of(type(reader)).gives == "masks"
    names = ("text", "mask") if gives_masks else ("prompt", "text")
    if missing := [name for name in names if name not in writers]:
        raise UsageError(f"{type(reader).__name__} writes {' and '.join(names)}, but has no writer for {missing[0]}.")
    if any(type(writers[name]) is not LazyWriter for name in names):
        return None
    first, second = (np.dtype(writers[name].array_data_type) if writers[name].is_array else None for name in names)
    if first is None and second is None:
        if reader.tokenize:
            raise UsageError("tokenize=True gives ids, so make each LazyWriter with is_array=True.")
        return UTF8
    if first is None or second is None or first not in (np.int32, np.int64, np.uint16):
        return None
    return first if second == (np.int32 if gives_masks else first) else None
