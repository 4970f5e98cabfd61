"""`DataReader.process()`: a run whose sink is the caller's own writers."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenmill.core.columns import UTF8
from tokenmill.core.errors import UsageError
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.glm_hooks import uses_hooks
from tokenmill.corpora.processing.run import Run, make_job
from tokenmill.workers.inputs.discovery import find_inputs
from tokenmill.workers.results import Result
from tokenmill.workers.tokenizers.loading import load_tokenizer
from tokenmill.writers.glm.lazy_writer import LazyWriter


def process_into_writers(reader: DataReader) -> None:
    writers = reader.writers

    def write(result: Result) -> None:
        run.book_and_warn(result)
        for name, column in result.samples.fields.items():
            writers[name]._extend(column)

    try:
        if reader.tokenize and reader.tokenizer is None:
            raise UsageError("tokenize=True needs a tokenizer: pass tokenizer=tokenmill.load_tokenizer(name).")
        if isinstance(reader.tokenizer, str | os.PathLike):
            reader.tokenizer = load_tokenizer(reader.tokenizer)
        dtype = None if uses_hooks(reader) else _column_type(reader, writers)
        job = make_job(reader, UTF8, hook_writers=writers) if dtype is None else make_job(reader, dtype)
        run = Run(job, find_inputs([reader.PATH]))
        run.into(write)
    except BaseException:
        for writer in writers.values():
            if isinstance(writer, LazyWriter):
                writer._abandon()
        raise
    run.report()


def _column_type(reader: DataReader, writers: Mapping[str, Any]) -> np.dtype[Any] | None:
    """The type in which the writers take whole columns, or None if they must get each item through `write`."""
    names = reader._field_names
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
    return first if second == (np.int32 if reader._writes_masks else first) else None
