"""Loads fastokens on a thread. That takes as long as all the imports, so the command line begins it before them.

It cannot yet know the definition, and guesses the one that the same `-t` led to last time.
"""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fastokens import Tokenizer

from tokenmill.workers.tokenizers.cache_files import cache_path, write_cache_file


class _Guess(NamedTuple):
    path: Path
    definition: str | None = None
    engine: Future[Any] | None = None


_guesses: list[_Guess] = []


def begin_for(name: str) -> None:
    guess = _Guess(cache_path("last-used", [os.fsencode(os.path.abspath(name) if os.path.exists(name) else name)]))
    with suppress(OSError, ValueError):
        definition = guess.path.read_bytes().decode()
        guess = _Guess(guess.path, definition, _start(definition))
    _guesses.append(guess)


def loading(definition: str) -> Future[Any]:
    if _guesses:
        guess = _guesses.pop()
        if guess.engine and guess.definition == definition:
            return guess.engine
        write_cache_file(guess.path, definition.encode())
    return _start(definition)


def _start(definition: str) -> Future[Any]:
    os.environ["FASTOKENS_BPE_THREADS"] = "1"  # read once, at the first call
    pool = ThreadPoolExecutor(max_workers=1)
    future = pool.submit(Tokenizer.from_json_str, definition)
    pool.shutdown(wait=False)
    return future
