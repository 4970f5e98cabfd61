"""Bytes on disk: the lazy store, and the loaders and datasets that read it."""

from tokenmill.writers.glm.lazy import (
    KeyDataset,
    LazyLoader,
    LazyWriter,
    PromptDataset,
    exists_lazy,
    exists_scatter,
    get_lazy_path,
    get_scatter_path,
)

__all__ = ["KeyDataset", "LazyLoader", "LazyWriter", "PromptDataset"]
__all__ += ["exists_lazy", "exists_scatter", "get_lazy_path", "get_scatter_path"]
