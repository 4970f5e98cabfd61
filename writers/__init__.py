"""Bytes on disk: the lazy store, and the loaders and datasets that read it."""

from tokenmill.writers.glm.datasets import KeyDataset, PromptDataset
from tokenmill.writers.glm.lazy_loader import LazyLoader
from tokenmill.writers.glm.lazy_writer import LazyWriter
from tokenmill.writers.glm.paths import exists_lazy, exists_scatter, get_lazy_path, get_scatter_path

__all__ = [
    "KeyDataset",
    "LazyLoader",
    "LazyWriter",
    "PromptDataset",
    "exists_lazy",
    "exists_scatter",
    "get_lazy_path",
    "get_scatter_path",
]
