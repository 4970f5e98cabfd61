"""Loads fastokens on a thread. That takes as long as all the imports, so the command line begins it before them.

The definition is not known that early, so this guesses the one that the same `-t` led to last time.
"""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastokens import Tokenizer

from tokenmill.core.cache import cache_path, write_cache_file


class _Guess(NamedTuple):
    path: Path
    definition: str | None = None
    engine: Future[Tokenizer] | None = None


_guesses: list[_Guess] = []
_never_freed: list[object] = []


def begin_for(name: str) -> None:
    """Start loading the engine that this name led to last time, if there was one."""
    guess = _Guess(cache_path("last-used", [os.fsencode(os.path.abspath(name) if os.path.exists(name) else name)]))
    with suppress(OSError, ValueError):
        definition = guess.path.read_bytes().decode()
        guess = _Guess(guess.path, definition, _start(definition))
    _guesses.append(guess)
    _never_freed.append(_never_freed)  # a cycle, and the command line collects none at exit


def keep_until_exit(*engines: object) -> None:
    """Under the command line, leave these for the kernel to free. Freeing their tables would take 0.1 s."""
    if _never_freed:
        _never_freed.extend(engines)


def loading(definition: str) -> Future[Tokenizer]:
    """Return the engine for a definition, which may be loading already."""
    if _guesses:
        guess = _guesses.pop()
        if guess.engine and guess.definition == definition:
            return guess.engine
        write_cache_file(guess.path, definition.encode())
    return _start(definition)


def _start(definition: str) -> Future[Tokenizer]:
    os.environ["FASTOKENS_BPE_THREADS"] = "1"  # read once, at the first call
    pool = ThreadPoolExecutor(max_workers=1)
    future = pool.submit(Tokenizer.from_json_str, definition)
    pool.shutdown(wait=False)
    return future
