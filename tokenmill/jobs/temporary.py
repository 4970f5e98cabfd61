"""A store that lasts only until a job has exported it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenmill.api import build
from tokenmill.writers.store import Store


@contextmanager
def temporary_store(folder: Path, source: Path, tokenizer: Any, corpus: Any, **settings: Any) -> Iterator[Store]:
    """It lies in the output's folder, where there is room."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".tokenmill-", dir=folder, ignore_cleanup_errors=True) as scratch:
        yield build(source, Path(scratch, "temporary.lazy"), tokenizer, corpus, **settings)
