"""Loads fastokens on a thread. That is half of a start, and it can run beside the imports if this needs no NumPy."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastokens import Tokenizer

from tokenmill.workers.tokenizers.cache import byte_level_entry, json_entry, model_entry

_begun: dict[str, Future[Any]] = {}


def begin_for(name: str) -> None:
    """Begin with a tokenizer that has been seen before. Whatever is wrong with `name` is reported later."""
    with suppress(OSError, ValueError):
        if os.path.isfile(name):
            contents = Path(name).read_bytes()
            cached = json_entry(contents).read() or byte_level_entry(contents).read()
        else:
            cached = entry.read() if (entry := model_entry(name)) else None
        if cached and '"ByteLevel"' in (definition := cached["definition"]).partition('"vocab":')[0]:
            _begun[definition] = loading(definition)


def loading(definition: str) -> Future[Any]:
    if definition in _begun:
        return _begun.pop(definition)
    os.environ["FASTOKENS_BPE_THREADS"] = "1"  # read once, at the first call
    pool = ThreadPoolExecutor(max_workers=1)
    future = pool.submit(Tokenizer.from_json_str, definition)
    pool.shutdown(wait=False)
    return future
