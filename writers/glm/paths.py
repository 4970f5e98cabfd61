"""GLM's rule for where a store lives: the path with its last extension replaced."""

import os

from tokenmill.core.options import StrPath
from tokenmill.core.urls import local_path


def get_lazy_path(path: StrPath) -> str:
    return _stem(path) + ".lazy"


def exists_lazy(path: StrPath, data_type: str = "data") -> bool:
    field = os.path.join(get_lazy_path(path), data_type)
    return os.path.exists(field) and os.path.exists(field + ".len.pkl")


def get_scatter_path(path: StrPath, scatter_rank: int) -> str:
    return os.path.join(_stem(path) + ".scatter", str(scatter_rank))


def exists_scatter(path: StrPath, scatter_num: int = 64, data_type: str = "data") -> bool:
    return all(exists_lazy(get_scatter_path(path, rank), data_type) for rank in range(scatter_num))


def _stem(path: StrPath) -> str:
    local_path(path)  # which refuses a URL
    return os.path.splitext(path)[0]
