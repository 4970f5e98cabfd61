"""Turn raw corpora into token files for training language models."""

import importlib
from typing import TYPE_CHECKING

from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.version import __version__ as __version__

if TYPE_CHECKING:
    from tokenmill.api import build, export, merge, mix, search, select, stream, verify
    from tokenmill.training.dataset import Mix, collate
    from tokenmill.workers.tokenizers.loading import load_tokenizer
    from tokenmill.writers.store.store import Store, load

__all__ = ["Mix", "Store", "TokenmillError", "UsageError", "collate", "load", "load_tokenizer"]
__all__ += ["build", "export", "merge", "mix", "search", "select", "stream", "verify"]  # of `api`

_HOMES = {
    "Mix": "training.dataset",
    "Store": "writers.store.store",
    "collate": "training.dataset",
    "load": "writers.store.store",
    "load_tokenizer": "workers",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that `tokenmill --help` loads nothing heavy."""
    if name in ("corpora", "workers", "writers"):
        return importlib.import_module(f"tokenmill.{name}")
    if name in __all__:
        return getattr(importlib.import_module(f"tokenmill.{_HOMES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
