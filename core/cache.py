"""Where the files are kept that only save time."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("TOKENMILL_CACHE") or user_cache_path("tokenmill"), kind)
