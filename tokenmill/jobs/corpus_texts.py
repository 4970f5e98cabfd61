"""Runs any corpus on the pipeline for its texts alone."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenmill.building.preparing import prepare_for_text, texts_of
from tokenmill.core.columns import Column
from tokenmill.core.errors import UsageError
from tokenmill.core.options import StrPath
from tokenmill.core.samples import Samples
from tokenmill.core.settings import Settings
from tokenmill.corpora.base import DataReader
from tokenmill.workers.results import Result
from tokenmill.workers.run import Run


def read_texts(
    inputs: Iterable[StrPath],
    corpus: str | type[DataReader],
    take: Callable[[Column, Samples], object],
    outputs: Sequence[Path] = (),
    *,
    explain: Callable[[Run, Result], None] = Run.warn_of_losses,
    **settings: Any,
) -> Run:
    """Give `take` each batch's texts as UTF-8, prompts included, and its samples. No input may be in `outputs`."""
    rule, found = prepare_for_text(inputs, corpus, Settings(**settings))
    written = set(map(os.path.realpath, outputs))
    own = next((file.path for file in found.files if os.path.realpath(file.path) in written), None)
    if own:
        raise UsageError(f"The input {own} would be overwritten. Choose another output.")
    run = Run(rule, found)

    def sink(result: Result) -> None:
        explain(run, result)
        if result.samples.fields:
            take(texts_of(result.samples), result.samples)

    run.announce()
    run.into(sink)
    return run
