"""Processes and tokenizer engines: the pipeline that runs a reader over its input."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenmill.workers.tokenizers.loading import load_tokenizer

__all__ = ["load_tokenizer"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the fast engine can start loading before NumPy does."""
    if name in __all__:
        from tokenmill.workers.tokenizers import loading

        return getattr(loading, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
