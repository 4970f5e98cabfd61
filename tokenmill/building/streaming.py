"""A run that yields its samples to the caller, and writes nothing."""

import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing

from tokenmill.building.preparing import prepare_rule
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.options import StrPath
from tokenmill.core.samples import SampleDict
from tokenmill.core.settings import Settings
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.registry import find_corpus
from tokenmill.workers.inputs.discovery import find_inputs
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.run import Run


def stream_samples(
    rows: StrPath | Iterable[Row], corpus: str | type[DataReader], tokenizer: object, settings: Settings
) -> Generator[SampleDict, None, None]:
    """Check the arguments at once, and return a generator that starts the workers when it is first asked."""
    if isinstance(rows, Mapping):
        raise UsageError("stream takes many rows, and this is one. Put it in a list.")
    paths, source = [rows] if isinstance(rows, str | os.PathLike) else rows, Inputs.of_rows(rows)
    if isinstance(paths, list | tuple) and paths and all(isinstance(path, str | os.PathLike) for path in paths):
        try:
            source = find_inputs(paths, settings)
        except TokenmillError as error:
            raise TokenmillError(f"{error} A list of strings names paths: to stream texts, pass iter(texts).") from None
    return _samples(Run(prepare_rule(find_corpus(corpus), tokenizer, settings), source))


def _samples(run: Run) -> Generator[SampleDict, None, None]:
    with closing(run.results()) as results:
        for result in results:
            yield from result.samples  # before booking, which raises at a bad row: those ahead of it are good
            run.consumer.take(result, run.warn_of_losses)
    run.check_totals()
