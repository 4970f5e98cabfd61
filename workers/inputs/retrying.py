"""Tries a request again, and waits for as long as a busy server asks."""

import time
from collections.abc import Callable
from typing import TypeVar

from tokenmill.core.console import warn
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import printable
from tokenmill.core.urls import without_secrets

RETRY_DELAYS_S = (0.2, 0.5, 1, 2, 4)
MAX_TOLD_WAIT_S = 3600.0  # in all, for one request to a server that says when to come back

Answer = TypeVar("Answer")


class Busy(ConnectionError):
    """A server's answer that it may do better later, and after how long, if it says."""

    def __init__(self, problem: str, wait_s: float | None) -> None:
        super().__init__(problem)
        self.wait_s = wait_s


def with_retries(request: Callable[[], Answer], url: str) -> Answer:
    delays_s, told_s = list(RETRY_DELAYS_S), 0.0
    while True:
        try:
            return request()
        except (TokenmillError, ImportError, PermissionError, FileNotFoundError):
            raise
        except Exception as error:  # each protocol's client has its own types
            wait_s = error.wait_s if isinstance(error, Busy) else None
            told_s += wait_s or 0
            if told_s > MAX_TOLD_WAIT_S or not (wait_s or delays_s):
                raise
            if wait_s and wait_s > RETRY_DELAYS_S[-1]:
                warn(f"Waiting {wait_s:,.0f} s for {printable(without_secrets(url))}, as its server asks.")
            time.sleep(wait_s or delays_s.pop(0))
