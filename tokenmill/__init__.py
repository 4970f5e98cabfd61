"""Turn raw corpora into token files for training language models."""

import importlib
from typing import TYPE_CHECKING, Any

from tokenmill.version import __version__ as __version__

if TYPE_CHECKING:
    from tokenmill.api import build, stream
    from tokenmill.building.merging import merge
    from tokenmill.core.errors import TokenmillError
    from tokenmill.exporting.exporter import export
    from tokenmill.inspection.verification import verify
    from tokenmill.workers.tokenizers.loading import load_tokenizer
    from tokenmill.writers.store.store import load

__all__ = ["TokenmillError", "build", "export", "load", "load_tokenizer", "merge", "stream", "verify"]

_HOMES = {
    "TokenmillError": "tokenmill.core.errors",
    "export": "tokenmill.exporting.exporter",
    "load": "tokenmill.writers.store.store",
    "load_tokenizer": "tokenmill.workers",
    "merge": "tokenmill.building.merging",
    "verify": "tokenmill.inspection.verification",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tokenmill --help` loads nothing heavy."""
    if name in ("corpora", "workers", "writers"):
        return importlib.import_module(f"tokenmill.{name}")
    if name in __all__:
        return getattr(importlib.import_module(_HOMES.get(name, "tokenmill.api")), name)
    raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
