"""`build`, `load` and `stream`."""

import os
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tokenmill.corpora.formats.discovery import Inputs, StrPath, find_inputs, read_file_list
from tokenmill.corpora.options import Options
from tokenmill.corpora.processing.run import Run
from tokenmill.corpora.reader import DataReader
from tokenmill.corpora.registry import corpus_name, find_corpus
from tokenmill.description import describe_build
from tokenmill.workers.processes.messages import users_traceback
from tokenmill.workers.progress import scaled
from tokenmill.workers.summary import reasons
from tokenmill.workers.tokenizers.loading import EngineName, SpecialTokens, as_tokenizer
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.errors import TokenmillError, UsageError
from tokenmill.writers.field import UTF8
from tokenmill.writers.store import Store
from tokenmill.writers.store_writer import StoreWriter


def build(
    inputs: StrPath | Iterable[StrPath] | None,
    output: StrPath,
    tokenizer: Any = None,
    corpus: str | type[DataReader] = "text",
    *,
    files_from: StrPath | None = None,
    exclude: Sequence[str] = (),
    tokenize: bool = True,
    dtype: Literal["int32", "uint16"] = "int32",
    special_tokens: SpecialTokens = "text",
    engine: EngineName = "auto",
    workers: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Store:
    """Tokenize a corpus into the store `output`, and open it.

    `inputs` are files, folders, globs or "-" for stdin. With none, the corpus's `PATH` is read.
    `tokenizer` is anything that `load_tokenizer` takes, or an object with `EncodeAsIds`.
    `options` are text_key, source_key, sample, min_tokens, seed, lang and lang_model.
    Every keyword means what the flag of its name does in `tokenmill build --help`.
    """
    started = time.monotonic()
    arguments = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs or ())
    arguments += read_file_list(files_from) if files_from else []
    exclude = [exclude] if isinstance(exclude, str) else exclude
    reader_class = find_corpus(corpus)
    if not (arguments or files_from or reader_class.PATH or reader_class.__init__ is not DataReader.__init__):
        raise UsageError("Name the input: a file, a folder, a glob, or - for stdin.")
    found = find_inputs(arguments, exclude) if arguments or files_from else None
    reader = _make_reader(reader_class, found, tokenizer, tokenize, engine, special_tokens, options)
    found = found or find_inputs([reader.PATH], exclude)
    run = Run(reader, found, _stored_type(reader, dtype), workers=workers, quiet=quiet)

    try:
        with StoreWriter(Path(output), overwrite=overwrite) as writer:
            run.into(writer.append)
            rows = run.ledger.statistics.rows
            if not run.ledger.statistics.sources:
                outcome = f"all were dropped: {reasons(rows.dropped)}" if rows.read else "there were none"
                raise TokenmillError(
                    f"No sample was kept. Of the rows read, {outcome}. Check --corpus and the filters."
                )
            if tokenize and isinstance(reader.tokenizer, Tokenizer):
                writer.add_tokenizer(reader.tokenizer.reference.files)
            writer.finish(describe_build(reader, found, run, writer.largest_id, time.monotonic() - started))
    except OSError as error:
        raise TokenmillError(f"Cannot write {os.fspath(output)}: {error.strerror or error}.") from None

    elapsed_s = time.monotonic() - started
    rate = f" ({scaled(found.total_bytes / elapsed_s, 'B')}/s)" if found.total_bytes else ""
    run.report([f"Wrote {os.fspath(output)} in {elapsed_s:.1f} s{rate}."])
    return load(output)


def load(path: StrPath) -> Store:
    """Open a finished store as a dataset. The path is taken literally."""
    return Store(Path(path))


def stream(
    rows: StrPath | Iterable[Any],
    tokenizer: Any = None,
    corpus: str | type[DataReader] = "text",
    *,
    tokenize: bool = True,
    special_tokens: SpecialTokens = "text",
    engine: EngineName = "auto",
    workers: int | None = None,
    **options: Any,
) -> Generator[dict[str, Any], None, None]:
    """Yield the samples that `build` would store, in order, and write nothing.

    `rows` is a path, a list of paths, an open file, or any other iterable of what `process_line` takes. That may
    be endless: it is read a few batches ahead of the samples taken. Closing the generator ends its processes.
    """
    paths = [rows] if isinstance(rows, str | os.PathLike) else rows
    found = None
    if isinstance(paths, list | tuple) and paths and all(isinstance(path, str | os.PathLike) for path in paths):
        try:
            found = find_inputs(paths)
        except TokenmillError as error:
            raise TokenmillError(f"{error} A list of strings names paths: to stream texts, pass iter(texts).") from None
    reader = _make_reader(find_corpus(corpus), found or Inputs(), tokenizer, tokenize, engine, special_tokens, options)
    return _samples(Run(reader, found or paths, _stored_type(reader, "int32"), workers=workers, quiet=True))


def _samples(run: Run) -> Generator[dict[str, Any], None, None]:
    with closing(run.results()) as results:
        for result in results:
            yield from result.samples  # before booking, which raises at a bad row: those ahead of it are good
            run.ledger.enter(result)


def _make_reader(
    reader_class: type[DataReader],
    inputs: Inputs | None,
    tokenizer: Any,
    tokenize: bool,
    engine: EngineName,
    special_tokens: SpecialTokens,
    options: dict[str, Any],
) -> DataReader:
    name = corpus_name(reader_class)
    if unknown := options.keys() - {option.name for option in fields(Options)}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if (options.get("text_key") or options.get("source_key")) and not reader_class._reads_keys:
        raise UsageError(f"--text-key and --source-key belong to --corpus text; {name} has keys of its own.")
    if not tokenize and reader_class._writes_masks:
        raise UsageError(f"{name} writes loss masks, which count tokens, so it cannot go with --no-tokenize.")
    if tokenize and tokenizer is None:
        raise UsageError("Name a tokenizer with -t, or store the text itself with --no-tokenize.")
    if reader_class.parse_special_tokens:
        special_tokens = "parse"
    tokenizer = None if tokenizer is None else as_tokenizer(tokenizer, engine, special_tokens)

    # Set before `__init__`, because a subclass's own may not pass keywords on.
    reader = reader_class.__new__(reader_class)
    reader.options = Options(**{**vars(reader_class.options), **options})
    reader._has_input_from_caller = inputs is not None
    try:
        reader_class.__init__(reader, writers={}, tokenizer=tokenizer, tokenize=tokenize)
    except TokenmillError:
        raise
    except Exception as error:
        raise TokenmillError(f"{name}.__init__ failed:\n{users_traceback(error)}") from None
    return reader


def _stored_type(reader: DataReader, dtype: str) -> np.dtype[Any]:
    if dtype not in ("int32", "uint16", np.int32, np.uint16):
        raise UsageError(f"dtype is 'int32' or 'uint16', not {dtype!r}.")
    if not reader.tokenize:
        return UTF8
    largest_id = getattr(reader.tokenizer, "num_tokens", 0) - 1
    if reader._writes_masks and hasattr(reader.tokenizer, "get_command"):
        largest_id = max(largest_id, reader.tokenizer.get_command("eop").Id)
    if largest_id > np.iinfo(dtype).max:
        raise UsageError(f"This tokenizer has ids up to {largest_id:,}, and uint16 ends at 65,535. Use --dtype int32.")
    return np.dtype(dtype)
