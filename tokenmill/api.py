"""`build` and `stream`."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from tokenmill.building.builder import build_store
from tokenmill.building.preparing import prepare, prepare_job
from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.settings import ROW_SETTINGS, EngineName, Settings, SpecialTokens, StrPath
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.processing.run import Run
from tokenmill.corpora.registry import find_corpus
from tokenmill.workers.inputs.discovery import find_inputs
from tokenmill.workers.inputs.shard_ranges import parse_shard
from tokenmill.writers.store.folder import is_store
from tokenmill.writers.store.store import Store


def build(
    inputs: StrPath | Iterable[StrPath] | None,
    output: StrPath | None = None,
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
    shard: str | tuple[int, int] | None = None,
    append: bool = False,
    overwrite: bool = False,
    force_resume: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Store | Any:
    """Tokenize a corpus into the store `output`, and open it. After any failure, the same call resumes.

    `inputs` are files, folders, globs, URLs or "-" for stdin. With none, the corpus's `PATH` is read.
    `tokenizer` is anything that `load_tokenizer` takes, or an object with `EncodeAsIds`.
    `options` are text_key, source_key, sample, min_tokens, max_tokens, seed, lang, lang_model, lang_chars,
    chat_template, chat_date, train_on, encoding, max_row_mb, max_bad_rows and skip_bad_files.
    With `shard`, as "3/8" or (3, 8), the result is that shard's part alone; `load` opens the whole.
    With `dry_run`, it writes nothing, and the result is a dict of estimates for the whole input.
    Every keyword means what the flag of its name does in `tokenmill build --help`.
    """
    if output is None and not dry_run:
        raise UsageError("Name the store to write with -o.")
    if append and shard:
        raise UsageError("A shard cannot --append. Build the new files as a store of their own, and merge the two.")
    index_and_count = None if shard is None else parse_shard(shard)
    settings = Settings(
        files_from=os.fspath(files_from) if files_from else None,
        exclude=exclude,
        tokenize=tokenize,
        dtype=dtype,
        special_tokens=special_tokens,
        engine=engine,
        workers=workers,
        append=append,
        overwrite=overwrite,
        force_resume=force_resume,
        quiet=quiet,
        **_row_settings(options),
    )
    if dry_run or output is None:
        from tokenmill.inspection.dry_run import dry_run as estimate

        if shard or append or (output and is_store(Path(output))):
            say("Note: a dry run tries the whole input, whatever --shard, --append or the store at -o would leave out.")
        return estimate(inputs, Path(output) if output else None, tokenizer, corpus, settings)
    return Store(build_store(Path(output), *prepare(inputs, corpus, tokenizer, settings), index_and_count))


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
    if isinstance(rows, Mapping):
        raise UsageError("stream takes many rows, and this is one. Put it in a list.")
    paths = [rows] if isinstance(rows, str | os.PathLike) else rows
    found = None
    if isinstance(paths, list | tuple) and paths and all(isinstance(path, str | os.PathLike) for path in paths):
        try:
            found = find_inputs(paths)
        except TokenmillError as error:
            raise TokenmillError(f"{error} A list of strings names paths: to stream texts, pass iter(texts).") from None
    settings = Settings(
        tokenize=tokenize, special_tokens=special_tokens, engine=engine, workers=workers, **_row_settings(options)
    )
    return _samples(Run(prepare_job(find_corpus(corpus), tokenizer, settings), found or paths))


def _row_settings(options: dict[str, Any]) -> dict[str, Any]:
    unknown = options.keys() - ROW_SETTINGS
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return options


def _samples(run: Run) -> Generator[dict[str, Any], None, None]:
    with closing(run.results()) as results:
        for result in results:
            yield from result.samples  # before booking, which raises at a bad row: those ahead of it are good
            run.book_and_warn(result)
    run.consumer.check_totals()
